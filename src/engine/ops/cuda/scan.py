"""Linear attention (the gated delta rule, and Mamba 2): by token for decodes, in chunks for prompts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.cuda import tiling
from despina.engine.ops.cuda.convolution import state_at
from despina.engine.ops.interface import PagedState, StateBatch


@triton.jit
def _unit_rows(rows: tl.tensor) -> tl.tensor:
    return rows * tl.rsqrt(tl.sum(rows * rows, axis=1) + 1e-6)[:, None]


@triton.jit
def _inverse(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Invert I + `lower`, by doubling the inverted diagonal blocks. A power series would lose digits."""
    rows, columns = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where(rows ^ columns == 1, -lower, 0.0))
    for level in tl.static_range(1, 8):
        if 1 << level < lower.shape[0]:
            corners = tl.where((rows ^ columns) >> level == 1, lower, 0.0)
            inverse -= tl.dot(
                inverse, tl.dot(corners, inverse, input_precision=PRECISION), input_precision=PRECISION
            )
    return inverse


@triton.jit(do_not_specialize=["part"])
def scan_kernel(
    output: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    log_decays: tl.tensor,
    rates: tl.tensor,
    first_rows: tl.tensor,
    lengths: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    rows_left: tl.tensor,
    block_ids: tl.tensor,
    blocks: tl.tensor,
    part: tl.tensor,
    block_stride: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    DELTA: tl.constexpr,
    PRECISION: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Advance some columns of one head's state. A CHUNK of 1 takes the decodes, and any other the rest."""
    length, head = tl.load(lengths + tl.program_id(2)), tl.program_id(1)
    if (length == 0) | ((length == 1) != (CHUNK == 1)):
        return
    row = tl.load(first_rows + tl.program_id(2)).to(tl.int64)
    dims, columns = tl.arange(0, PADDED_KEY), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cells = (head * KEY_SIZE + dims[:, None]) * VALUE_SIZE + columns
    is_cell, source = (dims[:, None] < KEY_SIZE) & (columns < VALUE_SIZE), tl.load(sources + row)
    held = tl.load(
        state_at(blocks, block_stride, block_ids + part, source) + cells, is_cell & (source > 0), 0.0
    )
    key_dims, steps, end = (
        head // (HEADS // KEY_HEADS) * KEY_SIZE + dims[None, :],
        tl.arange(0, CHUNK),
        row + length,
    )
    while row < end:
        segment_end, target = row + tl.load(rows_left + row) + 1, tl.load(targets + row)
        for start in range(row, segment_end, CHUNK):
            tokens = start + steps
            is_token = tokens < segment_end  # the padding has no decay and no rate, and so changes nothing
            is_dim, is_value = (
                is_token[:, None] & (dims < KEY_SIZE),
                is_token[:, None] & (columns < VALUE_SIZE),
            )
            query = tl.load(queries + tokens[:, None] * query_stride + key_dims, is_dim, 0.0).to(tl.float32)
            key = tl.load(keys + tokens[:, None] * key_stride + key_dims, is_dim, 0.0).to(tl.float32)
            value = tl.load(
                values + tokens[:, None] * value_stride + head * VALUE_SIZE + columns, is_value, 0.0
            )
            log_decay = tl.load(log_decays + tokens * HEADS + head, is_token, 0.0)
            rate = tl.load(rates + tokens * HEADS + head, is_token, 0.0)[:, None]
            update = rate * value
            if DELTA:
                query, key = _unit_rows(query) * KEY_SIZE**-0.5, _unit_rows(key)
            if CHUNK == 1:
                held *= tl.exp(log_decay)[:, None]
                if DELTA:
                    update -= rate * tl.sum(tl.trans(key) * held, axis=0)[None, :]
                held += tl.trans(key) * update
                result = tl.sum(tl.trans(query) * held, axis=0)[None, :]
            else:
                since_start, total = tl.cumsum(log_decay)[:, None], tl.sum(log_decay)
                is_earlier, is_seen = steps[:, None] > steps[None, :], steps[:, None] >= steps[None, :]
                between = tl.exp(tl.where(is_seen, since_start - tl.trans(since_start), float("-inf")))
                if DELTA:  # each update depends on those before it
                    update -= rate * tl.exp(since_start) * tl.dot(key, held, input_precision=PRECISION)
                    overlaps = rate * between * tl.dot(key, tl.trans(key), input_precision=PRECISION)
                    inverse = _inverse(tl.where(is_earlier, overlaps, 0.0), PRECISION)
                    update = tl.dot(inverse, update, input_precision=PRECISION)
                scores = between * tl.dot(query, tl.trans(key), input_precision=PRECISION)
                result = tl.exp(since_start) * tl.dot(query, held, input_precision=PRECISION)
                result = tl.dot(scores, update, result, input_precision=PRECISION)
                update *= tl.exp(total - since_start)
                held = tl.dot(tl.trans(key), update, held * tl.exp(total), input_precision=PRECISION)
            tl.store(output + (tokens[:, None] * HEADS + head) * VALUE_SIZE + columns, result, is_value)
        tl.store(
            state_at(blocks, block_stride, block_ids + part, target) + cells, held, is_cell & (target > 0)
        )
        row = segment_end


def scan(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    log_decays: Tensor,
    rates: Tensor,
    is_delta: bool,
    state: PagedState,
    batch: StateBatch,
) -> Tensor:
    output, (num_heads, key_size, value_size) = values.new_empty(values.shape), state.blocks.shape[1:]
    has_tf32 = values.dtype != torch.float32 and tiling.gpu_of(values.device).capability >= 80
    for chunk, num_warps in [(1, 4), (32 if has_tf32 else 16, 8)][: 1 + (batch.max_length > 1)]:
        scan_kernel[(triton.cdiv(value_size, 32), num_heads, len(batch.lengths))](
            *(output, queries, keys, values, log_decays, rates, *batch[:-1], *state, state.blocks.stride(0)),
            *(
                queries.stride(0),
                keys.stride(0),
                values.stride(0),
                keys.shape[1],
                num_heads,
                key_size,
                value_size,
            ),
            *(is_delta, "tf32" if has_tf32 else "ieee", max(16, triton.next_power_of_2(key_size)), 32, chunk),
            num_warps=num_warps,
            num_stages=2,
        )
    return output
