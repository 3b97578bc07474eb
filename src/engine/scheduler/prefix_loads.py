"""Brings a waiting request's prefix into the prefix cache from a connector, while other requests run.

The request leaves the queue meanwhile. It then comes back at the front, and is admitted like any other. So
after a load that has failed, it finds a shorter prefix and computes the rest.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from despina.engine.kv_cache.copy_jobs import CopyJob
from despina.engine.kv_cache.manager import KVManager, PrefixBlock
from despina.engine.kv_offer import KVOffer
from despina.engine.scheduler.connector import JobBook, SchedulerConnector
from despina.engine.scheduler.counts import SchedulerCounts
from despina.engine.scheduler.sequence import Sequence
from despina.engine.scheduler.waiting_queue import WaitingQueue

_LOOKUP = b"lookup"  # what a wait has in place of keys, while a connector finds out which it has


@dataclass
class _Wait:
    """What a sequence that is out of the queue waits for, and the blocks that are kept for it."""

    keys: set[bytes]
    held: list[int] = field(default_factory=list)


class PrefixLoads:
    """Starts the loads, and holds the requests that wait for them."""

    def __init__(
        self,
        kv: KVManager,
        waiting: WaitingQueue,
        connectors: Iterable[SchedulerConnector],
        counts: SchedulerCounts,
    ) -> None:
        """A block comes from the first of the `connectors` that has it. Its jobs also start first."""
        self.jobs = JobBook()
        self.connectors = list(connectors)
        self._kv = kv
        self._waiting = waiting
        self._counts = counts
        self._waits: dict[Sequence, _Wait] = {}  # oldest first
        self._looked_up: set[Sequence] = set()  # those whose lookups have ended in this step
        self._returned = OrderedDict[Sequence, None]()  # those that are back in the queue, in its order
        self._arriving: set[bytes] = set()  # the keys of all loads
        for connector in self.connectors:
            connector.attach(kv, self.jobs, counts)

    def __len__(self) -> int:
        return len(self._waits)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._waits

    def start(self, sequence: Sequence, hashes: list[bytes], num_cached: int) -> bool:
        """Take `sequence` out of the queue, if more than `num_cached` tokens can be loaded for it."""
        if not self.connectors or sequence.num_before_load is not None:
            return False
        if self._look_up(sequence, hashes):
            return True
        kv = self._kv
        length = kv.find_prefix(sequence, hashes, is_elsewhere=partial(self._can_come, sequence))
        if length <= num_cached:
            return False
        prefix = kv.prefix_blocks(sequence, hashes, length)
        present = [entry.block for entry in prefix if entry.block is not None]
        missing = [entry for entry in prefix if entry.block is None]
        to_load = [entry for entry in missing if entry.key not in self._arriving]

        # Blocks for the rest are held too. Without them, its admission might wait until the load is evicted.
        num_further = kv.needs(sequence, hashes, length, length + 1).num_new
        acquired = kv.pool.acquire(len(to_load) + num_further, present)
        if acquired is None:
            return False
        first_further = len(present) + len(to_load)
        targets = acquired[len(present) : first_further]
        keys = {entry.key for entry in missing}
        self._waits[sequence] = _Wait(keys, held=present + acquired[first_further:])
        self._take_out(sequence)
        sequence.num_before_load = num_cached
        self._load(sequence, hashes, dict(zip(to_load, targets, strict=True)))
        return True

    def _take_out(self, sequence: Sequence) -> None:
        self._waiting.remove(sequence)
        self._returned.pop(sequence, None)

    def _look_up(self, sequence: Sequence, hashes: list[bytes]) -> bool:
        """Take `sequence` out of the queue, if a connector must first ask a store what it has."""
        on_end = partial(self._end_lookup, sequence)
        if not any(connector.look_up(sequence, hashes, on_end) for connector in self.connectors):
            return False
        self._waits[sequence] = _Wait({_LOOKUP})
        self._take_out(sequence)
        return True

    def _end_lookup(self, sequence: Sequence, has_succeeded: bool) -> None:
        self._looked_up.add(sequence)

    def requeue_looked_up(self) -> None:
        """Queue those whose lookups have ended, in their order, behind all that have come back before.

        Ahead of those, their loads would evict what has just been loaded.
        """
        if not self._looked_up:
            return
        ready = [sequence for sequence in self._waits if sequence in self._looked_up]
        self._looked_up.clear()
        for sequence in self._returned:
            self._waiting.remove(sequence)
        for sequence in ready:
            self.cancel(sequence)
            self._returned[sequence] = None
        for sequence in reversed(self._returned):
            self._waiting.add(sequence, at_front=True)

    def _can_come(self, sequence: Sequence, key: bytes) -> bool:
        return key in self._arriving or any(connector.has(sequence, key) for connector in self.connectors)

    def _load(self, sequence: Sequence, hashes: list[bytes], targets: dict[PrefixBlock, int]) -> None:
        """Have each of the `targets` filled by the first connector that has its entry."""
        for connector in self.connectors:
            entries = [entry for entry in targets if connector.has(sequence, entry.key)]
            if not entries:
                continue
            own = {entry: targets.pop(entry) for entry in entries}
            keys = [entry.key for entry in own]
            self._arriving.update(keys)
            connector.load(sequence, keys, list(own.values()), partial(self._end, sequence, hashes, own))

    def _end(
        self, sequence: Sequence, hashes: list[bytes], targets: dict[PrefixBlock, int], has_succeeded: bool
    ) -> None:
        """Cache what a load has brought, even if its `sequence` has left. Queue those that wait no more."""
        if has_succeeded:
            for entry, block in targets.items():
                self._kv.cache_loaded(sequence, hashes, entry, block)
        else:
            self._counts.num_failed_loads += 1
        self._kv.pool.release(list(targets.values()))
        keys = [entry.key for entry in targets]
        self._arriving.difference_update(keys)
        for other, wait in reversed(list(self._waits.items())):  # so that the oldest ends at the front
            self._hold([key for key in keys if key in wait.keys], wait)
            wait.keys.difference_update(keys)
            if not wait.keys:
                self.cancel(other)
                self._waiting.add(other, at_front=True)
                self._returned[other] = None
                self._returned.move_to_end(other, last=False)

    def _hold(self, keys: list[bytes], wait: _Wait) -> None:
        """Keep the blocks of those `keys` that have arrived, while the others have yet to."""
        pool = self._kv.pool
        blocks = [block for block in map(pool.find, keys) if block is not None]
        wait.held += pool.acquire(0, blocks) or []

    def cancel(self, sequence: Sequence) -> None:
        """Stop holding `sequence`. Its loads go on."""
        wait = self._waits.pop(sequence)
        self._kv.pool.release(wait.held)

    def note_admission(self, sequence: Sequence, num_cached: int) -> None:
        """Count what the connectors have done for `sequence`, which starts after `num_cached` tokens."""
        if not self.connectors:
            return
        num_local = num_cached
        if sequence.num_before_load is not None:
            num_local = min(num_cached, sequence.num_before_load)
        self._counts.num_external_queries += len(sequence.token_ids) - num_local
        self._counts.num_external_hits += num_cached - num_local
        sequence.num_before_load = None
        self.settle(sequence)

    def offer(self, sequence: Sequence) -> KVOffer | None:
        offers = (connector.offer(sequence) for connector in self.connectors)
        return next(filter(None, offers), None)

    def settle(self, sequence: Sequence) -> None:
        self._returned.pop(sequence, None)
        for connector in self.connectors:
            connector.settle(sequence)

    def take_jobs(self) -> list[CopyJob]:
        jobs = []
        for connector in self.connectors:
            jobs += connector.take_jobs()
        return jobs
