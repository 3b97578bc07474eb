"""The frontend's clients for an engine core that runs on a thread or in a child process."""

import contextlib
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import TYPE_CHECKING, Protocol

from despina.engine.executor.core_channel import CoreChannel
from despina.engine.executor.messages import Ended, FromCore, Stop, ToCore
from despina.engine.scheduler.limits import Ready
from despina.engine.system.lifetime import describe_exit, start_module

if TYPE_CHECKING:
    from despina.engine.executor.core_server import CoreLoader

_SILENCE_SECONDS = 10  # a loaded engine process reports several times a second, even inside a step
# Defaults for the child's libraries, which read them as it starts.
_CHILD_ENV_DEFAULTS = {
    # Large tensors reuse memory, where the system would otherwise clear new pages for each.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    # Huge pages for the weights and the KV pool. A CPU step of many rows is a tenth faster.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    # A waiting thread sleeps after about a millisecond. By default it spins on, and keeps its core.
    "GOMP_SPINCOUNT": "50000",
}


class EngineCoreClient(Protocol):
    """Carries messages between the frontend and one engine core."""

    def send(self, message: ToCore) -> None:
        """Queue `message` without blocking, from any thread. If the core is gone, `receive` says why."""

    def receive(self) -> FromCore:
        """Wait for the core's next message, from one thread at a time. `Ended` comes last."""

    def close(self) -> None:
        """Stop the engine core and wait for it."""


class InprocClient:
    """Runs the engine core on a thread of this process."""

    def __init__(self, load_core: "CoreLoader") -> None:
        # Imported here, since a frontend with a child process needs no model runner.
        from despina.engine.executor.core_server import EngineCoreServer

        self._outbox: SimpleQueue[FromCore] = SimpleQueue()
        self._server = EngineCoreServer(load_core, self._outbox.put)
        self._thread = threading.Thread(target=self._server.serve, name="despina-core", daemon=True)
        self._thread.start()
        self._inbox = ThreadPoolExecutor(1, "despina-writer")  # `receive` stages pixels, which takes time

    def send(self, message: ToCore) -> None:
        with contextlib.suppress(RuntimeError):  # after `close`
            self._inbox.submit(self._server.receive, message)

    def receive(self) -> FromCore:
        return self._outbox.get()

    def close(self) -> None:
        self._inbox.shutdown(wait=False)
        self._server.receive(Stop())
        self._thread.join()


class MPClient:
    """Runs the engine core in a child process, which imports its libraries while the frontend gets ready."""

    def __init__(self) -> None:
        self._process, ours = start_module("despina.engine.worker", _CHILD_ENV_DEFAULTS)
        self._channel = CoreChannel(ours)
        # A writer thread, so that no caller blocks while megabytes of pixels are sent.
        self._outbox: SimpleQueue[ToCore] = SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="despina-writer", daemon=True)
        self._writer.start()

    def send(self, message: ToCore) -> None:
        self._outbox.put(message)

    def _write(self) -> None:
        while True:
            message = self._outbox.get()
            if isinstance(message, Stop):
                return
            with contextlib.suppress(OSError):
                self._channel.send(message)
            del message  # free its pixels before waiting for the next

    def receive(self) -> FromCore:
        try:
            message = self._channel.receive()
        except BlockingIOError:
            return Ended(f"the engine process has not answered for {_SILENCE_SECONDS} s")
        except (EOFError, OSError):
            status = self._process.wait()
            return Ended(f"the engine process {describe_exit(status)}")
        if isinstance(message, Ready):  # a load may be silent for any time
            timeout = struct.pack("ll", _SILENCE_SECONDS, 0)
            self._channel.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)
        return message

    def close(self) -> None:
        self._process.kill()  # it holds nothing that needs saving
        self._process.wait()
        self._outbox.put(Stop())
        self._writer.join()

    def __del__(self) -> None:
        if hasattr(self, "_channel"):
            self._channel.socket.close()
