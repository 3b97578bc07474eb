"""Runs the step loop on the front's messages. As a program, it is the engine's child process."""

import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from queue import SimpleQueue

import torch

from despina.engine.core.request import Request
from despina.engine.messages import Abort, Ended, FromLoop, Load, Log, Ready, Stop, ToLoop
from despina.engine.models.registry import load_family
from despina.engine.step_loop import load_step_loop
from despina.errors import DespinaError, describe

logger = logging.getLogger("despina.engine.worker")  # __name__ is __main__ in the child


def serve(inbox: SimpleQueue[ToLoop], send: Callable[[FromLoop], None]) -> None:
    cause = "the engine was closed"
    try:
        if isinstance(load := inbox.get(), Load):
            _run(load, inbox, send)
    except Exception as error:
        cause = describe(error)
        if not isinstance(error, DespinaError):
            logger.exception("The step loop failed")
    if torch.cuda.is_initialized():  # on a thread, the process lives on: give the memory back to the GPU
        gc.collect()
        torch.cuda.empty_cache()
    send(Ended(cause))


def _run(load: Load, inbox: SimpleQueue[ToLoop], send: Callable[[FromLoop], None]) -> None:
    loop = load_step_loop(load_family(load.checkpoint), load.settings, load.device)
    send(Ready(loop.context_length, loop.scheduler.limits))
    while True:
        while not (loop.scheduler.has_work and inbox.empty()):
            match inbox.get():
                case Request() as request:
                    loop.scheduler.add(request)
                case Abort(request_id):
                    loop.scheduler.remove(request_id)
                case Stop():
                    return
        output = loop.step()
        if output.tokens or output.failures:
            send(output)


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[FromLoop], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(Log(record.name, record.levelno, self.format(record)))


def _listen(connection: Connection, inbox: SimpleQueue[ToLoop]) -> None:
    try:
        while True:
            inbox.put(connection.recv())
    finally:
        os._exit(0)  # the parent has closed its end, or died; the loop may be deep in a step


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent ends us
    connection = Connection(int(sys.argv[1]))
    inbox: SimpleQueue[ToLoop] = SimpleQueue()
    threading.Thread(target=_listen, args=(connection, inbox), daemon=True).start()
    package_logger = logging.getLogger("despina")
    package_logger.addHandler(_Forwarder(connection.send))
    package_logger.setLevel(logging.INFO)
    package_logger.propagate = False

    def send(message: FromLoop) -> None:
        if isinstance(message, Ready):
            gc.freeze()  # a full collection over all that torch imports would stall a step
        connection.send(message)

    serve(inbox, send)


if __name__ == "__main__":
    main()
