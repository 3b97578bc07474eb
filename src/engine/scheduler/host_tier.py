"""Keeps the blocks that the pool evicts in slots of host memory. runner/host_memory.py moves the bytes.

A block is copied only when the pool reuses it, so the host adds to the pool's room even if it is the smaller.
The pool evicts a prefix's tail before its head, and the host evicts in the order in which it got them.
"""

from functools import partial
from typing import NamedTuple

from despina.engine.kv_cache.block_pool import BlockPool
from despina.engine.kv_cache.copy_jobs import BlockAndSlot, CopyJob, LoadFromHost, StoreToHost
from despina.engine.kv_cache.manager import KVManager
from despina.engine.scheduler.connector import JobBook, OnEnd, SchedulerConnector
from despina.engine.scheduler.counts import SchedulerCounts
from despina.engine.scheduler.sequence import Sequence


class _Load(NamedTuple):
    """A load that has yet to become a job."""

    keys: list[bytes]
    blocks: list[int]
    on_end: OnEnd


class HostTier(SchedulerConnector):
    """A second prefix cache, whose blocks are slots. A job references the slots that it reads or writes."""

    def __init__(self, num_slots: int, bytes_per_block: int) -> None:
        """`bytes_per_block` is for all ranks together."""
        self.slots = BlockPool(num_slots)
        self.slots.on_reuse = lambda _, key: self._report_dropped(key)
        self._bytes_per_block = bytes_per_block
        # These two are what has happened since the last step.
        self._evicted: dict[bytes, int] = {}  # the block that still holds each key, in the order of eviction
        self._loads: list[_Load] = []

    def attach(self, kv: KVManager, jobs: JobBook, counts: SchedulerCounts) -> None:
        super().attach(kv, jobs, counts)
        kv.pool.on_reuse = self._note_evicted

    def has(self, sequence: Sequence, key: bytes) -> bool:
        return key in self._evicted or self.slots.find(key) is not None

    def load(self, sequence: Sequence, keys: list[bytes], blocks: list[int], on_end: OnEnd) -> None:
        self._loads.append(_Load(keys, blocks, on_end))

    def take_jobs(self) -> list[CopyJob]:
        if not (self._evicted or self._loads):
            return []
        loads = self._loads
        evicted = self._evicted
        self._loads = []
        self._evicted = {}

        # The new keys must not take the slots of those that are about to be loaded, or are evicted again.
        wanted = [key for load in loads for key in load.keys]
        kept = self._reference([*wanted, *evicted])
        new_slots = self._give_slots([key for key in evicted if self.slots.find(key) is None], set(wanted))
        load_jobs: list[LoadFromHost] = []
        for load in loads:
            load_jobs += self._open_load(load)

        jobs: list[CopyJob] = []
        if evicted:
            jobs.append(self._open_store(evicted, new_slots, load_jobs))
        self.slots.release([*kept, *new_slots.values()])
        return [*jobs, *load_jobs]

    def _reference(self, keys: list[bytes]) -> list[int]:
        """Reference the slots of those `keys` that have one, and return them."""
        found = [slot for slot in map(self.slots.find, keys) if slot is not None]
        slots = self.slots.acquire(0, list(dict.fromkeys(found)))
        assert slots is not None
        return slots

    def _give_slots(self, keys: list[bytes], wanted: set[bytes]) -> dict[bytes, int]:
        """Reference a new slot for each of `keys`. If too few are free, the first that is not wanted goes."""
        by_worth = sorted(keys, key=wanted.__contains__)
        num_dropped = max(0, len(keys) - self.slots.num_free)
        for key in by_worth[:num_dropped]:
            self._report_dropped(key)
        stored = by_worth[num_dropped:]
        slots = self.slots.acquire(len(stored), [])
        assert slots is not None
        new_slots = dict(zip(stored, slots, strict=True))
        for key, slot in new_slots.items():
            self.slots.cache_full_block(slot, key)
        return new_slots

    def _open_store(
        self, evicted: dict[bytes, int], new_slots: dict[bytes, int], loads: list[LoadFromHost]
    ) -> StoreToHost:
        """Open the job that fills `new_slots`. The step need not wait for blocks that only `loads` write."""
        targets = {pair.block for load in loads for pair in load.pairs}
        urgent: list[BlockAndSlot] = []
        ahead_of_loads: list[BlockAndSlot] = []
        for key, slot in new_slots.items():
            block = evicted[key]
            pairs = ahead_of_loads if block in targets else urgent
            pairs.append(BlockAndSlot(block, slot))
        self.counts.num_offloaded_bytes += len(new_slots) * self._bytes_per_block
        slots = self._reference(list(evicted))  # also those that it had, so that all keep their order
        number = self.jobs.open(partial(self._end_store, slots))
        return StoreToHost(number, urgent, ahead_of_loads)

    def _end_store(self, slots: list[int], has_succeeded: bool) -> None:
        assert has_succeeded  # a copy within a machine fails only with the whole engine
        self.slots.release(slots[::-1])

    def _open_load(self, load: _Load) -> list[LoadFromHost]:
        """Return the job for `load`. It has none if a key that has just been evicted found no slot."""
        slots = self._reference(load.keys)
        if len(slots) < len(load.keys):
            self.slots.release(slots)
            load.on_end(False)  # noqa: FBT003
            return []
        self.counts.num_reloaded_bytes += len(slots) * self._bytes_per_block
        number = self.jobs.open(partial(self._end_load, load, slots))
        return [LoadFromHost(number, list(map(BlockAndSlot, load.blocks, slots)))]

    def _end_load(self, load: _Load, slots: list[int], has_succeeded: bool) -> None:
        """The pool has these keys again, so their slots are the first to go if the host lacks room."""
        self.slots.release(slots)
        if has_succeeded:
            for key in load.keys:
                self.slots.expire(key)
        load.on_end(has_succeeded)

    def _note_evicted(self, block: int, key: bytes) -> None:
        log = self.kv.pool.log
        if log and self.slots.find(key) is None:
            log.copied_to_host(key)
        self._evicted[key] = block

    def _report_dropped(self, key: bytes) -> None:
        log = self.kv.pool.log
        if log:
            log.evicted(key, "host")
