"""Indexed attention on the C kernels. `interface.py` says what each op does."""

import torch
from torch import Tensor

from despina.engine.ops.cpu.bindings import NO_BIAS, Kernels
from despina.engine.ops.cpu.packing import STORAGES
from despina.engine.ops.interface import AttentionBatch, ChosenKeys, PagedKV, Selection


def store_index_keys(
    kernels: Kernels,
    queries: Tensor,
    keys: Tensor,
    cos_sin: Tensor,
    is_interleaved: bool,
    slots: Tensor,
    pages: Tensor,
) -> Tensor:
    """Rotate the queries and the keys, and write the keys to the pool, in one pass."""
    num_tokens, num_heads, size = queries.shape
    rotated = queries.new_empty(queries.shape)
    cos_sin = cos_sin.contiguous()
    kernels.store_index_keys(
        num_tokens,
        rotated.data_ptr(),
        pages.data_ptr(),
        queries.data_ptr(),
        keys.data_ptr(),
        cos_sin.data_ptr(),
        slots.data_ptr(),
        queries.stride(0),
        keys.stride(0),
        pages.stride(0),
        pages.stride(1),
        pages.shape[1],
        num_heads,
        size,
        cos_sin.shape[1] // 2,
        is_interleaved,
        STORAGES.index(pages.dtype),
    )
    return rotated


def choose_keys(
    kernels: Kernels,
    queries: Tensor,
    weights: Tensor,
    pages: Tensor,
    batch: AttentionBatch,
    selection: Selection,
) -> ChosenKeys:
    """Score each query's keys and keep the best, one query to a thread."""
    num_tokens, num_heads, size = queries.shape
    slots = batch.key_ends.new_empty((num_tokens, selection.max_keys))
    counts = batch.key_ends.new_empty(num_tokens)
    kernels.choose_keys(
        num_tokens,
        slots.data_ptr(),
        counts.data_ptr(),
        queries.data_ptr(),
        weights.data_ptr(),
        pages.data_ptr(),
        batch.query_starts.data_ptr(),
        batch.key_ends.data_ptr(),
        batch.block_ids.data_ptr(),
        batch.table_starts.data_ptr(),
        num_heads,
        size,
        pages.stride(0),
        pages.stride(1),
        pages.shape[1],
        selection.top_k,
        selection.pool_size,
        STORAGES.index(pages.dtype),
    )
    return ChosenKeys(slots, counts)


def attend_chosen(
    kernels: Kernels,
    queries: Tensor,
    cache: PagedKV,
    chosen: ChosenKeys,
    scale: float,
    latent_size: int | None,
) -> Tensor:
    """Run each query as a decode, whose block table is its chosen slots, as blocks of one token."""
    num_tokens, num_heads, head_size = queries.shape
    width = chosen.slots.shape[1]
    values = cache.keys if latent_size else cache.values
    key_starts = torch.zeros_like(chosen.counts)
    table_starts = torch.arange(0, num_tokens * width, width, dtype=torch.int32)
    output = torch.empty_like(queries)
    block_size = 1
    soft_cap = 0.0
    sinks = None
    kernels.attend_decodes(
        num_tokens,
        output.data_ptr(),
        queries.data_ptr(),
        cache.keys.data_ptr(),
        values.data_ptr(),
        key_starts.data_ptr(),
        chosen.counts.data_ptr(),
        chosen.slots.data_ptr(),
        table_starts.data_ptr(),
        num_heads,
        cache.keys.shape[2],
        head_size,
        block_size,
        scale,
        soft_cap,
        sinks,
        STORAGES.index(cache.keys.dtype),
        *NO_BIAS,
    )
    return output[..., :latent_size].contiguous()
