"""The front's end of the step loop, which runs on a thread or in a child process."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Protocol

from despina.engine.messages import Ended, FromLoop, Stop, ToLoop


class Link(Protocol):
    def send(self, message: ToLoop) -> None:
        """From any thread, without waiting. If the loop is gone, `receive` says why."""

    def receive(self) -> FromLoop:
        """From one thread at a time. `Ended` comes last."""

    def close(self) -> None:
        """End the loop and wait for it."""


class ThreadLink:
    def __init__(self) -> None:
        from despina.engine.worker import serve  # a front with a child process needs no runner

        self._inbox: SimpleQueue[ToLoop] = SimpleQueue()
        self._outbox: SimpleQueue[FromLoop] = SimpleQueue()
        arguments = (self._inbox, self._outbox.put)
        self._thread = threading.Thread(target=serve, args=arguments, name="despina-loop", daemon=True)
        self._thread.start()

    def send(self, message: ToLoop) -> None:
        self._inbox.put(message)

    def receive(self) -> FromLoop:
        return self._outbox.get()

    def close(self) -> None:
        self._inbox.put(Stop())
        self._thread.join()


class ProcessLink:
    """Messages are pickled, over a socket pair that only the two processes hold."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        # The child must import what we import, however an embedding program has set the path up.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "despina.engine.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=environment,
            )
        ours.setblocking(True)
        self._connection = Connection(ours.detach())
        # A writer of its own, so that nobody waits while megabytes of pixels go through.
        self._outbox: SimpleQueue[ToLoop] = SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="despina-link", daemon=True)
        self._writer.start()

    def send(self, message: ToLoop) -> None:
        self._outbox.put(message)

    def _write(self) -> None:
        while not isinstance(message := self._outbox.get(), Stop):
            with contextlib.suppress(OSError):
                self._connection.send(message)
            del message  # its pixels

    def receive(self) -> FromLoop:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            return Ended(f"the engine process {how}")

    def close(self) -> None:
        self._process.kill()  # it holds nothing that needs saving
        self._process.wait()
        self._outbox.put(Stop())
        self._writer.join()
