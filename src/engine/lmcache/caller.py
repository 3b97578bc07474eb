"""A thread for calls that may never return. Unlike an executor's, it does not keep the process alive."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any


class Caller:
    """Makes calls one after another. It is stuck while one has taken more than `max_seconds`."""

    def __init__(self, name: str, max_seconds: float) -> None:
        self.max_seconds = max_seconds
        self._calls = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]()
        self._started_at: float | None = None
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    @property
    def is_stuck(self) -> bool:
        started_at = self._started_at
        return started_at is not None and time.monotonic() - started_at > self.max_seconds

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        """Queue `call`. While the thread is stuck, its future fails at once instead."""
        future = Future[Any]()
        if self.is_stuck:
            future.set_exception(TimeoutError("an earlier call has not returned"))
        else:
            self._calls.put((future, call))
        return future

    def stop(self, seconds: float) -> bool:
        """Wait up to `seconds` for the queued calls, and return whether they have ended."""
        self._calls.put(None)
        if self._thread is not threading.current_thread():  # the garbage collector runs on any thread
            self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        while self._make_next_call():
            pass

    def _make_next_call(self) -> bool:
        queued = self._calls.get()
        if queued is None:
            return False
        future, call = queued
        if future.set_running_or_notify_cancel():
            self._started_at = time.monotonic()
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)
            self._started_at = None
        return True
