"""Linear attention (the gated delta rule, and Mamba 2): by token for decodes, in chunks for prompts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.cuda import tiling
from despina.engine.ops.cuda.convolution import state_at
from despina.engine.ops.interface import PagedState, StateBatch


@triton.jit
def _inverse_length(vectors: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    wide = vectors.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, axis=AXIS, keep_dims=True) + 1e-6)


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


@triton.jit
def _advance_one(
    held: tl.tensor,  # float32 [key_size, columns]
    query: tl.tensor,  # [key_size, 1], as is the next
    key: tl.tensor,
    value: tl.tensor,  # [1, columns]
    log_decay: tl.tensor,
    rate: tl.tensor,
    DELTA: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    held *= tl.exp(log_decay)
    if DELTA:
        query, key = query * _inverse_length(query, 0), key * _inverse_length(key, 0)
        value -= tl.sum(key * held, axis=0, keep_dims=True)
    held += key * (rate * value)
    return held, tl.sum(query * held, axis=0, keep_dims=True)


@triton.jit
def _advance_chunk(
    held: tl.tensor,
    query: tl.tensor,  # [chunk, key_size] in the model's dtype, as is the next
    key: tl.tensor,
    value: tl.tensor,  # [chunk, columns]
    log_decay: tl.tensor,  # [chunk]
    rate: tl.tensor,  # [chunk, 1]
    DELTA: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    since_start, total, steps = tl.cumsum(log_decay), tl.sum(log_decay), tl.arange(0, query.shape[0])
    gaps = tl.where(
        steps[:, None] >= steps[None, :], since_start[:, None] - since_start[None, :], float("-inf")
    )
    between, decay, narrow = tl.exp(gaps), tl.exp(since_start)[:, None], held.to(key.dtype)
    update = rate * value
    if DELTA:  # each update depends on those before it. Keys stay as they are: the updates take their scale
        scale = _inverse_length(key, 1)
        rate *= scale * scale
        update = scale * update - rate * decay * tl.dot(key, narrow, input_precision="ieee")
        overlaps = rate * between * tl.dot(key, tl.trans(key), input_precision="ieee")
        inverse = _inverse(tl.where(steps[:, None] > steps[None, :], overlaps, 0.0), PRECISION)
        update = tl.dot(inverse, update, input_precision=PRECISION)
    scores = between * tl.dot(query, tl.trans(key), input_precision="ieee")
    result = tl.dot(
        scores, update, decay * tl.dot(query, narrow, input_precision="ieee"), input_precision=PRECISION
    )
    if DELTA:
        result *= _inverse_length(query, 1)
    update *= tl.exp(total - since_start)[:, None]
    return tl.dot(tl.trans(key), update.to(key.dtype), held * tl.exp(total), input_precision="ieee"), result


@triton.jit(do_not_specialize=["part", "num_seqs"])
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
    num_seqs: tl.tensor,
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
    head, num_decodes, num_real = tl.program_id(1), 0, 0
    for start in range(0, num_seqs, 256):
        counts = tl.load(lengths + start + tl.arange(0, 256), tl.arange(0, 256) < num_seqs - start, 0)
        num_decodes += tl.sum((counts == 1).to(tl.int32))
        num_real += tl.sum((counts > 0).to(tl.int32))
    WIDTH: tl.constexpr = HEADS * VALUE_SIZE
    SCALE: tl.constexpr = KEY_SIZE**-0.5 if DELTA else 1.0
    key_start = head // (HEADS // KEY_HEADS) * KEY_SIZE
    queries, keys, values = queries + key_start, keys + key_start, values + head * VALUE_SIZE
    output, log_decays, rates = output + head * VALUE_SIZE, log_decays + head, rates + head
    block_ids += part
    dims = tl.arange(0, PADDED_KEY)[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_dim, is_column = dims < KEY_SIZE, columns < VALUE_SIZE
    cells, is_cell = (head * KEY_SIZE + dims) * VALUE_SIZE + columns, is_dim & is_column
    # A graph has a sequence for each row, and most are padding. So a few programs share the real ones.
    first, last = (0, num_decodes) if CHUNK == 1 else (num_decodes, num_real)
    for seq in tl.range(first + tl.program_id(2), last, tl.num_programs(2), disable_licm=True):
        row = tl.load(first_rows + seq).to(tl.int64)
        source = tl.load(sources + row)
        held = tl.load(state_at(blocks, block_stride, block_ids, source) + cells, is_cell & (source > 0), 0.0)
        if CHUNK == 1:
            query = tl.load(queries + row * query_stride + dims, is_dim, 0.0).to(tl.float32)
            key = tl.load(keys + row * key_stride + dims, is_dim, 0.0).to(tl.float32)
            value = tl.load(values + row * value_stride + columns, is_column, 0.0).to(tl.float32)
            log_decay, rate = tl.load(log_decays + row * HEADS), tl.load(rates + row * HEADS)
            held, result = _advance_one(held, query, key, value, log_decay, rate, DELTA)
            tl.store(output + row * WIDTH + columns, result * SCALE, is_column)
            target = tl.load(targets + row)
            tl.store(state_at(blocks, block_stride, block_ids, target) + cells, held, is_cell & (target > 0))
        else:
            end = row + tl.load(lengths + seq)
            while row < end:
                segment_end, target = row + tl.load(rows_left + row) + 1, tl.load(targets + row)
                for at in tl.range(row, segment_end, CHUNK, disable_licm=True):  # hoisted values would spill
                    steps, across = tl.arange(0, CHUNK), tl.arange(0, PADDED_KEY)[None, :]
                    is_token = steps < tl.cast(segment_end - at, tl.int32)  # the padding changes nothing
                    down, is_key = steps[:, None], is_token[:, None] & (across < KEY_SIZE)
                    is_value = is_token[:, None] & is_column
                    query = tl.load(queries + at * query_stride + (down * query_stride + across), is_key, 0.0)
                    key = tl.load(keys + at * key_stride + (down * key_stride + across), is_key, 0.0)
                    value = tl.load(
                        values + at * value_stride + (down * value_stride + columns), is_value, 0.0
                    )
                    log_decay = tl.load(log_decays + at * HEADS + steps * HEADS, is_token, 0.0)
                    rate = tl.load(rates + at * HEADS + steps * HEADS, is_token, 0.0)[:, None]
                    held, result = _advance_chunk(held, query, key, value, log_decay, rate, DELTA, PRECISION)
                    tl.store(output + at * WIDTH + (down * WIDTH + columns), result * SCALE, is_value)
                tl.store(
                    state_at(blocks, block_stride, block_ids, target) + cells, held, is_cell & (target > 0)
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
    capability = tiling.gpu_of(values.device).capability
    has_tf32 = values.dtype != torch.float32 and capability >= 80
    num_seqs = len(batch.lengths)
    for chunk, num_warps, width in [(1, 4, 32), (32 if has_tf32 and capability == 90 else 16, 8, 4)][
        : 1 + (batch.max_length > 1)
    ]:
        scan_kernel[(triton.cdiv(value_size, 32), num_heads, min(num_seqs, width))](
            *(
                output,
                queries,
                keys,
                values,
                log_decays,
                rates,
                *batch[:-1],
                *state,
                num_seqs,
                state.blocks.stride(0),
            ),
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
            num_stages=1,
        )
    return output
