"""The ops in plain PyTorch, on any device. They define what the others must compute."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops.interface import (
    Activation,
    AttentionBatch,
    ExpertWeights,
    Gate,
    NormStyle,
    Ops,
    PagedKV,
    Product,
    Router,
)
from despina.engine.ops.quantized_weight import FP8, QuantizedWeight, to_fp8
from despina.engine.ops.recurrent import convolve, scan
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
    if residual is not None:
        x = x + residual
    scale = weight.float() + style.weight_offset if style.weight_offset else weight.float()
    normalise = F.layer_norm if style.centred else F.rms_norm
    normed = normalise(x.float(), x.shape[-1:], scale, eps=style.eps)
    return (normed if bias is None else normed + bias).to(x.dtype), x


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    if not gated:
        return _ACTIVATIONS[activation](x)
    gate, up = x.chunk(2, dim=-1)
    return _ACTIVATIONS[activation](gate) * up


def rotate(x: Tensor, cos_sin: Tensor) -> Tensor:
    half = cos_sin.shape[-1] // 2
    cos = cos_sin[:, None, :half]
    sin = cos_sin[:, None, half:]
    first = x[..., :half]
    second = x[..., half : 2 * half]
    rest = x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)


def store(keys: Tensor, values: Tensor, slots: Tensor, cache: PagedKV) -> None:
    for part, rows in zip(cache, (keys, values), strict=True):
        part.flatten(0, 1)[slots] = to_fp8(rows) if part.dtype == FP8 else rows.to(part.dtype)


def rotate_and_store(
    queries: Tensor, keys: Tensor, values: Tensor, cos_sin: Tensor, slots: Tensor, cache: PagedKV
) -> Tensor:
    store(rotate(keys, cos_sin), values, slots, cache)
    return rotate(queries, cos_sin)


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
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute dense attention in float32 over [..., length, head_size]. A fully masked query gives zeros."""
    scores = queries.float() @ keys.float().mT * scale
    if soft_cap is not None:
        scores = torch.tanh(scores / soft_cap) * soft_cap
    scores = scores.masked_fill(~visible, -torch.inf)
    weights = scores.softmax(dim=-1).masked_fill(~visible, 0)
    if sinks is not None:  # [..., queries, 1]
        weights = weights * torch.sigmoid(scores.logsumexp(dim=-1, keepdim=True) - sinks)
    return (weights @ values.float()).to(queries.dtype)


def attend(
    queries: Tensor,
    cache: PagedKV,
    batch: AttentionBatch,
    scale: float,
    soft_cap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    _, block_size, num_kv_heads, _ = cache.keys.shape
    group_size = queries.shape[1] // num_kv_heads
    output = torch.zeros_like(queries)
    bounds = batch.query_starts.tolist()
    num_at_once = max(1, _MAX_SCORES // (queries.shape[1] * max(batch.max_keys, 1)))
    for seq in range(batch.num_seqs):
        for first in range(bounds[seq], bounds[seq + 1], num_at_once):
            rows = slice(first, min(first + num_at_once, bounds[seq + 1]))
            starts = batch.key_starts[rows, None]
            ends = batch.key_ends[rows, None]
            indices = torch.arange(int(starts.min()), int(ends.max()), device=queries.device)
            slots = slots_of(batch, batch.table_starts[seq], indices, block_size)
            # [kv_heads, keys, head_size]; a group's heads are further queries of one KV head.
            keys, values = (part.flatten(0, 1)[slots].transpose(0, 1) for part in cache)
            grouped = queries[rows].unflatten(1, (num_kv_heads, group_size)).transpose(0, 1).flatten(1, 2)
            visible = ((starts <= indices) & (indices < ends)).repeat_interleave(group_size, dim=0)
            own_sinks = None if sinks is None else sinks.view(num_kv_heads, -1, 1).repeat(1, len(starts), 1)
            attended = masked_attention(grouped, keys, values, visible, scale, soft_cap, own_sinks)
            output[rows] = attended.unflatten(1, (-1, group_size)).transpose(0, 1).flatten(1, 2)
    return output


def route(logits: Tensor, bias: Tensor | None, router: Router) -> tuple[Tensor, Tensor]:
    scores = logits.float().sigmoid() if router.is_sigmoid else logits.float().softmax(dim=-1)
    merits = scores if bias is None else scores + bias
    if router.num_groups > 1:
        groups = merits.unflatten(1, (router.num_groups, -1))
        best = groups.topk(2).values.sum(dim=-1).topk(router.top_groups).indices
        penalties = torch.full_like(groups[..., 0], -torch.inf).scatter_(1, best, 0)
        merits = (groups + penalties[..., None]).flatten(1)
    chosen = scores.gather(1, ids := merits.topk(router.top_k).indices)
    total = chosen.sum(dim=-1, keepdim=True) + 1e-20 if router.renormalises else 1
    return ids.int(), chosen * router.scale / total


def apply_gate(x: Tensor, gate: Gate) -> Tensor:
    if not gate.gated:
        return _ACTIVATIONS[gate.activation](x)
    first, up = x.clamp(max=gate.limit).chunk(2, dim=-1)
    return _ACTIVATIONS[gate.activation](first) * (up.clamp(min=-gate.limit) + gate.up_offset)


def experts(
    x: Tensor,
    ids: Tensor,
    scores: Tensor,
    up: ExpertWeights,
    down: ExpertWeights,
    gate: Gate,
    first_expert: int,
) -> Tensor:
    count = up.count_held
    own_ids = ids.flatten() - first_expert
    is_absent = (own_ids < 0) | (own_ids >= count)
    sorted_ids, order = own_ids.masked_fill(is_absent, count).sort()
    ends = torch.searchsorted(sorted_ids, torch.arange(count, device=x.device), right=True, out_int32=True)

    def multiply(rows: Tensor, weights: ExpertWeights) -> Tensor:
        weight, bias, _ = weights
        stack = (weight if isinstance(weight, Tensor) else weight.dequantize(x.dtype)).unflatten(
            0, (count, -1)
        )
        product = F.grouped_mm(rows, stack.mT, offs=ends)  # the rows past the last end are garbage
        return product if bias is None else product + bias.view(count, -1)[sorted_ids.clamp(max=count - 1)]

    outputs = multiply(apply_gate(multiply(x[order // ids.shape[1]], up), gate), down)
    outputs = outputs[order.argsort()].masked_fill_(is_absent[:, None], 0).unflatten(0, ids.shape)
    return (outputs * scores[..., None]).sum(dim=1).to(x.dtype)


def pack_quantized(weight: QuantizedWeight, bias: Tensor | None) -> Product:
    return lambda x: F.linear(x, weight.dequantize(x.dtype), bias)


REFERENCE_OPS = Ops(
    norm, activate, rotate_and_store, attend, sample, route, experts, convolve, scan, pack_quantized
)
