"""Worker processes in which native code can read a client's input, and crash or hang without harm.

A fork server builds one service object, and each worker is a fork of it. So a worker starts in milliseconds
and shares the service's memory. Every process here ends when the socket to its user closes.
"""

import contextlib
import ctypes
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from despina.engine.system.channel import Channel
from despina.engine.system.lifetime import start_module
from despina.errors import DespinaError, EngineError, as_despina_error

_PR_SET_THP_DISABLE = 41
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}  # a fork has no thread pools


class WorkerDied(EngineError):
    """The worker crashed, was killed, or used up a call's CPU time."""

    def __init__(self, timed_out: bool) -> None:
        super().__init__("a worker process died")
        self.timed_out = timed_out


class Worker:
    """Calls the methods of the service in one worker process, one call at a time."""

    def __init__(self, connection: socket.socket) -> None:
        self.fileno, self._channel = connection.fileno, Channel(connection)
        self.cpu_seconds = 0.0  # of the last call
        weakref.finalize(self, connection.close)

    def send(self, max_cpu_seconds: float, method: str, *arguments: Any) -> None:
        """Start a call. The worker dies if it takes more than `max_cpu_seconds`."""
        self.cpu_seconds = 0.0
        with contextlib.suppress(OSError):  # `receive` reports it
            self._channel.send((max_cpu_seconds, method, arguments))

    def receive(self) -> Any:
        """Wait for the call's result, or raise its error."""
        try:
            result, self.cpu_seconds = self._channel.receive()
        except (EOFError, OSError):
            raise WorkerDied(timed_out=False) from None
        if self.cpu_seconds < 0:  # the fork server's notice
            self.cpu_seconds = 0.0
            raise WorkerDied(timed_out=True)
        if isinstance(result, DespinaError):
            raise result
        return result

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
    def __init__(self, service: Callable[..., object], *arguments: Any) -> None:
        """Start a process that builds `service(*arguments)`. If that raises, so does each worker's call."""
        self._recipe, self._lock = (service, arguments), threading.Lock()
        self._is_closed = False
        self._start()

    def fork(self) -> Worker:
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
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
            self._stop()

    def _start(self) -> None:
        self._process, self._socket = start_module(__name__, _ONE_THREAD)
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


def _exit_on_hang_up(connection: socket.socket) -> None:
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    poll.poll()
    os._exit(0)


def _work(service: object, connection: socket.socket) -> NoReturn:
    threading.Thread(target=_exit_on_hang_up, args=(connection,)).start()  # so that a long call ends too
    channel = Channel(connection)
    try:
        while True:
            max_cpu_seconds, method, arguments = channel.receive()
            start = time.process_time()
            signal.setitimer(signal.ITIMER_PROF, max_cpu_seconds)  # its signal kills, even in native code
            try:
                result = (
                    service if isinstance(service, DespinaError) else getattr(service, method)(*arguments)
                )
            except Exception as error:
                result = as_despina_error(error)
            signal.setitimer(signal.ITIMER_PROF, 0)
            channel.send((result, time.process_time() - start))
            del result, arguments  # an idle worker holds no file and no pixels
    finally:
        os._exit(0)


def _reap(workers: dict[int, socket.socket]) -> None:
    """Collect the workers that have ended, and tell the user of each that its timer killed."""
    while workers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        with workers.pop(ended[0]) as connection, contextlib.suppress(OSError):
            if os.waitstatus_to_exitcode(ended[1]) == -signal.SIGPROF:  # which never cuts a message short
                Channel(connection).send((None, -1.0))


def _serve(control: socket.socket) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)  # or a fork's first write copies 2 MiB
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent ends us
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a client must not be able to fill the disk
    build, arguments = Channel(control).receive()
    try:
        service = build(*arguments)
    except Exception as error:
        service = as_despina_error(error)
    del arguments
    workers: dict[int, socket.socket] = {}  # by process id
    wakeups, signals = socket.socketpair()
    signals.setblocking(False)
    signal.set_wakeup_fd(signals.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        if wakeups in select.select([control, wakeups], [], [])[0]:
            wakeups.recv(4096)
            _reap(workers)
        elif descriptors := socket.recv_fds(control, 1, 1)[1]:
            connection = socket.socket(fileno=descriptors[0])
            if (process_id := os.fork()) == 0:
                for other in (control, *workers.values()):
                    other.close()
                _work(service, connection)
            workers[process_id] = connection
        else:
            signal.set_wakeup_fd(-1)  # its socket closes now, while workers may still end
            return


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(socket.socket(fileno=int(sys.argv[1])))
