"""Reads one rank's part of offered blocks, on a thread of its own, so that no peer can hold up a step.

NIXL cannot cancel a transfer, and one that was given up could later write to blocks that are in use again.
So the whole agent is destroyed before such a read counts as failed, and the other reads start again.

That is the last resort, since UCX over TCP may abort a peer whose reader hangs up in mid-transfer. So a read
first sees whether its peer answers at all, it takes the blocks in parts that even a slow peer sends in time,
and the agent is destroyed only once the other reads' parts have arrived.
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
from despina.engine.disaggregation.connections import Connections, ReadError
from despina.engine.disaggregation.lease_words import NUM_WORDS, release_message
from despina.engine.kv_cache.copy_jobs import CopyJob, ReadFromPeer, ReleaseLease
from despina.engine.kv_offer import Peer
from despina.engine.runner.connector import JobState, Poll, RunnerConnector

logger = logging.getLogger(__name__)

_PART_BYTES = 64 << 20
_POLL_SECONDS = 0.0005  # while a read is open
_IDLE_SECONDS = 1.0  # between two looks for unused connections

Progress = Generator[None, None, None]  # it yields whenever it has to wait


@dataclass(eq=False)
class _Read:
    """A job, and how far it is."""

    job: ReadFromPeer
    peer: Peer
    earlier_steps: torch.cuda.Event | None  # on a GPU, where they may still use the blocks
    state: JobState = JobState.RUNNING
    progress: Progress | None = None
    is_in_flight: bool = False  # it waits for a transfer
    may_write: bool = False  # NIXL has had a transfer to its blocks, which has not succeeded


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
        self._given_up: list[_Read] = []  # these fail once the agent is destroyed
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
            earlier_steps = torch.cuda.current_stream().record_event()
        read = _Read(job, job.peers[self._rank], earlier_steps)
        self._inbox.put(read)
        return lambda: read.state

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    # The thread's loop.

    def _run(self) -> None:
        if self._pool.is_on_gpu:
            torch.cuda.set_device(self._pool.device)  # UCX needs the thread to have CUDA's context
        while self._take_messages():
            self._reads = [read for read in self._reads if self._advance(read)]
            if self._given_up and not any(read.is_in_flight for read in self._reads):
                self._destroy_agent()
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

    def _advance(self, read: _Read) -> bool:
        """Take `read` as far as it goes without waiting. Return whether it goes on."""
        read.progress = read.progress or self._read_blocks(read)
        try:
            next(read.progress)
            return True
        except StopIteration:
            read.state = JobState.SUCCEEDED
        except Exception as error:
            logger.warning("A prompt is computed again, as its KV could not be read: %s", error)
            if read.may_write:
                self._given_up.append(read)
            else:
                read.state = JobState.FAILED
        return False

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
            if read.progress:
                read.progress.close()
            read.progress = None
        if self._connections is not None:
            self._connections.agent.close()
        self._connections = None
        while self._given_up:
            self._given_up.pop().state = JobState.FAILED

    # One read.

    def _read_blocks(self, read: _Read) -> Progress:
        job = read.job
        pool = self._pool
        part_size = max(1, _PART_BYTES // pool.bytes_per_block)
        with self._open_connections().using(read.peer.metadata) as name:
            yield from self._check_lease(read, name)
            while read.earlier_steps is not None and not read.earlier_steps.query():
                yield
            for start in range(0, len(job.blocks), part_size):
                part = slice(start, start + part_size)
                source = pool.ranges_at(read.peer, job.peer_blocks[part])
                yield from self._transfer(
                    read, name, source, pool.ranges(job.blocks[part]), is_to_blocks=True
                )
            yield from self._check_lease(read, name)

    def _check_lease(self, read: _Read, name: bytes) -> Progress:
        lease = read.job.lease
        index = next(self._word_indices)
        source = word_range(read.peer.words_address, lease % NUM_WORDS)
        target = word_range(self._words.ctypes.data, index)
        yield from self._transfer(read, name, source, target, is_to_blocks=False)
        if int(self._words[index]) != read.peer.stamp + lease:
            raise ReadError("its lease had ended (`kv_lease_duration`)")

    def _transfer(
        self, read: _Read, name: bytes, source: Ranges, target: Ranges, *, is_to_blocks: bool
    ) -> Progress:
        while self._given_up:  # the agent is about to be destroyed
            yield
        agent = self._open_connections().agent
        handle = agent.prepare_read(name, source, target)
        seconds = self._options.kv_read_timeout
        deadline = time.monotonic() + seconds
        read.is_in_flight = True
        read.may_write = is_to_blocks
        try:
            agent.post(handle)
            while not agent.has_ended(handle):
                if time.monotonic() > deadline:
                    raise ReadError(f"its worker did not answer within {seconds:g} s (`kv_read_timeout`)")
                yield
            read.may_write = False
        finally:
            read.is_in_flight = False
            with suppress(Exception):  # NIXL may refuse this for a transfer that is still open
                agent.free(handle)
