"""The short causal convolution of a recurrent layer, with its last inputs kept in the KV pool."""

import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.interface import PagedState, StateBatch


@triton.jit
def state_at(blocks: tl.tensor, block_stride: tl.tensor, block_ids: tl.tensor, name: tl.tensor) -> tl.tensor:
    """Point to the state called `name`, as in StateBatch. For none, the pointer must not be used."""
    entry = block_ids + name - 1
    block = tl.load(entry, mask=name > 0, other=0)
    return blocks + block.to(tl.int64) * block_stride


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
    """Load the inputs at these `places`, each from `x` or from the history. One that has neither is zero."""
    own_inputs = x + places.to(tl.int64) * x_stride
    is_own = is_wanted & (places >= 0)
    own = tl.load(own_inputs, mask=is_own, other=0.0)
    earlier_inputs = history_end + places * SIZE
    is_earlier = is_wanted & (places < 0) & has_history
    return own + tl.load(earlier_inputs, mask=is_earlier, other=0.0)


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
    seq = tl.program_id(0)
    length = tl.load(lengths + seq)
    if length == 0:
        return
    first = tl.load(first_rows + seq).to(tl.int64)
    first_channel = tl.program_id(1) * CHANNELS
    channels = first_channel + tl.arange(0, CHANNELS)[None, :]
    is_channel = channels < SIZE
    source = tl.load(sources + first)
    x += first * x_stride + channels
    block_ids += part
    history = state_at(blocks, block_stride, block_ids, source)
    history_end = history + (TAPS - 1) * SIZE + channels
    for start in range(0, length, ROWS):
        places = start + tl.arange(0, ROWS)[:, None]
        total = tl.zeros([ROWS, CHANNELS], tl.float32)
        is_wanted = is_channel & (places < length)
        for tap in tl.static_range(TAPS):
            tapped = places + tap + 1 - TAPS
            inputs = _inputs_at(
                places=tapped,
                x=x,
                x_stride=x_stride,
                history_end=history_end,
                has_history=source > 0,
                is_wanted=is_wanted,
                SIZE=SIZE,
            )
            tap_weights = tl.load(weight + channels * TAPS + tap, is_channel, 0.0)
            total += inputs * tap_weights
        if bias is not None:
            total += tl.load(bias + channels, is_channel, 0.0)
        if SILU:
            total *= tl.sigmoid(total)
        output_rows = output + (first + places) * SIZE
        tl.store(output_rows + channels, total, is_wanted)

    # Save each segment's last inputs. The first segment is saved last, since it may overwrite the history
    # that a short second one needs.
    ages = tl.arange(0, PADDED_TAPS)[:, None]
    first_end = tl.load(rows_left + first) + 1
    is_kept = is_channel & (ages < TAPS - 1)
    num_saved = 0
    while num_saved < length:
        start = (first_end + num_saved) % length
        count = tl.load(rows_left + first + start) + 1
        target = tl.load(targets + first + start)
        last_places = start + count + ages + 1 - TAPS
        kept = _inputs_at(
            places=last_places,
            x=x,
            x_stride=x_stride,
            history_end=history_end,
            has_history=source > 0,
            is_wanted=is_kept,
            SIZE=SIZE,
        )
        tl.debug_barrier()
        saved = state_at(blocks, block_stride, block_ids, target)
        cells = saved + ages * SIZE + channels
        tl.store(cells, kept, is_kept & (target > 0))
        num_saved += count


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: PagedState, batch: StateBatch
) -> Tensor:
    """Launch a program for each sequence and each tile of channels."""
    num_channels, num_taps = weight.shape
    if batch.max_length == 1:
        tile_rows = 1
        tile_channels = 256
    else:
        tile_rows = 32
        tile_channels = 64
    output = x.new_empty(x.shape)
    num_seqs = len(batch.lengths)
    grid = (num_seqs, triton.cdiv(num_channels, tile_channels))
    convolve_kernel[grid](
        output,
        x,
        weight,
        bias,
        batch.first_rows,
        batch.lengths,
        batch.sources,
        batch.targets,
        batch.rows_left,
        batch.block_ids,
        state.blocks,
        state.part,
        state.blocks.stride(0),
        x.stride(0),
        SIZE=num_channels,
        TAPS=num_taps,
        SILU=silu,
        PADDED_TAPS=triton.next_power_of_2(num_taps - 1),
        ROWS=tile_rows,
        CHANNELS=tile_channels,
    )
    return output
