"""The indexer of indexed attention: the write of its keys, its scores, and their top-k without a sort.

No launch depends on a tensor's values, and none needs a plan, so a CUDA graph can hold them all.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.cuda import tiling
from despina.engine.ops.cuda.attention_indexing import look_up
from despina.engine.ops.cuda.fp8 import narrow, readable, widen
from despina.engine.ops.interface import (
    MAX_INDEX_SCORES,
    AttentionBatch,
    AttentionPlan,
    ChosenKeys,
    KeyRanges,
    Selection,
    Upload,
)
from despina.engine.ops.quantized_weight import FP8

_TILE_HEADS = 8  # of the kernel that stores
_PROMPT_COLUMNS = 128  # (query, head) pairs that share each load of a tile of keys
_PROGRAMS_PER_PROCESSOR = 4
_SEQS_AT_ONCE = tl.constexpr(128)
_SEARCH_TILE = tl.constexpr(2048)
_PIVOTS = tl.constexpr(4)
_LOWEST_RANK = tl.constexpr(-(2**31))  # below that of any score


class NoPlanner:
    """The planner of indexed attention, whose kernels find their own work on the device."""

    def __init__(self, device: torch.device) -> None:
        self._plan = AttentionPlan(work=torch.empty(0, dtype=torch.int32, device=device), launch=None)

    def plan(self, ranges: KeyRanges, upload: Upload) -> AttentionPlan:
        return self._plan

    def narrow(self, plan: AttentionPlan, key_starts: Tensor, key_ends: Tensor) -> None:
        pass

    def reserve(self, max_tokens: int, max_queries: int, are_whole: bool = False) -> AttentionPlan:
        return self._plan


@triton.jit
def _move_heads(
    source: tl.tensor,
    target: tl.tensor,
    cos_sin: tl.tensor,
    heads: tl.tensor,
    num_heads: tl.tensor,
    SIZE: tl.constexpr,
    SIZE_PAD: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Copy some heads of one token, with their first 2 * HALF dimensions rotated."""
    dims = tl.arange(0, SIZE_PAD)[None, :]
    starts = heads[:, None] * SIZE
    is_cell = (heads[:, None] < num_heads) & (dims < SIZE)
    x = tl.load(source + starts + dims, mask=is_cell).to(tl.float32)
    if HALF > 0:
        is_rotated = dims < 2 * HALF
        pairs = dims % HALF
        first_dims = 2 * pairs if INTERLEAVED else pairs
        second_dims = 2 * pairs + 1 if INTERLEAVED else pairs + HALF
        first = tl.load(source + starts + first_dims, mask=is_cell & is_rotated).to(tl.float32)
        second = tl.load(source + starts + second_dims, mask=is_cell & is_rotated).to(tl.float32)
        cos = tl.load(cos_sin + pairs)
        sin = tl.load(cos_sin + HALF + pairs)
        rotated = tl.where(dims < HALF, first * cos - second * sin, second * cos + first * sin)
        x = tl.where(is_rotated, rotated, x)
    tl.store(target + starts + dims, narrow(x, target.dtype.element_ty), mask=is_cell)


