"""The router of a mixture of experts: scores, grouped top-k and renormalisation in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.interface import Router


@triton.jit
def _first_largest(values: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """Return the lowest of `indices` at which `values` is largest. For NaN, that is past every expert."""
    return tl.min(tl.where(values == tl.max(values), indices, 1 << 20))


@triton.jit
def route_kernel(
    ids: tl.tensor,
    chosen: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,  # or None
    scale: tl.tensor,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALISES: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    PADDED_K: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, PADDED_GROUPS), tl.arange(0, PADDED_SIZE)[None, :]
    experts = groups[:, None] * GROUP_SIZE + members
    is_expert = (groups[:, None] < GROUPS) & (members < GROUP_SIZE)
    scores = tl.load(logits + token * GROUPS * GROUP_SIZE + experts, is_expert, float("-inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    merits = scores
    if bias is not None:
        merits += tl.load(bias + experts, is_expert, 0.0)
    merits = tl.where(is_expert, merits, float("-inf"))
    if GROUPS > 1:
        first, place = tl.max(merits, axis=1, return_indices=True)
        totals = first + tl.max(tl.where(members == place[:, None], float("-inf"), merits), axis=1)
        is_kept = groups < 0
        for _ in tl.static_range(TOP_GROUPS):
            is_kept |= groups == _first_largest(tl.where(is_kept, float("-inf"), totals), groups)
        merits = tl.where(is_kept[:, None], merits, float("-inf"))
    ranks = tl.arange(0, PADDED_K)
    best_ids, best_scores = tl.zeros([PADDED_K], tl.int32), tl.zeros([PADDED_K], tl.float32)
    for rank in tl.static_range(TOP_K):
        best = _first_largest(merits, experts)
        best_ids = tl.where(ranks == rank, best, best_ids)
        best_scores = tl.where(ranks == rank, tl.sum(tl.where(experts == best, scores, 0.0)), best_scores)
        merits = tl.where(experts == best, float("-inf"), merits)
    if RENORMALISES:
        best_scores /= tl.sum(best_scores) + 1e-20
    tl.store(ids + token * TOP_K + ranks, best_ids, ranks < TOP_K)
    tl.store(chosen + token * TOP_K + ranks, best_scores * scale, ranks < TOP_K)


def route(logits: Tensor, bias: Tensor | None, router: Router) -> tuple[Tensor, Tensor]:
    ids, scores = (
        logits.new_empty((len(logits), router.top_k), dtype=one) for one in (torch.int32, torch.float32)
    )
    sizes = (router.num_groups, router.num_experts // router.num_groups)
    route_kernel[(len(logits),)](
        *(ids, scores, logits, bias, float(router.scale), *sizes, router.top_groups, router.top_k),
        *(router.is_sigmoid, router.renormalises, *map(triton.next_power_of_2, (*sizes, router.top_k))),
        num_warps=1,  # so that its many reductions need no shared memory
    )
    return ids, scores
