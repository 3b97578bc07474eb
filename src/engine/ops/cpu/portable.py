"""Paged attention and matrix products for CPUs, in PyTorch alone."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops.interface import AttentionBatch, PagedKV, Product, RelativeBias
from despina.engine.ops.reference import REFERENCE_OPS, bias_at, masked_attention, slots_of

_SMALLEST_BUCKET = 128  # keys; below this, padding costs less than another call
_MAX_QUERIES = 512  # of a prompt in one call; later keys are then not scored at all


class _Group(NamedTuple):
    """Sequences that are padded to one length and attended together."""

    rows: Tensor  # [seqs * queries]
    indices: Tensor  # [seqs, keys]: of the keys, in their sequences
    slots: Tensor  # [seqs * keys]
    num_seqs: int
    visible: Tensor | None  # [seqs, 1, queries, keys]; None if every query sees every key, as in a tower


def _group(batch: AttentionBatch, seqs: Tensor, rows: Tensor, block_size: int) -> _Group:
    """Find the keys of the queries `rows` [seqs, queries], which belong to the sequences `seqs`."""
    starts = batch.key_starts[rows][..., None]  # [seqs, queries, 1]
    ends = batch.key_ends[rows][..., None]
    first = starts.amin(dim=1)  # [seqs, 1]
    end = ends.amax(dim=1)
    num_keys = int((end - first).max())
    indices = first + torch.arange(num_keys)
    # Padding repeats a real key. A slot that was never written may hold NaN, which no mask hides.
    real_indices = indices.minimum(end - 1)
    table_starts = batch.table_starts[seqs, None]
    slots = slots_of(batch, table_starts, real_indices, block_size)

    start_together = (starts == first[..., None]).all()
    see_all_keys = (ends - starts == num_keys).all()
    visible = None
    if not bool(start_together & see_all_keys):
        key_indices = indices[:, None]
        is_in_range = (starts <= key_indices) & (key_indices < ends)
        visible = is_in_range[:, None]
    return _Group(rows.flatten(), indices, slots.flatten(), len(seqs), visible)


def _decode_groups(batch: AttentionBatch, block_size: int) -> list[_Group]:
    """Bucket the decodes by the power of two of their length, so that a long one does not pad the others."""
    lengths = batch.key_ends - batch.key_starts
    decodes = lengths[: batch.num_decodes].nonzero()[:, 0]
    buckets = lengths[decodes].clamp(min=_SMALLEST_BUCKET).log2().ceil()
    groups = []
    for bucket in buckets.unique():
        seqs = decodes[buckets == bucket]
        rows = seqs[:, None]  # the decodes come first, so each one's row is its number
        groups.append(_group(batch, seqs, rows, block_size))
    return groups


def _prompt_groups(batch: AttentionBatch, block_size: int) -> list[_Group]:
    groups = []
    lengths = batch.key_ends - batch.key_starts
    bounds = batch.query_starts.tolist()
    for seq in range(batch.num_decodes, batch.num_seqs):
        first_row = bounds[seq]
        own_lengths = lengths[first_row : bounds[seq + 1]]
        rows_with_keys = first_row + own_lengths.nonzero()[:, 0]
        for first in range(0, len(rows_with_keys), _MAX_QUERIES):
            rows = rows_with_keys[None, first : first + _MAX_QUERIES]
            seqs = torch.tensor([seq])
            groups.append(_group(batch, seqs, rows, block_size))
    return groups


def _by_sequence_and_head(tokens: Tensor, num_seqs: int) -> Tensor:
    """View [tokens, heads, head_size] as [seqs, heads, tokens of one, head_size]."""
    by_sequence = tokens.unflatten(0, (num_seqs, -1))
    return by_sequence.transpose(1, 2)


def _gather(pool: Tensor, group: _Group, dtype: torch.dtype) -> Tensor:
    """Copy the keys or the values of `group` from their `pool`, as [seqs, kv_heads, keys, head_size]."""
    by_slot = pool.flatten(0, 1)
    gathered = by_slot.index_select(0, group.slots)
    return _by_sequence_and_head(gathered.to(dtype), group.num_seqs)


def _bias_of(group: _Group, bias: RelativeBias) -> Tensor:
    """Return the bias of each of the scores of `group`, as [seqs, heads, queries, keys]."""
    positions = bias.positions[group.rows].view(group.num_seqs, -1, 1)
    distances = group.indices[:, None] - positions
    return bias_at(bias, distances).transpose(0, 1)


def _attend_group(
    group: _Group,
    queries: Tensor,
    cache: PagedKV,
    scale: float,
    soft_cap: float | None,
    *,
    sinks: Tensor | None,
    bias: RelativeBias | None,
) -> Tensor:
    """Attend `group` over a copy of its KV. With many queries, the copy costs little beside the scores."""
    keys = _gather(cache.keys, group, queries.dtype)
    values = _gather(cache.values, group, queries.dtype)
    queries = _by_sequence_and_head(queries, group.num_seqs)
    if soft_cap is None and sinks is None and bias is None:
        attended = F.scaled_dot_product_attention(
            queries, keys, values, group.visible, scale=scale, enable_gqa=True
        )
    else:  # PyTorch's attention has no cap or sinks, and rounds a bias.
        # All gain an axis for the heads of a group.
        num_kv_heads = keys.shape[1]
        grouped = queries.unflatten(1, (num_kv_heads, -1))
        keys = keys[:, :, None]
        values = values[:, :, None]
        visible = torch.ones((), dtype=torch.bool)
        if group.visible is not None:
            visible = group.visible[:, None]
        if sinks is not None:
            sinks = sinks.view(num_kv_heads, -1, 1, 1)
        terms = None
        if bias is not None:
            terms = _bias_of(group, bias).unflatten(1, (num_kv_heads, -1))
        attended = masked_attention(grouped, keys, values, visible, scale, soft_cap, sinks=sinks, bias=terms)
        attended = attended.flatten(1, 2)
    return attended.transpose(1, 2).flatten(0, 1)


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
    """Run paged attention by groups of sequences. The first layer finds the groups, for all layers."""
    if batch.memo is None:
        block_size = cache.keys.shape[1]
        batch.memo = _prompt_groups(batch, block_size) + _decode_groups(batch, block_size)
    output = torch.zeros_like(queries)  # for the rows that see no key
    for group in batch.memo:
        group_queries = queries.index_select(0, group.rows)
        attended = _attend_group(group, group_queries, cache, scale, soft_cap, sinks=sinks, bias=bias)
        output.index_copy_(0, group.rows, attended)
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
