"""Attention over the keys that an indexer has chosen, in a latent cache or in one of keys and values.

Each query has keys of its own, so a tile's rows are the heads of one token that share a KV head.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.cuda import tiling
from despina.engine.ops.cuda.attention import load_heads
from despina.engine.ops.cuda.attention_indexing import LOG2_E
from despina.engine.ops.cuda.fp8 import readable, widen
from despina.engine.ops.interface import ChosenKeys, PagedKV

_MAX_SPLITS = tl.constexpr(16)
_MIN_SPLIT_KEYS = 128
_PROGRAMS_PER_PROCESSOR = 2


@triton.jit(do_not_specialize=["width"])
def chosen_attention_kernel(
    partials: tl.tensor,  # [tokens, heads, splits, VALUE_SIZE]; with one split, this is the output
    log_sums: tl.tensor,  # float32 [tokens, heads, splits]: each softmax's denominator, as a log2
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,  # None for a latent cache
    slots: tl.tensor,  # [tokens, width]
    counts: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    MAIN: tl.constexpr,  # covers a key's first VALUE_SIZE dimensions, and TAIL covers the rest
    TAIL: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """Attend some heads of one token to one split of its keys. A token's programs are neighbours."""
    TILES_PER_GROUP: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    dtype: tl.constexpr = queries.dtype.element_ty
    group = tl.program_id(0) // TILES_PER_GROUP
    token = (group // KV_HEADS).to(tl.int64)
    kv_head = group % KV_HEADS
    members = tl.program_id(0) % TILES_PER_GROUP * TILE_HEADS + tl.arange(0, TILE_HEADS)
    is_head = members < GROUP
    heads = group.to(tl.int64) * GROUP + members

    count = tl.load(counts + token)
    split_keys = tl.cdiv(count, tl.num_programs(1) * TILE_KEYS) * TILE_KEYS
    start = tl.program_id(1) * split_keys
    end = tl.minimum(start + split_keys, count)
    slots += token * width

    query_ptrs = queries + heads * HEAD_SIZE
    query = load_heads(query_ptrs, is_head, 0, MAIN, VALUE_SIZE)
    if TAIL > 0:
        query_tail = load_heads(query_ptrs, is_head, VALUE_SIZE, TAIL, HEAD_SIZE)
    total = tl.zeros([TILE_HEADS, MAIN], tl.float32)
    row_max = tl.full([TILE_HEADS], -1e30, tl.float32)
    row_sum = tl.zeros([TILE_HEADS], tl.float32)

    # The slots are read one tile ahead. Inside the tile, that load would use up pipeline stages.
    columns = tl.arange(0, TILE_KEYS)
    next_slots = tl.load(slots + start + columns, mask=start + columns < end, other=0)
    for tile_start in range(start, end, TILE_KEYS):
        indices = tile_start + columns
        is_key = indices < end
        offsets = (next_slots.to(tl.int64) * KV_HEADS + kv_head) * HEAD_SIZE
        next_slots = tl.load(slots + indices + TILE_KEYS, mask=indices + TILE_KEYS < end, other=0)

        key = widen(load_heads(keys + offsets, is_key, 0, MAIN, VALUE_SIZE), dtype)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if TAIL > 0:
            key_tail = widen(load_heads(keys + offsets, is_key, VALUE_SIZE, TAIL, HEAD_SIZE), dtype)
            scores = tl.dot(query_tail, tl.trans(key_tail), scores, input_precision="ieee")
        scores = tl.where(is_key[None, :], scores * (scale * LOG2_E), float("-inf"))

        new_max = tl.maximum(row_max, tl.max(scores, axis=1))
        shares = tl.exp2(scores - new_max[:, None])
        decay = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * decay + tl.sum(shares, axis=1)
        value = key
        if values is not None:
            value = widen(load_heads(values + offsets, is_key, 0, MAIN, VALUE_SIZE), dtype)
        total = tl.dot(shares.to(dtype), value, total * decay[:, None], input_precision="ieee")

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    parts = heads * tl.num_programs(1) + tl.program_id(1)
    tl.store(log_sums + parts, row_max + tl.log2(row_sum), mask=is_head)
    dims = tl.arange(0, MAIN)[None, :]
    attended = (total / row_sum[:, None]).to(dtype)
    is_cell = is_head[:, None] & (dims < VALUE_SIZE)
    tl.store(partials + parts[:, None] * VALUE_SIZE + dims, attended, mask=is_cell)


@triton.jit(do_not_specialize=["num_splits"])
def chosen_merge_kernel(
    output: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    num_splits: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    MAIN: tl.constexpr,
) -> None:
    """Sum the partial results of one head of a token, each weighted by its share of the softmax."""
    head = tl.program_id(0).to(tl.int64)
    splits = tl.arange(0, _MAX_SPLITS)
    is_split = splits < num_splits
    parts = head * num_splits + splits
    log_sum = tl.load(log_sums + parts, mask=is_split, other=float("-inf"))
    shares = tl.exp2(log_sum - tl.max(log_sum, axis=0))
    results = load_heads(partials + parts * VALUE_SIZE, is_split, 0, MAIN, VALUE_SIZE)
    merged = tl.sum(results.to(tl.float32) * shares[:, None], axis=0) / tl.sum(shares, axis=0)
    dims = tl.arange(0, MAIN)
    tl.store(output + head * VALUE_SIZE + dims, merged.to(output.dtype.element_ty), mask=dims < VALUE_SIZE)


def _tiling(capability: int, dtype: torch.dtype, group_size: int) -> tiling.Tiling:
    """Choose a tiling that fits the shared memory with keys of 576 numbers."""
    if capability < 80 or dtype == torch.float32:
        return tiling.Tiling(rows=16, keys=16, num_warps=8, num_stages=1)
    if capability not in (80, 90, 100):
        return tiling.Tiling(rows=16, keys=16, num_warps=4)
    if group_size > 16:
        return tiling.Tiling(rows=32, keys=32, num_warps=8)
    return tiling.Tiling(rows=16, keys=32, num_warps=4)


def attend_chosen(
    queries: Tensor, cache: PagedKV, chosen: ChosenKeys, scale: float, latent_size: int | None
) -> Tensor:
    """Launch the kernel. If the tokens are too few to fill the GPU, their keys are split and then merged."""
    num_tokens, num_heads, head_size = queries.shape
    num_kv_heads = cache.keys.shape[2]
    group_size = num_heads // num_kv_heads
    value_size = latent_size or head_size
    width = chosen.slots.shape[1]
    gpu = tiling.gpu_of(queries.device)
    tiles = _tiling(gpu.capability, queries.dtype, group_size)
    num_tiles = num_tokens * num_kv_heads * triton.cdiv(group_size, tiles.rows)
    wanted_splits = _PROGRAMS_PER_PROCESSOR * gpu.num_processors // num_tiles
    num_splits = max(1, min(wanted_splits, width // _MIN_SPLIT_KEYS, _MAX_SPLITS.value))

    partials = queries.new_empty((num_tokens, num_heads, num_splits, value_size))
    log_sums = queries.new_empty((num_tokens, num_heads, num_splits), dtype=torch.float32)
    chosen_attention_kernel[(num_tiles, num_splits)](
        partials,
        log_sums,
        queries,
        readable(cache.keys),
        None if latent_size else readable(cache.values),
        chosen.slots,
        chosen.counts,
        width,
        scale,
        KV_HEADS=num_kv_heads,
        GROUP=group_size,
        HEAD_SIZE=head_size,
        VALUE_SIZE=value_size,
        MAIN=tiling.padded_width(value_size),
        TAIL=tiling.padded_width(head_size - value_size) if head_size > value_size else 0,
        TILE_HEADS=tiles.rows,
        TILE_KEYS=tiles.keys,
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
    )
    if num_splits == 1:
        return partials.squeeze(2)
    output = queries.new_empty((num_tokens, num_heads, value_size))
    chosen_merge_kernel[(num_tokens * num_heads,)](
        output, partials, log_sums, num_splits, VALUE_SIZE=value_size, MAIN=tiling.padded_width(value_size)
    )
    return output