@triton.jit
def store_index_keys_kernel(
    rotated: tl.tensor,
    pages: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    cos_sin: tl.tensor,
    slots: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    page_stride: tl.tensor,
    slot_stride: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_PAD: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TILE_HEADS: tl.constexpr,
) -> None:
    """Take TILE_HEADS query heads of one token. The token's first program takes its key too."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)
    cos_sin += token * 2 * HALF
    query = queries + token * query_stride
    rotated += token * HEADS * SIZE
    _move_heads(query, rotated, cos_sin, heads, HEADS, SIZE, SIZE_PAD, HALF, INTERLEAVED)
    slot = tl.load(slots + token).to(tl.int64)
    if tl.program_id(1) == 0 and slot >= 0:
        key = keys + token * key_stride
        target = pages + slot // PAGE_SIZE * page_stride + slot % PAGE_SIZE * slot_stride
        _move_heads(key, target, cos_sin, heads, 1, SIZE, SIZE_PAD, HALF, INTERLEAVED)


def store_index_keys(
    queries: Tensor, keys: Tensor, cos_sin: Tensor, is_interleaved: bool, slots: Tensor, pages: Tensor
) -> Tensor:
    """Launch the kernel. It gets an FP8 pool as bytes, so that every GPU rounds and saturates alike."""
    num_tokens, num_heads, size = queries.shape
    if pages.dtype == FP8:
        pages = pages.view(torch.uint8)
    rotated = queries.new_empty(queries.shape)
    grid = (num_tokens, triton.cdiv(num_heads, _TILE_HEADS))
    store_index_keys_kernel[grid](
        rotated,
        pages,
        queries,
        keys,
        cos_sin,
        slots,
        queries.stride(0),
        keys.stride(0),
        pages.stride(0),
        pages.stride(1),
        PAGE_SIZE=pages.shape[1],
        HEADS=num_heads,
        SIZE=size,
        SIZE_PAD=triton.next_power_of_2(size),
        HALF=cos_sin.shape[1] // 2,
        INTERLEAVED=is_interleaved,
        TILE_HEADS=_TILE_HEADS,
    )
    return rotated


@triton.jit
def _sequence_of(token: tl.tensor, query_starts: tl.tensor, num_seqs: tl.tensor) -> tl.tensor:
    """Return the first sequence that ends after `token`. A graph's padding breaks their order only later."""
    seq = num_seqs - 1
    for first in range(0, num_seqs, _SEQS_AT_ONCE):
        seqs = first + tl.arange(0, _SEQS_AT_ONCE)
        ends = tl.load(query_starts + seqs + 1, mask=seqs < num_seqs, other=0)
        seq = tl.min(tl.where(ends > token, tl.minimum(seqs, seq), seq), axis=0)
    return seq


@triton.jit
def _rank_of(scores: tl.tensor) -> tl.tensor:
    """Map scores to integers that sort in the same order. NaN gets a place too, so counts stay exact."""
    bits = scores.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    return tl.where(bits < 0, -magnitude, magnitude)


