"""The engine's child process: the engine core, and the threads that connect it to the frontend."""

import gc
import logging
import os
import select
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from despina.engine.executor.core_channel import CoreChannel
from despina.engine.executor.messages import Description, Ended, FromCore, Load, Log
from despina.engine.models.transformers.compat import skip_unused_imports
from despina.engine.scheduler.limits import Ready
from despina.engine.system.channel import Channel
from despina.engine.system.lifetime import die_with_parent, freeze_gc, raise_open_file_limit
from despina.errors import describe

if TYPE_CHECKING:
    from despina.engine.executor.core_server import EngineCoreServer

logger = logging.getLogger("despina.engine.worker")  # `__name__` is "__main__" here

_REPORT_SECONDS = 0.05  # routers read the gauges this often


class _LogForwarder(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        line = Log(record.name, record.levelno, self.format(record))
        self._channel.send(line)


def _forward_logs(channel: Channel) -> None:
    package_logger = logging.getLogger("despina")
    package_logger.addHandler(_LogForwarder(channel))
    package_logger.setLevel(logging.INFO)
    package_logger.propagate = False


def _describe_in_fork(load: Load, frontend: CoreChannel) -> threading.Thread:
    """Have a fork describe the model, and return the thread that passes its answer on.

    Call this before any other thread starts.
    """
    from despina.engine.frontend.description import describe_model

    ours, theirs = socket.socketpair()
    parent_id = os.getpid()
    fork_id = os.fork()
    if fork_id == 0:
        try:
            die_with_parent(parent_id)
            frontend.socket.close()
            ours.close()
            channel = Channel(theirs)
            _forward_logs(channel)
            channel.send(describe_model(load))
        finally:
            os._exit(0)
    theirs.close()
    relay = threading.Thread(target=_relay, args=(fork_id, Channel(ours), frontend), daemon=True)
    relay.start()
    return relay


def _relay(fork_id: int, fork: Channel, frontend: CoreChannel) -> None:
    """Pass on the fork's log and its description. Without one, the frontend reads the checkpoint."""
    description = Description()
    with fork.socket, suppress(EOFError, OSError):
        while True:
            message = fork.receive()
            if isinstance(message, Description):
                description = message
                break
            frontend.send(message)
    with suppress(OSError):  # `_listen` reports that the frontend is gone
        frontend.send(description)
    os.waitpid(fork_id, 0)


def _listen(channel: CoreChannel, server: "EngineCoreServer") -> None:
    """Pass the frontend's messages on. If that fails, say why and exit, though the core may be in a step."""
    try:
        while True:
            server.receive(channel.receive())
    except Exception as error:
        if _has_hung_up(channel):  # a frontend that closes in order kills this process first
            print("despina: the engine process exits, since its parent has died", file=sys.stderr, flush=True)
        else:
            logger.exception("The engine process could not take a message")
            channel.send(Ended(f"the engine process could not take a message: {describe(error)}"))
    finally:
        os._exit(1)


def _has_hung_up(channel: CoreChannel) -> bool:
    poll = select.poll()
    poll.register(channel.socket, select.POLLRDHUP)
    return bool(poll.poll(0))


def _report(channel: CoreChannel, server: "EngineCoreServer") -> None:
    """Send the core's stats while it lives, or `Ended` if a step hangs."""
    while True:
        core = server.core
        if core is None:
            return
        started = server.step_start
        if started is not None and time.monotonic() - started > core.max_step_seconds:
            channel.send(Ended(f"a step took over {core.max_step_seconds:g} s (`max_step_seconds`)"))
            return
        channel.send(core.stats())
        time.sleep(_REPORT_SECONDS)


def main() -> None:
    """Serve the frontend at the socket whose descriptor is the process's argument."""
    gc.disable()
    raise_open_file_limit()
    connection = socket.socket(fileno=int(sys.argv[1]))
    channel = CoreChannel(connection)
    import torch  # noqa: F401  (while the parent looks for the checkpoint)

    try:
        load = channel.receive()
    except (EOFError, OSError):
        return
    skip_unused_imports(load.checkpoint)
    from despina.engine.executor.core_server import EngineCoreServer
    from despina.engine.startup.engine_core import load_requested_core
    from despina.engine.system.cores import CoreShare

    relay = _describe_in_fork(load, channel) if load.asks_description else None
    _forward_logs(channel)

    def send(message: FromCore) -> None:
        if relay and isinstance(message, Ended):
            relay.join()  # the frontend's own refusals come first
        channel.send(message)
        if isinstance(message, Ready):
            freeze_gc()
            threading.Thread(target=_report, args=(channel, server), daemon=True).start()

    server = EngineCoreServer(load_requested_core, send, CoreShare())
    server.receive(load)
    threading.Thread(target=_listen, args=(channel, server), daemon=True).start()
    server.serve()


if __name__ == "__main__":
    main()
