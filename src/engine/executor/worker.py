"""The engine's child process: the engine core, and the threads that connect it to the frontend."""

import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from typing import TYPE_CHECKING

from despina.engine.config.imports import skip_unused_imports
from despina.engine.executor.core_channel import CoreChannel
from despina.engine.executor.messages import Ended, FromCore, Log, Ready
from despina.engine.system.lifetime import freeze_gc, raise_open_file_limit

if TYPE_CHECKING:
    from despina.engine.executor.core_server import EngineCoreServer

_REPORT_SECONDS = 0.25


class _LogForwarder(logging.Handler):
    def __init__(self, channel: CoreChannel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send(Log(record.name, record.levelno, self.format(record)))


def _listen(channel: CoreChannel, server: "EngineCoreServer") -> None:
    try:
        while True:
            server.receive(channel.receive())
    finally:
        os._exit(0)  # the parent has closed its end, or died; the core may be inside a step


def _report(channel: CoreChannel, server: "EngineCoreServer") -> None:
    while core := server.core:
        started = server.step_start
        if started is not None and time.monotonic() - started > core.max_step_seconds:
            channel.send(Ended(f"a step took over {core.max_step_seconds:g} s (`max_step_seconds`)"))
            return
        channel.send(core.stats())
        time.sleep(_REPORT_SECONDS)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent ends us
    gc.disable()
    raise_open_file_limit()
    channel = CoreChannel(socket.socket(fileno=int(sys.argv[1])))
    import torch  # noqa: F401  (while the parent looks for the checkpoint)

    try:
        load = channel.receive()
    except (EOFError, OSError):
        return
    skip_unused_imports(load.checkpoint)
    from despina.engine.executor.core_server import EngineCoreServer
    from despina.engine.system.cores import CoreShare

    package_logger = logging.getLogger("despina")
    package_logger.addHandler(_LogForwarder(channel))
    package_logger.setLevel(logging.INFO)
    package_logger.propagate = False

    def send(message: FromCore) -> None:
        channel.send(message)
        if isinstance(message, Ready):
            freeze_gc()
            threading.Thread(target=_report, args=(channel, server), daemon=True).start()

    server = EngineCoreServer(send, CoreShare())
    server.receive(load)
    threading.Thread(target=_listen, args=(channel, server), daemon=True).start()
    server.serve()


if __name__ == "__main__":
    main()
