"""FP8 (E4M3) in kernels, on any GPU. Before sm_89, Triton has no such type, and it is handled as bytes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.cuda import tiling
from despina.engine.ops.quantized_weight import FP8


def has_fp8(device: torch.device) -> bool:
    """Tell whether Triton has a type for FP8 on this GPU."""
    return tiling.gpu_of(device).capability >= 89


def readable(tensor: Tensor) -> Tensor:
    """Return `tensor` as `widen` takes it on its device."""
    if tensor.dtype == FP8 and not has_fp8(tensor.device):
        return tensor.view(torch.uint8)
    return tensor


@triton.jit
def widen(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert `stored` to `dtype`. Unsigned bytes are FP8."""
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.uint16)
        sign = (bits & 128) << 8
        magnitude = (bits & 127) << 7
        # float16's exponent has a bias that is larger by 8.
        stored = (sign | magnitude).to(tl.float16, bitcast=True) * 256
    return stored.to(dtype)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert `x` to `dtype`. Unsigned bytes are FP8: rounded to the nearest, and saturated at 448."""
    if dtype == tl.uint8:
        size = tl.abs(x.to(tl.float32))
        size = tl.minimum(size, 448.0)
        bits = size.to(tl.int32, bitcast=True)
        # Drop 20 bits of the mantissa, with ties to even, and change the exponent's bias from 127 to 7.
        rounded = bits + 0x7FFFF
        rounded += (bits >> 20) & 1
        normal = (rounded >> 20) - (120 << 3)
        # Near 2^14, float32's steps are 2^-9, as are those of FP8's subnormal numbers.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
        magnitude = tl.where(size < 0.015625, subnormal, normal)
        sign = tl.where(x < 0, 128, 0)
        x = magnitude | sign
    return x.to(dtype)
