"""The GPU's products with GGUF's types compute with the file's weights, rounded once, and keep them small."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from despina.engine.ops import quantized_check, quantized_weight, reference
from despina.engine.ops.cuda import packing, tiling
from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.cuda.quantized import dequantize
from despina.engine.ops.interface import ExpertWeights, Gate
from despina.engine.quantization.gguf_blocks import in_common_form
from tests.engine.ops.test_gpu_products import DTYPE, EPSILON, assert_near, check_product, draw
from tests.support.gguf_forms import GGUF_FORMS, random_gguf_weight
from tests.support.quantized_forms import random_weight
from tests.support.shapes import DEVICE, H100

pytestmark = pytest.mark.device
# The bits that a weight takes on the device, and in the file.
BITS = {
    "Q8_0": (8.5, 8.5),
    "Q4_0": (4.5, 4.5),
    "Q4_1": (5, 5),
    "Q5_0": (5.5, 5.5),
    "Q5_1": (6, 6),
    "IQ4_NL": (4.5, 4.5),
    "Q2_K": (2.625, 2.625),
    "Q3_K": (3.625, 3.4375),
    "Q4_K": (4.625, 4.5),
    "Q5_K": (5.625, 5.5),
    "Q6_K": (6.625, 6.5625),
}


@pytest.fixture
def many_processors(monkeypatch):
    """Give the emulated GPU an H100's number of SMs, so that small products are split."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(tiling, "gpu_of", lambda _: H100)


def with_any_factors(weight, largest=65504.0):
    """Give the rows float16 factors of both signs, from the least subnormal number to the `largest`."""
    generator = torch.Generator().manual_seed(1)
    top = torch.tensor(largest).log2()
    sizes = 2.0 ** torch.linspace(-23, top, weight.shape[0])[:, None]
    prefix = "" if weight.super_scales is None else "super_"
    changed = {}
    for name in (f"{prefix}scales", f"{prefix}offsets"):
        factors = getattr(weight, name)
        if factors is not None:
            shares = 1.998 * torch.rand(factors.shape, generator=generator) - 0.999
            changed[name] = (sizes * shares).half()
    return replace(weight, **changed)


def unpacked(weight, dtype):
    return dequantize(packing.pack_weight(weight.to(DEVICE)), dtype).cpu()


@pytest.mark.parametrize("name", GGUF_FORMS)
def test_each_weight_is_the_files_rounded_once(name):
    weight = with_any_factors(random_gguf_weight(name, 40, 512))
    assert torch.equal(unpacked(weight, torch.bfloat16), weight.dequantize(torch.bfloat16))


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q5_K"])
def test_so_it_is_in_float16(name):
    weight = with_any_factors(random_gguf_weight(name, 40, 512), largest=8.0)
    assert torch.equal(unpacked(weight, torch.float16), weight.dequantize(torch.float16))


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [("Q4_K", 48, 400), ("Q2_K", 16, 64), ("Q3_K", 128, 512), ("Q6_K", 64, 384), ("Q5_0", 16, 352)],
)
def test_so_it_is_in_a_ranks_columns(name, start, end):
    """Groups and super-groups are cut, and the last words of the planes and of the scales are not full."""
    whole = with_any_factors(random_gguf_weight(name, 40, 512))
    expected = whole.dequantize(DTYPE)[:, start:end]
    assert torch.equal(unpacked(whole.columns(start, end), DTYPE), expected)


@pytest.mark.parametrize(("name", "partner"), [("Q3_K", "Q4_K"), ("Q5_0", "Q6_K"), ("IQ4_NL", "Q4_K")])
def test_so_it_is_in_the_form_that_two_types_share(name, partner):
    """That has float32 scales. The first has offsets too, and the last has them with codes of 8 bits."""
    weight = with_any_factors(random_gguf_weight(name, 40, 512))
    assert torch.equal(unpacked(in_common_form(weight, [name, partner]), DTYPE), weight.dequantize(DTYPE))


@pytest.mark.parametrize("name", ["Q4_0", "Q5_K"])
def test_the_product_has_those_very_weights(name):
    weight = with_any_factors(random_gguf_weight(name, 32, 256))
    product = KERNEL_OPS.pack_quantized(weight.to(DEVICE), None)
    identity = torch.eye(256, dtype=DTYPE, device=DEVICE)
    columns = torch.cat([product(rows) for rows in identity.split(16)])
    assert torch.equal(columns.T.cpu(), weight.dequantize(DTYPE))


