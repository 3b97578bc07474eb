"""The runner's half of a KV connector, which moves one rank's part of the blocks.

scheduler/connector.py has the other half, which decides what is moved.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import IntEnum

import torch
import torch.distributed as dist

from despina.engine.kv_cache.copy_jobs import CopyJob

_POLL_SECONDS = 0.0005  # between steps that have nothing to do but to wait for jobs


class JobState(IntEnum):
    """How far a job is on one rank. Its state for all ranks is the least of theirs."""

    RUNNING = 0
    FAILED = 1
    SUCCEEDED = 2


Poll = Callable[[], JobState]  # it never waits, and is not called again once the job has ended


class RunnerConnector(ABC):
    """Carries out some kinds of job. Its methods are called on the thread that runs the steps."""

    job_types: tuple[type, ...]

    @abstractmethod
    def start(self, job: CopyJob) -> Poll:
        """Start `job` without waiting for the device, on which the step before may still run."""

    def advance(self) -> None:  # noqa: B027
        """Do a bounded part of the jobs' work. While any job is open, this follows each step's launch."""

    def close(self) -> None:  # noqa: B027
        """Free what would outlive the engine."""


class OpenJobs:
    """One rank's connectors, and their jobs that have yet to end on some rank."""

    def __init__(self, num_ranks: int) -> None:
        self.connectors: list[RunnerConnector] = []  # start-up adds them
        self._has_peers = num_ranks > 1
        self._polls: dict[int, Poll] = {}  # by number, in the same order on every rank
        self._states: dict[int, JobState] = {}

    def __bool__(self) -> bool:
        return bool(self._polls)

    def start(self, jobs: list[CopyJob]) -> None:
        for job in jobs:
            connector = next(known for known in self.connectors if isinstance(job, known.job_types))
            self._polls[job.number] = connector.start(job)
            self._states[job.number] = JobState.RUNNING

    def take_ended(self, is_idle: bool) -> dict[int, bool]:
        """Return whether each job has succeeded, of those that have now ended on every rank."""
        for connector in self.connectors:
            connector.advance()
        for number, poll in self._polls.items():
            if self._states[number] == JobState.RUNNING:
                self._states[number] = poll()
        states: list[int] = list(self._states.values())
        if self._has_peers:
            least = torch.tensor(states)
            dist.all_reduce(least, dist.ReduceOp.MIN)
            states = least.tolist()
        ended = {}
        for number, state in zip(list(self._states), states, strict=True):
            if state != JobState.RUNNING:
                ended[number] = state == JobState.SUCCEEDED
                del self._polls[number], self._states[number]
        if is_idle and not ended:
            time.sleep(_POLL_SECONDS)
        return ended

    def close(self) -> None:
        for connector in self.connectors:
            connector.close()
