"""The ops in plain PyTorch, on any device. They define what the others must compute."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops.gates import gated_norm, sigmoid_gate
from despina.engine.ops.indexed import attend_chosen, choose_keys, store_index_keys
from despina.engine.ops.interface import (
    NO_NORMS,
    Activation,
    AttentionBatch,
    ExpertWeights,
    Gate,
    HeadNorms,
    NormStyle,
    Ops,
    PagedKV,
    PartialAttention,
    Product,
    RelativeBias,
    Router,
    Sandwich,
)
from despina.engine.ops.quantized_weight import FP8, QuantizedWeight, to_fp8
from despina.engine.ops.recurrent import convolve, delta_rule, scan
from despina.engine.ops.sampling import sample

# Bounds the score matrix of a long prompt.
_MAX_SCORES = 1 << 25

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


def norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, style: NormStyle
) -> tuple[Tensor, Tensor]:
    """Add the residual in the model's dtype, and normalise the sum in float32."""
    if residual is not None:
        x = x + residual
    scale = weight.float()
    if style.weight_offset:
        scale = scale + style.weight_offset
    normalise = F.layer_norm if style.centred else F.rms_norm
    size = x.shape[-1]
    normed = normalise(x.float(), (size,), scale, eps=style.eps)
    if bias is not None:
        normed = normed + bias
    return normed.to(x.dtype), x


def _rms_norm(x: Tensor, weight: Tensor | None, style: NormStyle) -> Tensor:
    """Return `x` in float32, and normalised if there is a `weight`."""
    if weight is None:
        return x.float()
    normed, _ = norm(x.float(), None, weight, None, style)
    return normed


def sandwich_norm(
    outputs: Sequence[Tensor], residual: Tensor, sandwich: Sandwich
) -> tuple[list[Tensor], Tensor]:
    """Compute in float32, but for the new residual, which is rounded before its norms read it."""
    style = NormStyle(sandwich.eps)
    x = outputs[0]
    if sandwich.branches:
        first, second = map(partial(_rms_norm, style=style), outputs, sandwich.branches)
        x = first + second
    total = residual + _rms_norm(x, sandwich.after, style)
    if sandwich.scale is not None:
        total = total * sandwich.scale
    total = total.to(residual.dtype)
    normed = [_rms_norm(total, weight, style).to(total.dtype) for weight in sandwich.before]
    return normed, total


def activate(x: Tensor, activation: Activation, gated: bool, rest: Tensor | None = None) -> Tensor:
    """Apply `activation`. If `gated`, apply it to the first half of each row, and multiply by the second."""
    if not gated:
        return _ACTIVATIONS[activation](x)
    if rest is None:
        x, rest = x.chunk(2, dim=-1)
    return _ACTIVATIONS[activation](x) * rest


