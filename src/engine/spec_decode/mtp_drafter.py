"""Proposes with a checkpoint's own layer for multi-token prediction (MTP).

That layer is a draft model whose row takes a token and the hidden state of the one before. So its sequence is
the target's, less the first token. After a drafted token, the hidden state is the layer's own.
"""

import os
from collections import defaultdict
from collections.abc import Mapping
from typing import cast

import numpy as np
import torch
from torch import Tensor

from despina.engine.runner.model_runner import Guesses, HiddenStates, ModelRunner
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.scheduler.output import Chunk
from despina.engine.scheduler.sequence import Sequence
from despina.engine.spec_decode.draft_model import DraftModel
from despina.engine.spec_decode.mtp_layer import MtpDecoder
from despina.engine.spec_decode.step_cost import StepCost

_MAX_UNREAD = 32  # hidden states of a request; these are read even if no draft is wanted, to free them


class MtpDrafter(DraftModel):
    needs_hidden_states = True

    def __init__(self, runner: ModelRunner, limits: SchedulerLimits, cost: StepCost) -> None:
        super().__init__(runner, limits, cost)
        # By request index, in order: (start, end, a step's hidden states, the row of position 0 in them).
        self._unread: defaultdict[int, list[tuple[int, int, Tensor, int]]] = defaultdict(list)

    def can_draft(self, sequence: Sequence, is_ahead: bool) -> bool:
        return (
            bool(self._unread.get(sequence.req_index))
            and len(sequence.token_ids) < self.runner.context_length
        )

    def free(self, req_index: int) -> None:
        super().free(req_index)
        self._unread.pop(req_index, None)

    def observe(self, running: Mapping[int, Sequence], states: HiddenStates) -> None:
        hidden, is_due = states.rows.clone(), False  # a graph's next replay overwrites them
        for req_index, start, end, row_offset in states.chunks.tolist():
            if (sequence := running.get(req_index)) is None or len(
                sequence.token_ids
            ) >= self.runner.context_length:
                self.free(req_index)
                continue
            parts = self._unread[req_index]
            while parts and parts[-1][1] > start:  # rejected, or computed again
                if (last := parts.pop())[0] < start:
                    parts.append((last[0], start, *last[2:]))
            parts.append((start, end, hidden, row_offset))
            is_due |= end - parts[0][0] >= _MAX_UNREAD
        # All at once, so that the layer runs in few steps of a full batch.
        due = (
            {running[at]: 0 for at, parts in self._unread.items() if parts and at in running}
            if is_due
            else {}
        )
        num_read = None
        while due and num_read != (num_read := sum(one.num_scheduled for one in self._own.values())):
            self._read(due)
        for sequence in due:
            parts = self._unread[sequence.req_index]
            if parts and parts[-1][1] - parts[0][0] >= 4 * _MAX_UNREAD:  # the pool is full; it starts anew
                self.free(sequence.req_index)

    def _begin(self, sequence: Sequence) -> tuple[Sequence, list[bytes], int]:
        """Find what the target took from its prefix cache in ours. Failing that, do without those tokens."""
        request = sequence.request
        first = self._unread[sequence.req_index][0][0]
        # All else that the hidden states depend on.
        salt = b"".join(item.key for item in request.prompt.all_media) + bytes(request.adapter)
        whole = self._mirror(sequence, 1, salt)
        return whole if whole[2] >= first else self._mirror(sequence, first + 1, os.urandom(16))

    def _readable(self, own: Sequence) -> int:
        parts = self._unread[own.req_index]
        shift = self._skipped[own.req_index] - 1
        done = own.num_scheduled + shift
        parts[:] = [
            (max(start, done), end, hidden, offset) for start, end, hidden, offset in parts if end > done
        ]
        return parts[-1][1] - shift if parts else 0

    @torch.inference_mode()
    def _prepare(self, chunks: list[Chunk], depth: int) -> None:
        if depth:
            req_indices, hidden = self.runner.sampled_from
            row_of = {req_index: row for row, req_index in enumerate(req_indices.tolist())}
            rows = hidden[self.runner.transfer.upload(np.array([row_of[chunk[0]] for chunk in chunks]))]
        else:
            rows = torch.cat([part for chunk in chunks for part in self._hidden_states(*chunk)])
        cast(MtpDecoder, self.runner.model.decoder).previous[: len(rows)] = rows

    def _prepare_ahead(self, chunks: list[Chunk], last: Guesses, is_uncertain: Tensor) -> None:
        """A guessed token comes with the layer's own hidden state. A certain one keeps the state it had."""
        upload = self.runner.transfer.upload
        previous = cast(MtpDecoder, self.runner.model.decoder).previous
        next_rows = np.minimum(last.rows + 1, len(previous) - 1)
        following = torch.where(is_uncertain[:, None], last.hidden, previous[upload(next_rows)])
        # A request's sampled rows are in the order of their positions.
        order = np.concatenate([np.flatnonzero(last.req_indices == req_index) for req_index, *_ in chunks])
        previous[: len(order)] = following[upload(order)]

    def _hidden_states(self, req_index: int, start: int, end: int) -> list[Tensor]:
        shift = self._skipped[req_index] - 1
        return [
            hidden[max(first, start + shift) + offset : min(last, end + shift) + offset]
            for first, last, hidden, offset in self._unread[req_index]
            if first < end + shift
        ]
