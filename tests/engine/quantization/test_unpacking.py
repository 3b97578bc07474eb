"""The formats' readers on the model's device, against the CPU. It needs none of the formats' libraries."""

import pytest
import torch

from despina import LoadError
from despina.engine.ops.quantized_weight import FP8, Scheme
from despina.engine.quantization.formats import read_quantized
from despina.engine.quantization.schemes import Quantization
from tests.support.shapes import DEVICE

pytestmark = pytest.mark.device
torch.manual_seed(0)
INT4 = Scheme("int4", 32, has_zeros=True)


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def values(config, tensors, device=DEVICE):
    named = {f"m.{name}": one for name, one in tensors.items()}
    ((_, weight),) = read_quantized([*named], named.get, config, None, device)
    return (
        weight.read()
        .map_rows(lambda one: one.index_select(0, torch.arange(16, device=device)))
        .dequantize(torch.float32)
    )


GPTQ = {"qweight": words(8, 16), "qzeros": words(2, 2), "scales": torch.rand(2, 16).half()}
PACKED = {
    "weight_packed": words(16, 8),
    "weight_shape": torch.tensor([16, 64]),
    "weight_zero_point": words(2, 2),
}
NVFP4 = {"weight": words(16, 8).view(torch.uint8), "weight_scale": torch.rand(16, 4).to(FP8)}
CASES = {
    "awq": (INT4, GPTQ | {"qweight": words(64, 2)}),
    "gptq": (INT4, GPTQ | {"g_idx": torch.randperm(64).int() // 32}),
    "compressed-tensors": (INT4, PACKED | {"weight_scale": torch.rand(16, 2)}),
    "fp8": (
        Scheme("fp8", 32, 8),
        {"weight": torch.randn(16, 64).to(FP8), "weight_scale_inv": torch.rand(2, 2)},
    ),
    "modelopt": (Scheme("fp4", 16), NVFP4 | {"weight_scale_2": torch.rand(())}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("method", CASES)
def test_a_gpu_unpacks_as_the_cpu_does(method):
    config, tensors = Quantization(method, CASES[method][:1]), CASES[method][1]
    torch.testing.assert_close(values(config, tensors).cpu(), values(config, tensors, torch.device("cpu")))


@pytest.mark.parametrize("method", CASES)
def test_each_row_has_values_of_its_own(method):
    assert len(values(Quantization(method, CASES[method][:1]), CASES[method][1]).unique(dim=0)) == 16


@pytest.mark.parametrize("outside", [-9, 8])
def test_a_zero_point_outside_the_codes_range_is_refused(outside):
    config = Quantization("compressed-tensors", (INT4,))
    zeros = torch.arange(-8, 8, dtype=torch.int8)[:, None].repeat(1, 2)
    tensors = CASES["compressed-tensors"][1] | {"weight_zero_point": zeros}
    assert values(config, tensors).shape == (16, 64)
    zeros[3, 1] = outside
    with pytest.raises(LoadError, match=r"weight_zero_point.* does not fit in 4 bits"):
        values(config, tensors)


def test_gptqmodel_borrows_where_a_zero_point_is_0():
    stored = GPTQ | {"qzeros": torch.full((2, 2), 0x18888808 - 0x11111111, dtype=torch.int32)}
    plain = GPTQ | {"qzeros": torch.full((2, 2), 0x18888808, dtype=torch.int32)}
    expected = values(Quantization("gptq", (INT4,)), plain)
    assert torch.equal(values(Quantization("gptq", (INT4,), (), 1, True), stored), expected)
