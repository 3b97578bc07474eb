"""The GPU's own quantised products at their edges: exact unpacking, odd sizes, splits and the load's work."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from despina.engine.ops import quantized_check, reference, selection
from despina.engine.ops.cuda import packing, tiling
from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.cuda.quantized import dequantize
from despina.engine.ops.interface import ExpertWeights, Gate
from despina.engine.ops.quantized_weight import FP8
from tests.support.launches import recorded_launches
from tests.support.quantized_forms import FORMS, RARE_FORMS, random_weight, unfilled_weight
from tests.support.shapes import DEVICE, H100, MIXER_SHAPES

pytestmark = pytest.mark.device
DTYPE = torch.bfloat16
EPSILON = torch.finfo(DTYPE).eps


@pytest.fixture
def many_processors(monkeypatch):
    """Give the emulated GPU an H100's number of SMs, so that small products are split."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(tiling, "gpu_of", lambda _: H100)


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE, DTYPE)


def assert_near(actual, expected, share):
    errors = (actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < share


def with_extreme_scales(weight):
    """Give the rows scales from 2^-100 to 2^24. They are powers of two, so that the weights are exact."""
    powers = 2.0 ** torch.linspace(-100, 24, weight.shape[0]).round()
    if weight.scales is None:
        return replace(weight, row_scales=powers)
    scales = powers[:, None] * 2.0 ** (torch.arange(weight.scales.shape[1]) % 3)
    row_scales = None if weight.row_scales is None else torch.full_like(powers, 0.25)
    return replace(weight, scales=scales.to(weight.scales.dtype), row_scales=row_scales)


@pytest.mark.parametrize("form", ["w4a16", "nvfp4", "mxfp4", "w8a8", "fp8", "fp8_block"])
def test_every_code_is_unpacked_exactly_at_any_scale(form):
    weight = with_extreme_scales(random_weight(form, 32, 256))
    assert len(weight.unpacked().view(torch.uint8).unique()) >= 2 ** FORMS[form].scheme.bits - 2
    expected = weight.dequantize(torch.float32)
    product = KERNEL_OPS.pack_quantized(weight.to(DEVICE), None)
    identity = torch.eye(256, dtype=DTYPE, device=DEVICE)
    columns = torch.cat([product(rows) for rows in identity.split(16)])
    assert torch.equal(columns.T.float().cpu(), expected)
    unpacked = dequantize(packing.pack_weight(weight.to(DEVICE)), DTYPE)
    assert torch.equal(unpacked.float().cpu(), expected)


def check_product(weight, counts, share):
    bias = draw(weight.shape[0]) / 8
    product = KERNEL_OPS.pack_quantized(weight.to(DEVICE), bias)
    values = weight.dequantize(torch.float32).to(DEVICE)
    for count in counts:
        x = draw(count, weight.shape[1])
        assert_near(product(x), F.linear(x.float(), values, bias.float()), share)


@pytest.mark.parametrize("form", FORMS)
def test_uneven_splits_of_a_width_that_is_not_whole_steps(form, many_processors):
    """There are eleven splits. With an odd number of groups, a word of scales may be half empty."""
    group_size = FORMS[form].scheme.group_size or 16
    check_product(random_weight(form, 70, 2816 + group_size), counts=[3], share=EPSILON)


@pytest.mark.parametrize("name", RARE_FORMS)
def test_rare_forms(name):
    weight = random_weight(RARE_FORMS[name], 70, 384)
    check_product(weight, counts=[3], share=EPSILON)
    if weight.rounds_inputs:
        check_product(weight, counts=[40], share=0.06)


@pytest.mark.parametrize("num_tokens", [1, 5, 40])
def test_split_experts_are_gated_after_their_sums(num_tokens, many_processors):
    """The sizes are not whole tiles, and the first and the last of five experts are another rank's."""
    gate = Gate("quick_gelu", limit=0.75, up_offset=1.0, has_bias=True)
    size = 544
    up = ExpertWeights(random_weight("mxfp4", 3 * 2 * size, size).to(DEVICE), draw(3 * 2 * size), 3)
    down = ExpertWeights(random_weight("mxfp4", 3 * size, size).to(DEVICE), draw(3 * size) / 8, 3)
    x = draw(num_tokens, size)
    scores, ids = draw(num_tokens, 5).float().softmax(dim=-1).topk(3)
    packed = [KERNEL_OPS.pack_experts(weights) for weights in (up, down)]
    actual = KERNEL_OPS.experts(x, ids.int(), scores, *packed, gate, 1)
    assert_near(actual, reference.experts(x.float(), ids.int(), scores, up, down, gate, 1), EPSILON)


@pytest.mark.parametrize(("form", "width"), [("awq", 640), ("fp8", 256)])
def test_an_mlps_gate_is_applied_in_its_first_product(form, width, many_processors):
    """Only the wider one is split. The halves are not whole tiles, and FP8 rounds the inputs of 40 rows."""
    gate = Gate("gelu_tanh")
    weight = random_weight(form, 2 * 70, width)
    bias = draw(2 * 70) / 8
    fused = KERNEL_OPS.fuse_gate(KERNEL_OPS.pack_quantized(weight.to(DEVICE), bias), gate)
    values = weight.dequantize(torch.float32).to(DEVICE)
    for count in (3, 40):
        x = draw(count, width).sign()  # which that rounding does not change
        assert_near(fused(x), reference.apply_gate(F.linear(x.float(), values, bias.float()), gate), EPSILON)


@pytest.fixture
def first_load(monkeypatch):
    monkeypatch.setattr(quantized_check, "_passed", set())
    monkeypatch.setenv("DESPINA_OPS", "kernels")


def variants_of(launches):
    """The sorting and the weighted sum of experts are left to the self-test and the warm-up."""
    others = ("group_kernel", "weighted_sum_kernel")
    return {launch.compile() for launch in launches if launch.name not in others}


@pytest.mark.parametrize("height", [4096, 50257])
def test_the_check_at_load_compiles_every_variant_of_a_product(height, first_load):
    one_row = random_weight("w4a16", 1, 512)
    weight = one_row.map_rows(lambda field: field.expand(height, -1))
    with recorded_launches(executes=True) as at_load:
        quantized_check.checked_product(KERNEL_OPS, weight, None, torch.empty(0, dtype=DTYPE))
    with recorded_launches() as in_service:
        product = KERNEL_OPS.pack_quantized(unfilled_weight("w4a16", height, 512), None)
        for count in (1, 2, 16, 17, 96, 97, 256, 257):
            product(torch.empty(count, 512, dtype=DTYPE, device="meta"))
    assert variants_of(in_service) <= variants_of(at_load)


def fused_gate_of(ops, weight):
    like = torch.empty(0, dtype=DTYPE, device=weight.codes.device)
    product = ops.pack_quantized(weight, None)
    return quantized_check.checked_fused_gate(ops, product, weight, None, Gate("silu"), like)


def test_the_check_at_load_compiles_every_variant_of_a_fused_gate(first_load):
    weight = random_weight("w4a16", 1, 512).map_rows(lambda field: field.expand(4096, -1))
    with recorded_launches(executes=True) as at_load:
        fused_gate_of(KERNEL_OPS, weight)
    with recorded_launches() as in_service:
        product = KERNEL_OPS.pack_quantized(unfilled_weight("w4a16", 4096, 512), None)
        fused = KERNEL_OPS.fuse_gate(product, Gate("silu"))
        for count in (1, 2, 16, 17, 96, 97, 256):
            fused(torch.empty(count, 512, dtype=DTYPE, device="meta"))
    assert variants_of(in_service) <= variants_of(at_load)


def test_a_fused_gate_that_fails_its_check_is_not_used(first_load, monkeypatch):
    monkeypatch.setenv("DESPINA_OPS", "auto")
    ops = replace(KERNEL_OPS, fuse_gate=lambda product, _: KERNEL_OPS.fuse_gate(product, Gate("relu2")))
    assert fused_gate_of(ops, random_weight("awq", 32, 128).to(DEVICE)) is None


def test_the_check_at_load_compiles_every_variant_of_experts(first_load):
    def projections(make_weight, count):
        up = ExpertWeights(make_weight("mxfp4", count * 2 * 32, 512), None, count)
        down = ExpertWeights(make_weight("mxfp4", count * 512, 32), None, count)
        return up, down

    gate = Gate("silu")
    with recorded_launches(executes=True) as at_load:
        up, down = projections(random_weight, 2)
        quantized_check.checked_experts(KERNEL_OPS, up, down, gate, torch.empty(0, dtype=DTYPE))
    with recorded_launches() as in_service:
        packed = [KERNEL_OPS.pack_experts(weights) for weights in projections(unfilled_weight, 32)]
        for count in (1, 2, 3, 128, 129, 768, 769):
            x = torch.empty(count, 512, dtype=DTYPE, device="meta")
            ids = x.new_empty((count, 4), dtype=torch.int32)
            KERNEL_OPS.experts(x, ids, ids.float(), *packed, gate, 0)
    assert "sum_splits_kernel" in {launch.name for launch in in_service}
    assert variants_of(in_service) <= variants_of(at_load)


def test_experts_that_fail_the_self_test_keep_the_layout_that_the_reference_reads(monkeypatch):
    def fail_experts(name, ops, shapes):
        assert name != "experts"

    monkeypatch.setattr(selection, "compare_with_reference", fail_experts)
    monkeypatch.setenv("DESPINA_OPS", "auto")
    ops = selection.checked_kernels(MIXER_SHAPES["qwen"])
    weights = ExpertWeights(random_weight("mxfp4", 32, 32), None, 1)
    assert ops.experts is reference.experts
    assert ops.pack_experts(weights) is weights


def test_packing_keeps_no_second_copy():
    weight = random_weight("awq", 64, 256).to(DEVICE)
    originals = [weakref.ref(field) for field in (weight.codes, weight.scales, weight.zeros)]
    product = KERNEL_OPS.pack_quantized(weight, None)
    del weight
    gc.collect()
    assert callable(product) and [original() for original in originals] == [None] * 3


def test_fp8_codes_are_shared():
    weight = random_weight("fp8_block", 64, 256)
    codes = packing.pack_weight(weight).codes
    assert codes.dtype == FP8 and codes.data_ptr() == weight.codes.data_ptr()


def test_codes_are_the_same_when_they_are_laid_out_in_parts(monkeypatch):
    weight = random_weight("nvfp4", 70, 80)
    whole = packing.pack_weight(weight).codes
    monkeypatch.setattr(packing, "_WORDS_AT_ONCE", 100)
    assert torch.equal(packing.pack_weight(weight).codes, whole)
