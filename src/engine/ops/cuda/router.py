"""The router of a mixture of experts: scores, grouped top-k and renormalisation in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.interface import Router


@triton.jit
def _first_largest(values: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """Return the lowest of `indices` at which `values` is largest. For NaN, that is past every expert."""
    is_largest = values == tl.max(values)
    return tl.min(tl.where(is_largest, indices, 1 << 20))


@triton.jit
def route_kernel(
    ids: tl.tensor,
    chosen: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,  # or None
    expert_scales: tl.tensor,  # or None
    scale: tl.tensor,
    WIDTH: tl.constexpr,  # of a row of logits
    SHARED: tl.constexpr,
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
    """Choose one token's experts by their merits, which are their scores plus the `bias`."""
    token = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, PADDED_GROUPS)
    members = tl.arange(0, PADDED_SIZE)[None, :]
    experts = groups[:, None] * GROUP_SIZE + members
    is_expert = (groups[:, None] < GROUPS) & (members < GROUP_SIZE)
    logits += token * WIDTH
    scores = tl.load(logits + experts, is_expert, float("-inf"))
    scores = scores.to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    merits = scores
    if bias is not None:
        merits += tl.load(bias + experts, is_expert, 0.0)
    merits = tl.where(is_expert, merits, float("-inf"))

    # Keep only the groups whose two best experts have most merit.
    if GROUPS > 1:
        first, place = tl.max(merits, axis=1, return_indices=True)
        is_first = members == place[:, None]
        others = tl.where(is_first, float("-inf"), merits)
        totals = first + tl.max(others, axis=1)
        is_kept = groups < 0  # none yet
        for _ in tl.static_range(TOP_GROUPS):
            totals_left = tl.where(is_kept, float("-inf"), totals)
            is_kept |= groups == _first_largest(totals_left, groups)
        merits = tl.where(is_kept[:, None], merits, float("-inf"))

    # Take the best expert that is left, TOP_K times.
    ranks = tl.arange(0, PADDED_K)
    best_ids = tl.zeros([PADDED_K], tl.int32)
    best_scores = tl.zeros([PADDED_K], tl.float32)
    for rank in tl.static_range(TOP_K):
        best = _first_largest(merits, experts)
        is_rank = ranks == rank
        best_ids = tl.where(is_rank, best, best_ids)
        is_best = experts == best
        score = tl.sum(tl.where(is_best, scores, 0.0))
        best_scores = tl.where(is_rank, score, best_scores)
        merits = tl.where(is_best, float("-inf"), merits)
    if RENORMALISES:
        best_scores /= tl.sum(best_scores) + 1e-20
    if expert_scales is not None:
        best_scores *= tl.load(expert_scales + best_ids, best_ids < GROUPS * GROUP_SIZE, 0.0)
    first_pair = token * (TOP_K + 1 if SHARED else TOP_K)
    tl.store(ids + first_pair + ranks, best_ids, ranks < TOP_K)
    tl.store(chosen + first_pair + ranks, best_scores * scale, ranks < TOP_K)
    if SHARED:
        shared_logit = tl.load(logits + GROUPS * GROUP_SIZE).to(tl.float32)
        tl.store(ids + first_pair + TOP_K, GROUPS * GROUP_SIZE)
        tl.store(chosen + first_pair + TOP_K, tl.sigmoid(shared_logit))


def route(
    logits: Tensor, bias: Tensor | None, router: Router, expert_scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return each token's experts and their scores."""
    num_tokens = len(logits)
    shape = (num_tokens, router.num_chosen)
    ids = logits.new_empty(shape, dtype=torch.int32)
    scores = logits.new_empty(shape, dtype=torch.float32)
    group_size = router.num_experts // router.num_groups
    route_kernel[(num_tokens,)](
        ids,
        scores,
        logits,
        bias,
        expert_scales,
        float(router.scale),
        WIDTH=logits.shape[1],
        SHARED=router.has_shared,
        GROUPS=router.num_groups,
        GROUP_SIZE=group_size,
        TOP_GROUPS=router.top_groups,
        TOP_K=router.top_k,
        SIGMOID=router.is_sigmoid,
        RENORMALISES=router.renormalises,
        PADDED_GROUPS=triton.next_power_of_2(router.num_groups),
        PADDED_SIZE=triton.next_power_of_2(group_size),
        PADDED_K=triton.next_power_of_2(router.top_k),
        num_warps=1,  # so that its many reductions need no shared memory
    )
    return ids, scores
