"""Helpers for the start and the exit of the engine's processes."""

import ctypes
import gc
import os
import signal

_PR_SET_PDEATHSIG = 1


def freeze_gc() -> None:
    """Freeze all live objects and enable the garbage collector. Call once the model has loaded.

    The collector is off until then, which saves a sixth of the import time. Freezing keeps all that torch
    imports out of full collections, which would stall the streams.
    """
    gc.freeze()
    gc.set_threshold(20_000)  # a step's short-lived tuples should not start a collection
    gc.enable()


def describe_exit(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def die_with_parent(parent_id: int) -> None:
    """Ask the kernel to kill this process when its parent dies (PR_SET_PDEATHSIG), even if hung or stopped.

    The kernel watches the thread that started this process, which must therefore live as long as the parent.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent ends us
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_id:
        os._exit(0)
