"""Paged attention and matrix products for CPUs."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops.interface import AttentionBatch, PagedKV, Product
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


def _gathered(group: _Group, queries: Tensor, cache: PagedKV, scale: float, soft_cap: float | None) -> Tensor:
    """Copy the keys and values out of the pool. With many queries, that costs little beside the scores."""
    num_seqs, _, num_queries, num_keys = group.visible.shape
    _, _, num_kv_heads, head_size = cache.keys.shape
    keys, values = (
        part.flatten(0, 1)
        .index_select(0, group.slots)
        .view(num_seqs, num_keys, -1, head_size)
        .transpose(1, 2)
        for part in cache
    )  # [seqs, kv_heads, keys, head_size]
    queries = queries.view(num_seqs, num_queries, -1, head_size).transpose(1, 2)
    if soft_cap is None:
        attended = F.scaled_dot_product_attention(
            queries, keys, values, group.visible, scale=scale, enable_gqa=True
        )
    else:
        grouped, visible = queries.unflatten(1, (num_kv_heads, -1)), group.visible[:, None]
        attended = masked_attention(
            grouped, keys[:, :, None], values[:, :, None], visible, scale, soft_cap
        ).flatten(1, 2)
    return attended.transpose(1, 2).flatten(0, 1)


def _read_pattern(group: _Group, queries: Tensor, cache: PagedKV) -> Tensor | None:
    """For float32 decodes: a sparse matrix from each query head to the rows of the pool that it reads."""
    num_seqs, _, num_queries, num_keys = group.visible.shape
    # A sparse row cannot be longer than the pool, as it is in a rehearsal that reuses one block.
    if num_queries > 1 or queries.dtype != torch.float32 or num_keys > cache.keys.shape[:2].numel():
        return None
    num_heads, num_kv_heads = queries.shape[1], cache.keys.shape[2]
    kv_heads = torch.arange(num_heads) // (num_heads // num_kv_heads)
    columns = (group.slots.view(num_seqs, 1, num_keys) * num_kv_heads + kv_heads[:, None]).flatten()
    row_starts = torch.arange(num_seqs * num_heads + 1) * num_keys
    size = (num_seqs * num_heads, cache.keys.shape[:3].numel())
    with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
        return torch.sparse_csr_tensor(
            row_starts, columns, torch.zeros(len(columns)), size, check_invariants=False
        )


def _in_place(
    group: _Group, pattern: Tensor, queries: Tensor, cache: PagedKV, scale: float, soft_cap: float | None
) -> Tensor:
    """Read the pool where it lies: a decode is bound by memory, and a copy would triple its traffic."""
    num_seqs, num_heads, head_size = queries.shape
    keys, values = (part.view(-1, head_size) for part in cache)
    scores = torch.sparse.sampled_addmm(pattern, queries.view(-1, head_size), keys.T, alpha=scale).values()
    if soft_cap is not None:
        scores = torch.tanh(scores / soft_cap) * soft_cap
    weights = scores.view(num_seqs, num_heads, -1).where(group.visible[:, 0], -torch.inf).softmax(dim=-1)
    rows, starts = pattern.col_indices(), pattern.crow_indices()[:-1]
    return F.embedding_bag(rows, values, starts, mode="sum", per_sample_weights=weights.flatten()).view_as(
        queries
    )


def attend(
    queries: Tensor, cache: PagedKV, batch: AttentionBatch, scale: float, soft_cap: float | None
) -> Tensor:
    if batch.memo is None:
        batch.memo = [
            (group, _read_pattern(group, queries, cache))
            for group in _plan_groups(batch, cache.keys.shape[1])
        ]
    output = torch.zeros_like(queries)
    for group, pattern in batch.memo:
        asked = queries.index_select(0, group.rows)
        if pattern is None:
            attended = _gathered(group, asked, cache, scale, soft_cap)
        else:
            attended = _in_place(group, pattern, asked, cache, scale, soft_cap)
        output.index_copy_(0, group.rows, attended)
    return output


def pack_linear(weight: Tensor, bias: Tensor | None) -> Product | None:
    """oneDNN's packed layout, in which a few rows multiply about twice as fast as with `F.linear`."""
    if weight.dtype != torch.float32:
        return None
    try:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
        multiply = torch.ops.mkldnn._linear_pointwise.default
        multiply(weight[:1], packed, bias, "none", [], "")
    except (AttributeError, RuntimeError):  # these ops are private, and not in every build
        return None
    return lambda x: multiply(x, packed, bias, "none", [], "")


CPU_OPS = replace(REFERENCE_OPS, attend=attend, pack_linear=pack_linear)
