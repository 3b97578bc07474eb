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
    expert = first_expert + tl.program_id(0)
    start = 0
    for first in range(0, num_pairs, TILE):
        pairs = first + tl.arange(0, TILE)
        others = tl.load(ids + pairs, pairs < num_pairs, -1)
        start += tl.sum(((others >= first_expert) & (others < expert)).to(tl.int32))
    end = start
    for first in range(0, num_pairs, TILE):
        pairs = first + tl.arange(0, TILE)
        is_own = tl.load(ids + pairs, pairs < num_pairs, -1) == expert
        tl.store(order + end + tl.cumsum(is_own.to(tl.int32)) - 1, pairs, is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(spans + 2 * tl.program_id(0), start)
    tl.store(spans + 2 * tl.program_id(0) + 1, end - start)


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
    token = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        expert = tl.load(ids + pair) - first_expert
        is_held = (dims < size) & (expert >= 0) & (expert < num_experts)
        total += tl.load(scores + pair) * tl.load(parts + pair * size + dims, is_held, 0.0)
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
    weighted_sum_kernel[(num_tokens, triton.cdiv(size, _SUM_TILE))](
        output, parts, ids, scores, first_expert, up.count_held, size, top_k, _SUM_TILE
    )
    return output
