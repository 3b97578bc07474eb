"""Paged attention over the work items of a plan, and the merge of split key ranges (split-KV)."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.cuda import tiling
from despina.engine.ops.cuda.attention_indexing import (
    LOG2_E,
    ROW_SIZE,
    heads_of,
    is_visible,
    look_up,
    slots_of,
)
from despina.engine.ops.cuda.attention_plan import DECODES, MERGES, PROMPTS
from despina.engine.ops.cuda.fp8 import readable, widen
from despina.engine.ops.interface import AttentionBatch, PagedKV, RelativeBias

_MERGE_SECTION = tl.constexpr(MERGES)
_SPLITS_AT_ONCE = tl.constexpr(32)


@triton.jit
def load_heads(
    heads: tl.tensor, is_head: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, HEAD_SIZE: tl.constexpr
) -> tl.tensor:
    """Load WIDTH dimensions, from FIRST on, of the heads that `heads` points to. The padding is zero."""
    dims = FIRST + tl.arange(0, WIDTH)[None, :]
    is_cell = is_head[:, None] & (dims < HEAD_SIZE)
    cells = heads[:, None] + dims
    return tl.load(cells, mask=is_cell, other=0.0)


@triton.jit
def store_heads(
    heads: tl.tensor, is_head: tl.tensor, part: tl.tensor, FIRST: tl.constexpr, HEAD_SIZE: tl.constexpr
) -> None:
    """Store `part` as the dimensions from FIRST on of the heads that `heads` points to."""
    dims = FIRST + tl.arange(0, part.shape[1])[None, :]
    is_cell = is_head[:, None] & (dims < HEAD_SIZE)
    cells = heads[:, None] + dims
    tl.store(cells, part, mask=is_cell)


@triton.jit
def _bias_of(
    table: tl.tensor, reach: tl.tensor, heads: tl.tensor, positions: tl.tensor, indices: tl.tensor
) -> tl.tensor:
    """Load the relative bias of the keys `indices`, for rows with these `heads` and `positions`."""
    distances = indices[None, :] - positions[:, None]
    distances = tl.minimum(tl.maximum(distances, -reach), reach)
    middles = heads * (2 * reach + 1) + reach
    cells = table + (middles[:, None] + distances)
    # `tl.load` would choose another layout than the scores', and pass the whole tile through shared memory.
    load: tl.constexpr = "ld.global.nc.f32 $0, [$1];"
    return tl.inline_asm_elementwise(load, "=f,l", [cells], dtype=tl.float32, is_pure=True, pack=1)


@triton.jit(do_not_specialize=["section", "bias_reach"])
def attention_kernel(
    output: tl.tensor,  # [tokens, heads, head_size]
    partials: tl.tensor,  # [partials, heads, head_size]
    log_sums: tl.tensor,  # float32 [partials, heads]: each partial's softmax denominator, as a log2
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_starts: tl.tensor,
    key_ends: tl.tensor,
    block_ids: tl.tensor,
    work: tl.tensor,
    sinks: tl.tensor,  # float32 [heads], or None
    section: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    MAIN: tl.constexpr,  # a head is MAIN + TAIL dimensions, padding included
    TAIL: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    CAPPED: tl.constexpr,
    bias_table: tl.tensor = None,  # these three are a RelativeBias, or None
    bias_positions: tl.tensor = None,
    bias_reach: tl.tensor = None,
) -> None:
    """Attend one KV head of a work item. A CUDA graph's grid is fixed: a program may take several or none.

    A tile's rows are (query, head of the group) pairs, so the group shares each load of K and V.
    """
    HEADS: tl.constexpr = KV_HEADS * GROUP
    dtype: tl.constexpr = queries.dtype.element_ty
    kv_head = tl.program_id(0) % KV_HEADS
    first_item = tl.load(work + section) + tl.program_id(0) // KV_HEADS
    end_item = tl.load(work + section + 1)
    stride = tl.num_programs(0) // KV_HEADS
    # Values hoisted out of this loop would hold registers all through the inner one.
    for item in tl.range(first_item, end_item, stride, disable_licm=True):
        fields = work + item * ROW_SIZE  # as in WorkItems
        first_token = tl.load(fields)
        num_tokens = tl.load(fields + 1)
        table = block_ids + tl.load(fields + 2)
        start = tl.load(fields + 3)
        end = tl.load(fields + 4)
        unmasked_start = tl.load(fields + 5)
        unmasked_end = tl.minimum(tl.load(fields + 6), end)

        # Load the queries, and start the online softmax.
        rows = tl.arange(0, TILE_ROWS)
        is_row = rows < num_tokens * GROUP
        heads = heads_of(rows, kv_head, KV_HEADS, GROUP)
        first_head = first_token.to(tl.int64) * HEADS
        query_ptrs = queries + first_head * HEAD_SIZE + heads * HEAD_SIZE
        query = load_heads(query_ptrs, is_row, 0, MAIN, HEAD_SIZE)
        total = tl.zeros([TILE_ROWS, MAIN], tl.float32)
        if TAIL > 0:
            query_tail = load_heads(query_ptrs, is_row, MAIN, TAIL, HEAD_SIZE)
            total_tail = tl.zeros([TILE_ROWS, TAIL], tl.float32)
        # Finite, so that a row which has seen no key yet needs no case of its own.
        row_max = tl.full([TILE_ROWS], -1e30, tl.float32)
        row_sum = tl.zeros([TILE_ROWS], tl.float32)
        to_log2 = soft_cap * LOG2_E if CAPPED else scale * LOG2_E
        if bias_table is not None:
            positions = tl.load(bias_positions + first_token) + rows // GROUP

        # The block table is read one tile ahead. Inside the tile, that load would use up pipeline stages.
        columns = tl.arange(0, TILE_KEYS)
        blocks = look_up(table, start + columns, end, BLOCK_SIZE)
        for tile_start in range(start, end, TILE_KEYS):
            indices = tile_start + columns
            is_key = indices < end
            slots = slots_of(blocks, indices, BLOCK_SIZE)
            offsets = slots * (KV_HEADS * HEAD_SIZE) + kv_head * HEAD_SIZE
            blocks = look_up(table, indices + TILE_KEYS, end, BLOCK_SIZE)

            # Score the keys. They are widened, since the pool may be in FP8.
            key_ptrs = keys + offsets
            key = load_heads(key_ptrs, is_key, 0, MAIN, HEAD_SIZE)
            key = widen(key, dtype)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            if TAIL > 0:
                key_tail = load_heads(key_ptrs, is_key, MAIN, TAIL, HEAD_SIZE)
                key_tail = widen(key_tail, dtype)
                scores = tl.dot(query_tail, tl.trans(key_tail), scores, input_precision="ieee")
            if bias_table is not None:  # the scores are scaled later
                own_heads = kv_head * GROUP + rows % GROUP
                scores += _bias_of(bias_table, bias_reach, own_heads, positions, indices) * (1 / scale)
            if CAPPED:  # tanh(x) = 2 sigmoid(2x) - 1
                scores = 2 * tl.sigmoid(scores * (2 * scale / soft_cap)) - 1
            needs_mask = (tile_start < unmasked_start) | (tile_start + TILE_KEYS > unmasked_end)
            if needs_mask:
                tokens = first_token + tl.minimum(rows // GROUP, num_tokens - 1)
                starts = tl.load(key_starts + tokens)
                ends = tl.minimum(tl.load(key_ends + tokens), end)
                visible = is_visible(starts, ends, indices)
                scores = tl.where(visible, scores, float("-inf"))

            # Take a step of the softmax, and add the weighted values.
            tile_max = tl.max(scores, axis=1) * to_log2
            new_max = tl.maximum(row_max, tile_max)
            weights = tl.exp2(scores * to_log2 - new_max[:, None])
            decay = tl.exp2(row_max - new_max)
            row_max = new_max
            row_sum = row_sum * decay + tl.sum(weights, axis=1)
            shares = weights.to(dtype)
            value_ptrs = values + offsets
            value = load_heads(value_ptrs, is_key, 0, MAIN, HEAD_SIZE)
            value = widen(value, dtype)
            total *= decay[:, None]
            total = tl.dot(shares, value, total, input_precision="ieee")
            if TAIL > 0:
                value_tail = load_heads(value_ptrs, is_key, MAIN, TAIL, HEAD_SIZE)
                value_tail = widen(value_tail, dtype)
                total_tail *= decay[:, None]
                total_tail = tl.dot(shares, value_tail, total_tail, input_precision="ieee")

        # Store the result, or a partial one if the tile is split.
        row_sum = tl.where(row_sum == 0, 1.0, row_sum)
        target = output + first_head * HEAD_SIZE
        first_partial = tl.load(fields + 7)
        if first_partial >= 0:
            first_slot = first_partial.to(tl.int64) * HEADS
            target = partials + first_slot * HEAD_SIZE
            own_log_sums = log_sums + first_slot + heads
            tl.store(own_log_sums, row_max + tl.log2(row_sum), mask=is_row)
        elif sinks is not None:  # a split tile gets its sink in the merge
            sink = tl.load(sinks + kv_head * GROUP + rows % GROUP)
            row_sum += tl.exp2(sink * LOG2_E - row_max)
        attended = (total / row_sum[:, None]).to(dtype)
        target_ptrs = target + heads * HEAD_SIZE
        store_heads(target_ptrs, is_row, attended, 0, HEAD_SIZE)
        if TAIL > 0:
            attended_tail = (total_tail / row_sum[:, None]).to(dtype)
            store_heads(target_ptrs, is_row, attended_tail, MAIN, HEAD_SIZE)


@triton.jit
def merge_kernel(
    output: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    work: tl.tensor,
    sinks: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_PAD: tl.constexpr,
) -> None:
    """Sum the partial results of one head of a token, each weighted by its share of the softmax."""
    head = tl.program_id(0) % HEADS
    dims = tl.arange(0, HEAD_PAD)
    first_merge = tl.load(work + _MERGE_SECTION) + tl.program_id(0) // HEADS
    end_merge = tl.load(work + _MERGE_SECTION + 1)
    for merge in range(first_merge, end_merge, tl.num_programs(0) // HEADS):
        fields = work + merge * ROW_SIZE  # as in Merges
        token = tl.load(fields).to(tl.int64)
        first_partial = tl.load(fields + 1).to(tl.int64)
        stride = tl.load(fields + 2)
        num_splits = tl.load(fields + 3)

        # This is an online softmax over the splits' denominators.
        top = tl.full([1], -1e30, tl.float32)
        weight_sum = tl.zeros([1], tl.float32)
        total = tl.zeros([HEAD_PAD], tl.float32)
        for first in range(0, num_splits, _SPLITS_AT_ONCE):
            splits = first + tl.arange(0, _SPLITS_AT_ONCE)
            parts = (first_partial + splits * stride) * HEADS + head
            is_split = splits < num_splits
            log_sum_ptrs = log_sums + parts
            log_sum = tl.load(log_sum_ptrs, mask=is_split, other=float("-inf"))
            results = load_heads(partials + parts * HEAD_SIZE, is_split, 0, HEAD_PAD, HEAD_SIZE)
            new_top = tl.maximum(top, tl.max(log_sum, axis=0))
            weights = tl.exp2(log_sum - new_top)
            decay = tl.exp2(top - new_top)
            top = new_top
            weight_sum = weight_sum * decay + tl.sum(weights, axis=0)
            total *= decay
            weighted = results.to(tl.float32) * weights[:, None]
            total += tl.sum(weighted, axis=0)
        if sinks is not None:
            sink = tl.load(sinks + head)
            weight_sum += tl.exp2(sink * LOG2_E - top)
        merged = (total / weight_sum).to(output.dtype.element_ty)
        is_dim = dims < HEAD_SIZE
        target = output + (token * HEADS + head) * HEAD_SIZE
        tl.store(target + dims, merged, mask=is_dim)


def _overlapped_tiling(queries: Tensor, cache: PagedKV) -> tiling.OverlappedTiling | None:
    """Return the tiling with which `hopper_attention` takes these queries' prompts, if it can."""
    capability = tiling.gpu_of(queries.device).capability
    if not tiling.can_overlap(capability, queries.dtype):
        return None
    # Triton copies asynchronously only from a tensor that starts at a multiple of 16 bytes.
    for tensor in (queries, cache.keys, cache.values):
        if tensor.storage_offset() * tensor.itemsize % 16:
            return None
    _, num_heads, head_size = queries.shape
    group_size = num_heads // cache.keys.shape[2]
    return tiling.overlapped_tiling(head_size, cache.keys.dtype, group_size)