@pytest.mark.parametrize(("name", "counts"), [("Q3_K", [3, 40, 140, 300]), ("IQ4_NL", [3]), ("Q5_1", [3])])
def test_each_tiling_on_a_width_that_is_not_whole_steps(name, counts, many_processors):
    check_product(random_weight(name, 70, 800), counts, share=EPSILON)


def test_the_product_without_tensor_cores():
    weight = random_weight("Q6_K", 70, 320).to(DEVICE)
    x = draw(20, 320).float()
    assert_near(KERNEL_OPS.pack_quantized(weight, None)(x), F.linear(x, weight.dequantize(x.dtype)), 1e-5)


def test_the_gate_is_applied_in_the_product(many_processors):
    gate = Gate("silu")
    weight = random_weight("Q4_K", 2 * 70, 512).to(DEVICE)
    fused = KERNEL_OPS.fuse_gate(KERNEL_OPS.pack_quantized(weight, None), gate)
    x = draw(3, 512)
    sums = F.linear(x.float(), weight.dequantize(DTYPE).float())
    assert_near(fused(x), reference.apply_gate(sums, gate), EPSILON)


def test_experts_whose_projections_differ_in_type():
    """The first and the last of five experts are another rank's."""
    gate = Gate("silu")
    up = ExpertWeights(random_weight("Q4_K", 3 * 2 * 96, 256).to(DEVICE), None, 3)
    down = ExpertWeights(random_weight("Q6_K", 3 * 256, 96).to(DEVICE), None, 3)
    x = draw(5, 256)
    scores, ids = draw(5, 5).float().softmax(dim=-1).topk(3)
    packed = [KERNEL_OPS.pack_experts(weights) for weights in (up, down)]
    actual = KERNEL_OPS.experts(x, ids.int(), scores, *packed, gate, 1)
    assert_near(actual, reference.experts(x.float(), ids.int(), scores, up, down, gate, 1), EPSILON)


@pytest.mark.parametrize("form", ["Q6_K", "Q4_0", "Q8_0", "w8a8"])
def test_rows_are_looked_up_exactly(form):
    weight = random_weight(form, 70, 288)
    ids = torch.randint(70, (2 * 45,), generator=torch.Generator().manual_seed(0))
    product = KERNEL_OPS.pack_quantized(weight.to(DEVICE), None)
    rows = product.look_up(ids.to(DEVICE)[::2])
    assert torch.equal(rows.cpu(), weight.dequantize(torch.float32)[ids[::2]])
    assert product.look_up(ids[:0].to(DEVICE)).shape == (0, 288)


def test_a_look_up_that_fails_its_check_is_not_used(monkeypatch):
    monkeypatch.setenv("DESPINA_OPS", "auto")
    monkeypatch.setattr(quantized_check, "_passed", set())
    weight = random_weight("Q6_K", 70, 288).to(DEVICE)
    like = torch.empty(0, dtype=DTYPE, device=DEVICE)
    upside_down = KERNEL_OPS.pack_quantized(weight.map_rows(lambda field: field.flip(0)), None)
    assert quantized_check.checked_look_up(upside_down, weight, like) is None


@pytest.mark.parametrize("name", GGUF_FORMS)
def test_the_device_holds_little_more_than_the_file(name):
    packed = packing.pack_weight(random_gguf_weight(name, 4, 1024))
    tensors = [field for field in vars(packed).values() if isinstance(field, torch.Tensor)]
    num_bytes = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    on_device, in_file = BITS[name]
    assert 8 * num_bytes / (4 * 1024) == on_device <= 1.06 * in_file


def test_planes_are_the_same_when_they_are_laid_out_in_parts(monkeypatch):
    weight = random_gguf_weight("Q5_K", 70, 256)
    whole = packing.pack_weight(weight)
    monkeypatch.setattr(quantized_weight, "_CPU_CHUNK", 3 * 256)
    in_parts = packing.pack_weight(weight)
    assert torch.equal(in_parts.codes, whole.codes) and torch.equal(in_parts.high_codes, whole.high_codes)


def test_a_form_that_the_planes_cannot_hold_is_refused():
    weight = random_gguf_weight("Q2_K", 4, 256)
    with pytest.raises(ValueError, match="from 0 to 15"):
        packing.pack_weight(replace(weight, scales=weight.scales + 16))
    with pytest.raises(ValueError, match="no layout"):
        packing.pack_weight(replace(weight, super_scales=weight.super_scales.float()))
    with pytest.raises(ValueError, match="no layout"):
        packing.pack_weight(replace(weight, zeros=weight.scales, is_nested=True))
    with pytest.raises(ValueError, match="rotated"):
        packing.pack_weight(replace(weight, is_rotated=True))
