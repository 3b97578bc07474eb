"""The reference ops of recurrent layers: a short convolution, and linear attention in its chunked form."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops.interface import DeltaGates, PagedState, StateBatch

_CHUNK = 64  # tokens whose effects on each other are one small matrix


def _segments(state: PagedState, batch: StateBatch) -> Iterator[tuple[slice, Tensor]]:
    """Yield each segment's rows, and a state to advance over them in place, which is then saved."""
    first_rows = batch.first_rows.tolist()
    lengths = batch.lengths.tolist()
    sources = batch.sources.tolist()
    targets = batch.targets.tolist()
    rows_left = batch.rows_left.tolist()
    block_ids = batch.block_ids.tolist()

    def block_of(name: int) -> Tensor:
        return state.blocks[block_ids[name - 1 + state.part]]

    for first_row, length in zip(first_rows, lengths, strict=False):
        current = torch.zeros_like(state.blocks[0])
        if length and sources[first_row]:
            current.copy_(block_of(sources[first_row]))
        start = first_row
        while start < first_row + length:
            end = start + rows_left[start] + 1
            yield slice(start, end), current
            if targets[start]:
                block_of(targets[start]).copy_(current)
            start = end


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: PagedState, batch: StateBatch
) -> Tensor:
    """Apply a short causal convolution. A sequence's state is its last inputs."""
    _, num_taps = weight.shape
    output = x.new_zeros(x.shape, dtype=torch.float32)
    for rows, history in _segments(state, batch):
        inputs = torch.cat([history, x[rows]])
        windows = inputs.unfold(0, num_taps, 1)  # [tokens, channels, taps]
        output[rows] = (windows * weight).sum(dim=-1)
        history.copy_(inputs[-len(history) :])
    if bias is not None:
        output = output + bias
    if silu:
        output = F.silu(output)
    return output.to(x.dtype)


class _Chunk(NamedTuple):
    """The inputs of some tokens of one sequence. Each is float32 [heads, tokens, size or 1]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    log_decays: Tensor
    rates: Tensor


def _scan_chunk(chunk: _Chunk, is_delta: bool, held: Tensor) -> Tensor:
    """Advance the state `held` over `chunk`, in place, and return the tokens' results."""
    queries, keys, values, log_decays, rates = chunk
    since_start = log_decays.cumsum(dim=1)
    decay_from_start = since_start.exp()
    gaps = (since_start - since_start.mT).tril()  # [heads, later, earlier]
    decay_between = gaps.exp().tril()

    updates = rates * values
    if is_delta:  # each update depends on those before it
        updates = updates - rates * decay_from_start * (keys @ held)
        overlaps = rates * decay_between * (keys @ keys.mT)
        updates = torch.linalg.solve_triangular(overlaps, updates, upper=False, unitriangular=True)

    from_state = decay_from_start * (queries @ held)
    from_chunk = (decay_between * (queries @ keys.mT)) @ updates
    decay_to_end = decay_between[:, -1, :, None]
    held.mul_(decay_from_start[:, -1:])
    held.add_(keys.mT @ (decay_to_end * updates))
    return from_state + from_chunk


def _normalised(vectors: Tensor) -> Tensor:
    squared_lengths = vectors.square().sum(-1, keepdim=True)
    return vectors * (squared_lengths + 1e-6).rsqrt()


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
    """Run linear attention, a chunk of tokens at a time."""
    _, num_key_heads, key_size = keys.shape
    heads_per_key = values.shape[1] // num_key_heads
    queries = queries.float().repeat_interleave(heads_per_key, dim=1)
    keys = keys.float().repeat_interleave(heads_per_key, dim=1)
    if is_delta:
        queries = _normalised(queries) * key_size**-0.5
        keys = _normalised(keys)
    by_head = _Chunk(
        queries=queries.transpose(0, 1),
        keys=keys.transpose(0, 1),
        values=values.float().transpose(0, 1),
        log_decays=log_decays.T[..., None],
        rates=rates.T[..., None],
    )

    output = values.new_zeros(values.shape)
    for segment, held in _segments(state, batch):
        for start in range(segment.start, segment.stop, _CHUNK):
            end = min(start + _CHUNK, segment.stop)
            rows = slice(start, end)
            chunk = _Chunk._make(tensor[:, rows] for tensor in by_head)
            results = _scan_chunk(chunk, is_delta, held)
            output[rows] = results.transpose(0, 1)
    return output


def delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, gates: DeltaGates, state: PagedState, batch: StateBatch
) -> Tensor:
    """Compute the gates in float32, and run the gated delta rule."""
    steps = F.softplus(gates.steps.float() + gates.step_biases)
    log_decays = -gates.log_speeds.exp() * steps
    rates = gates.rate_logits.float().sigmoid()
    return scan(queries, keys, values, log_decays, rates, is_delta=True, state=state, batch=batch)
