"""Latent attention of a long chunk, over keys and values that have been expanded for each head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.cuda import tiling
from despina.engine.ops.cuda.attention import load_heads, store_heads
from despina.engine.ops.cuda.attention_indexing import LOG2_E
from despina.engine.ops.cuda.tiling import padded_width
from despina.engine.ops.interface import PartialAttention


@triton.jit(do_not_specialize=["num_queries", "num_keys", "num_heads"])
def expanded_attention_kernel(
    attended: tl.tensor,  # float32 [queries, heads, value]: it is read and written, as is the next
    log_sums: tl.tensor,
    queries: tl.tensor,
    rotary_queries: tl.tensor,
    expanded: tl.tensor,  # [keys, heads, key + value]
    rotary_keys: tl.tensor,
    key_ends: tl.tensor,
    num_queries: tl.tensor,
    num_keys: tl.tensor,
    num_heads: tl.tensor,
    query_stride: tl.tensor,
    head_stride: tl.tensor,
    rotary_stride: tl.tensor,
    scale: tl.tensor,
    KEY: tl.constexpr,
    MAIN: tl.constexpr,  # a key is MAIN + TAIL dimensions, padding included
    TAIL: tl.constexpr,
    ROTARY: tl.constexpr,
    ROTARY_PAD: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_PAD: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """Go on with the online softmax of one head of TILE_ROWS queries. The last, which see most, run first."""
    dtype: tl.constexpr = queries.dtype.element_ty
    head = tl.program_id(1)
    rows = (tl.num_programs(0) - 1 - tl.program_id(0)) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    is_row = rows < num_queries
    ends = tl.minimum(tl.load(key_ends + tl.minimum(rows, num_queries - 1)), num_keys)
    end = tl.max(ends)
    if end > 0:
        unmasked_end = tl.min(ends)
        heads = rows.to(tl.int64) * num_heads + head
        query_ptrs = queries + rows.to(tl.int64) * query_stride + head * head_stride
        query = load_heads(query_ptrs, is_row, 0, MAIN, KEY)
        if TAIL > 0:
            query_tail = load_heads(query_ptrs, is_row, MAIN, TAIL, KEY)
        rotary = load_heads(rotary_queries + heads * ROTARY, is_row, 0, ROTARY_PAD, ROTARY)
        # The keys so far count as one, whose score is their log sum and whose value is their result.
        total = load_heads(attended + heads * VALUE, is_row, 0, VALUE_PAD, VALUE)
        row_max = tl.load(log_sums + heads, mask=is_row, other=0.0) * LOG2_E
        row_sum = tl.full([TILE_ROWS], 1.0, tl.float32)

        to_log2 = scale * LOG2_E
        for tile_start in range(0, end, TILE_KEYS):
            indices = tile_start + tl.arange(0, TILE_KEYS)
            is_key = indices < end
            key_ptrs = expanded + (indices * num_heads + head) * (KEY + VALUE)
            key = load_heads(key_ptrs, is_key, 0, MAIN, KEY)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            if TAIL > 0:
                key_tail = load_heads(key_ptrs, is_key, MAIN, TAIL, KEY)
                scores = tl.dot(query_tail, tl.trans(key_tail), scores, input_precision="ieee")
            rotary_key = load_heads(rotary_keys + indices * rotary_stride, is_key, 0, ROTARY_PAD, ROTARY)
            scores = tl.dot(rotary, tl.trans(rotary_key), scores, input_precision="ieee")
            if tile_start + TILE_KEYS > unmasked_end:
                scores = tl.where(indices[None, :] < ends[:, None], scores, float("-inf"))

            new_max = tl.maximum(row_max, tl.max(scores, axis=1) * to_log2)
            weights = tl.exp2(scores * to_log2 - new_max[:, None])
            decay = tl.exp2(row_max - new_max)
            row_max = new_max
            row_sum = row_sum * decay + tl.sum(weights, axis=1)
            value = load_heads(key_ptrs + KEY, is_key, 0, VALUE_PAD, VALUE)
            total = tl.dot(weights.to(dtype), value, total * decay[:, None], input_precision="ieee")

        store_heads(attended + heads * VALUE, is_row, total / row_sum[:, None], 0, VALUE)
        tl.store(log_sums + heads, (row_max + tl.log2(row_sum)) / LOG2_E, mask=is_row)


def expanded_tiling(capability: int, dtype: torch.dtype, key_width: int, value_width: int) -> tiling.Tiling:
    """Choose the usual tiling of prompts, but with more keys where an H100 has room for them."""
    _, usual = tiling.tilings(capability, max(key_width, value_width), dtype, group_size=1)
    if tiling.can_overlap(capability, dtype) and key_width <= 192 and value_width <= 128:
        return usual._replace(keys=64)
    return usual


def attend_expanded(
    queries: Tensor,
    rotary_queries: Tensor,
    expanded: Tensor,
    rotary_keys: Tensor,
    key_ends: Tensor,
    scale: float,
    partial: PartialAttention,
) -> None:
    """Launch a program for each head of each tile of queries."""
    num_queries, num_heads, key_size = queries.shape
    rotary_size = rotary_queries.shape[2]
    value_size = expanded.shape[2] - key_size
    main, tail = tiling.head_parts(key_size)
    capability = tiling.gpu_of(queries.device).capability
    tiles = expanded_tiling(capability, queries.dtype, key_size + rotary_size, value_size)
    expanded_attention_kernel[(triton.cdiv(num_queries, tiles.rows), num_heads)](
        partial.attended,
        partial.log_sums,
        queries,
        rotary_queries,
        expanded,
        rotary_keys,
        key_ends,
        num_queries,
        len(expanded),
        num_heads,
        queries.stride(0),
        queries.stride(1),
        rotary_keys.stride(0),
        scale,
        KEY=key_size,
        MAIN=main,
        TAIL=tail,
        ROTARY=rotary_size,
        ROTARY_PAD=padded_width(rotary_size),
        VALUE=value_size,
        VALUE_PAD=padded_width(value_size),
        TILE_ROWS=tiles.rows,
        TILE_KEYS=tiles.keys,
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
    )
