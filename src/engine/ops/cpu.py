"""Paged attention for CPUs: gather each batch of sequences from the pool, then one fused attention call."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops.interface import AttentionBatch, PagedKV
from despina.engine.ops.reference import REFERENCE_OPS, masked_attention, slots_of

_SHORTEST_CLASS = 128  # keys; below this, padding costs less than another call
_MAX_QUERIES = 512  # of a prompt in one call; later keys are then not scored at all


class _Group(NamedTuple):
    """Sequences that are padded to one length and attended together."""

    rows: Tensor  # [seqs * queries]
    slots: Tensor  # [seqs * keys]
    visible: Tensor  # [seqs, 1, queries, keys]


def _group(batch: AttentionBatch, seqs: Tensor, rows: Tensor, block_size: int) -> _Group:
    starts, ends = batch.key_starts[rows][..., None], batch.key_ends[rows][..., None]  # [seqs, queries, 1]
    first, end = starts.amin(dim=1), ends.amax(dim=1)  # [seqs, 1]
    indices = first + torch.arange(int((end - first).max()))
    # Padding repeats a real key. A slot that was never written may hold NaN, which no mask hides.
    slots = slots_of(batch, batch.table_starts[seqs, None], indices.minimum(end - 1), block_size)
    visible = (starts <= indices[:, None]) & (indices[:, None] < ends)
    return _Group(rows.flatten(), slots.flatten(), visible[:, None])


def _plan_groups(batch: AttentionBatch, block_size: int) -> list[_Group]:
    groups = []
    lengths = batch.key_ends - batch.key_starts
    # Decodes go by the power of two of their length, so one long request does not pad all the others.
    decodes = lengths[: batch.num_decodes].nonzero()[:, 0]
    classes = lengths[decodes].clamp(min=_SHORTEST_CLASS).log2().ceil()
    for length_class in classes.unique():
        seqs = decodes[classes == length_class]
        groups.append(_group(batch, seqs, seqs[:, None], block_size))
    bounds = batch.query_starts.tolist()
    for seq in range(batch.num_decodes, batch.num_seqs):
        seeing = bounds[seq] + lengths[bounds[seq] : bounds[seq + 1]].nonzero()[:, 0]
        for first in range(0, len(seeing), _MAX_QUERIES):
            rows = seeing[None, first : first + _MAX_QUERIES]
            groups.append(_group(batch, torch.tensor([seq]), rows, block_size))
    return groups


def attend(
    queries: Tensor, cache: PagedKV, batch: AttentionBatch, scale: float, soft_cap: float | None
) -> Tensor:
    _, block_size, num_kv_heads, head_size = cache.keys.shape
    if batch.memo is None:
        batch.memo = _plan_groups(batch, block_size)
    output = torch.zeros_like(queries)
    for rows, slots, visible in batch.memo:
        num_seqs, _, num_queries, num_keys = visible.shape
        keys, values = (
            part.flatten(0, 1).index_select(0, slots).view(num_seqs, num_keys, -1, head_size).transpose(1, 2)
            for part in cache
        )  # [seqs, kv_heads, keys, head_size]
        asked = queries.index_select(0, rows).view(num_seqs, num_queries, -1, head_size).transpose(1, 2)
        if soft_cap is not None:
            grouped = asked.unflatten(1, (num_kv_heads, -1))
            attended = masked_attention(
                grouped, keys[:, :, None], values[:, :, None], visible[:, None], scale, soft_cap
            )
        else:
            if num_queries == 1:  # the heads of a group stand in as queries, and share one pass over KV
                asked = asked.reshape(num_seqs, num_kv_heads, -1, head_size)
            attended = F.scaled_dot_product_attention(
                asked, keys, values, visible, scale=scale, enable_gqa=num_queries > 1
            )
        attended = attended.reshape(num_seqs, -1, num_queries, head_size).transpose(1, 2)
        output.index_copy_(0, rows, attended.flatten(0, 1))
    return output


CPU_OPS = replace(REFERENCE_OPS, attend=attend)