def rotate(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Apply RoPE to `x` [tokens, heads, head_size]. Dimension i is paired with dimension i + `half`."""
    half = cos_sin.shape[-1] // 2
    cos = cos_sin[:, None, :half]
    sin = cos_sin[:, None, half:]
    first = x[..., :half]
    second = x[..., half : 2 * half]
    rest = x[..., 2 * half :]
    new_first = first * cos - second * sin
    new_second = second * cos + first * sin
    rotated = torch.cat([new_first, new_second, rest], dim=-1)
    return rotated.to(x.dtype)


def store(keys: Tensor, values: Tensor, slots: Tensor, cache: PagedKV) -> None:
    """Write `keys` and `values` to these `slots` of the pool, in its dtype."""
    for pool, rows in zip(cache, (keys, values), strict=True):
        stored = to_fp8(rows) if pool.dtype == FP8 else rows.to(pool.dtype)
        pool.flatten(0, 1)[slots] = stored


def rotate_and_store(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cos_sin: Tensor,
    slots: Tensor,
    cache: PagedKV,
    norms: HeadNorms = NO_NORMS,
    kv_scales: tuple[float, float] = (1.0, 1.0),
) -> Tensor:
    """Store the rotated keys and the values, and return the rotated queries. Only the results are rounded."""
    key_scale, value_scale = kv_scales
    if keys.shape[1]:
        keys = _rms_norm(keys, norms.key, norms.style)
        values = _rms_norm(values, norms.value, norms.style)
        store(rotate(keys, cos_sin) / key_scale, values / value_scale, slots, cache)
    normed = _rms_norm(queries, norms.query, norms.style)
    return rotate(normed, cos_sin).to(queries.dtype)


def slots_of(batch: AttentionBatch, table_starts: Tensor, key_indices: Tensor, block_size: int) -> Tensor:
    """Return the KV slots of `key_indices`, from the block tables that begin at `table_starts`."""
    blocks = batch.block_ids[table_starts + key_indices // block_size]
    return blocks.long() * block_size + key_indices % block_size


def masked_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    scale: float,
    soft_cap: float | None,
    *,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Compute dense attention in float32 over [..., length, head_size]. A fully masked query gives zeros."""
    scores = queries.float() @ keys.float().mT * scale
    if bias is not None:
        scores = scores + bias
    if soft_cap is not None:
        scores = torch.tanh(scores / soft_cap) * soft_cap
    scores = scores.masked_fill(~visible, -torch.inf)
    weights = scores.softmax(dim=-1).masked_fill(~visible, 0)
    if sinks is not None:  # [..., queries, 1]
        log_sums = scores.logsumexp(dim=-1, keepdim=True)
        weights = weights * torch.sigmoid(log_sums - sinks)  # the share that the sink leaves
    return (weights @ values.float()).to(queries.dtype)


def bias_at(bias: RelativeBias, distances: Tensor) -> Tensor:
    """Return the bias [heads, ...] of the keys that lie these `distances` after their queries."""
    columns = distances.clamp(-bias.reach, bias.reach) + bias.reach
    return bias.table[:, columns]


def _query_slices(batch: AttentionBatch, num_heads: int) -> Iterator[tuple[int, slice]]:
    """Yield a sequence's number and some of its rows, so few that their scores fit in _MAX_SCORES."""
    scores_per_query = num_heads * max(batch.max_keys, 1)
    num_at_once = max(1, _MAX_SCORES // scores_per_query)
    bounds = batch.query_starts.tolist()
    for seq in range(batch.num_seqs):
        end = bounds[seq + 1]
        for first in range(bounds[seq], end, num_at_once):
            yield seq, slice(first, min(first + num_at_once, end))


def attend(
    queries: Tensor,
    cache: PagedKV,
    batch: AttentionBatch,
    scale: float,
    soft_cap: float | None,
    sinks: Tensor | None = None,
    *,
    bias: RelativeBias | None = None,
) -> Tensor:
    """Gather each sequence's keys and values from the pool, and run dense attention over them."""
    _, block_size, num_kv_heads, _ = cache.keys.shape
    num_heads = queries.shape[1]
    group_size = num_heads // num_kv_heads
    keys_by_slot = cache.keys.flatten(0, 1)
    values_by_slot = cache.values.flatten(0, 1)
    output = torch.zeros_like(queries)
    for seq, rows in _query_slices(batch, num_heads):
        starts = batch.key_starts[rows, None]
        ends = batch.key_ends[rows, None]
        first_key = int(starts.min())
        end_key = int(ends.max())
        indices = torch.arange(first_key, end_key, device=queries.device)
        slots = slots_of(batch, batch.table_starts[seq], indices, block_size)
        keys = keys_by_slot[slots].transpose(0, 1)  # [kv_heads, keys, head_size]
        values = values_by_slot[slots].transpose(0, 1)

        # The heads of a group become further queries of their KV head.
        by_kv_head = queries[rows].unflatten(1, (num_kv_heads, group_size))
        grouped = by_kv_head.transpose(0, 1).flatten(1, 2)
        visible = (starts <= indices) & (indices < ends)
        visible = visible.repeat_interleave(group_size, dim=0)
        own_sinks = None
        if sinks is not None:
            num_queries = len(starts)
            by_kv_head = sinks.view(num_kv_heads, group_size, 1)
            own_sinks = by_kv_head.repeat(1, num_queries, 1)
        own_bias = None
        if bias is not None:
            by_head = bias_at(bias, indices - bias.positions[rows, None])
            by_kv_head = by_head.unflatten(0, (num_kv_heads, group_size))
            own_bias = by_kv_head.transpose(1, 2).flatten(1, 2)

        attended = masked_attention(
            grouped, keys, values, visible, scale, soft_cap, sinks=own_sinks, bias=own_bias
        )
        by_kv_head = attended.unflatten(1, (-1, group_size))
        by_query = by_kv_head.transpose(0, 1)
        output[rows] = by_query.flatten(1, 2)
    return output


def store_latents(
    rotary_queries: Tensor,
    latents: Tensor,
    rotary_keys: Tensor,
    cos_sin: Tensor,
    is_interleaved: bool,
    slots: Tensor,
    pool: Tensor,
) -> Tensor:
    """Store each latent with its rotated key, and return the rotated queries."""
    heads = torch.cat([rotary_keys[:, None], rotary_queries], dim=1)
    if is_interleaved:
        heads = torch.cat([heads[..., 0::2], heads[..., 1::2]], dim=-1)
    heads = rotate(heads, cos_sin)
    rows = torch.cat([latents[:, None], heads[:, :1]], dim=-1)
    store(rows, rows, slots, PagedKV(pool, pool))
    return heads[:, 1:].contiguous()


def attend_latents(
    latent_queries: Tensor, rotary_queries: Tensor, pool: Tensor, batch: AttentionBatch, scale: float
) -> Tensor:
    """Run attention with one KV head, whose rows serve as keys and as values."""
    queries = torch.cat([latent_queries, rotary_queries], dim=-1)
    attended = attend(queries, PagedKV(pool, pool), batch, scale, soft_cap=None)
    return attended[..., : latent_queries.shape[2]]


def add_to_partial(partial: PartialAttention, attended: Tensor, log_sums: Tensor) -> None:
    """Merge the attention over further keys into `partial`, by its share of the softmax."""
    shares = torch.sigmoid(log_sums - partial.log_sums)
    partial.attended.lerp_(attended, shares[..., None])
    partial.log_sums.copy_(torch.logaddexp(partial.log_sums, log_sums))


def attend_expanded(
    queries: Tensor,
    rotary_queries: Tensor,
    expanded: Tensor,
    rotary_keys: Tensor,
    key_ends: Tensor,
    scale: float,
    partial: PartialAttention,
) -> None:
    """Run dense attention in float32, for so few queries at a time that their scores fit in _MAX_SCORES."""
    num_keys, num_heads, _ = expanded.shape
    key_size = queries.shape[2]
    keys = expanded[..., :key_size].float()
    values = expanded[..., key_size:].float()
    indices = torch.arange(num_keys, device=queries.device)
    num_at_once = max(1, _MAX_SCORES // (num_heads * num_keys))
    for first in range(0, len(queries), num_at_once):
        rows = slice(first, first + num_at_once)
        scores = torch.einsum("qhd,khd->qhk", queries[rows].float(), keys)
        scores += rotary_queries[rows].float() @ rotary_keys.float().T
        is_hidden = indices >= key_ends[rows, None, None]
        scores = (scores * scale).masked_fill(is_hidden, -torch.inf)
        weights = scores.softmax(dim=-1).masked_fill(is_hidden, 0)
        attended = torch.einsum("qhk,khd->qhd", weights, values)
        own = PartialAttention(partial.attended[rows], partial.log_sums[rows])
        add_to_partial(own, attended, scores.logsumexp(dim=-1))


def _keep_best_groups(merits: Tensor, router: Router) -> Tensor:
    """Rule out the experts of all but the `top_groups` groups whose two best experts have most merit."""
    groups = merits.unflatten(1, (router.num_groups, -1))
    group_merits = groups.topk(2).values.sum(dim=-1)
    best = group_merits.topk(router.top_groups).indices
    penalties = torch.full_like(group_merits, -torch.inf)
    penalties.scatter_(1, best, 0)
    return (groups + penalties[..., None]).flatten(1)


def route(
    logits: Tensor, bias: Tensor | None, router: Router, expert_scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Choose each token's experts by their merits, which are their scores plus the `bias`."""
    count = router.num_experts
    routed = logits[:, :count].float()
    scores = routed.sigmoid() if router.is_sigmoid else routed.softmax(dim=-1)
    merits = scores if bias is None else scores + bias
    if router.num_groups > 1:
        merits = _keep_best_groups(merits, router)
    ids = merits.topk(router.top_k).indices
    chosen = scores.gather(1, ids)
    scaled = chosen * router.scale
    if router.renormalises:
        total = chosen.sum(dim=-1, keepdim=True)
        scaled = scaled / (total + 1e-20)
    if expert_scales is not None:
        scaled = scaled * expert_scales[ids]
    if router.has_shared:
        ids = F.pad(ids, (0, 1), value=count)
        shared_scores = logits[:, count, None].float().sigmoid()
        scaled = torch.cat([scaled, shared_scores], dim=1)
    return ids.int(), scaled


def apply_gate(x: Tensor, gate: Gate) -> Tensor:
    """Do what an expert does between its two products."""
    activation = _ACTIVATIONS[gate.activation]
    if not gate.gated:
        return activation(x)
    x = x.clamp(max=gate.limit)
    first, up = x.chunk(2, dim=-1)
    up = up.clamp(min=-gate.limit) + gate.up_offset
    return activation(first) * up


def _multiply_by_experts(rows: Tensor, weights: ExpertWeights, ids: Tensor, ends: Tensor) -> Tensor:
    """Multiply `rows`, which are sorted by their experts' `ids`. Those past the last end give garbage."""
    weight, bias, count = weights
    if isinstance(weight, QuantizedWeight):
        weight = weight.dequantize(rows.dtype)
    matrices = weight.unflatten(0, (count, -1))
    product = F.grouped_mm(rows, matrices.mT, offs=ends)
    if bias is None:
        return product
    biases = bias.view(count, -1)
    return product + biases[ids.clamp(max=count - 1)]


def experts(
    x: Tensor,
    ids: Tensor,
    scores: Tensor,
    up: ExpertWeights,
    down: ExpertWeights,
    gate: Gate,
    first_expert: int,
) -> Tensor:
    """Sort the (token, expert) pairs by expert, run two grouped products, and sum each token's results."""
    count = up.count_held
    _, top_k = ids.shape
    own_ids = ids.flatten() - first_expert
    is_absent = (own_ids < 0) | (own_ids >= count)
    sorted_ids, order = own_ids.masked_fill(is_absent, count).sort()  # other ranks' experts come last
    held_ids = torch.arange(count, device=x.device)
    ends = torch.searchsorted(sorted_ids, held_ids, right=True, out_int32=True)

    # Each stage has a row for each pair. They share a name, so that each frees the one before it.
    rows = x[order // top_k]
    rows = _multiply_by_experts(rows, up, sorted_ids, ends)
    rows = apply_gate(rows, gate)
    rows = _multiply_by_experts(rows, down, sorted_ids, ends)
    rows = rows[order.argsort()]
    rows.masked_fill_(is_absent[:, None], 0)
    weighted = rows.unflatten(0, ids.shape) * scores[..., None]
    return weighted.sum(dim=1).to(x.dtype)


def pack_quantized(weight: QuantizedWeight, bias: Tensor | None) -> Product:
    """Return a product that dequantises the whole of `weight` at each call."""
    return lambda x: F.linear(x, weight.dequantize(x.dtype), bias)


REFERENCE_OPS = Ops(
    norm=norm,
    sandwich_norm=sandwich_norm,
    activate=activate,
    rotate_and_store=rotate_and_store,
    attend=attend,
    store_latents=store_latents,
    attend_latents=attend_latents,
    attend_expanded=attend_expanded,
    store_index_keys=store_index_keys,
    choose_keys=choose_keys,
    attend_chosen=attend_chosen,
    sample=sample,
    route=route,
    experts=experts,
    convolve=convolve,
    scan=scan,
    delta_rule=delta_rule,
    gated_norm=gated_norm,
    sigmoid_gate=sigmoid_gate,
    pack_quantized=pack_quantized,
)
