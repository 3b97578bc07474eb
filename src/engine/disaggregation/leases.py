"""One rank's side of the leases under which its engine offers blocks.

A reader takes the blocks without asking, so a lease may end while they are being read. Each lease therefore
has a word in registered memory, which changes before its blocks are released. The reader reads that word
after the blocks, and drops them if it has changed.

A word passes from the lease `n` straight to the lease `n + NUM_WORDS`. So it is right even before this rank
hears of a lease, and an offer need not wait for a step.
"""

import secrets
import time
from functools import partial

import numpy as np

from despina.engine.config.nixl_options import NixlOptions
from despina.engine.disaggregation.agent import Agent, PoolMemory
from despina.engine.disaggregation.lease_words import NUM_WORDS, lease_of_message
from despina.engine.kv_cache.copy_jobs import CopyJob, HoldLease
from despina.engine.kv_offer import Peer
from despina.engine.runner.connector import JobState, Poll, RunnerConnector


class Leases(RunnerConnector):
    """A lease's job succeeds when its reader releases it, and fails when its time is up."""

    job_types = (HoldLease,)

    def __init__(self, pool: PoolMemory, options: NixlOptions) -> None:
        self._pool = pool  # which must outlive the agent
        self._seconds = options.kv_lease_duration
        # A word is its lease's number plus this stamp, so that no other memory can be taken for it.
        self._stamp = 1 + secrets.randbits(61)
        self._words = self._stamp + np.arange(NUM_WORDS, dtype=np.int64)
        self._agent = Agent(options.backends[0], pool, self._words)
        self.peer = Peer(
            metadata=self._agent.metadata(),
            device_index=pool.device_index,
            pool_address=pool.address,
            piece_stride=pool.piece_stride,
            words_address=self._words.ctypes.data,
            stamp=self._stamp,
        )

    def start(self, job: CopyJob) -> Poll:
        assert isinstance(job, HoldLease)
        return partial(self._poll, job.lease, deadline=time.monotonic() + self._seconds)

    def _poll(self, lease: int, deadline: float) -> JobState:
        for message in self._agent.take_notifications():
            self._end(lease_of_message(message))
        if not self._holds(lease):
            return JobState.SUCCEEDED
        if time.monotonic() < deadline:
            return JobState.RUNNING
        self._end(lease)
        return JobState.FAILED

    def _holds(self, lease: int) -> bool:
        return int(self._words[lease % NUM_WORDS]) == self._stamp + lease

    def _end(self, lease: int) -> None:
        if self._holds(lease):  # a release may come after the lease's time, or twice
            self._words[lease % NUM_WORDS] += NUM_WORDS

    def close(self) -> None:
        self._words[:] = 0  # a reader on this machine needs no agent to read what this process still maps
        self._agent.close()