def attend(
    queries: Tensor,
    cache: PagedKV,
    batch: AttentionBatch,
    scale: float,
    soft_cap: float | None,
    sinks: Tensor | None = None,
    *,
    bias: RelativeBias | None = None,
    may_overlap: bool = True,
) -> Tensor:
    """Run the work items of `batch.plan`. Rows outside it, such as a CUDA graph's padding, stay unwritten.

    With `may_overlap`, prompts go to `hopper_attention` where it applies. That kernel has no `bias`.
    """
    assert batch.plan is not None
    work, launch = batch.plan
    _, num_heads, head_size = queries.shape
    _, block_size, num_kv_heads, _ = cache.keys.shape
    main, tail = tiling.head_parts(head_size)
    output = torch.empty_like(queries)
    num_partials = max(launch.num_partials, 1)
    partials = queries.new_empty((num_partials, num_heads, head_size))
    log_sums = queries.new_empty((num_partials, num_heads), dtype=torch.float32)
    for section in (DECODES, PROMPTS):
        num_items = launch.num_items[section]
        if not num_items:
            continue
        tiles = launch.tilings[section]
        grid = (num_items * num_kv_heads,)
        overlapped = None
        if may_overlap and section == PROMPTS and bias is None:
            overlapped = _overlapped_tiling(queries, cache)
        if overlapped:
            # Gluon is experimental. If a later Triton breaks this import, only this kernel fails its check.
            from despina.engine.ops.cuda import hopper_attention

            kernel = partial(
                hopper_attention.attention_kernel[grid],
                WIDTHS=(main, tail) if tail else (main,),
                TILE_KEYS=overlapped.keys,
                BUFFERS=overlapped.buffers,
            )
        else:
            kernel = partial(
                attention_kernel[grid],
                MAIN=main,
                TAIL=tail,
                TILE_KEYS=tiles.keys,
                num_stages=tiles.num_stages,
            )
        if bias is not None:
            kernel = partial(
                kernel, bias_table=bias.table, bias_positions=bias.positions, bias_reach=bias.reach
            )
        kernel(
            output,
            partials,
            log_sums,
            queries,
            readable(cache.keys),
            readable(cache.values),
            batch.key_starts,
            batch.key_ends,
            batch.block_ids,
            work,
            sinks,
            section,
            scale,
            soft_cap or 1.0,
            KV_HEADS=num_kv_heads,
            GROUP=num_heads // num_kv_heads,
            HEAD_SIZE=head_size,
            BLOCK_SIZE=block_size,
            TILE_ROWS=tiles.rows,
            CAPPED=soft_cap is not None,
            num_warps=tiles.num_warps,
        )
    if launch.num_merges:
        merge_kernel[(launch.num_merges * num_heads,)](
            output,
            partials,
            log_sums,
            work,
            sinks,
            HEADS=num_heads,
            HEAD_SIZE=head_size,
            HEAD_PAD=triton.next_power_of_2(head_size),
        )
    return output
