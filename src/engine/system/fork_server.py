"""Worker processes in which native code can read a client's input, and crash or hang without harm.

A fork server builds one service object, and each worker is a fork of it. So a worker starts in milliseconds
and shares the service's memory. Every process here ends when the socket to its user closes.
"""

import contextlib
import copy
import select
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from despina.engine.system.channel import Channel
from despina.engine.system.lifetime import start_module
from despina.engine.system.worker_keeper import Answer, Call, Limit, keep_workers
from despina.errors import DespinaError, EngineError

_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}  # a fork has no thread pools


class WorkerDied(EngineError):
    """The worker crashed, or was killed. `passed_limit` says so if that was for a call's limit."""

    def __init__(self, passed_limit: Limit | None = None) -> None:
        super().__init__("a worker process died")
        self.passed_limit = passed_limit


class Worker:
    """Calls the methods of the service in one worker process, one call at a time."""

    def __init__(self, connection: socket.socket) -> None:
        self.fileno = connection.fileno
        self.cpu_seconds = 0.0  # of the last call
        self.peak_bytes = 0  # the most by which the process has grown
        self._channel = Channel(connection)
        weakref.finalize(self, connection.close)

    def send(
        self, max_cpu_seconds: float, method: str, *arguments: Any, max_bytes: int | None = None
    ) -> None:
        """Start a call. The worker dies if it takes over `max_cpu_seconds`, or grows by over `max_bytes`."""
        self.cpu_seconds = 0.0
        with contextlib.suppress(OSError):  # `receive` reports it
            self._channel.send(Call(method, arguments, max_cpu_seconds, max_bytes))

    def receive(self) -> Any:
        """Wait for the call's result, or raise its error."""
        try:
            answer: Answer = self._channel.receive()
        except (EOFError, OSError):
            raise WorkerDied from None
        if answer.passed_limit:
            raise WorkerDied(answer.passed_limit)
        self.cpu_seconds = answer.cpu_seconds
        self.peak_bytes = answer.peak_bytes
        if isinstance(answer.result, DespinaError):
            # A copy, since the original and this frame would hold each other, and so every caller's data.
            raise copy.copy(answer.result)
        return answer.result

    def has_news(self) -> bool:
        """Return whether `receive` would not wait. Between calls, that means that the worker has died."""
        return bool(wait_for_any([self], 0))

    def kill(self) -> None:
        """End the worker, from any thread. Dropping the last reference to it does the same."""
        with contextlib.suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)


def wait_for_any(workers: list[Worker], seconds: float) -> list[Worker]:
    """Wait at most `seconds` for news from any of `workers`, and return those that have some."""
    poll = select.poll()
    for worker in workers:
        poll.register(worker, select.POLLIN)
    ready = dict(poll.poll(max(0, seconds) * 1000))
    return [worker for worker in workers if worker.fileno() in ready]


class ForkServer:
    """The near side of a fork server: starts its process, asks it for workers, and replaces it if it dies."""

    def __init__(self, service: Callable[..., object], *arguments: Any, is_lazy: bool = False) -> None:
        """Start a process that builds `service(*arguments)`. If that raises, so does each worker's call.

        With `is_lazy`, the process starts only when the first worker is needed.
        """
        self._recipe = (service, arguments)
        self._lock = threading.Lock()
        self._is_closed = False
        self._has_started = False
        if not is_lazy:
            self._start()

    def fork(self) -> Worker:
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            if not self._has_started:
                if self._is_closed:
                    return Worker(ours)  # whose first call reports that it is dead
                self._start()
            if self._process.poll() is not None and not self._is_closed:  # such as by the kernel's OOM killer
                self._stop()
                self._start()
            self._sender.join()
            with contextlib.suppress(OSError):  # the worker's first call reports it
                socket.send_fds(self._socket, [b"f"], [theirs.fileno()])
        return Worker(ours)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._has_started:
                self._stop()

    def _start(self) -> None:
        self._process, self._socket = start_module(__name__, _ONE_THREAD)
        self._has_started = True
        self._stop = weakref.finalize(self, _stop_server, self._process, self._socket)
        # A large recipe would wait until the process has started.
        self._sender = threading.Thread(target=_send, args=(self._socket, self._recipe), daemon=True)
        self._sender.start()


def _send(connection: socket.socket, recipe: object) -> None:
    with contextlib.suppress(OSError):  # a worker's first call reports it
        Channel(connection).send(recipe)


def _stop_server(process: subprocess.Popen[bytes], connection: socket.socket) -> None:
    connection.close()
    process.kill()
    process.wait()


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        keep_workers(socket.socket(fileno=int(sys.argv[1])))
