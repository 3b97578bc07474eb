"""Copies blocks between a GPU's pool and pinned host memory, beside the steps.

A block is one cell in each of the pool's planes, and a cell is too small for the bus. So a kernel gathers
blocks into a staging buffer, and each run of adjacent slots is then one copy. Several buffers take turns, so
that the kernels and the copies overlap. Only events order the streams; the host never waits.
"""

import math
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from despina.engine.kv_cache.copy_jobs import BlockAndSlot
from despina.engine.kv_cache.pool import KVPool
from despina.engine.runner.host_memory import Mark
from despina.errors import LoadError

_BUFFER_BYTES = 32 << 20
_NUM_URGENT_BUFFERS = 8  # a step waits for the bus only if it evicts more than these hold
_NUM_QUEUE_BUFFERS = 2
_MAX_OPEN_PARTS = 16  # enough to keep the bus busy for a step of 10 ms
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # a kernel moves wider ones faster


def blocks_per_buffer(bytes_per_block: int) -> int:
    """Return how many blocks one staging buffer holds."""
    return max(1, _BUFFER_BYTES // bytes_per_block)


def staging_bytes(bytes_per_block: int) -> int:
    """Return the most of the GPU's memory that a `GpuCopier` takes."""
    num_buffers = _NUM_URGENT_BUFFERS + _NUM_QUEUE_BUFFERS
    return num_buffers * blocks_per_buffer(bytes_per_block) * bytes_per_block


def _pin(runtime: Any, memory: Tensor) -> None:
    """Pin `memory` where it is. PyTorch's own pinned allocator would round its size up to a power of two."""
    status = int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))
    if status:
        with suppress(RuntimeError):  # CUDA keeps the error, and the next kernel's launch would raise it
            torch.ones(1, device="cuda")
        raise LoadError(
            f"{memory.nbytes / 2**30:.1f} GiB of host memory could not be pinned (CUDA error {status}); "
            "lower `kv_offloading_size`"
        )


def _unpin(runtime: Any, memory: Tensor, streams: list[torch.cuda.Stream]) -> None:
    for stream in streams:
        stream.synchronize()
    runtime.cudaHostUnregister(memory.data_ptr())


def _runs(pairs: list[BlockAndSlot]) -> Iterator[tuple[slice, slice]]:
    """Yield each run of adjacent slots in `pairs`: its rows of a buffer, and its slots."""
    start = 0
    for end, pair in enumerate(pairs, 1):
        if end == len(pairs) or pairs[end].slot != pair.slot + 1:
            yield slice(start, end), slice(pairs[start].slot, pair.slot + 1)
            start = end


@dataclass
class _Buffer:
    rows: Tensor  # one for each block
    indices: Tensor  # of those blocks
    is_free: torch.cuda.Event  # it follows the buffer's last use

    def upload_indices(self, pairs: list[BlockAndSlot]) -> Tensor:
        blocks = [pair.block for pair in pairs]
        on_host = torch.tensor(blocks).pin_memory()  # torch keeps it until the copy ends
        return self.indices[: len(pairs)].copy_(on_host, non_blocking=True)


class _Lane:
    """Staging buffers that take turns, and the stream that copies them to and from the host."""

    def __init__(self, blocks: Tensor, slots: Tensor, num_buffers: int, num_rows: int) -> None:
        self.bus = torch.cuda.Stream()
        self._blocks = blocks
        self._slots = slots
        self._buffers = deque[_Buffer]()
        for _ in range(num_buffers):
            rows = blocks.new_empty((num_rows, *blocks.shape[1:]))
            indices = blocks.new_empty(num_rows, dtype=torch.int64)
            # The allocator may give memory that queued work still uses.
            self._buffers.append(_Buffer(rows, indices, torch.cuda.current_stream().record_event()))

    def store(self, pairs: list[BlockAndSlot], kernels: torch.cuda.Stream) -> torch.cuda.Event:
        """Gather one buffer's worth of blocks on the stream `kernels`, and copy them out."""
        pairs = sorted(pairs, key=attrgetter("slot"))
        buffer = self._next_buffer()
        kernels.wait_event(buffer.is_free)
        with torch.cuda.stream(kernels):
            torch.index_select(self._blocks, 0, buffer.upload_indices(pairs), out=buffer.rows[: len(pairs)])
        self.bus.wait_stream(kernels)
        with torch.cuda.stream(self.bus):
            for rows, slots in _runs(pairs):
                self._slots[slots].copy_(buffer.rows[rows], non_blocking=True)
        buffer.is_free = self.bus.record_event()
        return buffer.is_free

    def load(self, pairs: list[BlockAndSlot], kernels: torch.cuda.Stream) -> torch.cuda.Event:
        """Copy in one buffer's worth of slots, and scatter them on the stream `kernels`."""
        pairs = sorted(pairs, key=attrgetter("slot"))
        buffer = self._next_buffer()
        self.bus.wait_event(buffer.is_free)
        with torch.cuda.stream(self.bus):
            indices = buffer.upload_indices(pairs)
            for rows, slots in _runs(pairs):
                buffer.rows[rows].copy_(self._slots[slots], non_blocking=True)
        kernels.wait_stream(self.bus)
        with torch.cuda.stream(kernels):
            self._blocks.index_copy_(0, indices, buffer.rows[: len(pairs)])
        buffer.is_free = kernels.record_event()
        return buffer.is_free

    def _next_buffer(self) -> _Buffer:
        self._buffers.rotate()
        return self._buffers[0]


class GpuCopier:
    """A `Copier` with two lanes, so that a step's own stores never stand behind a load."""

    max_open_parts = _MAX_OPEN_PARTS

    def __init__(self, pool: KVPool, num_slots: int) -> None:
        word = _WORDS[math.gcd(pool.block_bytes.shape[-1], max(_WORDS))]
        blocks = pool.block_bytes.view(word).transpose(0, 1)
        slots = torch.empty((num_slots, *blocks.shape[1:]), dtype=word)
        self.slots = slots
        self.blocks_per_part = min(blocks_per_buffer(pool.layout.bytes_per_block), len(blocks))
        self._urgent = _Lane(blocks, slots, _NUM_URGENT_BUFFERS, self.blocks_per_part)
        self._queue = _Lane(blocks, slots, _NUM_QUEUE_BUFFERS, self.blocks_per_part)
        self._kernels = torch.cuda.Stream()  # the queue's
        runtime = torch.cuda.cudart()
        _pin(runtime, slots)
        self._unpin = weakref.finalize(
            self, _unpin, runtime, slots, [self._urgent.bus, self._queue.bus, self._kernels]
        )

    def store_before_step(self, pairs: list[BlockAndSlot]) -> list[Mark]:
        steps = torch.cuda.current_stream()
        for start in range(0, len(pairs), self.blocks_per_part):
            self._urgent.store(pairs[start : start + self.blocks_per_part], kernels=steps)
        return [steps.record_event(), self._urgent.bus.record_event()]

    def store(self, pairs: list[BlockAndSlot], after: list[Mark]) -> Mark:
        self._hold_queue(after)
        return self._queue.store(pairs, self._kernels)

    def load(self, pairs: list[BlockAndSlot], after: list[Mark]) -> Mark:
        self._hold_queue(after)
        return self._queue.load(pairs, self._kernels)

    def _hold_queue(self, events: list[Any]) -> None:
        for event in events:
            self._queue.bus.wait_event(event)
            self._kernels.wait_event(event)

    def close(self) -> None:
        self._unpin()
