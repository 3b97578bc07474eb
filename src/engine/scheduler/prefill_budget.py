"""Decides how long the prompt chunks of a step may be.

Every step has a budget of tokens. While requests decode, its other work is bounded too, so that their tokens
keep coming.
"""

import math

from despina.engine.request import Span
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.scheduler.sequence import Sequence


class PrefillBudget:
    """What is left for prompts in the step being scheduled."""

    __slots__ = ("_limits", "is_first", "tokens", "work")

    def __init__(self, limits: SchedulerLimits, num_decode_rows: int, has_decodes: bool) -> None:
        self._limits = limits
        self.tokens = limits.token_budget - num_decode_rows
        # In tokens at a prompt's start. Later tokens cost more, and encoding media counts too.
        self.work = limits.prefill_budget if has_decodes else math.inf
        self.is_first = True  # no prefill has been scheduled yet

    @property
    def has_room(self) -> bool:
        return self.tokens > 0 and self.work >= 1

    def chunk_end(self, sequence: Sequence, start: int) -> int:
        """Return the end of the longest chunk that fits, or `start` if none does."""
        affordable = max(1, self.work / self._limits.token_cost(start))
        length = int(min(self.tokens, affordable))
        end = min(start + length, len(sequence.token_ids))
        for span_start, span_end in self._unsplittable_spans(sequence):
            if not span_start < end < span_end:
                continue
            if span_start > start:
                return span_start
            if self.is_first:  # it may exceed the budget, or it would wait for ever
                return span_end
            return start
        return end

    def charge(self, sequence: Sequence, start: int, end: int) -> None:
        """Take a chunk from the budget. No other follows a chunk that leaves its prompt unfinished."""
        length = end - start
        if end == len(sequence.token_ids):
            self.tokens -= length
        else:
            self.tokens = 0
        self.work -= length * self._limits.token_cost(start)
        self.is_first = False

    def _unsplittable_spans(self, sequence: Sequence) -> list[Span]:
        if self._limits.chunked_prefill:
            return sequence.request.prompt.bidirectional_spans
        return [Span(0, len(sequence.token_ids))]
