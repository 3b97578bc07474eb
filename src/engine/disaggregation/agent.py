"""A NIXL agent, with one rank's pool registered.

This uses NIXL's bindings. The Python class around them cannot let the progress thread sleep, so an idle
agent would take a whole core.
"""

import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from nixl import _bindings as nixl
from torch import Tensor

from despina.engine.kv_offer import Peer

_PROGRESS_SLEEP_MICROSECONDS = 100_000  # traffic wakes the thread at once
# By default, UCX would block for minutes when it connects to a machine that has gone.
_BACKEND_PARAMETERS = {"UCX": {"engine_config": "TCP_CONN_NB=y"}}


class Ranges(NamedTuple):
    """Ranges of one size in the memory of one device."""

    addresses: np.ndarray
    num_bytes: int
    device_index: int = 0
    is_on_gpu: bool = False

    @property
    def memory_type(self) -> Any:
        return nixl.VRAM_SEG if self.is_on_gpu else nixl.DRAM_SEG

    def descriptors(self) -> Any:
        rows = np.empty((len(self.addresses), 3), np.uint64)
        rows[:, 0] = self.addresses
        rows[:, 1] = self.num_bytes
        rows[:, 2] = self.device_index
        return nixl.nixlXferDList(self.memory_type, rows)


def word_range(words_address: int, index: int) -> Ranges:
    """Return the range of one word in an array of int64."""
    size = np.dtype(np.int64).itemsize
    return Ranges(np.array([words_address + index * size], np.uint64), size)


class PoolMemory:
    """Where the bytes of a pool's blocks are. A block lies in one piece, or has a piece in each plane."""

    def __init__(self, block_bytes: Tensor) -> None:
        """`block_bytes` is a view of the pool as uint8 [pieces, blocks, bytes]."""
        self._block_bytes = block_bytes  # which keeps the memory alive
        self._num_pieces, self.num_blocks, self._piece_bytes = block_bytes.shape
        self.bytes_per_block = self._num_pieces * self._piece_bytes
        self.device = block_bytes.device
        self.device_index = self.device.index or 0
        self.is_on_gpu = self.device.type == "cuda"
        self.address = block_bytes.data_ptr()
        self.piece_stride = block_bytes.stride(0)

    def whole(self) -> Ranges:
        num_bytes = (self._num_pieces - 1) * self.piece_stride + self.num_blocks * self._piece_bytes
        return Ranges(np.array([self.address], np.uint64), num_bytes, self.device_index, self.is_on_gpu)

    def ranges(self, blocks: Sequence[int]) -> Ranges:
        return self._ranges(blocks, self.address, self.piece_stride, self.device_index)

    def ranges_at(self, peer: Peer, blocks: Sequence[int]) -> Ranges:
        """Return the ranges of `blocks` in a pool that has the same layout, and any number of blocks."""
        return self._ranges(blocks, peer.pool_address, peer.piece_stride, peer.device_index)

    def _ranges(self, blocks: Sequence[int], address: int, piece_stride: int, device_index: int) -> Ranges:
        """The ranges go piece by piece, so that NIXL can join those of neighbouring blocks."""
        piece_starts = np.arange(self._num_pieces, dtype=np.uint64) * np.uint64(piece_stride)
        offsets = np.array(blocks, np.uint64) * np.uint64(self._piece_bytes)
        addresses = np.uint64(address) + piece_starts[:, None] + offsets
        return Ranges(addresses.ravel(), self._piece_bytes, device_index, self.is_on_gpu)


class Agent:
    """One thread at a time may call it. NIXL's errors have no common class but `Exception`."""

    def __init__(self, backend: str, pool: PoolMemory, words: np.ndarray) -> None:
        """Register `pool` and the array `words`, which must both outlive the agent."""
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = _PROGRESS_SLEEP_MICROSECONDS
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        # Nobody has had this name, so no peer takes a restarted engine for the old one.
        self._nixl = nixl.nixlAgent(f"despina-{uuid.uuid4()}", config)
        self._nixl.createBackend(backend, _BACKEND_PARAMETERS.get(backend, {}))
        self._register(pool.whole())
        self._register(Ranges(np.array([words.ctypes.data], np.uint64), words.nbytes))

    def _register(self, ranges: Ranges) -> None:
        regions = [
            (address, ranges.num_bytes, ranges.device_index, "") for address in ranges.addresses.tolist()
        ]
        self._nixl.registerMem(nixl.nixlRegDList(ranges.memory_type, regions), [])

    def metadata(self) -> bytes:
        return bytes(self._nixl.getLocalMD())

    def connect(self, metadata: bytes) -> bytes:
        """Add the agent that has this `metadata`, and return its name."""
        return bytes(self._nixl.loadRemoteMD(metadata))

    def disconnect(self, name: bytes) -> None:
        self._nixl.invalidateRemoteMD(name)

    def prepare_read(self, name: bytes, source: Ranges, target: Ranges) -> int:
        """Return the handle of a read. NIXL refuses ranges that the two agents have not registered."""
        return int(self._nixl.createXferReq(nixl.NIXL_READ, target.descriptors(), source.descriptors(), name))

    def post(self, handle: int) -> None:
        self._nixl.postXferReq(handle)

    def has_ended(self, handle: int) -> bool:
        """Return whether a read has succeeded by now. One that has failed raises."""
        return bool(self._nixl.getXferStatus(handle) == nixl.NIXL_SUCCESS)

    def free(self, handle: int) -> None:
        """Free a read's handle. This does not stop the read."""
        self._nixl.releaseXferReq(handle)

    def notify(self, name: bytes, message: bytes) -> None:
        self._nixl.genNotif(name, message)

    def take_notifications(self) -> list[bytes]:
        by_sender = self._nixl.getNotifs({})
        return [message for messages in by_sender.values() for message in messages]

    def close(self) -> None:
        """Destroy the agent and its connections. After that, none of its reads writes anything."""
        del self._nixl
