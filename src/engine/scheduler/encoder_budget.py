"""Holds a prompt chunk back while encoding its media would stall the decodes.

The runner then encodes the media over several steps, a few layers at a time.
"""

import math
from collections.abc import Callable

from despina.engine.request import MediaItem
from despina.engine.scheduler.output import SchedulerOutput
from despina.engine.scheduler.prefill_budget import PrefillBudget
from despina.engine.scheduler.sequence import Sequence

# Gives the work that an item's embeddings still need, in tokens. It is 0 once they are in the encoder cache.
EncoderCost = Callable[[MediaItem], float]


def _media_of_chunk(sequence: Sequence, start: int, end: int) -> list[MediaItem]:
    """List the media that a chunk needs. Those for cross-attention are needed at the admission."""
    prompt = sequence.request.prompt
    media = [item for item in prompt.media if item.overlaps(start, end)]
    if prompt.cross and not sequence.is_running:
        media += prompt.cross.media
    return media


class EncoderBudget:
    """Charges the encoder's work to a step's prefill budget."""

    def __init__(self, encoder_cost: EncoderCost) -> None:
        self._encoder_cost = encoder_cost

    def admits(
        self, sequence: Sequence, start: int, end: int, budget: PrefillBudget, scheduled: SchedulerOutput
    ) -> bool:
        """Return whether `budget` covers a chunk together with its media, and charge it for those if so.

        If not, and no other prompt is in the step, have `scheduled` spend the budget on encoding them.
        """
        if budget.work == math.inf:
            return True
        media = _media_of_chunk(sequence, start, end)
        costs = self._costs(sequence, media)
        if not costs:
            return True
        encoder_work = sum(costs.values())
        if encoder_work + end - start <= budget.work:
            budget.work -= encoder_work
            return True
        if budget.is_first:
            scheduled.encode_ahead = [item for item in media if item.key in costs]
            scheduled.encoder_budget = budget.work
        return False

    def _costs(self, sequence: Sequence, media: list[MediaItem]) -> dict[bytes, float]:
        """Return the work for each of `media` that `sequence` still waits for, by its key."""
        costs = {}
        for item in media:
            if item.key in sequence.encoded_keys:
                continue
            cost = self._encoder_cost(item)
            if cost:
                costs[item.key] = cost
            else:
                # Never wait for this item again, even if it is evicted. Otherwise a prompt whose media exceed
                # the encoder cache would wait for ever.
                sequence.encoded_keys.add(item.key)
        return costs
