"""A fused mixture of experts: sort (token, expert) pairs by expert, run two grouped products, and sum.

Every grid follows from the number of tokens alone, so a CUDA graph can capture it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.cuda.matmul import Groups, matmul
from despina.engine.ops.interface import ExpertWeights, Gate

_PAIRS_AT_ONCE, _SUM_TILE = 2048, 1024


@triton.jit(do_not_specialize=["num_pairs", "first_expert"])
def group_kernel(
    order: tl.tensor,  # [pairs]: the pairs, sorted by expert
    spans: tl.tensor,  # [experts, 2]: where each expert's pairs start in `order`, and how many they are
    ids: tl.tensor,
    num_pairs: tl.tensor,
    first_expert: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    expert, start = first_expert + tl.program_id(0), 0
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
    token, dims = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        expert = tl.load(ids + pair) - first_expert
        is_held = (dims < size) & (expert >= 0) & (expert < num_experts)
        total += tl.load(scores + pair) * tl.load(parts + pair * size + dims, is_held, 0.0)
    tl.store(output + token * size + dims, total, dims < size)


def experts(
    x: Tensor,
    ids: Tensor,
    scores: Tensor,
    up: ExpertWeights,
    down: ExpertWeights,
    gate: Gate,
    first_expert: int,
) -> Tensor:
    (num_tokens, top_k), num_pairs, count = ids.shape, ids.numel(), up.count_held
    order = spans = None
    if num_tokens > 1 and 4 * num_pairs > count:  # else few pairs share an expert, and sorting does not pay
        order, spans = ids.new_empty(num_pairs), ids.new_empty((count, 2))
        group_kernel[(count,)](order, spans, ids, num_pairs, first_expert, _PAIRS_AT_ONCE)
    groups, output = Groups(ids, order, spans, first_expert, count), torch.empty_like(x)
    parts = matmul(matmul(x, up.weight, up.bias, groups, gate), down.weight, down.bias, groups)
    weighted_sum_kernel[(num_tokens, triton.cdiv(x.shape[1], _SUM_TILE))](
        output, parts, ids, scores, first_expert, count, x.shape[1], top_k, _SUM_TILE
    )
    return output
