"""How our processes start and end."""

import ctypes
import gc
import os
import signal

_PR_SET_PDEATHSIG = 1


def freeze_gc() -> None:
    """Once loaded. The collector is off until then, which saves a sixth of the imports' time.

    A full collection over all that torch imports would stall the streams, so that is left out from now on.
    """
    gc.freeze()
    gc.set_threshold(20_000)  # a step's short-lived tuples should not start one
    gc.enable()


def describe_exit(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def die_with_parent(parent_id: int) -> None:
    """By the system's hand, so even if this process hangs or is stopped.

    The system watches the thread that started it, which must therefore live as long as the parent.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent ends us
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_id:
        os._exit(0)
