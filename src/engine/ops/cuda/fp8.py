"""FP8 (E4M3) in kernels, on any GPU. Before sm_89, Triton has no such type, and it is handled as bytes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.cuda import tiling
from despina.engine.ops.quantized_weight import FP8


def has_fp8(device: torch.device) -> bool:
    return tiling.gpu_of(device).capability >= 89


def readable(tensor: Tensor) -> Tensor:
    """Return `tensor` as `widen` takes it on its device."""
    return tensor.view(torch.uint8) if tensor.dtype == FP8 and not has_fp8(tensor.device) else tensor


@triton.jit
def widen(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert `stored` to `dtype`. Unsigned bytes are FP8."""
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.uint16)
        stored = (((bits & 128) << 8) | ((bits & 127) << 7)).to(tl.float16, bitcast=True) * 256
    return stored.to(dtype)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert `x` to `dtype`. Unsigned bytes are FP8: rounded to the nearest, and saturated at 448."""
    if dtype == tl.uint8:
        size = tl.minimum(tl.abs(x.to(tl.float32)), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        small = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # there, float32's steps are 2^-9
        x = tl.where(size < 0.015625, small, normal) | tl.where(x < 0, 128, 0)
    return x.to(dtype)
