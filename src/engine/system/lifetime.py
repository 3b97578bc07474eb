"""Helpers for the start and the exit of the engine's processes."""

import ctypes
import gc
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress

STOP_SIGNALS = frozenset({signal.SIGINT, signal.SIGTERM})
MAX_RESTARTS = 3  # in a row
_HEALTHY_SECONDS = 300  # of serving, after which earlier failures no longer count
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGE_BUFFER_BYTES = 1 << 20


class RestartBudget:
    """Counts the failures of one part, so that a part that keeps failing is not restarted for ever."""

    def __init__(self) -> None:
        self._num_failures = 0

    def allows_restart(self, ready_since: float | None) -> bool:
        """Count a failure of the part, which had served since the monotonic time `ready_since`, if at all."""
        if ready_since is not None and time.monotonic() - ready_since > _HEALTHY_SECONDS:
            self._num_failures = 0
        self._num_failures += 1
        return self._num_failures <= MAX_RESTARTS


def freeze_gc() -> None:
    """Freeze all live objects and enable the garbage collector. Call once the model has loaded.

    The collector is off until then, which saves a sixth of the import time. Freezing keeps all that torch
    imports out of full collections, which would stall the streams.
    """
    return_freed_memory()
    gc.freeze()
    gc.set_threshold(20_000)  # a step's short-lived tuples should not start a collection
    gc.enable()


def return_freed_memory() -> None:
    """Hand the heap's free pages back to the system, also those between pages that are in use."""
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def return_large_buffers() -> None:
    """Have glibc hand each large buffer back when it is freed. It would keep those of up to 32 MiB."""
    with suppress(AttributeError):  # only glibc has it
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BUFFER_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 4 * _LARGE_BUFFER_BYTES)  # or the heap would shrink after every read


def raise_open_file_limit() -> None:
    """Raise the soft limit on open files, usually 1,024. Each connection and each worker takes one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))


def start_module(module: str, defaults: Mapping[str, str]) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Run `module` in a child process, with `defaults` for its environment. Return it and a socket to it.

    The child's one argument is the descriptor of its end of the socket. It must end when that closes, as
    SIGINT and SIGTERM never reach it or its own children: those may come to every process at once, and
    open requests must still run to their end.
    """
    ours, theirs = socket.socketpair()
    ours.settimeout(None)
    # The child must import what we import, however an embedding program has set the path up.
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    command = [sys.executable, "-P", "-m", module, str(theirs.fileno())]
    environment = {**defaults, **os.environ, "PYTHONPATH": path}
    blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # the child inherits this
    try:
        process = subprocess.Popen(
            command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, env=environment
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)
        theirs.close()
    return process, ours


def describe_exit(status: int) -> str:
    """Say how a process ended, given its `returncode`, in words that can follow its name."""
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def die_with_parent(parent_id: int) -> None:
    """Ask the kernel to kill this process when its parent dies (PR_SET_PDEATHSIG), even if hung or stopped.

    The kernel watches the thread that started this process, which must therefore live as long as the parent.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_id:
        os._exit(0)
