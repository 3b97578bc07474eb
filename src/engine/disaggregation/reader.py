"""Reads one rank's part of offered blocks, on a thread of its own, so that no peer can hold up a step.

NIXL cannot cancel a read, and one that was given up could later write to blocks that are in use again. So
the whole agent is destroyed before such a read counts as failed. The other reads start again on a new one.
"""

import itertools
import logging
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue

import numpy as np
import torch

from despina.engine.config.nixl_options import NixlOptions
from despina.engine.disaggregation.agent import Agent, PoolMemory, Ranges, word_range
from despina.engine.disaggregation.connections import Connections
from despina.engine.disaggregation.lease_words import NUM_WORDS, release_message
from despina.engine.kv_cache.copy_jobs import CopyJob, ReadFromPeer, ReleaseLease
from despina.engine.runner.connector import JobState, Poll, RunnerConnector

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.0005  # while a read is open
_IDLE_SECONDS = 1.0  # between two looks for unused connections

Progress = Generator[None, None, None]  # it yields whenever it has to wait


class _ReadError(Exception):
    """A cause of failure that is not one of NIXL's errors."""


@dataclass(eq=False)
class _Read:
    """A job, and how far it is."""

    job: ReadFromPeer
    earlier_steps: torch.cuda.Event | None  # on a GPU, where they may still use the blocks
    deadline: float
    state: JobState = JobState.RUNNING
    progress: Progress | None = None
    may_write: bool = False  # NIXL has a transfer of it that has not succeeded

    def stop(self) -> None:
        if self.progress:
            self.progress.close()
        self.progress = None


class Reader(RunnerConnector):
    """Reads blocks from the rank that has the same number in the other engine, and releases leases."""

    job_types = (ReadFromPeer, ReleaseLease)

    def __init__(self, pool: PoolMemory, options: NixlOptions, rank: int = 0, num_ranks: int = 1) -> None:
        self._pool = pool
        self._options = options
        self._rank = rank
        self._num_ranks = num_ranks
        self._words = np.zeros(NUM_WORDS, np.int64)  # the leases' words are read into these, in turn
        self._word_indices = itertools.cycle(range(NUM_WORDS))
        self._connections: Connections | None = None
        self._open_connections()  # so that a lacking transport fails the load
        self._reads: list[_Read] = []
        self._inbox: SimpleQueue[_Read | ReleaseLease | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="despina-kv-reader", daemon=True)
        self._thread.start()

    @property
    def num_peers(self) -> int:
        return len(self._connections or ())

    def start(self, job: CopyJob) -> Poll:
        if isinstance(job, ReleaseLease):
            self._inbox.put(job)
            return lambda: JobState.SUCCEEDED
        assert isinstance(job, ReadFromPeer)
        earlier_steps = None
        if self._pool.is_on_gpu:
            earlier_steps = torch.cuda.current_stream(self._pool.device).record_event()
        read = _Read(job, earlier_steps, deadline=time.monotonic() + self._options.kv_read_timeout)
        self._inbox.put(read)
        return lambda: read.state

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    # The rest runs on the thread.

    def _run(self) -> None:
        if self._pool.is_on_gpu:
            torch.cuda.set_device(self._pool.device)  # UCX needs the thread to have CUDA's context
        while self._take_messages():
            for read in self._reads:
                self._advance(read)
            self._reads = [read for read in self._reads if read.state == JobState.RUNNING]
            if self._connections:
                self._connections.forget_idle()
        self._destroy_agent()

    def _take_messages(self) -> bool:
        """Wait a little for a message, and take all that are there. Return False if the thread is to end."""
        timeout = _POLL_SECONDS if self._reads else _IDLE_SECONDS
        for _ in range(max(1, self._inbox.qsize())):
            try:
                message = self._inbox.get(timeout=timeout)
            except Empty:
                break
            if message is None:
                return False
            if isinstance(message, ReleaseLease):
                self._release(message)
            else:
                self._reads.append(message)
        return True

    def _advance(self, read: _Read) -> None:
        read.progress = read.progress or self._read_blocks(read)
        try:
            next(read.progress)
            if time.monotonic() > read.deadline:
                raise _ReadError(f"it took over {self._options.kv_read_timeout:g} s (`kv_read_timeout`)")
        except StopIteration:
            read.state = JobState.SUCCEEDED
        except Exception as error:
            logger.warning("A prompt is computed again, as its KV could not be read: %s", error)
            if read.may_write:
                self._destroy_agent()
            read.stop()
            read.state = JobState.FAILED

    def _read_blocks(self, read: _Read) -> Progress:
        """Read the blocks, and then check that their lease still holds."""
        job = read.job
        peer = job.peers[self._rank]
        while read.earlier_steps and not read.earlier_steps.query():
            yield
        word_index = next(self._word_indices)
        connections = self._open_connections()
        with connections.using(peer.metadata) as name:
            source = self._pool.ranges_at(peer, job.peer_blocks)
            yield from _transfer(read, connections.agent, name, source, self._pool.ranges(job.blocks))
            source = word_range(peer.words_address, job.lease % NUM_WORDS)
            target = word_range(self._words.ctypes.data, word_index)
            yield from _transfer(read, connections.agent, name, source, target)
        if int(self._words[word_index]) != peer.stamp + job.lease:
            raise _ReadError("its lease had ended (`kv_lease_duration`)")

    def _release(self, job: ReleaseLease) -> None:
        """Tell this rank's share of the peers. There may be more of them than ranks, if nothing was read."""
        for peer in job.peers[self._rank :: self._num_ranks]:
            try:
                connections = self._open_connections()
                with connections.using(peer.metadata) as name:
                    connections.agent.notify(name, release_message(job.lease))
            except Exception as error:
                logger.debug("A lease is left to run out, as its engine cannot be reached: %s", error)

    def _open_connections(self) -> Connections:
        if self._connections is None:
            agent = Agent(self._options.backends[0], self._pool, self._words)
            self._connections = Connections(agent, self._options.engine_ttl)
        return self._connections

    def _destroy_agent(self) -> None:
        for read in self._reads:
            read.stop()
            read.may_write = False
        if self._connections is not None:
            self._connections.agent.close()
        self._connections = None


def _transfer(read: _Read, agent: Agent, name: bytes, source: Ranges, target: Ranges) -> Progress:
    handle = agent.prepare_read(name, source, target)
    read.may_write = True
    try:
        agent.post(handle)
        while not agent.has_ended(handle):
            yield
        read.may_write = False
    finally:
        with suppress(Exception):  # NIXL may refuse this for an open transfer, which then ends with the agent
            agent.free(handle)
