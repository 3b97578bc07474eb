"""A fused mixture of experts: sort (token, expert) pairs by expert, run two grouped products, and sum.

Every grid follows from the number of tokens alone, so a CUDA graph can capture it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.cuda.matmul import Groups, matmul
from despina.engine.ops.interface import ExpertWeights, Gate

_PAIRS_AT_ONCE = 2048
_SUM_TILE = 1024


@triton.jit(do_not_specialize=["num_pairs", "first_expert"])
def group_kernel(
    order: tl.tensor,  # [pairs]: the pairs, sorted by expert
    spans: tl.tensor,  # [experts, 2]: where each expert's pairs start in `order`, and how many they are
    ids: tl.tensor,
    num_pairs: tl.tensor,
    first_expert: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """List one expert's pairs in `order`, after those of the earlier experts that this rank holds."""
    index = tl.program_id(0)
    expert = first_expert + index
    start = 0
    for first in range(0, num_pairs, TILE):
        pairs = first + tl.arange(0, TILE)
        others = tl.load(ids + pairs, pairs < num_pairs, -1)
        is_earlier = (others >= first_expert) & (others < expert)
        start += tl.sum(is_earlier.to(tl.int32))

    end = start
    for first in range(0, num_pairs, TILE):
        pairs = first + tl.arange(0, TILE)
        is_own = tl.load(ids + pairs, pairs < num_pairs, -1) == expert
        next_free = order + end
        counts = is_own.to(tl.int32)
        tl.store(next_free + tl.cumsum(counts) - 1, pairs, is_own)
        end += tl.sum(counts)
    span = spans + 2 * index
    tl.store(span, start)
    tl.store(span + 1, end - start)


@triton.jit(do_not_specialize=["first_expert", "num_experts"])
def weighted_sum_kernel(
    output: tl.tensor,
    parts: tl.tensor,  # [pairs, size]; the rows of absent experts were never written
    ids: tl.tensor,
    scores: tl.tensor,
    first_expert: tl.tensor,
    num_experts: tl.tensor,
    size: tl.tensor,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Sum one tile of a token's parts, each weighted by its expert's score."""
    token = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        expert = tl.load(ids + pair) - first_expert
        is_held = (dims < size) & (expert >= 0) & (expert < num_experts)
        score = tl.load(scores + pair)
        part = tl.load(parts + pair * size + dims, is_held, 0.0)
        total += score * part
    tl.store(output + token * size + dims, total, dims < size)


def _group_pairs(ids: Tensor, first_expert: int, count_held: int) -> Groups:
    """Sort the pairs by expert, unless so few of them share one that sorting does not pay."""
    num_pairs = ids.numel()
    if len(ids) == 1 or 4 * num_pairs <= count_held:
        return Groups(ids, first_expert=first_expert, count_held=count_held)
    order = ids.new_empty(num_pairs)
    spans = ids.new_empty((count_held, 2))
    group_kernel[(count_held,)](order, spans, ids, num_pairs, first_expert, _PAIRS_AT_ONCE)
    return Groups(ids, order, spans, first_expert, count_held)


def experts(
    x: Tensor,
    ids: Tensor,
    scores: Tensor,
    up: ExpertWeights,
    down: ExpertWeights,
    gate: Gate,
    first_expert: int,
) -> Tensor:
    """Run the experts, whose weights have been through `pack_experts`."""
    num_tokens, top_k = ids.shape
    size = x.shape[1]
    groups = _group_pairs(ids, first_expert, up.count_held)
    hidden = matmul(x, up.weight, up.bias, groups, gate)
    parts = matmul(hidden, down.weight, down.bias, groups)
    output = torch.empty_like(x)
    grid = (num_tokens, triton.cdiv(size, _SUM_TILE))
    weighted_sum_kernel[grid](
        output, parts, ids, scores, first_expert, up.count_held, size, TOP_K=top_k, TILE=_SUM_TILE
    )
    return output
