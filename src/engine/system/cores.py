"""Divides the CPU cores among the engines that are busy at the same time.

Threads that wait for each other after every op crawl once there are more of them than cores. So a busy
engine holds a lock on one byte of this file, and counts the locks of the others. The kernel drops the lock
of an engine that dies.
"""

import contextlib
import ctypes
import fcntl
import os
import struct
import time
import zlib

import torch

_FILE_LOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, process
_PROCESS_BITS = 22
_RECOUNT_SECONDS = 0.1


def _keep_apart(cores: list[int], num_threads: int) -> None:
    """Pin each of the `num_threads` threads of this thread's OpenMP team to its own subset of `cores`.

    In a virtual machine, Linux can wake two of them on one core and leave them there. Each then spins while
    it waits for the other, and a step takes five times as long.
    """
    openmp = ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD)  # PyTorch's

    def bind(_: object) -> None:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cores[openmp.omp_get_thread_num() :: num_threads])

    callback_type = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    openmp.GOMP_parallel(callback_type(bind), None, num_threads, 0)


class CoreShare:
    """One engine's share of the cores that it may run on."""

    def __init__(self) -> None:
        self._file = open(__file__, "rb")  # noqa: SIM115
        self._num_threads = torch.get_num_threads()
        # Engines that are bound to other cores do not compete, so each set of cores has its own bytes.
        self._cores = sorted(os.sched_getaffinity(0))
        self._first = zlib.crc32(repr(self._cores).encode()) << _PROCESS_BITS
        self._share = 0
        self._next_count = 0.0

    def work(self) -> None:
        """Mark this engine as busy, and set torch's thread count to its share. Call before each step."""
        if time.monotonic() < self._next_count:
            return
        self._next_count = time.monotonic() + _RECOUNT_SECONDS
        num_busy = 1
        with contextlib.suppress(OSError):  # a file system without locks
            self._lock(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, self._first + os.getpid(), 1)
            num_busy += self._count_others(self._first, self._first + (1 << _PROCESS_BITS))
        fair_share = len(self._cores) // num_busy
        share = max(1, min(self._num_threads, fair_share))
        if share != self._share:
            self._share = share
            torch.set_num_threads(share)
            with contextlib.suppress(OSError):  # a PyTorch with another OpenMP
                _keep_apart(self._cores, share)

    def rest(self) -> None:
        """Mark this engine as idle, so that the others take its cores."""
        self._next_count = 0.0
        with contextlib.suppress(OSError):
            self._lock(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0, 0)

    def _lock(self, command: int, kind: int, start: int, length: int) -> tuple[int, ...]:
        request = _FILE_LOCK.pack(kind, 0, start, length, 0)
        answer = fcntl.fcntl(self._file, command, request)
        return _FILE_LOCK.unpack(answer)

    def _count_others(self, start: int, end: int) -> int:
        """Count other engines' locks in a range of bytes. The kernel names one at a time, in no order."""
        if start >= end:
            return 0
        kind, _, found, length, _ = self._lock(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, start, end - start)
        if kind == fcntl.F_UNLCK or length != 1:
            return 0
        return 1 + self._count_others(start, found) + self._count_others(found + 1, end)
