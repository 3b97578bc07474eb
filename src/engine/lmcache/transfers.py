"""The runner's half of the connector to LMCache. connector.py decides what it moves.

Blocks pass through bays: runs of slots in host memory, which the host tier's copier fills and empties.
Threads move them between the bays and LMCache. Each job is a generator that yields instead of waiting.
"""

import logging
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from despina.engine.kv_cache.copy_jobs import (
    AwaitLookup,
    BlockAndSlot,
    CopyJob,
    LoadFromLMCache,
    StoreToLMCache,
)
from despina.engine.lmcache.caller import Caller
from despina.engine.runner.connector import JobState, Poll, RunnerConnector
from despina.engine.runner.host_memory import Copier, Mark

if TYPE_CHECKING:
    from despina.engine.lmcache.store import Store

logger = logging.getLogger(__name__)

NUM_BAYS = 4  # for each direction
_CLOSE_SECONDS = 2.0  # for each thread
_WARNING_INTERVAL_SECONDS = 60.0

Progress = Generator[None, None, bool]  # it returns whether it has succeeded
Search = Callable[[Callable[[bytes], bool]], object]  # it is given a test of whether LMCache has a key


def _poll(progress: Progress) -> JobState:
    try:
        next(progress)
    except StopIteration as end:
        return JobState.SUCCEEDED if end.value else JobState.FAILED
    return JobState.RUNNING


def _wait_for(marks: list[Mark]) -> Generator[None, None, None]:
    while not all(mark.query() for mark in marks):
        yield


def _read_each(store: "Store", keys: list[bytes], rows: np.ndarray) -> None:
    for key, row in zip(keys, rows, strict=False):
        store.read(key, row)


def _close(store: "Store", callers: list[Caller]) -> None:
    """Let the writes end. The store is left open if a call still uses its memory."""
    have_stopped = [caller.stop(_CLOSE_SECONDS) for caller in callers]
    if all(have_stopped):
        closer = Caller("lmcache-close", _CLOSE_SECONDS)
        closer.submit(store.close)
        closer.stop(_CLOSE_SECONDS)


class Transfers(RunnerConnector):
    """Carries out LMCache's jobs. One that LMCache does not answer in time fails."""

    job_types = (AwaitLookup, LoadFromLMCache, StoreToLMCache)

    def __init__(self, store: "Store", copier: Copier, blocks_per_bay: int) -> None:
        """The `copier` has slots for twice `NUM_BAYS` bays."""
        self.blocks_per_bay = blocks_per_bay
        self._store = store
        self._copier = copier
        self._rows = copier.slots.view(torch.uint8).flatten(1).numpy()
        first_slots = range(0, len(self._rows), blocks_per_bay)
        self._load_bays = deque(first_slots[:NUM_BAYS])  # the free ones, each known by its first slot
        self._store_bays = deque(first_slots[NUM_BAYS:])
        self._finder = Caller("lmcache-find", store.options.lookup_timeout_ms / 1000)
        self._reader = Caller("lmcache-read", store.options.blocking_timeout_secs)
        self._writer = Caller("lmcache-write", store.options.blocking_timeout_secs)
        self._lookups: dict[int, Future[Any]] = {}  # by the number of their job; only rank 0 has any
        self._next_warning = 0.0
        self._close = weakref.finalize(self, _close, store, [self._writer, self._reader, self._finder])

    def start(self, job: CopyJob) -> Poll:
        if isinstance(job, AwaitLookup):
            return partial(_poll, self._await_lookup(job))
        if isinstance(job, LoadFromLMCache):
            earlier_steps = self._copier.store_before_step([])
            return partial(_poll, self._load(job, earlier_steps))
        assert isinstance(job, StoreToLMCache)
        if not (job.keys and self._store_bays):  # writes that are stuck may have kept all the bays
            return lambda: JobState.FAILED
        bay = self._store_bays.pop()
        copied = self._copier.store_before_step(self._pairs(job.blocks, bay))
        return partial(_poll, self._write(job.keys, bay, copied))

    def close(self) -> None:
        self._close()
        self._copier.close()

    # Lookups.

    def look_up(self, number: int, search: Search, found: set[bytes]) -> None:
        """Run `search` on a thread, and add the keys that LMCache has to `found`, as job `number`."""
        deadline = time.monotonic() + self._finder.max_seconds
        store = self._store

        def has(key: bytes) -> bool:
            if key not in found and time.monotonic() < deadline and store.has(key):
                found.add(key)
            return key in found

        self._lookups[number] = self._finder.submit(partial(search, has))

    def _await_lookup(self, job: AwaitLookup) -> Progress:
        future = self._lookups.pop(job.number, None)
        if future is None:
            return True
        return (yield from self._await(future, self._finder, "lookup"))

    # Loads.

    def _load(self, job: LoadFromLMCache, earlier_steps: list[Mark]) -> Progress:
        """Load a part in each bay that is free. After a failure, only await those that have started."""
        starts = deque(range(0, len(job.keys), self.blocks_per_bay))
        parts: list[Progress] = []
        has_failed = False
        while True:
            has_failed = has_failed or self._reader.is_stuck
            while starts and self._load_bays and not has_failed:
                start = starts.popleft()
                span = slice(start, start + self.blocks_per_bay)
                bay = self._load_bays.pop()
                parts.append(self._load_part(job.keys[span], job.blocks[span], bay, earlier_steps))
            for part in list(parts):
                state = _poll(part)
                has_failed = has_failed or state == JobState.FAILED
                if state != JobState.RUNNING:
                    parts.remove(part)
            if not parts and (has_failed or not starts):
                return not has_failed
            yield

    def _load_part(self, keys: list[bytes], blocks: list[int], bay: int, after: list[Mark]) -> Progress:
        future = self._reader.submit(partial(_read_each, self._store, keys, self._rows[bay:]))
        has_read = yield from self._await(future, self._reader, "read")
        if has_read:
            yield from _wait_for([self._copier.load(self._pairs(blocks, bay), after)])
        self._free_after(future, bay, self._load_bays)
        return has_read

    # Stores.

    def _write(self, keys: list[bytes], bay: int, copied: list[Mark]) -> Progress:
        yield from _wait_for(copied)
        future = self._writer.submit(partial(self._store.write, keys, self._rows[bay:]))
        has_written = yield from self._await(future, self._writer, "write")
        self._free_after(future, bay, self._store_bays)
        return has_written

    # What they share.

    @staticmethod
    def _pairs(blocks: list[int], bay: int) -> list[BlockAndSlot]:
        return [BlockAndSlot(block, slot) for slot, block in enumerate(blocks, bay)]

    @staticmethod
    def _free_after(future: Future[Any], bay: int, free: deque[int]) -> None:
        """A call that was given up may still use its bay, so that is free only once the call has ended."""
        future.add_done_callback(lambda _: free.append(bay))

    def _await(self, future: Future[Any], caller: Caller, what: str) -> Progress:
        while not (future.done() or caller.is_stuck):
            yield
        if future.done():
            error = future.exception()
        else:
            future.cancel()
            error = TimeoutError(f"no answer in {caller.max_seconds:g} s")
        if error and time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARNING_INTERVAL_SECONDS
            logger.warning(
                "An LMCache %s has failed, so those tokens will be computed again: %r", what, error
            )
        return error is None
