"""The residual sum and the norm in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.interface import NormStyle


@triton.jit
def norm_kernel(
    normed: tl.tensor,
    summed: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    x_stride: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    HEADS: tl.constexpr,
    HEADS_PAD: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_PAD: tl.constexpr,
    CENTRED: tl.constexpr,
) -> None:
    """Add the residual and normalise. A program takes one token: a single vector, or one for each head."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, HEADS_PAD)[:, None]
    dims = tl.arange(0, SIZE_PAD)[None, :]
    is_cell = (heads < HEADS) & (dims < SIZE)
    cells = heads * SIZE + dims
    packed = token * HEADS * SIZE + cells
    x += token * x_stride
    value = tl.load(x + cells, mask=is_cell, other=0.0)
    if residual is not None:
        addend = tl.load(residual + packed, mask=is_cell, other=0.0)
        total = value.to(tl.float32) + addend.to(tl.float32)
        value = total.to(value.dtype)
        tl.store(summed + packed, value, mask=is_cell)

    wide = value.to(tl.float32)
    if CENTRED:
        mean = tl.sum(wide, axis=1)[:, None] / SIZE
        wide = tl.where(is_cell, wide - mean, 0.0)
    mean_square = tl.sum(wide * wide, axis=1)[:, None] / SIZE
    wide *= tl.rsqrt(mean_square + eps)
    scale = tl.load(weight + dims, mask=dims < SIZE)
    wide *= scale.to(tl.float32) + weight_offset
    if bias is not None:
        shift = tl.load(bias + dims, mask=dims < SIZE)
        wide += shift.to(tl.float32)
    tl.store(normed + packed, wide.to(value.dtype), mask=is_cell)


def norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, style: NormStyle
) -> tuple[Tensor, Tensor]:
    """Launch a program for each token, with a warp for each 512 of its values."""
    num_tokens = x.shape[0]
    num_heads = x.shape[1] if x.dim() == 3 else 1
    size = x.shape[-1]
    heads_pad = triton.next_power_of_2(num_heads)
    size_pad = triton.next_power_of_2(size)
    wanted_warps = heads_pad * size_pad // 512
    normed = x.new_empty(x.shape)
    summed = x if residual is None else x.new_empty(x.shape)
    norm_kernel[(num_tokens,)](
        normed,
        summed,
        x,
        residual,
        weight,
        bias,
        x.stride(0),
        style.eps,
        style.weight_offset,
        HEADS=num_heads,
        HEADS_PAD=heads_pad,
        SIZE=size,
        SIZE_PAD=size_pad,
        CENTRED=style.centred,
        num_warps=min(16, max(1, wanted_warps)),
    )
    return normed, summed
