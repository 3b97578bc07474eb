"""The norm after a block, the residual sum and the norms before the next block, in one pass."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.interface import Sandwich


@triton.jit
def _load_row(row: tl.tensor, dims: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(row + dims, mask=dims < SIZE, other=0.0).to(tl.float32)


@triton.jit
def _unit(x: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Divide `x` by its root mean square."""
    return x * tl.rsqrt(tl.sum(x * x) / SIZE + eps)


@triton.jit
def _store_weighted(
    row: tl.tensor, x: tl.tensor, weight: tl.tensor, dims: tl.tensor, SIZE: tl.constexpr
) -> None:
    weighted = x * _load_row(weight, dims, SIZE)
    tl.store(row + dims, weighted.to(row.dtype.element_ty), mask=dims < SIZE)


@triton.jit
def sandwich_kernel(
    total: tl.tensor,
    residual: tl.tensor,
    after: tl.tensor,
    scale: tl.tensor,  # or None
    # Each of these four is a tuple of tensors.
    outputs: tl.tensor,
    branches: tl.tensor,
    normed: tl.tensor,
    before: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    SIZE_PAD: tl.constexpr,
) -> None:
    """Take one token. Its norms in `before` differ only in their weights, and so share one sum."""
    start = tl.program_id(0).to(tl.int64) * SIZE
    dims = tl.arange(0, SIZE_PAD)
    x = _load_row(outputs[0] + start, dims, SIZE)
    if len(branches) > 0:
        second = _load_row(outputs[1] + start, dims, SIZE)
        x = _unit(x, eps, SIZE) * _load_row(branches[0], dims, SIZE)
        x += _unit(second, eps, SIZE) * _load_row(branches[1], dims, SIZE)
    x = _unit(x, eps, SIZE) * _load_row(after, dims, SIZE)
    x += _load_row(residual + start, dims, SIZE)
    if scale is not None:
        x *= tl.load(scale).to(tl.float32)
    rounded = x.to(total.dtype.element_ty)
    tl.store(total + start + dims, rounded, mask=dims < SIZE)

    unit = _unit(rounded.to(tl.float32), eps, SIZE)
    for index in tl.static_range(len(before)):
        _store_weighted(normed[index] + start, unit, before[index], dims, SIZE)


def sandwich_norm(
    outputs: Sequence[Tensor], residual: Tensor, sandwich: Sandwich
) -> tuple[list[Tensor], Tensor]:
    """Launch a program for each token, with a warp for each 512 of its values."""
    num_tokens, size = residual.shape
    size_pad = triton.next_power_of_2(size)
    total = residual.new_empty(residual.shape)
    normed = [residual.new_empty(residual.shape) for _ in sandwich.before]
    sandwich_kernel[(num_tokens,)](
        total,
        residual,
        sandwich.after,
        sandwich.scale,
        tuple(outputs),
        sandwich.branches,
        tuple(normed),
        sandwich.before,
        sandwich.eps,
        SIZE=size,
        SIZE_PAD=size_pad,
        num_warps=min(16, max(1, size_pad // 512)),
    )
    return normed, total