@triton.jit(do_not_specialize=["first_token", "end_token", "num_seqs", "top_k"])
def index_scores_kernel(
    ranks: tl.tensor,  # int32 [end_token - first_token, rank_stride]
    queries: tl.tensor,
    weights: tl.tensor,
    pages: tl.tensor,
    query_starts: tl.tensor,
    key_ends: tl.tensor,
    block_ids: tl.tensor,
    table_starts: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    num_seqs: tl.tensor,
    top_k: tl.tensor,
    rank_stride: tl.tensor,
    page_stride: tl.tensor,
    slot_stride: tl.tensor,
    HEADS: tl.constexpr,
    HEADS_PAD: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_PAD: tl.constexpr,
    POOL_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """Score some tiles of keys for TILE_TOKENS queries. Those of one sequence share each load of keys.

    Queries that see at most `top_k` pools read them all, and need no scores.
    """
    dtype: tl.constexpr = queries.dtype.element_ty
    tile_start = first_token + tl.program_id(0) * TILE_TOKENS
    tile_end = tl.minimum(tile_start + TILE_TOKENS, end_token)
    tokens = tile_start + tl.arange(0, TILE_TOKENS)
    num_pools = tl.load(key_ends + tokens, mask=tokens < tile_end, other=0) // POOL_SIZE
    num_pools = tl.where(num_pools > top_k, num_pools, 0)
    first_pool = tl.program_id(1) * TILE_KEYS
    if first_pool >= tl.max(num_pools, axis=0):
        return

    # A column is a (query, head) pair.
    columns = tl.arange(0, TILE_TOKENS * HEADS_PAD)
    column_tokens = tile_start + columns // HEADS_PAD
    is_column = (column_tokens < tile_end) & (columns % HEADS_PAD < HEADS)
    heads = column_tokens.to(tl.int64) * HEADS + columns % HEADS_PAD
    dims = tl.arange(0, SIZE_PAD)[None, :]
    query = tl.load(
        queries + heads[:, None] * SIZE + dims, mask=is_column[:, None] & (dims < SIZE), other=0.0
    )
    weight = tl.load(weights + heads, mask=is_column, other=0.0).to(tl.float32)
    rows = ranks + (tokens - first_token).to(tl.int64) * rank_stride
    stride = tl.num_programs(1) * TILE_KEYS

    token = tile_start
    while token < tile_end:
        seq = _sequence_of(token, query_starts, num_seqs)
        seq_end = tl.maximum(tl.load(query_starts + seq + 1), token + 1)
        table = block_ids + tl.load(table_starts + seq)
        own_pools = tl.where((token <= tokens) & (tokens < seq_end), num_pools, 0)
        end_pool = tl.max(own_pools, axis=0)
        for tile_first in range(first_pool, end_pool, stride):
            pools = tile_first + tl.arange(0, TILE_KEYS)
            blocks = look_up(table, pools, end_pool, PAGE_SIZE)
            offsets = blocks.to(tl.int64) * page_stride + pools % PAGE_SIZE * slot_stride
            cells = pages + offsets[:, None] + dims
            key = tl.load(cells, mask=(pools < end_pool)[:, None] & (dims < SIZE), other=0.0)
            products = tl.dot(widen(key, dtype), tl.trans(query), input_precision="ieee")
            weighted = tl.maximum(products, 0.0) * weight[None, :]
            scores = tl.sum(tl.reshape(weighted, [TILE_KEYS, TILE_TOKENS, HEADS_PAD]), axis=2)
            is_seen = pools[:, None] < own_pools[None, :]
            tl.store(rows[None, :] + pools[:, None], _rank_of(scores), mask=is_seen)
        token = seq_end


@triton.jit
def _find_cutoff(row: tl.tensor, num_pools: tl.tensor, top_k: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return a rank, and how many of those that equal it complete `top_k` with all those above it.

    Each pass over the row tries several pivots. The search ends early if one keeps exactly `top_k`.
    """
    low = tl.full([], _LOWEST_RANK, tl.int64)
    high = -low
    num_above = tl.zeros([], tl.int32)  # the ranks from `high` on
    while high - low > 1 and num_above < top_k:
        stride = tl.cdiv(high - low, _PIVOTS + 1)
        pivots = tl.minimum(low + stride * (tl.arange(0, _PIVOTS) + 1), high - 1)
        thresholds = pivots.to(tl.int32)[:, None]
        sums = tl.zeros([_PIVOTS, _SEARCH_TILE], tl.int32)
        for first in tl.range(0, num_pools, _SEARCH_TILE, num_stages=3):
            pools = first + tl.arange(0, _SEARCH_TILE)[None, :]
            ranks = tl.load(row + pools, mask=pools < num_pools, other=_LOWEST_RANK)
            sums += (ranks >= thresholds).to(tl.int32)
        counts = tl.sum(sums, axis=1)
        keeps_too_many = counts > top_k
        low = tl.max(tl.where(keeps_too_many, pivots, low), axis=0)
        high = tl.min(tl.where(keeps_too_many, high, pivots), axis=0)
        num_above = tl.max(tl.where(keeps_too_many, num_above, counts), axis=0)
    return (high - 1).to(tl.int32), top_k - num_above


@triton.jit
def _store_slots(
    targets: tl.tensor, table: tl.tensor, positions: tl.tensor, is_chosen: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> None:
    blocks = tl.load(table + positions // BLOCK_SIZE, mask=is_chosen, other=0)
    tl.store(targets, blocks * BLOCK_SIZE + positions % BLOCK_SIZE, mask=is_chosen)


@triton.jit(do_not_specialize=["first_token", "num_seqs", "top_k"])
def top_keys_kernel(
    slots: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor,
    query_starts: tl.tensor,
    key_ends: tl.tensor,
    block_ids: tl.tensor,
    table_starts: tl.tensor,
    first_token: tl.tensor,
    num_seqs: tl.tensor,
    top_k: tl.tensor,
    rank_stride: tl.tensor,
    POOL_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Write the slots of one query's best pools by rising position, and then those of its unscored tokens."""
    token = first_token + tl.program_id(0)
    row = ranks + tl.program_id(0).to(tl.int64) * rank_stride
    slots += token.to(tl.int64) * ((top_k + 1) * POOL_SIZE - 1)
    table = block_ids + tl.load(table_starts + _sequence_of(token, query_starts, num_seqs))
    key_end = tl.load(key_ends + token)
    num_pools = key_end // POOL_SIZE
    columns = tl.arange(0, _SEARCH_TILE)

    num_kept = tl.zeros([], tl.int32)  # in pools
    first_unscored = tl.zeros([], tl.int32)
    if num_pools > top_k:
        cutoff, ties_left = _find_cutoff(row, num_pools, top_k)
        for first in range(0, num_pools, _SEARCH_TILE):
            pools = first + columns
            is_pool = pools < num_pools
            own_ranks = tl.load(row + pools, mask=is_pool, other=_LOWEST_RANK)
            is_tie = (is_pool & (own_ranks == cutoff)).to(tl.int32)
            is_early_tie = (is_tie > 0) & (tl.cumsum(is_tie, axis=0) <= ties_left)
            is_kept = (own_ranks > cutoff) | is_early_tie
            places = num_kept + tl.cumsum(is_kept.to(tl.int32), axis=0) - 1
            for member in tl.static_range(POOL_SIZE):
                targets = slots + places * POOL_SIZE + member
                _store_slots(targets, table, pools * POOL_SIZE + member, is_kept, BLOCK_SIZE)
            ties_left -= tl.sum(is_tie, axis=0)
            num_kept += tl.sum(is_kept.to(tl.int32), axis=0)
        first_unscored = num_pools * POOL_SIZE

    shift = num_kept * POOL_SIZE - first_unscored  # from an unscored position to its place
    for first_position in range(first_unscored, key_end, _SEARCH_TILE):
        positions = first_position + columns
        _store_slots(slots + positions + shift, table, positions, positions < key_end, BLOCK_SIZE)
    tl.store(counts + token, key_end + shift)


def _score(
    ranks: Tensor,
    tokens: range,
    queries: Tensor,
    weights: Tensor,
    pages: Tensor,
    batch: AttentionBatch,
    selection: Selection,
) -> None:
    """Write the ranks of the scores of `tokens` to the first rows of `ranks`."""
    _, num_heads, size = queries.shape
    gpu = tiling.gpu_of(queries.device)
    padded_heads = tiling.padded_width(num_heads)
    padded_size = tiling.padded_width(size)
    has_tensor_cores = gpu.capability >= 80 and queries.dtype != torch.float32
    tile_keys = 64 if has_tensor_cores else 16
    tile_tokens = 1
    if batch.max_queries > 1 and has_tensor_cores:
        num_columns = _PROMPT_COLUMNS if padded_size <= 128 else _PROMPT_COLUMNS // 2
        tile_tokens = max(1, num_columns // padded_heads)
    num_tiles = triton.cdiv(len(tokens), tile_tokens)
    wanted_splits = triton.cdiv(_PROGRAMS_PER_PROCESSOR * gpu.num_processors, num_tiles)
    num_splits = min(wanted_splits, triton.cdiv(ranks.shape[1], tile_keys))
    index_scores_kernel[(num_tiles, num_splits)](
        ranks,
        queries,
        weights,
        readable(pages),
        batch.query_starts,
        batch.key_ends,
        batch.block_ids,
        batch.table_starts,
        tokens.start,
        tokens.stop,
        batch.num_seqs,
        selection.top_k,
        ranks.stride(0),
        pages.stride(0),
        pages.stride(1),
        HEADS=num_heads,
        HEADS_PAD=padded_heads,
        SIZE=size,
        SIZE_PAD=padded_size,
        POOL_SIZE=selection.pool_size,
        PAGE_SIZE=pages.shape[1],
        TILE_TOKENS=tile_tokens,
        TILE_KEYS=tile_keys,
    )


def choose_keys(
    queries: Tensor,
    weights: Tensor,
    pages: Tensor,
    batch: AttentionBatch,
    selection: Selection,
) -> ChosenKeys:
    """Score the keys and keep the best, for as many queries at a time as MAX_INDEX_SCORES allows."""
    num_tokens = len(queries)
    slots = batch.key_ends.new_empty((num_tokens, selection.max_keys))
    counts = batch.key_ends.new_empty(num_tokens)
    max_pools = batch.max_keys // selection.pool_size
    rank_stride = (max_pools // 16 + 1) * 16  # Triton would compile anew for one that 16 does not divide
    num_at_once = min(num_tokens, max(1, MAX_INDEX_SCORES // rank_stride))
    ranks = slots.new_empty((num_at_once, rank_stride))
    for first_token in range(0, num_tokens, num_at_once):
        tokens = range(first_token, min(first_token + num_at_once, num_tokens))
        _score(ranks, tokens, queries, weights, pages, batch, selection)
        top_keys_kernel[(len(tokens),)](
            slots,
            counts,
            ranks,
            batch.query_starts,
            batch.key_ends,
            batch.block_ids,
            batch.table_starts,
            first_token,
            batch.num_seqs,
            selection.top_k,
            rank_stride,
            POOL_SIZE=selection.pool_size,
            BLOCK_SIZE=pages.shape[1] * selection.pool_size,
            num_warps=8,
        )
    return ChosenKeys(slots, counts)
