"""Copies one rank's part of the blocks between the pool and host memory. scheduler/host_tier.py says which.

Only the stores of blocks that a step overwrites come before that step. All other copies form one queue, of
which a part is started after each step, so a large load holds up no step for long.
"""

from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch

from despina.engine.kv_cache.copy_jobs import BlockAndSlot, CopyJob, LoadFromHost, StoreToHost
from despina.engine.kv_cache.pool import KVPool
from despina.engine.runner.connector import JobState, Poll, RunnerConnector

_CPU_BYTES_PER_STEP = 64 << 20  # this takes about as long as a small model's decode


class Mark(Protocol):
    """A point in a device's work. A CUDA event is one."""

    def query(self) -> bool:
        """Return whether the device has come this far."""


class Copier(Protocol):
    """Moves blocks on one kind of device. No method waits for a GPU."""

    slots: torch.Tensor  # in host memory, one row for each
    blocks_per_part: int  # the most that `store` and `load` take
    max_open_parts: int  # that may have been started, and not have ended

    def store_before_step(self, pairs: list[BlockAndSlot]) -> list[Mark]:
        """Save the blocks from all later steps. The marks follow that copy, and all the steps so far."""

    def store(self, pairs: list[BlockAndSlot], after: list[Mark]) -> Mark:
        """Copy blocks to their slots, `after` these marks and the earlier calls of `store` and `load`."""

    def load(self, pairs: list[BlockAndSlot], after: list[Mark]) -> Mark:
        """Copy slots to their blocks, in the same order as `store`."""

    def close(self) -> None: ...


class _Passed:
    def query(self) -> bool:
        return True


class CpuCopier:
    """Copies at once, on the steps' thread. A thread of its own would only take their cores."""

    max_open_parts = 1

    def __init__(self, pool: KVPool, num_slots: int) -> None:
        self._blocks = pool.block_bytes.transpose(0, 1)
        # Left empty, so that the system backs a slot only when it is first used.
        self.slots = torch.empty((num_slots, *self._blocks.shape[1:]), dtype=self._blocks.dtype)
        self.blocks_per_part = max(1, _CPU_BYTES_PER_STEP // pool.layout.bytes_per_block)

    def store_before_step(self, pairs: list[BlockAndSlot]) -> list[Mark]:
        return [self.store(pairs, after=[])]

    def store(self, pairs: list[BlockAndSlot], after: list[Mark]) -> Mark:
        for block, slot in pairs:
            self.slots[slot].copy_(self._blocks[block])
        return _Passed()

    def load(self, pairs: list[BlockAndSlot], after: list[Mark]) -> Mark:
        for block, slot in pairs:
            self._blocks[block].copy_(self.slots[slot])
        return _Passed()

    def close(self) -> None:
        pass


@dataclass(eq=False)
class _Job:
    """How far a job has come."""

    is_load: bool
    left: deque[BlockAndSlot]  # those that have yet to be started
    after: list[Mark]  # what its next part must follow; once none is left, what it ends with

    @property
    def has_ended(self) -> bool:
        return not self.left and all(mark.query() for mark in self.after)


class HostMemory(RunnerConnector):
    """Carries out the host's jobs. They end in the order in which they came."""

    job_types = (StoreToHost, LoadFromHost)

    def __init__(self, copier: Copier) -> None:
        self._copier = copier
        self._jobs = deque[_Job]()  # those that have not ended
        self._open_parts = deque[Mark]()

    def start(self, job: CopyJob) -> Poll:
        assert isinstance(job, StoreToHost | LoadFromHost)
        is_load = isinstance(job, LoadFromHost)
        urgent = job.urgent if isinstance(job, StoreToHost) else []
        marks = self._copier.store_before_step(urgent)
        state = _Job(is_load, deque(job.pairs), after=marks)
        self._jobs.append(state)
        return partial(self._poll, state)

    def advance(self) -> None:
        copier = self._copier
        while self._open_parts and self._open_parts[0].query():
            self._open_parts.popleft()
        for job in self._jobs:
            copy = copier.load if job.is_load else copier.store
            while job.left and len(self._open_parts) < copier.max_open_parts:
                count = min(len(job.left), copier.blocks_per_part)
                part = [job.left.popleft() for _ in range(count)]
                mark = copy(part, job.after)
                job.after = [] if job.left else [mark]  # its later parts follow this one anyway
                self._open_parts.append(mark)
        while self._jobs and self._jobs[0].has_ended:
            self._jobs.popleft()

    def _poll(self, job: _Job) -> JobState:
        return JobState.RUNNING if job in self._jobs else JobState.SUCCEEDED

    def close(self) -> None:
        self._copier.close()
