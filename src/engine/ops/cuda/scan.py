"""Linear attention (the gated delta rule, and Mamba 2): by token for decodes, in chunks for prompts."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.cuda import tiling
from despina.engine.ops.cuda.convolution import state_at
from despina.engine.ops.interface import DeltaGates, PagedState, StateBatch

_COLUMNS = 32  # of a head's state, for each program


class _Tiling(NamedTuple):
    chunk: int  # tokens at a time
    num_warps: int
    max_programs: int  # that share the sequences, for each head and tile of columns


_FOR_DECODES = _Tiling(chunk=1, num_warps=4, max_programs=32)
_FOR_PROMPTS = _Tiling(chunk=16, num_warps=8, max_programs=4)
_FOR_PROMPTS_ON_HOPPER = _Tiling(chunk=32, num_warps=8, max_programs=4)


@triton.jit
def _load_wide(cells: tl.tensor, is_cell: tl.tensor) -> tl.tensor:
    values = tl.load(cells, is_cell, 0.0)
    return values.to(tl.float32)


@triton.jit
def _inverse_length(vectors: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    wide = vectors.to(tl.float32)
    squared_length = tl.sum(wide * wide, axis=AXIS, keep_dims=True)
    return tl.rsqrt(squared_length + 1e-6)


@triton.jit
def _inverse(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Invert I + `lower`, by doubling the inverted diagonal blocks. A power series would lose digits."""
    SIZE: tl.constexpr = lower.shape[0]
    rows = tl.arange(0, SIZE)[:, None]
    columns = tl.arange(0, SIZE)[None, :]
    # The blocks of 2 x 2 are inverted by negating their corners.
    is_diagonal = rows == columns
    first_corners = tl.where(rows ^ columns == 1, -lower, 0.0)
    inverse = tl.where(is_diagonal, 1.0, first_corners)
    for level in tl.static_range(1, 8):
        if 1 << level < SIZE:
            is_corner = (rows ^ columns) >> level == 1
            corners = tl.where(is_corner, lower, 0.0)
            right = tl.dot(corners, inverse, input_precision=PRECISION)
            inverse -= tl.dot(inverse, right, input_precision=PRECISION)
    return inverse


