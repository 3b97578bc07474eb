"""Stand-ins for torch's FP8 products on CUDA, most of which have no CPU kernel.

Each first gives the call to torch's own checks of shapes and layouts, on meta tensors. Then it applies the
further rules of torch's CUDA code and of cuBLAS, and multiplies in float32. It knows only the scales that
the engine uses, and is no kinder than a GPU: rows that a GPU would not write are poisoned.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import ScalingType

from despina.engine.ops.cuda import tiling
from tests.support.emulated_gpu.kernel import GpuFault

_BLOCK = 128
_BY_ROW = ([ScalingType.RowWise.value], [ScalingType.RowWise.value])
_BY_BLOCK = ([ScalingType.BlockWise1x128.value], [ScalingType.BlockWise128x128.value])


def _require(is_met: object, rule: str) -> None:
    if not is_met:
        raise GpuFault(f"torch's FP8 product needs {rule}")


def _on_meta(value):
    if isinstance(value, list | tuple):
        return [_on_meta(item) for item in value]
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return value


def _capability() -> int:
    return tiling.gpu_of(torch.device("cuda", 0)).capability


def _require_aligned(*tensors: Tensor | None) -> None:
    addresses = [tensor.data_ptr() for tensor in tensors if tensor is not None]
    _require(all(address % 16 == 0 for address in addresses), "addresses that are multiples of 16")


def _require_column_major(scales: Tensor, shape: tuple[int, int]) -> None:
    _require(scales.dtype == torch.float32 and scales.shape == shape, f"float32 scales of the shape {shape}")
    strides = [(1, shape[0]), (1, 1)] if shape[1] == 1 else [(1, shape[0])]
    _require(scales.stride() in strides, "column-major scales")


def _check_block_scales(a: Tensor, b: Tensor, scales_a: Tensor, scales_b: Tensor, is_fast: bool) -> Tensor:
    """Check scales for 1 x 128 inputs and 128 x 128 weights. Return the weights' without their padding."""
    num_blocks = -(-a.shape[1] // _BLOCK)
    _require(_capability() == 90, "sm_90 for scales by block")
    _require(not is_fast, "full accumulation for scales by block")
    _require(len(a) % 8 == 0, "a multiple of 8 rows for scales by block")
    _require_column_major(scales_a, (len(a), num_blocks))
    _require_column_major(scales_b, (num_blocks + -num_blocks % 4, -(-b.shape[1] // _BLOCK)))
    return scales_b[:num_blocks]


def _spread(scales: Tensor, dims: list[int], like: Tensor) -> Tensor:
    """Repeat each scale for its block along these `dims`."""
    for dim in dims:
        scales = scales.repeat_interleave(_BLOCK, dim).narrow(dim, 0, like.shape[dim])
    return scales


def scaled_mm(*arguments) -> Tensor:
    """Stand in for `torch._scaled_mm_v2`, as `torch.nn.functional.scaled_mm` calls it."""
    torch._scaled_mm_v2(*_on_meta(arguments))
    a, b, (scales_a,), recipe_a, _, (scales_b,), recipe_b, _, bias, dtype, _, is_fast = arguments
    _require(_capability() >= 89, "sm_89 or later")
    _require((recipe_a, recipe_b) in (_BY_ROW, _BY_BLOCK), "scales by row or by block, in this stand-in")
    _require(dtype in (torch.bfloat16, torch.float16), "a result of 16 bits")
    _require(bias is None or (bias.dtype == dtype and bias.shape == b.shape[1:]), "a bias like the result")
    _require_aligned(a, b, scales_a, scales_b, bias)
    is_by_block = (recipe_a, recipe_b) == _BY_BLOCK
    if is_by_block:
        scales_b = _check_block_scales(a, b, scales_a, scales_b, is_fast)
    else:
        _require(scales_a.shape == (len(a), 1), "one scale for each row of the inputs")
        _require(scales_b.shape == (1, b.shape[1]), "one scale for each column of the weights")
    # In recent versions, only the older op's meta function checks the layouts.
    torch._scaled_mm(*_on_meta([a, b, scales_a, scales_b]), out_dtype=dtype)
    if is_by_block:
        scales_a = _spread(scales_a, [1], a)
        scales_b = _spread(scales_b, [0, 1], b)
    product = (a.float() * scales_a) @ (b.float() * scales_b)
    return (product if bias is None else product + bias).to(dtype)


def scaled_grouped_mm(*arguments) -> Tensor:
    """Stand in for `torch._scaled_grouped_mm_v2`, as `torch.nn.functional.scaled_grouped_mm` calls it."""
    a, b, (scales_a,), recipe_a, _, (scales_b,), recipe_b, _, ends, bias, dtype, _, _ = arguments
    torch._scaled_grouped_mm(*_on_meta([a, b, scales_a, scales_b, ends, bias]), out_dtype=dtype)
    _require(_capability() == 90, "sm_90 for groups")
    _require((recipe_a, recipe_b) == _BY_ROW, "scales by row for groups")
    _require((a.dim(), b.dim()) == (2, 3), "a matrix of weights for each group, in this stand-in")
    _require(b.shape[1] % 16 == 0 and b.shape[2] % 16 == 0, "sides that are multiples of 16")
    _require(len(b) < 1024, "fewer than 1,024 groups")
    _require_aligned(a, b, scales_b)
    output = torch.full((len(a), b.shape[2]), torch.nan, dtype=dtype)
    for group, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        _require(start <= end <= len(a), "groups that end in order, within the inputs")
        rows = a[start:end].float() * scales_a[start:end, None]
        output[start:end] = rows @ b[group].float() * scales_b[group]
    return output


STAND_INS = {"_scaled_mm_v2": scaled_mm, "_scaled_grouped_mm_v2": scaled_grouped_mm}
