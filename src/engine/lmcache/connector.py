"""The scheduler's half of the connector to LMCache. transfers.py moves the bytes.

A block is stored soon after it is computed, so that other engines can find it. None is held for that: if
LMCache is slower than the engine, blocks wait in the prefix cache, and those evicted meanwhile are left out.
"""

from collections import OrderedDict
from functools import partial

from despina.engine.kv_cache.copy_jobs import AwaitLookup, CopyJob, LoadFromLMCache, StoreToLMCache
from despina.engine.kv_cache.manager import KVManager
from despina.engine.lmcache.transfers import NUM_BAYS, Transfers
from despina.engine.scheduler.connector import JobBook, OnEnd, SchedulerConnector
from despina.engine.scheduler.counts import SchedulerCounts
from despina.engine.scheduler.sequence import Sequence


class LMCacheConnector(SchedulerConnector):
    """Only rank 0 looks keys up. If another rank lacks its part, the load fails."""

    def __init__(self, transfers: Transfers, kv_role: str, bytes_per_block: int) -> None:
        """`bytes_per_block` is for all ranks together."""
        self._transfers = transfers
        self._kv_role = kv_role
        self._bytes_per_block = bytes_per_block
        self._found: dict[Sequence, set[bytes]] = {}  # for each waiting sequence that has had its lookup
        self._new_jobs: list[CopyJob] = []
        self._unstored = OrderedDict[bytes, None]()  # keys, oldest first
        self._next_store: int | None = None  # its job is opened early, so that the engine does not go idle
        self._num_stores = 0  # that have been started, and have not ended

    def attach(self, kv: KVManager, jobs: JobBook, counts: SchedulerCounts) -> None:
        super().attach(kv, jobs, counts)
        if self._kv_role != "kv_consumer":
            kv.on_computed = self._note_computed

    def take_jobs(self) -> list[CopyJob]:
        jobs = self._new_jobs
        self._new_jobs = []
        if self._next_store is not None and self._num_stores < NUM_BAYS:
            jobs.append(self._start_store(self._next_store))
        return jobs

    # Loading.

    def look_up(self, sequence: Sequence, hashes: list[bytes], on_end: OnEnd) -> bool:
        if self._kv_role == "kv_producer" or sequence.remote_kv or sequence in self._found:
            return False
        self._found[sequence] = set()
        if self.kv.has_whole_prefix(sequence, hashes):
            return False
        number = self.jobs.open(on_end)
        # On another thread, this reads a prefix cache that changes. That is safe, as it only picks the keys.
        search = partial(self.kv.find_prefix, sequence, hashes)
        self._transfers.look_up(number, search, self._found[sequence])
        self._new_jobs.append(AwaitLookup(number))
        return True

    def has(self, sequence: Sequence, key: bytes) -> bool:
        return key in self._found.get(sequence, ())

    def load(self, sequence: Sequence, keys: list[bytes], blocks: list[int], on_end: OnEnd) -> None:
        number = self.jobs.open(partial(self._end_load, len(keys), on_end))
        self._new_jobs.append(LoadFromLMCache(number, keys, blocks))

    def _end_load(self, num_blocks: int, on_end: OnEnd, has_succeeded: bool) -> None:
        if has_succeeded:
            self.counts.num_reloaded_bytes += num_blocks * self._bytes_per_block
        on_end(has_succeeded)

    def settle(self, sequence: Sequence) -> None:
        self._found.pop(sequence, None)

    # Storing.

    def _note_computed(self, key: bytes) -> None:
        self._unstored[key] = None
        self._open_next_store()

    def _open_next_store(self) -> None:
        if self._unstored and self._next_store is None:
            self._next_store = self.jobs.open(self._end_store)

    def _start_store(self, number: int) -> StoreToLMCache:
        """Take one bay's worth of the blocks that are still in the prefix cache."""
        blocks: dict[bytes, int] = {}
        while self._unstored and len(blocks) < self._transfers.blocks_per_bay:
            key, _ = self._unstored.popitem(last=False)
            block = self.kv.pool.find(key)
            if block is not None:
                blocks[key] = block
        self.counts.num_offloaded_bytes += len(blocks) * self._bytes_per_block
        self._num_stores += 1
        self._next_store = None
        self._open_next_store()
        return StoreToLMCache(number, list(blocks), list(blocks.values()))

    def _end_store(self, has_succeeded: bool) -> None:
        self._num_stores -= 1