@triton.jit
def _load_gates(
    log_decays: tl.tensor,  # these two point to the tokens' cells
    rates: tl.tensor,
    is_token: tl.tensor,
    log_speeds: tl.tensor,  # these two point to the head's, or are None
    step_biases: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Load the tokens' two gates, or with `log_speeds` compute them from the inputs in DeltaGates."""
    log_decay = _load_wide(log_decays, is_token)
    rate = _load_wide(rates, is_token)
    if log_speeds is not None:
        step = log_decay + tl.load(step_biases)
        softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
        log_decay = tl.where(is_token, -tl.exp(tl.load(log_speeds)) * softplus, 0.0)
        rate = tl.where(is_token, tl.sigmoid(rate), 0.0)
    return log_decay, rate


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
    """Return the state after one token, and that token's result."""
    held *= tl.exp(log_decay)
    if DELTA:
        query *= _inverse_length(query, 0)
        key *= _inverse_length(key, 0)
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
    """Return the state after a chunk of tokens, and their results. `ops/recurrent.py` has the formulas."""
    since_start = tl.cumsum(log_decay)
    total = tl.sum(log_decay)
    steps = tl.arange(0, query.shape[0])
    is_causal = steps[:, None] >= steps[None, :]
    gaps = since_start[:, None] - since_start[None, :]
    between = tl.exp(tl.where(is_causal, gaps, float("-inf")))  # the decay from one token to a later one
    decay = tl.exp(since_start)[:, None]
    narrow_state = held.to(key.dtype)

    update = rate * value
    if DELTA:
        # Each update depends on those before it. The keys are not normalised: the updates take their scale.
        scale = _inverse_length(key, 1)
        rate *= scale * scale
        update = scale * update
        update -= rate * decay * tl.dot(key, narrow_state, input_precision="ieee")
        overlaps = rate * between
        overlaps *= tl.dot(key, tl.trans(key), input_precision="ieee")
        is_earlier = steps[:, None] > steps[None, :]
        inverse = _inverse(tl.where(is_earlier, overlaps, 0.0), PRECISION)
        update = tl.dot(inverse, update, input_precision=PRECISION)

    scores = between * tl.dot(query, tl.trans(key), input_precision="ieee")
    from_state = decay * tl.dot(query, narrow_state, input_precision="ieee")
    result = tl.dot(scores, update, from_state, input_precision=PRECISION)
    if DELTA:
        result *= _inverse_length(query, 1)

    update *= tl.exp(total - since_start)[:, None]
    key_columns = tl.trans(key)
    narrow_update = update.to(key.dtype)
    decayed = held * tl.exp(total)
    return tl.dot(key_columns, narrow_update, decayed, input_precision="ieee"), result


@triton.jit(
    do_not_specialize=["part", "num_seqs"],
    do_not_specialize_on_alignment=["log_decays", "log_speeds", "step_biases"],
)
def scan_kernel(
    output: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    log_decays: tl.tensor,
    rates: tl.tensor,
    log_speeds: tl.tensor,  # with this and the next, the last two are the `steps` and the `rate_logits`
    step_biases: tl.tensor,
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
    GATE_STRIDE: tl.constexpr,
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
    WIDTH: tl.constexpr = HEADS * VALUE_SIZE
    SCALE: tl.constexpr = KEY_SIZE**-0.5 if DELTA else 1.0
    head = tl.program_id(1)

    # The decodes come first, then the prompts, and then a graph's padding.
    num_decodes = 0
    num_real = 0
    for start in range(0, num_seqs, 256):
        some_lengths = lengths + start + tl.arange(0, 256)
        is_seq = tl.arange(0, 256) < num_seqs - start
        counts = tl.load(some_lengths, is_seq, 0)
        num_decodes += tl.sum((counts == 1).to(tl.int32))
        num_real += tl.sum((counts > 0).to(tl.int32))

    # Point to this head's part of each tensor.
    key_start = head // (HEADS // KEY_HEADS) * KEY_SIZE
    queries += key_start
    keys += key_start
    values += head * VALUE_SIZE
    output += head * VALUE_SIZE
    log_decays += head
    rates += head
    if log_speeds is not None:
        log_speeds += head
        step_biases += head
    block_ids += part
    dims = tl.arange(0, PADDED_KEY)[:, None]
    first_column = tl.program_id(0) * COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)[None, :]
    is_dim = dims < KEY_SIZE
    is_column = columns < VALUE_SIZE
    cells = (head * KEY_SIZE + dims) * VALUE_SIZE + columns
    is_cell = is_dim & is_column

    if CHUNK == 1:
        first_seq = 0
        end_seq = num_decodes
    else:
        first_seq = num_decodes
        end_seq = num_real
    # A graph has a sequence for each row, and most are padding. So a few programs share the real ones.
    first_seq += tl.program_id(2)
    for seq in tl.range(first_seq, end_seq, tl.num_programs(2), disable_licm=True):
        row = tl.load(first_rows + seq).to(tl.int64)
        source = tl.load(sources + row)
        old_state = state_at(blocks, block_stride, block_ids, source)
        held = tl.load(old_state + cells, is_cell & (source > 0), 0.0)
        if CHUNK == 1:
            query = _load_wide(queries + row * query_stride + dims, is_dim)
            key = _load_wide(keys + row * key_stride + dims, is_dim)
            value = _load_wide(values + row * value_stride + columns, is_column)
            gate = row * GATE_STRIDE
            log_decay, rate = _load_gates(log_decays + gate, rates + gate, row >= 0, log_speeds, step_biases)
            held, result = _advance_one(held, query, key, value, log_decay, rate, DELTA)
            tl.store(output + row * WIDTH + columns, result * SCALE, is_column)
            target = tl.load(targets + row)
            new_state = state_at(blocks, block_stride, block_ids, target)
            tl.store(new_state + cells, held, is_cell & (target > 0))
        else:
            end = row + tl.load(lengths + seq)
            while row < end:
                segment_end = row + tl.load(rows_left + row) + 1
                target = tl.load(targets + row)
                for at in tl.range(row, segment_end, CHUNK, disable_licm=True):  # hoisted values would spill
                    steps = tl.arange(0, CHUNK)
                    across = tl.arange(0, PADDED_KEY)[None, :]
                    is_token = steps < tl.cast(segment_end - at, tl.int32)  # the padding changes nothing
                    down = steps[:, None]
                    is_key = is_token[:, None] & (across < KEY_SIZE)
                    is_value = is_token[:, None] & is_column

                    first_query = queries + at * query_stride
                    query = tl.load(first_query + (down * query_stride + across), is_key, 0.0)
                    first_key = keys + at * key_stride
                    key = tl.load(first_key + (down * key_stride + across), is_key, 0.0)
                    first_value = values + at * value_stride
                    value = tl.load(first_value + (down * value_stride + columns), is_value, 0.0)
                    log_decay, rate = _load_gates(
                        log_decays=log_decays + at * GATE_STRIDE + steps * GATE_STRIDE,
                        rates=rates + at * GATE_STRIDE + steps * GATE_STRIDE,
                        is_token=is_token,
                        log_speeds=log_speeds,
                        step_biases=step_biases,
                    )
                    rate = rate[:, None]

                    held, result = _advance_chunk(
                        held=held,
                        query=query,
                        key=key,
                        value=value,
                        log_decay=log_decay,
                        rate=rate,
                        DELTA=DELTA,
                        PRECISION=PRECISION,
                    )
                    first_result = output + at * WIDTH
                    tl.store(first_result + (down * WIDTH + columns), result * SCALE, is_value)
                new_state = state_at(blocks, block_stride, block_ids, target)
                tl.store(new_state + cells, held, is_cell & (target > 0))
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
    *,
    log_speeds: Tensor | None = None,
    step_biases: Tensor | None = None,
) -> Tensor:
    """Launch the kernel for the decodes, and again for the prompts if the step may have any."""
    _, num_heads, key_size, value_size = state.blocks.shape
    num_seqs = len(batch.lengths)
    capability = tiling.gpu_of(values.device).capability
    has_tf32 = values.dtype != torch.float32 and capability >= 80
    tilings = [_FOR_DECODES]
    if batch.max_length > 1:
        is_hopper = has_tf32 and capability == 90
        tilings.append(_FOR_PROMPTS_ON_HOPPER if is_hopper else _FOR_PROMPTS)

    output = values.new_empty(values.shape)
    num_column_tiles = triton.cdiv(value_size, _COLUMNS)
    for tiles in tilings:
        grid = (num_column_tiles, num_heads, min(num_seqs, tiles.max_programs))
        scan_kernel[grid](
            output,
            queries,
            keys,
            values,
            log_decays,
            rates,
            log_speeds,
            step_biases,
            batch.first_rows,
            batch.lengths,
            batch.sources,
            batch.targets,
            batch.rows_left,
            batch.block_ids,
            state.blocks,
            state.part,
            num_seqs,
            state.blocks.stride(0),
            queries.stride(0),
            keys.stride(0),
            values.stride(0),
            GATE_STRIDE=num_heads if log_speeds is None else log_decays.stride(0),
            KEY_HEADS=keys.shape[1],
            HEADS=num_heads,
            KEY_SIZE=key_size,
            VALUE_SIZE=value_size,
            DELTA=is_delta,
            PRECISION="tf32" if has_tf32 else "ieee",
            PADDED_KEY=max(16, triton.next_power_of_2(key_size)),
            COLUMNS=_COLUMNS,
            CHUNK=tiles.chunk,
            num_warps=tiles.num_warps,
            num_stages=1,
        )
    return output


def delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, gates: DeltaGates, state: PagedState, batch: StateBatch
) -> Tensor:
    """Run the scan, which computes the gates as it loads their inputs."""
    return scan(
        queries,
        keys,
        values,
        log_decays=gates.steps,
        rates=gates.rate_logits,
        is_delta=True,
        state=state,
        batch=batch,
        log_speeds=gates.log_speeds,
        step_biases=gates.step_biases,
    )
