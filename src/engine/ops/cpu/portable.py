"""Paged attention and matrix products for CPUs, in PyTorch alone."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops.interface import AttentionBatch, PagedKV, Product
from despina.engine.ops.reference import REFERENCE_OPS, masked_attention, slots_of

_SMALLEST_BUCKET = 128  # keys; below this, padding costs less than another call
_MAX_QUERIES = 512  # of a prompt in one call; later keys are then not scored at all


class _Group(NamedTuple):
    """Sequences that are padded to one length and attended together."""

    rows: Tensor  # [seqs * queries]
    slots: Tensor  # [seqs * keys]
    num_seqs: int
    visible: Tensor | None  # [seqs, 1, queries, keys]; None if every query sees every key, as in a tower


def _group(batch: AttentionBatch, seqs: Tensor, rows: Tensor, block_size: int) -> _Group:
    starts, ends = batch.key_starts[rows][..., None], batch.key_ends[rows][..., None]  # [seqs, queries, 1]
    first, end = starts.amin(dim=1), ends.amax(dim=1)  # [seqs, 1]
    indices = first + torch.arange(int((end - first).max()))
    # Padding repeats a real key. A slot that was never written may hold NaN, which no mask hides.
    slots = slots_of(batch, batch.table_starts[seqs, None], indices.minimum(end - 1), block_size)
    if bool((starts == first[..., None]).all() & (ends - starts == indices.shape[1]).all()):
        return _Group(rows.flatten(), slots.flatten(), len(seqs), None)
    visible = (starts <= indices[:, None]) & (indices[:, None] < ends)
    return _Group(rows.flatten(), slots.flatten(), len(seqs), visible[:, None])


def _decode_groups(batch: AttentionBatch, block_size: int) -> list[_Group]:
    """Bucket the decodes by the power of two of their length, so that a long one does not pad the others."""
    lengths = batch.key_ends - batch.key_starts
    decodes = lengths[: batch.num_decodes].nonzero()[:, 0]
    buckets = lengths[decodes].clamp(min=_SMALLEST_BUCKET).log2().ceil()
    members = (decodes[buckets == bucket] for bucket in buckets.unique())
    return [_group(batch, seqs, seqs[:, None], block_size) for seqs in members]


def _prompt_groups(batch: AttentionBatch, block_size: int) -> list[_Group]:
    groups = []
    lengths = batch.key_ends - batch.key_starts
    bounds = batch.query_starts.tolist()
    for seq in range(batch.num_decodes, batch.num_seqs):
        rows_with_keys = bounds[seq] + lengths[bounds[seq] : bounds[seq + 1]].nonzero()[:, 0]
        for first in range(0, len(rows_with_keys), _MAX_QUERIES):
            rows = rows_with_keys[None, first : first + _MAX_QUERIES]
            groups.append(_group(batch, torch.tensor([seq]), rows, block_size))
    return groups


def _gathered(
    group: _Group, queries: Tensor, cache: PagedKV, scale: float, soft_cap: float | None, sinks: Tensor | None
) -> Tensor:
    """Attend `group` over a copy of its KV. With many queries, the copy costs little beside the scores."""
    num_seqs = group.num_seqs
    num_queries = len(group.rows) // num_seqs
    num_keys = len(group.slots) // num_seqs
    _, _, num_kv_heads, head_size = cache.keys.shape
    gathered = (part.flatten(0, 1).index_select(0, group.slots).to(queries.dtype) for part in cache)
    # [seqs, kv_heads, keys, head_size]
    keys, values = (part.view(num_seqs, num_keys, -1, head_size).transpose(1, 2) for part in gathered)
    queries = queries.view(num_seqs, num_queries, -1, head_size).transpose(1, 2)
    if soft_cap is None and sinks is None:
        attended = F.scaled_dot_product_attention(
            queries, keys, values, group.visible, scale=scale, enable_gqa=True
        )
    else:
        grouped = queries.unflatten(1, (num_kv_heads, -1))
        visible = torch.tensor(True) if group.visible is None else group.visible[:, None]
        keys = keys[:, :, None]
        values = values[:, :, None]
        sinks = None if sinks is None else sinks.view(num_kv_heads, -1, 1, 1)
        attended = masked_attention(grouped, keys, values, visible, scale, soft_cap, sinks).flatten(1, 2)
    return attended.transpose(1, 2).flatten(0, 1)


def attend(
    queries: Tensor,
    cache: PagedKV,
    batch: AttentionBatch,
    scale: float,
    soft_cap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    if batch.memo is None:
        block_size = cache.keys.shape[1]
        batch.memo = _prompt_groups(batch, block_size) + _decode_groups(batch, block_size)
    output = torch.zeros_like(queries)  # for the rows that see no key
    for group in batch.memo:
        group_queries = queries.index_select(0, group.rows)
        output.index_copy_(0, group.rows, _gathered(group, group_queries, cache, scale, soft_cap, sinks))
    return output


def pack_linear(weight: Tensor, bias: Tensor | None) -> Product | None:
    """Pack `weight` in oneDNN's layout, where a few rows multiply about twice as fast as with `F.linear`."""
    if weight.dtype != torch.float32:
        return None
    try:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
        multiply = torch.ops.mkldnn._linear_pointwise.default
        multiply(weight[:1], packed, bias, "none", [], "")
    except (AttributeError, RuntimeError):  # these ops are private, and not in every build
        return None
    return lambda x: multiply(x, packed, bias, "none", [], "")


PORTABLE_OPS = replace(REFERENCE_OPS, attend=attend, pack_linear=pack_linear)
