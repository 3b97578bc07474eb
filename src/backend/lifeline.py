"""Ties a stub's life to the server's, in both directions.

Triton 2.51 never notices a stub that has died. So under `despina serve`, each stub holds a connection to the
supervising process and reports its state there. If that closes while the model is ready, the stub has died.
"""

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec

ADDRESS_VARIABLE = "DESPINA_LIFELINE"  # the name of an abstract Unix socket
MAX_REPORT_BYTES = 1 << 16
_MAX_CAUSE_LENGTH = 2000
_TICK_SECONDS = 0.1

State = Literal["loading", "ready", "failed", "unloading"]


class Report(msgspec.Struct):
    """A stub's state, which it sends at each change."""

    model: str
    state: State
    cause: str = ""  # why the engine has failed for good
    unloads_itself: bool = False  # after such a failure, where Triton allows that
    holds_requests: bool = False


def _unlink_shared_memory() -> None:
    """Remove the name of the region that this stub shares with Triton, which both have open.

    The kernel then frees the memory when they end, however they end.
    """
    arguments = Path("/proc/self/cmdline").read_bytes().split(b"\0")
    mapped = Path("/proc/self/maps").read_bytes().split()
    candidates = {b"/dev/shm/" + argument for argument in arguments}
    for path in candidates.intersection(mapped):
        os.unlink(path)


class Lifeline:
    """Reports a stub's state to `despina serve`, and ends the stub if Triton has died."""

    def __init__(self, model: str) -> None:
        self._latest = Report(model, "loading")
        self._report_lock = threading.Lock()
        self._is_closing = threading.Event()
        self._find_failure: Callable[[], str | None] = lambda: None
        self._holds_requests: Callable[[], bool] = lambda: False
        self._connection: socket.socket | None = None
        address = os.environ.get(ADDRESS_VARIABLE)
        if address:
            self._connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            self._connection.connect("\0" + address)
        _unlink_shared_memory()
        self._watcher = threading.Thread(
            target=self._watch, args=(os.getppid(),), name="despina-lifeline", daemon=True
        )
        self._watcher.start()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Wrap the model's load, after which the model counts as ready."""
        self._report(state="loading")
        try:
            yield
        except BaseException:
            self.close()
            raise
        self._report(state="ready")

    def watch_engine(self, find_failure: Callable[[], str | None], unloads_itself: bool) -> None:
        """Report that the engine has failed for good, once `find_failure` returns the cause."""
        self._report(unloads_itself=unloads_itself)
        self._find_failure = find_failure

    def watch_requests(self, holds_requests: Callable[[], bool]) -> None:
        """Report whether any request is open, so that a stop need not wait for idle clients."""
        self._holds_requests = holds_requests

    def close(self) -> None:
        """Say that the stub is about to end in order. Call it before the engine is closed."""
        self._is_closing.set()
        self._watcher.join()
        self._report(state="unloading", holds_requests=False)

    def _watch(self, server_id: int) -> None:
        while not self._is_closing.wait(_TICK_SECONDS):
            if os.getppid() != server_id:  # Triton's own check can miss a server that was killed
                os._exit(1)
            cause = self._find_failure()
            if cause is not None and self._latest.state == "ready":
                self._report(state="failed", cause=cause[:_MAX_CAUSE_LENGTH])
            holds_requests = self._holds_requests()
            if holds_requests != self._latest.holds_requests:
                self._report(holds_requests=holds_requests)

    def _report(self, **changes: Any) -> None:
        # The send fails if the supervising process has died, and Triton goes with that.
        with self._report_lock, contextlib.suppress(OSError):
            self._latest = msgspec.structs.replace(self._latest, **changes)
            if self._connection is not None:
                self._connection.send(msgspec.json.encode(self._latest), socket.MSG_NOSIGNAL)
