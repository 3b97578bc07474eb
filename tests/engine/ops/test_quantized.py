"""Products with quantised weights, and the FP8 cache, against the reference."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from despina import LoadError
from despina.engine.ops import quantized_check, reference
from despina.engine.ops.cpu.native import NATIVE_OPS
from despina.engine.ops.cpu.portable import PORTABLE_OPS
from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.interface import ExpertWeights, Gate
from despina.engine.ops.quantized_weight import FP8
from despina.engine.ops.self_test import compare_with_reference
from despina.engine.quantization.formats import read_quantized
from despina.engine.quantization.schemes import Quantization
from tests.support.cpu_forms import CPU_FORMS, exact_rows
from tests.support.emulated_gpu import emulated_kernels
from tests.support.quantized_forms import FORMS, random_weight
from tests.support.shapes import DEVICE, SMALL_SHAPES

pytestmark = pytest.mark.device
every_form = pytest.mark.parametrize("form", FORMS)
every_cpu_form = pytest.mark.parametrize("form", CPU_FORMS)


def assert_near(actual, expected, share):
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    assert errors.max() < share


def check_product(ops, weight, counts, like, share):
    torch.manual_seed(0)
    bias = torch.randn(weight.shape[0]).to(like) / 8
    product = ops.pack_quantized(weight.to(like.device), bias)
    for count in counts:
        x = torch.randn(count, weight.shape[1]).to(like)
        expected = F.linear(x.float().cpu(), weight.dequantize(torch.float32), bias.float().cpu())
        assert_near(product(x).cpu(), expected, share)


@every_cpu_form
def test_cpu_products(form):
    """Close on any rows, and exact on rows that rounding to 8 bits does not change."""
    check_product(NATIVE_OPS, weight := CPU_FORMS[form](70, 384), [1, 300], torch.empty(0), 0.02)
    for count in range(1, 15):
        x = exact_rows(count, weight)
        assert_near(NATIVE_OPS.pack_quantized(weight, None)(x), x @ weight.dequantize(x.dtype).T, 1e-5)
    x = torch.ones(2, 384)
    x[0, 7] = torch.nan
    output = NATIVE_OPS.pack_quantized(CPU_FORMS[form](5, 384), None)(x)
    assert output.isnan().sum(dim=1).tolist() == [5, 0]


def test_cpu_products_of_many_short_rows_need_little_stack():
    weight = CPU_FORMS["Q8_0"](5, 16)
    product = NATIVE_OPS.pack_quantized(weight, None)
    x = exact_rows(24_000, weight)
    usual_size = threading.stack_size(1 << 20)
    try:
        with ThreadPoolExecutor(1) as pool:
            output = pool.submit(product, x).result()
    finally:
        threading.stack_size(usual_size)
    assert_near(output, x @ weight.dequantize(x.dtype).T, 1e-4)


@pytest.fixture
def generation(request):
    """Emulated, the kernels run as on a GPU of this capability. sm_80 has no FP8, and sm_90 has."""
    with emulated_kernels(request.param) if DEVICE.type == "cpu" else nullcontext():
        yield


# sm_80 deals the codes of 4 bits in another order, has its own tiling for int8, and reads FP8 as bytes.
@pytest.mark.parametrize(
    ("form", "generation"),
    [(form, 90) for form in FORMS] + [(form, 80) for form in ("awq", "w8a8", "fp8_block")],
    indirect=["generation"],
)
def test_gpu_products(form, generation):
    like = torch.empty(0, dtype=torch.float16, device=DEVICE)
    weight = random_weight(form, 70, 384)
    check_product(KERNEL_OPS, weight, [1, 9], like, 3e-3)
    check_product(KERNEL_OPS, weight, [40, 300], like, 0.06 if weight.rounds_inputs else 3e-3)


@pytest.mark.gpu
@every_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_gpu_products_at_real_sizes(form, dtype):
    like = torch.empty(0, dtype=dtype, device=DEVICE)
    check_product(KERNEL_OPS, random_weight(form, 1024, 14336), [1, 16, 64, 200, 1000], like, 0.04)


# On a GPU, experts differ from a linear layer in the rows that they read. These forms have every table that
# is read by row: scales with zeros, pairs of scales with a row's scale, and float32 scales with the inputs'.
# Only w8a8 has integer sums. A real GPU is fast enough for all forms.
GPU_EXPERT_FORMS = ("awq", "nvfp4", "fp8_block", "w8a8") if DEVICE.type == "cpu" else FORMS


@pytest.mark.parametrize(
    ("form", "ops", "dtype"),
    [(form, NATIVE_OPS, torch.float32) for form in CPU_FORMS]
    + [(form, KERNEL_OPS, torch.float16) for form in GPU_EXPERT_FORMS],
)
def test_experts(form, ops, dtype):
    torch.manual_seed(0)
    device = DEVICE if ops is KERNEL_OPS else torch.device("cpu")
    weights = [ExpertWeights(CPU_FORMS[form](3 * rows, 128).to(device), None, 3) for rows in (256, 128)]
    for count in (1, 37):
        x, scores = torch.randn(count, 128).to(device, dtype), torch.rand(count, 2, device=device)
        inputs = x, torch.rand(count, 4, device=device).topk(2).indices.int(), scores
        actual = ops.experts(*inputs, *map(ops.pack_experts, weights), Gate("silu"), 1)
        expected = reference.experts(x.float(), *inputs[1:], *weights, Gate("silu"), 1)
        assert_near(actual, expected, 0.1 if weights[0].weight.rounds_inputs else 0.05)


@pytest.mark.parametrize("name", ["rotate_and_store", "attend"])
@pytest.mark.parametrize(
    ("shapes", "generation"), [("float16", 80), ("odd sizes", 80), ("odd sizes", 90)], indirect=["generation"]
)
def test_the_fp8_cache(name, shapes, generation):
    compare_with_reference(name, KERNEL_OPS, shapes := replace(SMALL_SHAPES[shapes], kv_dtype=FP8))
    for ops in (NATIVE_OPS, PORTABLE_OPS):
        compare_with_reference(name, ops, replace(shapes, device=torch.device("cpu"), dtype=torch.float32))


@every_cpu_form
def test_cpu_embeddings_are_read_from_their_codes(form):
    weight, ids = CPU_FORMS[form](70, 256), torch.tensor([69, 0, 33])
    assert torch.equal(
        NATIVE_OPS.pack_quantized(weight, None).look_up(ids), weight.dequantize(torch.float32)[ids]
    )


@pytest.mark.parametrize("nan_code", [0x7F, 0xFF])
def test_fp8_codes_for_nan_fail_the_load_and_all_others_pass(nan_code):
    codes = torch.arange(256).to(torch.uint8).view(16, 16)
    codes[codes & 0x7F == 0x7F] = 0
    tensors = {"proj.weight": codes.view(FP8), "proj.weight_scale": torch.ones(16, 1)}
    config = Quantization("compressed-tensors", (FORMS["fp8"].scheme,))

    def read():
        return dict(read_quantized(list(tensors), tensors.get, config, None, DEVICE))["proj.weight"].read()

    assert read().dequantize(torch.float32).max() == 448
    codes[3, 5] = nan_code
    with pytest.raises(LoadError, match=r"proj\.weight holds NaN"):
        read()


def test_a_faulty_product_is_logged_and_replaced_or_fails_the_load(monkeypatch, caplog):
    def forgets_zeros(weight, bias):
        return reference.pack_quantized(replace(weight, zeros=None), bias)

    ops, weight = replace(NATIVE_OPS, pack_quantized=forgets_zeros), random_weight("awq", 8, 64)
    monkeypatch.setenv("DESPINA_OPS", "auto")
    product = quantized_check.checked_product(ops, weight, None, torch.empty(0))
    assert torch.equal(product(torch.eye(64)).T, weight.dequantize(torch.float32))
    assert [record.levelno for record in caplog.records] == [logging.ERROR]
    monkeypatch.setenv("DESPINA_OPS", "kernels")
    with pytest.raises(LoadError, match="quantised weights"):
        quantized_check.checked_product(ops, random_weight("awq", 8, 128), None, torch.empty(0))
