"""Proposes with a checkpoint's own layer for multi-token prediction (MTP).

That layer is a draft model whose row takes a token and the hidden state of the one before. So its sequence is
the target's, less the first token. After a drafted token, the hidden state is the layer's own.
"""

import os
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from despina.engine.runner.step import HiddenStates, StepResult
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.scheduler.output import Chunk
from despina.engine.scheduler.sequence import Sequence
from despina.engine.spec_decode.draft_model import DraftModel, Mirror
from despina.engine.spec_decode.draft_runner import DraftRunner, Guesses
from despina.engine.spec_decode.mtp_layer import MtpDecoder
from despina.engine.spec_decode.step_cost import StepCost

_MAX_UNREAD = 32  # hidden states of a request; these are read even if no draft is wanted, to free them
_MAX_KEPT = 4 * _MAX_UNREAD  # a request with this many finds no room in the pool, and starts anew


class _Span(NamedTuple):
    """The target's hidden states for the positions from `start` to `end` of one request."""

    start: int
    end: int
    hidden: Tensor  # of a whole step
    row_offset: int  # position p is row `p + row_offset`


def _num_positions(spans: list[_Span]) -> int:
    if not spans:
        return 0
    return spans[-1].end - spans[0].start


def _cut_at(spans: list[_Span], position: int) -> None:
    """Drop the hidden states from `position` on. Their tokens were rejected, or are computed again."""
    while spans and spans[-1].end > position:
        last = spans.pop()
        if last.start < position:
            spans.append(_Span(last.start, position, last.hidden, last.row_offset))


class MtpDrafter(DraftModel):
    """Keeps the target's hidden states until the MTP layer has read them."""

    needs_hidden_states = True

    def __init__(self, runner: DraftRunner, limits: SchedulerLimits, cost: StepCost) -> None:
        super().__init__(runner, limits, cost)
        self._decoder = cast(MtpDecoder, runner.model.decoder)
        self._unread: defaultdict[int, list[_Span]] = defaultdict(list)  # by request index, in order

    def can_draft(self, sequence: Sequence, is_ahead: bool) -> bool:
        has_hidden_states = bool(self._unread.get(sequence.req_index))
        return has_hidden_states and len(sequence.token_ids) < self.runner.context_length

    def free(self, req_index: int) -> None:
        super().free(req_index)
        self._unread.pop(req_index, None)

    def observe(self, running: Mapping[int, Sequence], states: HiddenStates) -> None:
        hidden = states.rows.clone()  # a graph's next replay overwrites them
        context_length = self.runner.context_length
        is_due = False
        for req_index, start, end, row_offset in states.chunks.tolist():
            sequence = running.get(req_index)
            if sequence is None or len(sequence.token_ids) >= context_length:
                self.free(req_index)
                continue
            spans = self._unread[req_index]
            if spans and spans[-1].end > start:
                _cut_at(spans, start)
            spans.append(_Span(start, end, hidden, row_offset))
            if end - spans[0].start >= _MAX_UNREAD:
                is_due = True
        if is_due:
            self._read_all(running)

    def _read_all(self, running: Mapping[int, Sequence]) -> None:
        """Read every request's hidden states at once, so that the layer runs in few steps of a full batch."""
        counts = {}  # of tokens to draft: none, since this only reads
        for req_index, spans in self._unread.items():
            if spans and req_index in running:
                counts[running[req_index]] = 0
        reading = self._read(counts)
        while reading.num_tokens:  # a step reads no more than its token budget
            reading = self._read(counts)
        for sequence in counts:
            left_over = self._unread[sequence.req_index]
            if _num_positions(left_over) >= _MAX_KEPT:
                self.free(sequence.req_index)

    def _first_mirror(self, sequence: Sequence) -> Mirror:
        """Copy the whole sequence if possible, and otherwise only the part that has hidden states.

        The tokens that the target took from its prefix cache have none, so they must be in ours.
        """
        request = sequence.request
        first_position = self._unread[sequence.req_index][0].start
        # The hidden states depend on the media and the adapter too.
        media_keys = b"".join(item.key for item in request.prompt.all_media)
        salt = media_keys + bytes(request.adapter)
        whole = self._mirror(sequence, num_skipped=1, salt=salt)
        if whole.num_cached >= first_position:
            return whole
        unique_salt = os.urandom(16)  # a copy that lacks its start must share no blocks
        return self._mirror(sequence, num_skipped=first_position + 1, salt=unique_salt)

    def _target_offset(self, req_index: int) -> int:
        """Return how far the hidden state that a row reads stands past the row's own position."""
        return self._skipped[req_index] - 1

    def _readable(self, own: Sequence) -> int:
        """Drop the hidden states that have been read, and return the position at which the others end."""
        offset = self._target_offset(own.req_index)
        first_unread = own.num_scheduled + offset
        spans = []
        for start, end, hidden, row_offset in self._unread[own.req_index]:
            if end > first_unread:
                spans.append(_Span(max(start, first_unread), end, hidden, row_offset))
        self._unread[own.req_index] = spans
        if not spans:
            return 0
        return spans[-1].end - offset

    @torch.inference_mode()
    def _prepare_reading(self, chunks: list[Chunk]) -> None:
        parts = []
        for req_index, start, end in chunks:
            offset = self._target_offset(req_index)
            for span in self._unread[req_index]:
                if span.start < end + offset:
                    first_row = max(span.start, start + offset) + span.row_offset
                    end_row = min(span.end, end + offset) + span.row_offset
                    parts.append(span.hidden[first_row:end_row])
        hidden = torch.cat(parts)
        self._decoder.previous[: len(hidden)] = hidden

    @torch.inference_mode()
    def _prepare_next(self, chunks: list[Chunk], last: StepResult) -> None:
        assert last.sampled_from
        req_indices = last.sampled_from.req_indices.tolist()
        row_of = {req_index: row for row, req_index in enumerate(req_indices)}
        rows = np.array([row_of[req_index] for req_index, _, _ in chunks])
        device_rows = self.runner.transfer.upload(rows)
        hidden = last.sampled_from.hidden[device_rows]
        self._decoder.previous[: len(hidden)] = hidden

    def _prepare_next_ahead(self, chunks: list[Chunk], last: Guesses, is_uncertain: Tensor) -> None:
        """Give a guessed token the layer's own hidden state. A certain token keeps the state that it had."""
        upload = self.runner.transfer.upload
        previous = self._decoder.previous
        next_rows = np.minimum(last.rows + 1, len(previous) - 1)
        kept = previous[upload(next_rows)]
        following = torch.where(is_uncertain[:, None], last.hidden, kept)
        # A request's sampled rows are in the order of their positions.
        rows_by_chunk = []
        for req_index, _, _ in chunks:
            rows_by_chunk.append(np.flatnonzero(last.req_indices == req_index))
        order = np.concatenate(rows_by_chunk)
        previous[: len(order)] = following[upload(order)]
