"""Prompt attention for sm_90, in which the tensor cores multiply while the softmax is computed.

This is FlashAttention 3's pipeline within a warpgroup. Round t starts two products: the scores of key tile t,
and the weighted sum of value tile t - 1. It waits only for the scores, and takes their softmax while the
other product runs. Triton's compiler would wait right after either one. So this kernel is in Gluon, Triton's
lower-level language, where the kernel places the waits. The compiler still adds the barriers.

It takes the work items of `attention.attention_kernel`, and gives the same results. A head is a tuple of one
or two parts, as `tiling.head_parts` cuts it.
"""

# A kernel builds a tuple with +, from an empty one.
# ruff: noqa: RUF005
# mypy: disable-error-code="assignment"

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from despina.engine.ops.cuda.attention_indexing import (
    LOG2_E,
    ROW_SIZE,
    heads_of,
    is_visible,
    look_up,
    slots_of,
)

_WARPS = gl.constexpr(8)  # two warpgroups, each with half of the rows


@gluon.constexpr_function
def _product_layout(width: int) -> gl.NVMMADistributedLayout:
    """Return how the threads hold a product's result that is `width` wide."""
    return gl.NVMMADistributedLayout(
        version=[3, 0],  # Hopper's instructions
        warps_per_cta=[_WARPS.value, 1],
        instr_shape=[16, width, 16],
    )


