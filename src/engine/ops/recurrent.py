"""The reference ops of recurrent layers: a short convolution, and linear attention in its chunked form."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops.interface import PagedState, StateBatch

_CHUNK = 64  # tokens whose effects on each other are one small matrix


def _segments(state: PagedState, batch: StateBatch) -> Iterator[tuple[slice, Tensor]]:
    """Yield each segment's rows, and a state to advance over them in place, which is then saved."""
    first_rows, lengths, sources, targets, rows_left, block_ids = (one.tolist() for one in batch[:-1])
    for row, length in zip(first_rows, lengths, strict=False):
        current = torch.zeros_like(state.blocks[0])
        end = row + length
        if length and sources[row]:
            current.copy_(state.blocks[block_ids[sources[row] - 1 + state.part]])
        while row < end:
            yield slice(row, row + rows_left[row] + 1), current
            if targets[row]:
                state.blocks[block_ids[targets[row] - 1 + state.part]] = current
            row += rows_left[row] + 1


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: PagedState, batch: StateBatch
) -> Tensor:
    output = x.new_zeros(x.shape, dtype=torch.float32)
    for rows, history in _segments(state, batch):
        inputs = torch.cat([history, x[rows]])
        output[rows] = (inputs.unfold(0, weight.shape[1], 1) * weight).sum(dim=-1)
        history.copy_(inputs[-len(history) :])
    output = output if bias is None else output + bias
    return (F.silu(output) if silu else output).to(x.dtype)


def _scan_chunk(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    log_decays: Tensor,
    rates: Tensor,
    is_delta: bool,
    held: Tensor,
) -> Tensor:
    """Advance the state `held` over one chunk. The tensors are [heads, tokens, size or 1]."""
    since_start = log_decays.cumsum(dim=1)
    between = (since_start - since_start.mT).tril().exp().tril()  # [heads, later, earlier]
    updates = rates * values
    if is_delta:  # each update depends on those before it
        updates = updates - rates * since_start.exp() * (keys @ held)
        overlaps = rates * between * (keys @ keys.mT)
        updates = torch.linalg.solve_triangular(overlaps, updates, upper=False, unitriangular=True)
    output = since_start.exp() * (queries @ held) + (between * (queries @ keys.mT)) @ updates
    held.mul_(since_start[:, -1:].exp()).add_(keys.mT @ (between[:, -1, :, None] * updates))
    return output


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
    queries, keys = (
        one.float().repeat_interleave(values.shape[1] // keys.shape[1], 1) for one in (queries, keys)
    )
    if is_delta:
        queries, keys = (one * (one.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for one in (queries, keys))
        queries = queries * keys.shape[2] ** -0.5
    inputs = (queries, keys, values.float(), log_decays[..., None], rates[..., None])
    output = values.new_zeros(values.shape)
    for rows, held in _segments(state, batch):
        for target, *chunk in zip(*(one[rows].split(_CHUNK) for one in (output, *inputs)), strict=True):
            query, key, value, log_decay, rate = (one.transpose(0, 1) for one in chunk)
            target.copy_(_scan_chunk(query, key, value, log_decay, rate, is_delta, held).transpose(0, 1))
    return output
