"""Finds the less urgent requests that hold what a waiting one needs to start.

That may be an adapter's slot, the steps that a long prompt would take, a request index, or blocks.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from despina.engine.kv_cache.manager import KVManager, Needs
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.scheduler.sequence import Sequence


def _blocks_of(sequences: Iterable[Sequence]) -> set[int]:
    blocks: set[int] = set()
    for sequence in sequences:
        for table, first in zip(sequence.block_ids, sequence.first_blocks, strict=True):
            blocks.update(table[first:])
    return blocks


class Displacement:
    def __init__(self, running: dict[int, Sequence], kv: KVManager, limits: SchedulerLimits) -> None:
        """`running` is the scheduler's own dictionary, with the oldest first."""
        self._running = running
        self._kv = kv
        self._limits = limits

    def victims_for(
        self, sequence: Sequence, hashes: list[bytes], candidates: list[Sequence], has_adapter_slot: bool
    ) -> Iterator[Sequence]:
        """Yield those of `candidates` that `sequence` displaces, or none if it could not start anyway.

        Preempt each before taking the next, since only the pool knows how many blocks that frees.
        """
        in_the_way: list[Sequence] = []
        if not has_adapter_slot:
            in_the_way = self._users_of_an_adapter(candidates)
            if not in_the_way:
                return
        # No request starts until the newest has its whole prompt. Without a cache, its work would be lost.
        newest = next(reversed(self._running.values()))
        tokens_per_step = min(self._limits.token_budget, self._limits.prefill_budget)
        if newest.num_unscheduled > tokens_per_step and newest not in in_the_way:
            if newest not in candidates or not self._limits.prefix_caching:
                return
            in_the_way.append(newest)
        if not in_the_way and len(self._running) == self._limits.max_num_reqs:
            in_the_way.append(candidates[0])
        needs = self._needs(sequence, hashes)
        if not self._would_fit(needs, candidates):
            return
        yield from in_the_way
        for candidate in candidates:
            if not self._shortfall(needs):
                return
            if candidate not in in_the_way:
                yield candidate

    def _users_of_an_adapter(self, candidates: list[Sequence]) -> list[Sequence]:
        """Return the fewest `candidates` whose preemption frees an adapter's slot, or none if none would."""
        num_users = Counter(sequence.request.adapter for sequence in self._running.values())
        by_adapter: defaultdict[int, list[Sequence]] = defaultdict(list)
        for candidate in candidates:
            by_adapter[candidate.request.adapter].append(candidate)
        choices = [
            users for adapter, users in by_adapter.items() if adapter and len(users) == num_users[adapter]
        ]
        return min(choices, key=len, default=[])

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
