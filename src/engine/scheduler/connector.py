"""The scheduler's half of a KV connector: a place outside the pool that may hold a request's prefix.

runner/connector.py has the other half, which moves the bytes.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable

from despina.engine.kv_cache.copy_jobs import CopyJob
from despina.engine.kv_cache.manager import KVManager
from despina.engine.kv_offer import KVOffer
from despina.engine.scheduler.counts import SchedulerCounts
from despina.engine.scheduler.sequence import Sequence

OnEnd = Callable[[bool], None]  # it is told whether the job has succeeded on every rank


class JobBook:
    """Numbers the copy jobs of all connectors, and knows what to do when each ends."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._on_end: dict[int, OnEnd] = {}

    def __len__(self) -> int:
        return len(self._on_end)

    def open(self, on_end: OnEnd) -> int:
        """Return the number for a new job."""
        number = next(self._numbers)
        self._on_end[number] = on_end
        return number

    def close(self, number: int, has_succeeded: bool) -> None:
        on_end = self._on_end.pop(number)
        on_end(has_succeeded)


class SchedulerConnector(ABC):
    """Knows blocks by their keys in the prefix cache, so it serves every kind of cache alike."""

    def attach(self, kv: KVManager, jobs: JobBook, counts: SchedulerCounts) -> None:
        """Take the scheduler's manager, book of jobs and counts. This comes before any other call."""
        self.kv = kv
        self.jobs = jobs
        self.counts = counts

    def look_up(self, sequence: Sequence, hashes: list[bytes], on_end: OnEnd) -> bool:
        """Open a job that finds out what `has` must know for `sequence`. Return False if it needs none."""
        return False

    @abstractmethod
    def has(self, sequence: Sequence, key: bytes) -> bool:
        """Say whether `load` could bring `sequence` the block with this `key`."""

    @abstractmethod
    def load(self, sequence: Sequence, keys: list[bytes], blocks: list[int], on_end: OnEnd) -> None:
        """Open a job that fills `blocks` with the contents of `keys`, and call `on_end` when it ends."""

    @abstractmethod
    def take_jobs(self) -> list[CopyJob]:
        """Return the jobs for the step that is about to be launched."""

    def offer(self, sequence: Sequence) -> KVOffer | None:
        """Keep the blocks of the prompt that `sequence` has just computed, for another engine to read."""
        return None

    def settle(self, sequence: Sequence) -> None:  # noqa: B027
        """Note that `sequence` has started to run, or has left. This may be called more than once."""
