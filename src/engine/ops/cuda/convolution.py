"""The short causal convolution of a recurrent layer, with its last inputs kept in the KV pool."""

import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.interface import PagedState, StateBatch


@triton.jit
def state_at(blocks: tl.tensor, block_stride: tl.tensor, block_ids: tl.tensor, name: tl.tensor) -> tl.tensor:
    """Point to the state called `name`, as in StateBatch. For none, the pointer must not be used."""
    return blocks + tl.load(block_ids + name - 1, name > 0, 0).to(tl.int64) * block_stride


@triton.jit
def _inputs_at(
    places: tl.tensor,  # [any, 1]: within the chunk, or negative for the inputs before it
    x: tl.tensor,
    x_stride: tl.tensor,
    history_end: tl.tensor,
    has_history: tl.tensor,
    is_wanted: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    own = tl.load(x + places.to(tl.int64) * x_stride, is_wanted & (places >= 0), 0.0)
    return own + tl.load(history_end + places * SIZE, is_wanted & (places < 0) & has_history, 0.0)


@triton.jit(do_not_specialize=["part"])
def convolve_kernel(
    output: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,  # or None
    first_rows: tl.tensor,
    lengths: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    rows_left: tl.tensor,
    block_ids: tl.tensor,
    blocks: tl.tensor,
    part: tl.tensor,
    block_stride: tl.tensor,
    x_stride: tl.tensor,
    SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Convolve some channels of one sequence."""
    length = tl.load(lengths + tl.program_id(0))
    if length == 0:
        return
    first = tl.load(first_rows + tl.program_id(0)).to(tl.int64)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    is_channel, source = channels < SIZE, tl.load(sources + first)
    x += first * x_stride + channels
    history_end = state_at(blocks, block_stride, block_ids + part, source) + (TAPS - 1) * SIZE + channels
    for start in range(0, length, ROWS):
        places = start + tl.arange(0, ROWS)[:, None]
        total, is_wanted = tl.zeros([ROWS, CHANNELS], tl.float32), is_channel & (places < length)
        for tap in tl.static_range(TAPS):
            inputs = _inputs_at(
                places + tap + 1 - TAPS, x, x_stride, history_end, source > 0, is_wanted, SIZE
            )
            total += inputs * tl.load(weight + channels * TAPS + tap, is_channel, 0.0)
        if bias is not None:
            total += tl.load(bias + channels, is_channel, 0.0)
        if SILU:
            total *= tl.sigmoid(total)
        tl.store(output + (first + places) * SIZE + channels, total, is_wanted)

    # The first segment is saved last, since it may overwrite the history that a short second one needs.
    ages, first_end = tl.arange(0, PADDED_TAPS)[:, None], tl.load(rows_left + first) + 1
    is_kept, num_saved = is_channel & (ages < TAPS - 1), 0
    while num_saved < length:
        start = (first_end + num_saved) % length
        count, target = tl.load(rows_left + first + start) + 1, tl.load(targets + first + start)
        kept = _inputs_at(
            start + count + ages + 1 - TAPS, x, x_stride, history_end, source > 0, is_kept, SIZE
        )
        tl.debug_barrier()
        saved = state_at(blocks, block_stride, block_ids + part, target)
        tl.store(saved + ages * SIZE + channels, kept, is_kept & (target > 0))
        num_saved += count


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: PagedState, batch: StateBatch
) -> Tensor:
    output, (size, num_taps) = x.new_empty(x.shape), weight.shape
    rows, channels = (1, 256) if batch.max_length == 1 else (32, 64)
    convolve_kernel[(len(batch.lengths), triton.cdiv(size, channels))](
        *(output, x, weight, bias, *batch[:-1], *state, state.blocks.stride(0), x.stride(0)),
        *(size, num_taps, silu, triton.next_power_of_2(num_taps - 1), rows, channels),
    )
    return output
