"""Finds the less urgent requests that hold what a waiting one needs to start.

That may be an adapter's slot, the steps that a long prompt would take, a request index, or blocks.
"""

from collections.abc import Iterable, Iterator

from despina.engine.kv_cache.manager import KVManager, Needs
from despina.engine.scheduler.adapter_slots import has_adapter_slot, users_of_one_slot
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.scheduler.sequence import Sequence


def _blocks_of(sequences: Iterable[Sequence]) -> set[int]:
    blocks: set[int] = set()
    for sequence in sequences:
        for table, first in zip(sequence.block_ids, sequence.first_blocks, strict=True):
            blocks.update(table[first:])
    return blocks


class Displacement:
    """Chooses the victims of an urgent request. It preempts none itself: the scheduler does."""

    def __init__(self, running: dict[int, Sequence], kv: KVManager, limits: SchedulerLimits) -> None:
        """`running` is the scheduler's own dictionary, with the oldest first."""
        self._running = running
        self._kv = kv
        self._limits = limits

    def victims_for(
        self, sequence: Sequence, hashes: list[bytes], candidates: list[Sequence]
    ) -> Iterator[Sequence]:
        """Yield those of `candidates` that `sequence` displaces, or none if it could not start anyway.

        Preempt each before taking the next, since only the pool knows how many blocks that frees.
        """
        in_the_way = self._in_the_way(sequence, candidates)
        if in_the_way is None:
            return
        needs = self._needs(sequence, hashes)
        if not self._would_fit(needs, candidates):
            return
        yield from in_the_way
        for candidate in candidates:
            if not self._shortfall(needs):
                return
            if candidate not in in_the_way:
                yield candidate

    def _in_the_way(self, sequence: Sequence, candidates: list[Sequence]) -> list[Sequence] | None:
        """Return the `candidates` that must go for reasons other than blocks, or None if that is in vain."""
        limits = self._limits
        running = self._running.values()
        in_the_way: list[Sequence] = []

        # An adapter's slot.
        if not has_adapter_slot(sequence, running, limits.num_adapter_slots):
            in_the_way = users_of_one_slot(candidates, running)
            if not in_the_way:
                return None

        # No request starts until the newest has its whole prompt. Without a cache, its work would be lost.
        newest = next(reversed(running))
        tokens_per_step = min(limits.token_budget, limits.prefill_budget)
        if newest.num_unscheduled > tokens_per_step and newest not in in_the_way:
            if newest not in candidates or not limits.prefix_caching:
                return None
            in_the_way.append(newest)

        # A request index.
        if not in_the_way and len(running) == limits.max_num_reqs:
            in_the_way.append(candidates[0])
        return in_the_way

    def _would_fit(self, needs: Needs, leaving: list[Sequence]) -> bool:
        """Return whether the pool would have room without `leaving`. A block that others use stays."""
        shortfall = self._shortfall(needs)
        if not shortfall:
            return True
        staying = set(self._running.values()).difference(leaving)
        freed = _blocks_of(leaving).difference(_blocks_of(staying), needs.reused)
        return shortfall <= len(freed)

    def _shortfall(self, needs: Needs) -> int:
        return self._kv.pool.shortfall(needs.num_new, needs.reused)

    def _needs(self, sequence: Sequence, hashes: list[bytes]) -> Needs:
        """Return the blocks that the waiting `sequence` needs for a first chunk of the usual length."""
        start = self._kv.find_prefix(sequence, hashes)
        end = len(sequence.token_ids)
        if self._limits.chunked_prefill:
            end = min(end, start + self._limits.token_budget)
        for span in sequence.request.prompt.bidirectional_spans:
            if span.start < end < span.end:
                end = span.end
        return self._kv.needs(sequence, hashes, start, end)
