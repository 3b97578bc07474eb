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
    heads, dims = tl.arange(0, HEADS_PAD)[:, None], tl.arange(0, SIZE_PAD)[None, :]
    is_cell = (heads < HEADS) & (dims < SIZE)
    cells = heads * SIZE + dims
    packed = token * HEADS * SIZE + cells
    value = tl.load(x + token * x_stride + cells, mask=is_cell, other=0.0)
    if residual is not None:
        addend = tl.load(residual + packed, mask=is_cell, other=0.0)
        value = (value.to(tl.float32) + addend.to(tl.float32)).to(value.dtype)
        tl.store(summed + packed, value, mask=is_cell)
    wide = value.to(tl.float32)
    if CENTRED:
        wide = tl.where(is_cell, wide - tl.sum(wide, axis=1)[:, None] / SIZE, 0.0)
    wide *= tl.rsqrt(tl.sum(wide * wide, axis=1)[:, None] / SIZE + eps)
    wide *= tl.load(weight + dims, mask=dims < SIZE).to(tl.float32) + weight_offset
    if bias is not None:
        wide += tl.load(bias + dims, mask=dims < SIZE).to(tl.float32)
    tl.store(normed + packed, wide.to(value.dtype), mask=is_cell)


def norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, style: NormStyle
) -> tuple[Tensor, Tensor]:
    num_heads, size = x.shape[1] if x.dim() == 3 else 1, x.shape[-1]
    heads_pad, size_pad = triton.next_power_of_2(num_heads), triton.next_power_of_2(size)
    normed = x.new_empty(x.shape)
    summed = x if residual is None else x.new_empty(x.shape)
    norm_kernel[(x.shape[0],)](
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
        num_warps=min(16, max(1, heads_pad * size_pad // 512)),
    )
    return normed, summed
