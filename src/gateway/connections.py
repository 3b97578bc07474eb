"""Closes connections that hold a file descriptor without sending a request. uvicorn keeps them for ever."""

import asyncio
import contextlib
import dataclasses
import resource
import signal
import socket
import time
from collections.abc import Generator
from typing import Any, ClassVar

import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from despina.gateway.drain import Drain
from despina.gateway.options import Options

REQUEST_SECONDS = 10  # for a TLS handshake, for a request's headers, and for each pause in its body
KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, so that none is closed as they reuse it
_ACCEPTS_AT_ONCE = 32
_SPARE_DESCRIPTORS = 160  # for gRPC, uploads, and connections that are being accepted or closed


class _Connection(AutoHTTPProtocol):  # type: ignore[valid-type, misc]
    """uvicorn's HTTP protocol, with deadlines for a request.

    uvicorn's options cannot do this: its one timeout is for the pause between two requests, and its limit on
    connections refuses new clients, where this drops the one that has been silent for longest.
    """

    _timer: asyncio.TimerHandle | None = None
    # uvicorn knows of a connection only after its handshake.
    _handshakes: ClassVar[set["_Connection"]] = set()

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # asyncio makes us in a task that lasts for the TLS handshake, and hangs up if that is cancelled.
        self._handshake = asyncio.current_task() if self.config.ssl else None
        if self._handshake:
            self._handshakes.add(self)
            self._handshake.add_done_callback(self._end_handshake)
            self._restart_timer()
            self._make_room()

    @property
    def _has_headers(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def _is_served(self) -> bool:
        return self._has_headers and not self.cycle.more_body

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        self._socket = transport.get_extra_info("socket")
        self._handshakes.discard(self)
        self._restart_timer()
        self._make_room()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._is_served:
            self._stop_timer()
        elif self._has_headers or self._timer is None:  # headers that trickle in do not extend their time
            self._restart_timer()

    def on_response_complete(self) -> None:
        self._last_heard = time.monotonic()
        super().on_response_complete()

    def connection_lost(self, error: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(error)

    def shutdown(self) -> None:
        super().shutdown()
        if self.config.ssl and self.transport.is_closing():
            # TLS would wait 30 s for a goodbye, which a client never says on a pooled connection.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RD)

    def _end_handshake(self, _: asyncio.Task[Any]) -> None:
        if self.transport is None:  # it has failed, so `connection_lost` will not be called
            self._handshakes.discard(self)
            self._stop_timer()

    def _make_room(self) -> None:
        """If descriptors run short, close the connection that has been silent for longest."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS
        if len(self.connections) + len(self._handshakes) <= limit:
            return
        idle = [
            connection
            for connection in self.connections
            if not (connection._is_served or connection.transport.is_closing())
        ]
        min([*idle, *self._handshakes], key=lambda connection: connection._last_heard)._abort()

    def _abort(self) -> None:
        if self.transport is not None:
            self.transport.abort()
        elif self._handshake:
            self._handshakes.discard(self)
            self._handshake.cancel()

    def _restart_timer(self) -> None:
        self._stop_timer()
        self._last_heard = time.monotonic()
        self._timer = self.loop.call_later(REQUEST_SECONDS, self._expire)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _expire(self) -> None:
        self._timer = None
        if not self._is_served:  # a pipelined request starts without new data
            self._abort()


class Server(uvicorn.Server):
    """uvicorn's server, which on a signal drains its requests with the port still open."""

    def __init__(self, app: Any, options: Options) -> None:
        config = uvicorn.Config(
            app,
            http=_Connection,
            lifespan="off",
            ws="none",
            log_level=options.uvicorn_log_level,
            access_log=False,  # its lines have the query string; see access_log.py
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            backlog=_ACCEPTS_AT_ONCE,
            **(dataclasses.asdict(options.tls) if options.tls else {}),
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """Leave signals to `serve_until_drained`. uvicorn would close the port at once."""
        yield

    async def serve_until_drained(self, listener: socket.socket, drain: Drain, timeout: float) -> None:
        """Serve until SIGTERM or SIGINT, and then until the open requests have ended."""
        is_signalled = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, is_signalled.set)

        async def stop_after_signal() -> None:
            await is_signalled.wait()
            # A second Ctrl-C stops at once. A second SIGTERM is only systemd's and a parent's, side by side.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            deadline = time.monotonic() + timeout
            await drain.finish(timeout)
            # What is left is for slow clients to read the ends of their replies.
            self.config.timeout_graceful_shutdown = max(1, int(deadline - time.monotonic()))
            self.should_exit = True

        stopping = asyncio.create_task(stop_after_signal())
        await self.serve([listener])
        stopping.cancel()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(socket.SOMAXCONN)  # asyncio has one setting for this queue and for its batches
