"""Top-k and top-p by a search for each row's cut-off, with no sort."""

import triton
import triton.language as tl
from torch import Tensor

_TILE = 4096
_PIVOTS = tl.constexpr(8)
_INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def _load_depths(row: tl.tensor, columns: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Logits are at most 0, and the bits of their magnitudes order them as integers."""
    logits = tl.load(row + columns, mask=columns < size, other=float("-inf"))
    return logits, logits.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _least_depth(
    row: tl.tensor,
    size: tl.tensor,
    high: tl.tensor,
    target: tl.tensor,
    BY_MASS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The least depth, up to `high`, that takes in `target` tokens, or that share of their probability."""
    low = high * 0 - 1
    is_first_pass = high >= 0
    while high - low > 1:
        stride = tl.cdiv((high - low).to(tl.int64), _PIVOTS)
        pivots = tl.minimum(low + stride * (tl.arange(0, _PIVOTS) + 1), high).to(tl.int32)
        sums = tl.zeros([_PIVOTS, TILE], tl.float32)
        for first in range(0, size, TILE):
            logits, depths = _load_depths(row, first + tl.arange(0, TILE), size)
            weights = tl.exp(logits) if BY_MASS else tl.full([TILE], 1.0, tl.float32)
            sums += tl.where(depths[None, :] <= pivots[:, None], weights[None, :], 0.0)
        totals = tl.sum(sums, axis=1)
        if BY_MASS:  # the first pass's last pivot takes in every token that is left
            target = tl.where(is_first_pass, target * tl.max(totals, axis=0), target)
            is_first_pass = high < 0
        high = tl.min(tl.where(totals >= target, pivots, high), axis=0)
        low = tl.max(tl.where(pivots < high, pivots, low), axis=0)
    return high


@triton.jit
def truncate_kernel(
    logits: tl.tensor, top_k: tl.tensor, top_p: tl.tensor, size: tl.tensor, TILE: tl.constexpr
) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * size
    count, share = tl.load(top_k + tl.program_id(0)), tl.load(top_p + tl.program_id(0))
    cut = count * 0 + _INFINITY_BITS
    if count < size:
        cut = _least_depth(row, size, cut, count.to(tl.float32), False, TILE)
    if share < 1:
        cut = _least_depth(row, size, cut, share, True, TILE)
    for first in range(0, size, TILE):
        columns = first + tl.arange(0, TILE)
        _, depths = _load_depths(row, columns, size)
        tl.store(row + columns, float("-inf"), mask=(columns < size) & (depths > cut))


def truncate(logits: Tensor, top_k: Tensor, top_p: Tensor) -> None:
    truncate_kernel[(logits.shape[0],)](logits, top_k, top_p, logits.shape[1], TILE=_TILE, num_warps=16)