@gluon.constexpr_function
def _copy_layout(dtype: gl.dtype, width: int) -> gl.BlockedLayout:
    """Return how the threads share a copy of heads. Each takes 16 bytes, and a warp 128 from each head.

    With wider pieces of fewer heads, each thread would have to look up more blocks.
    """
    vector = 128 // dtype.primitive_bitwidth
    threads_in_head = min(8, width // vector)
    return gl.BlockedLayout(
        size_per_thread=[1, vector],
        threads_per_warp=[32 // threads_in_head, threads_in_head],
        warps_per_cta=[_WARPS.value, 1],
        order=[1, 0],
    )


@gluon.constexpr_function
def _shape(count: int | None, rows: int, width: int) -> list[int]:
    if count is None:
        return [rows, width]
    return [count, rows, width]


@gluon.jit
def _allocate(
    dtype: gl.constexpr,
    ROWS: gl.constexpr,
    WIDTHS: gl.constexpr,  # of a head's parts
    COUNT: gl.constexpr = None,
) -> gl.tuple:
    """Allocate a buffer of ROWS heads in shared memory. With COUNT, allocate that many, for `_buffer`."""
    parts = ()
    for part in gl.static_range(len(WIDTHS)):
        parts += (
            gl.allocate_shared_memory(
                dtype,
                _shape(COUNT, ROWS, WIDTHS[part]),
                gl.NVMMASharedLayout.get_default_for([ROWS, WIDTHS[part]], dtype),
            ),
        )
    return parts


@gluon.jit
def _buffer(buffers: gl.tuple, index: gl.tensor) -> gl.tuple:
    """Return one of the buffers that `_allocate` made with a COUNT."""
    parts = ()
    for part in gl.static_range(len(buffers)):
        parts += (buffers[part].index(index),)
    return parts


@gluon.jit
def _copy_heads(buffer: gl.tuple, heads: gl.tensor, is_head: gl.tensor, HEAD_SIZE: gl.constexpr) -> None:
    """Start to copy the heads that `heads` points to. The padding becomes zero."""
    dim_layout: gl.constexpr = gl.SliceLayout(0, heads.type.layout.parent)
    for part in gl.static_range(len(buffer)):
        own_dims = gl.arange(0, buffer[part].shape[1], dim_layout)
        dims = part * buffer[0].shape[1] + own_dims[None, :]
        is_inside = is_head[:, None] & (dims < HEAD_SIZE)
        async_copy.async_copy_global_to_shared(buffer[part], heads[:, None] + dims, is_inside)


@gluon.jit
def _copy_tile(
    buffer: gl.tuple,
    pool: gl.tensor,  # the keys or the values of one KV head
    blocks: gl.tensor,
    indices: gl.tensor,
    end: gl.tensor,
    KV_HEADS: gl.constexpr,
    HEAD_SIZE: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
) -> None:
    """Start to copy the keys or values `indices`, which lie in `blocks`. From `end` on, they become zero."""
    slots = slots_of(blocks, indices, BLOCK_SIZE)
    _copy_heads(buffer, pool + slots * (KV_HEADS * HEAD_SIZE), indices < end, HEAD_SIZE)


@gluon.jit
def _finish_copies(NUM_LEFT: gl.constexpr) -> None:
    """Wait for all groups of copies but the last NUM_LEFT, and let the tensor cores see what they wrote."""
    async_copy.wait_group(NUM_LEFT)
    fence_async_shared()  # triton 3.6 adds none by itself, and 3.8 none before the last round


@gluon.jit
def _operand(stored: gl.tuple, widened: gl.tuple) -> gl.tuple:
    """Return a tile of keys or values as a product takes it. One in FP8 is converted into `widened`."""
    dtype: gl.constexpr = widened[0].dtype
    if stored[0].dtype == dtype:
        tile = stored
    else:
        for part in gl.static_range(len(stored)):
            source = stored[part]
            narrow = source.load(_copy_layout(dtype, source.shape[1]))
            widened[part].store(narrow.to(dtype))
        fence_async_shared()
        tile = widened
    return tile


@gluon.jit
def _start_scores(query: gl.tuple, key: gl.tuple) -> gl.tensor:
    """Start the product of the queries and a tile of keys."""
    ROWS: gl.constexpr = query[0].shape[0]
    KEYS: gl.constexpr = key[0].shape[0]
    scores = gl.zeros([ROWS, KEYS], gl.float32, _product_layout(KEYS))
    for part in gl.static_range(len(key)):
        transposed = key[part].permute((1, 0))
        scores = warpgroup_mma(query[part], transposed, scores, use_acc=part > 0, is_async=True)
    return scores


@gluon.jit
def _times_rows(totals: gl.tuple, factors: gl.tensor) -> gl.tuple:
    """Multiply each row of every part of `totals` by its factor."""
    scaled = ()
    for part in gl.static_range(len(totals)):
        total = totals[part]
        own_factors = gl.convert_layout(factors, gl.SliceLayout(1, total.type.layout))
        scaled += (total * own_factors[:, None],)
    return scaled


@gluon.jit
def _start_totals(totals: gl.tuple, shares: gl.tensor, value: gl.tuple) -> gl.tuple:
    """Start to add a tile of values, weighted by `shares`, to `totals`. Each part is one product."""
    pending = ()
    for part in gl.static_range(len(totals)):
        total = totals[part]
        operand = gl.convert_layout(shares, gl.DotOperandLayout(0, total.type.layout, k_width=2))
        product = warpgroup_mma(operand, value[part], total, is_async=True)
        pending += (product,)
    return pending


@gluon.jit
def _finish_totals(pending: gl.tuple, held: gl.tensor) -> gl.tuple:
    """Wait for `_start_totals`. Return the totals, and `held`, which nothing can use before the wait."""
    results = warpgroup_mma_wait(0, deps=pending + (held,))
    return results[: len(pending)], results[len(pending)]


@gluon.jit
def _softmax(
    scores: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    tile_start: gl.tensor,
    mask: gl.tuple,
    scale: gl.tensor,
    soft_cap: gl.tensor,
    GROUP: gl.constexpr,
    CAPPED: gl.constexpr,
) -> gl.tuple:
    """Take a tile's step of the online softmax.

    Return its weights, the factor by which the earlier tiles' weights decay, and the new maximum and sum.
    """
    layout: gl.constexpr = scores.type.layout
    row_layout: gl.constexpr = gl.SliceLayout(1, layout)
    key_layout: gl.constexpr = gl.SliceLayout(0, layout)
    tile_keys: gl.constexpr = scores.shape[1]
    key_starts, key_ends, fields, end, unmasked_start, unmasked_end = mask
    to_log2 = scale * LOG2_E
    if CAPPED:  # tanh(x) = 2 sigmoid(2x) - 1
        exponents = scores * (-2 * to_log2 / soft_cap)
        scores = 2 / (1 + gl.exp2(exponents)) - 1
        to_log2 = soft_cap * LOG2_E
    needs_mask = (tile_start < unmasked_start) | (tile_start + tile_keys > unmasked_end)
    if needs_mask:
        rows = gl.arange(0, scores.shape[0], row_layout)
        indices = tile_start + gl.arange(0, tile_keys, key_layout)
        first_token = gl.load(fields)  # read again, to spare the loop's registers
        num_tokens = gl.load(fields + 1)
        tokens = first_token + gl.minimum(rows // GROUP, num_tokens - 1)
        starts = gl.load(key_starts + tokens)
        ends = gl.minimum(gl.load(key_ends + tokens), end)
        visible = is_visible(starts, ends, indices)
        scores = gl.where(visible, scores, float("-inf"))
    tile_max = gl.max(scores, axis=1) * to_log2
    new_max = gl.maximum(row_max, tile_max)
    weights = gl.exp2(scores * to_log2 - new_max[:, None])
    decay = gl.exp2(row_max - new_max)
    new_sum = row_sum * decay + gl.sum(weights, axis=1)
    return weights, decay, new_max, new_sum


@gluon.jit
def _store_heads(heads: gl.tensor, is_head: gl.tensor, totals: gl.tuple, HEAD_SIZE: gl.constexpr) -> None:
    """Store `totals` as the heads that `heads` points to, without their padding."""
    layout: gl.constexpr = heads.type.layout.parent
    dim_layout: gl.constexpr = gl.SliceLayout(0, layout)
    for part in gl.static_range(len(totals)):
        own_dims = gl.arange(0, totals[part].shape[1], dim_layout)
        dims = part * totals[0].shape[1] + own_dims
        attended = totals[part].to(heads.dtype.element_ty)
        attended = gl.convert_layout(attended, layout)
        is_inside = is_head[:, None] & (dims[None, :] < HEAD_SIZE)
        cells = heads[:, None] + dims[None, :]
        gl.store(cells, attended, mask=is_inside)


@gluon.jit(do_not_specialize=["section"])
def attention_kernel(
    output: gl.tensor,
    partials: gl.tensor,
    log_sums: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    values: gl.tensor,
    key_starts: gl.tensor,
    key_ends: gl.tensor,
    block_ids: gl.tensor,
    work: gl.tensor,
    sinks: gl.tensor,
    section: gl.tensor,
    scale: gl.tensor,
    soft_cap: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    HEAD_SIZE: gl.constexpr,
    WIDTHS: gl.constexpr,  # of a head's parts, padding included
    BLOCK_SIZE: gl.constexpr,
    TILE_ROWS: gl.constexpr,
    TILE_KEYS: gl.constexpr,
    BUFFERS: gl.constexpr,  # for keys, and as many for values
    CAPPED: gl.constexpr,
) -> None:
    """Attend one KV head of each of this program's work items.

    Round t reads key tile t and value tile t - 1. They are copied as one group, into the buffers t % BUFFERS.
    """
    gl.static_assert(gl.num_warps() == _WARPS and TILE_ROWS == 16 * _WARPS)
    dtype: gl.constexpr = queries.dtype.element_ty
    kv_dtype: gl.constexpr = keys.dtype.element_ty
    row_layout: gl.constexpr = gl.SliceLayout(1, _product_layout(TILE_KEYS))
    query_copy_layout: gl.constexpr = gl.SliceLayout(1, _copy_layout(dtype, WIDTHS[0]))
    key_copy_layout: gl.constexpr = gl.SliceLayout(1, _copy_layout(kv_dtype, WIDTHS[0]))
    kv_head = gl.program_id(0) % KV_HEADS
    keys += kv_head * HEAD_SIZE
    values += kv_head * HEAD_SIZE
    first_item = gl.load(work + section) + gl.program_id(0) // KV_HEADS
    end_item = gl.load(work + section + 1)
    stride = gl.num_programs(0) // KV_HEADS
    # Values hoisted out of this loop would hold registers all through the inner one.
    for item in tl.range(first_item, end_item, stride, disable_licm=True):
        fields = work + item * ROW_SIZE  # as in WorkItems
        first_token = gl.load(fields)
        num_tokens = gl.load(fields + 1)
        table = block_ids + gl.load(fields + 2)
        start = gl.load(fields + 3)
        end = gl.load(fields + 4)
        unmasked_start = gl.load(fields + 5)
        unmasked_end = gl.minimum(gl.load(fields + 6), end)
        mask = (key_starts, key_ends, fields, end, unmasked_start, unmasked_end)

        query = _allocate(dtype, TILE_ROWS, WIDTHS)
        key_buffers = _allocate(kv_dtype, TILE_KEYS, WIDTHS, BUFFERS)
        value_buffers = _allocate(kv_dtype, TILE_KEYS, WIDTHS, BUFFERS)
        wide_key = _allocate(dtype, TILE_KEYS, WIDTHS)  # these two take memory only for FP8
        wide_value = _allocate(dtype, TILE_KEYS, WIDTHS)
        copied_rows = gl.arange(0, TILE_ROWS, query_copy_layout)
        head_offsets = heads_of(copied_rows, kv_head, KV_HEADS, GROUP) * HEAD_SIZE
        is_row = copied_rows < num_tokens * GROUP
        first_offset = first_token.to(gl.int64) * (KV_HEADS * GROUP * HEAD_SIZE)
        _copy_heads(query, queries + first_offset + head_offsets, is_row, HEAD_SIZE)

        # Fill all buffers. The block table is read one round ahead of the copies that need it.
        ahead = start + gl.arange(0, TILE_KEYS, key_copy_layout)
        key_blocks = look_up(table, ahead, end, BLOCK_SIZE)
        value_blocks = key_blocks
        for index in gl.static_range(BUFFERS):
            next_blocks = look_up(table, ahead + TILE_KEYS, end, BLOCK_SIZE)
            new_keys = _buffer(key_buffers, index)
            _copy_tile(
                buffer=new_keys,
                pool=keys,
                blocks=key_blocks,
                indices=ahead,
                end=end,
                KV_HEADS=KV_HEADS,
                HEAD_SIZE=HEAD_SIZE,
                BLOCK_SIZE=BLOCK_SIZE,
            )
            if index > 0:
                target = _buffer(value_buffers, index)
                behind = ahead - TILE_KEYS
                _copy_tile(
                    buffer=target,
                    pool=values,
                    blocks=value_blocks,
                    indices=behind,
                    end=end,
                    KV_HEADS=KV_HEADS,
                    HEAD_SIZE=HEAD_SIZE,
                    BLOCK_SIZE=BLOCK_SIZE,
                )
            async_copy.commit_group()
            value_blocks = key_blocks
            key_blocks = next_blocks
            ahead += TILE_KEYS

        # The first round has only scores.
        _finish_copies(BUFFERS - 1)
        key = _operand(_buffer(key_buffers, 0), wide_key)
        first_scores = _start_scores(query, key)
        scores = warpgroup_mma_wait(0, deps=(first_scores,) + query + key)[0]
        row_max = gl.full([TILE_ROWS], -1e30, gl.float32, row_layout)  # finite, for rows that see no key
        row_sum = gl.zeros([TILE_ROWS], gl.float32, row_layout)
        weights, decay, row_max, row_sum = _softmax(
            scores=scores,
            row_max=row_max,
            row_sum=row_sum,
            tile_start=start,
            mask=mask,
            scale=scale,
            soft_cap=soft_cap,
            GROUP=GROUP,
            CAPPED=CAPPED,
        )
        shares = weights.to(dtype)
        pending_totals = ()
        for part in gl.static_range(len(WIDTHS)):
            zeros = gl.full([TILE_ROWS, WIDTHS[part]], 0, gl.float32, _product_layout(WIDTHS[part]))
            pending_totals += (warpgroup_mma_init(zeros),)

        current = 1  # this round's buffers
        free = 0  # the last round's
        for tile_start in range(start + TILE_KEYS, end, TILE_KEYS):
            # This wait starts a round, because at the end of one ptxas would move it before the softmax.
            totals, shares = _finish_totals(pending_totals, shares)
            _finish_copies(BUFFERS - 2)
            key = _operand(_buffer(key_buffers, current), wide_key)
            pending_scores = _start_scores(query, key)

            # While the scores are multiplied:
            value = _operand(_buffer(value_buffers, current), wide_value)
            target = _buffer(value_buffers, free)
            _copy_tile(
                buffer=target,
                pool=values,
                blocks=value_blocks,
                indices=ahead - TILE_KEYS,
                end=end,
                KV_HEADS=KV_HEADS,
                HEAD_SIZE=HEAD_SIZE,
                BLOCK_SIZE=BLOCK_SIZE,
            )
            pending_totals = _start_totals(_times_rows(totals, decay), shares, value)
            new_keys = _buffer(key_buffers, free)
            _copy_tile(
                buffer=new_keys,
                pool=keys,
                blocks=key_blocks,
                indices=ahead,
                end=end,
                KV_HEADS=KV_HEADS,
                HEAD_SIZE=HEAD_SIZE,
                BLOCK_SIZE=BLOCK_SIZE,
            )
            async_copy.commit_group()
            ahead += TILE_KEYS
            value_blocks = key_blocks
            key_blocks = look_up(table, ahead, end, BLOCK_SIZE)

            # While the values are multiplied:
            operands = (pending_scores,) + query + key
            scores = warpgroup_mma_wait(len(WIDTHS), deps=operands)[0]
            weights, decay, row_max, row_sum = _softmax(
                scores=scores,
                row_max=row_max,
                row_sum=row_sum,
                tile_start=tile_start,
                mask=mask,
                scale=scale,
                soft_cap=soft_cap,
                GROUP=GROUP,
                CAPPED=CAPPED,
            )
            shares = weights.to(dtype)
            free = current
            current = gl.where(current == BUFFERS - 1, 0, current + 1)

        # The last round has only values. Its first wait holds `row_sum`, to differ from the loop's. LLVM
        # would merge two equal ones, at the end of the loop.
        totals, row_sum = _finish_totals(pending_totals, row_sum)
        _finish_copies(0)  # all of them, since the buffers are reused next
        value = _operand(_buffer(value_buffers, current), wide_value)
        pending_totals = _start_totals(_times_rows(totals, decay), shares, value)
        totals = warpgroup_mma_wait(0, deps=pending_totals + value)[: len(WIDTHS)]

        # Store the result, or a partial one if the tile is split.
        num_rows = gl.load(fields + 1) * GROUP  # read again, to spare the loop's registers
        rows = gl.arange(0, TILE_ROWS, row_layout)
        row_sum = gl.where(row_sum == 0, 1.0, row_sum)
        results = output + first_offset
        first_partial = gl.load(fields + 7)
        if first_partial >= 0:
            first_slot = first_partial.to(gl.int64) * (KV_HEADS * GROUP)
            results = partials + first_slot * HEAD_SIZE
            own_log_sums = log_sums + first_slot + heads_of(rows, kv_head, KV_HEADS, GROUP)
            gl.store(own_log_sums, row_max + gl.log2(row_sum), mask=rows < num_rows)
        elif sinks is not None:  # a split tile gets its sink in the merge
            sink = gl.load(sinks + kv_head * GROUP + rows % GROUP)
            row_sum += gl.exp2(sink * LOG2_E - row_max)
        result_ptrs = results + head_offsets
        is_result = copied_rows < num_rows
        attended = _times_rows(totals, 1 / row_sum)
        _store_heads(result_ptrs, is_result, attended, HEAD_SIZE)
