"""The ops of indexed (sparse) attention in plain PyTorch. They define what the kernels must compute."""

from collections.abc import Iterator

import torch
from torch import Tensor

from despina.engine.ops.interface import AttentionBatch, ChosenKeys, PagedKV, Selection
from despina.engine.ops.quantized_weight import FP8, to_fp8

_MAX_NUMBERS = 1 << 25  # in the scores or the gathered keys of the queries that are taken at once


def _rotate(x: Tensor, cos_sin: Tensor, is_interleaved: bool) -> Tensor:
    """Apply RoPE to the first dimensions of `x` [tokens, heads, size]."""
    rotary_size = cos_sin.shape[1]
    half = rotary_size // 2
    cos = cos_sin[:, None, :half]
    sin = cos_sin[:, None, half:]
    if is_interleaved:
        first = x[..., 0:rotary_size:2]
        second = x[..., 1:rotary_size:2]
    else:
        first = x[..., :half]
        second = x[..., half:rotary_size]
    parts = [first * cos - second * sin, second * cos + first * sin, x[..., rotary_size:]]
    return torch.cat(parts, dim=-1).to(x.dtype)


def store_index_keys(
    queries: Tensor, keys: Tensor, cos_sin: Tensor, is_interleaved: bool, slots: Tensor, pages: Tensor
) -> Tensor:
    """Store the rotated keys, and return the rotated queries."""
    rotated = _rotate(keys[:, None], cos_sin, is_interleaved)
    stored = to_fp8(rotated) if pages.dtype == FP8 else rotated.to(pages.dtype)
    is_stored = slots >= 0
    targets = slots[is_stored]
    page_size = pages.shape[1]
    pages[targets // page_size, targets % page_size] = stored[is_stored]
    return _rotate(queries, cos_sin, is_interleaved)


def _slices(first: int, end: int, numbers_per_row: int) -> Iterator[slice]:
    """Cut the rows from `first` to `end` into runs that stay within _MAX_NUMBERS."""
    num_at_once = max(1, _MAX_NUMBERS // max(numbers_per_row, 1))
    for start in range(first, end, num_at_once):
        yield slice(start, min(start + num_at_once, end))


def _sequence_slots(batch: AttentionBatch, seq: int, num_keys: int, block_size: int) -> Tensor:
    """Return the slots of a sequence's first `num_keys` positions."""
    positions = torch.arange(num_keys, device=batch.block_ids.device)
    blocks = batch.block_ids[batch.table_starts[seq] + positions // block_size]
    return blocks.long() * block_size + positions % block_size


def _is_chosen(scores: Tensor, key_ends: Tensor, num_keys: int, selection: Selection) -> Tensor:
    """Tell which of `num_keys` positions each query reads, from its `scores` [queries, pools]."""
    pool_size = selection.pool_size
    whole_pools = key_ends[:, None] // pool_size
    pools = torch.arange(scores.shape[1], device=scores.device)
    is_whole = pools < whole_pools
    order = scores.masked_fill(~is_whole, -torch.inf).argsort(dim=1, descending=True, stable=True)
    is_best = torch.zeros_like(is_whole).scatter_(1, order[:, : selection.top_k], value=True)
    in_best_pool = (is_best & is_whole).repeat_interleave(pool_size, dim=1)

    positions = torch.arange(num_keys, device=scores.device)
    is_chosen = (whole_pools * pool_size <= positions) & (positions < key_ends[:, None])
    is_chosen[:, : in_best_pool.shape[1]] |= in_best_pool
    return is_chosen


def choose_keys(
    queries: Tensor,
    weights: Tensor,
    pages: Tensor,
    batch: AttentionBatch,
    selection: Selection,
) -> ChosenKeys:
    """Gather each sequence's index keys, score them in float32, and sort the scores."""
    num_tokens, num_heads, _ = queries.shape
    page_size = pages.shape[1]
    pool_size = selection.pool_size
    slots = batch.key_ends.new_zeros((num_tokens, selection.max_keys))
    counts = batch.key_ends.new_zeros(num_tokens)
    bounds = batch.query_starts.tolist()
    for seq in range(batch.num_seqs):
        first_row, end_row = bounds[seq : seq + 2]
        num_keys = int(batch.key_ends[first_row:end_row].max())
        pool_slots = _sequence_slots(batch, seq, num_keys // pool_size, page_size)
        kv_slots = _sequence_slots(batch, seq, num_keys, page_size * pool_size)
        keys = pages[pool_slots // page_size, pool_slots % page_size, 0].float()
        for rows in _slices(first_row, end_row, num_heads * num_keys):
            by_head = (queries[rows].float() @ keys.T).relu()
            scores = (weights[rows, None].float() @ by_head)[:, 0]
            is_chosen = _is_chosen(scores, batch.key_ends[rows], num_keys, selection)
            chosen_first = is_chosen.int().argsort(dim=1, descending=True, stable=True)
            positions = chosen_first[:, : selection.max_keys]
            slots[rows, : positions.shape[1]] = kv_slots[positions].int()
            counts[rows] = is_chosen.sum(dim=1).int()
    return ChosenKeys(slots, counts)


def attend_chosen(
    queries: Tensor, cache: PagedKV, chosen: ChosenKeys, scale: float, latent_size: int | None
) -> Tensor:
    """Gather each query's own keys and values from the pool, and attend to them in float32."""
    num_tokens, num_heads, head_size = queries.shape
    num_kv_heads = cache.keys.shape[2]
    width = int(chosen.counts.max())
    columns = torch.arange(width, device=queries.device)
    output = queries.new_empty((num_tokens, num_heads, latent_size or head_size))
    for rows in _slices(0, num_tokens, width * num_kv_heads * head_size):
        is_unused = columns >= chosen.counts[rows, None]
        slots = chosen.slots[rows, :width].masked_fill(is_unused, 0)
        keys = cache.keys.flatten(0, 1)[slots].float()  # [queries, keys, kv_heads, head_size]
        values = keys[..., :latent_size] if latent_size else cache.values.flatten(0, 1)[slots].float()
        values = values.masked_fill(is_unused[..., None, None], 0)  # an unwritten slot may hold NaN

        grouped = queries[rows].unflatten(1, (num_kv_heads, -1)).float()
        scores = grouped @ keys.permute(0, 2, 3, 1) * scale
        is_masked = is_unused[:, None, None]
        shares = scores.masked_fill(is_masked, -torch.inf).softmax(dim=-1).masked_fill(is_masked, 0)
        attended = shares @ values.transpose(1, 2)
        output[rows] = attended.flatten(1, 2).to(output.dtype)
    return output
