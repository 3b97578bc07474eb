"""The drain: once the server is told to stop, open requests run to their end and new ones get 503."""

import asyncio
import contextlib
import logging

import msgspec
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from despina.gateway.calls import CallGroup
from despina.gateway.errors import ApiError
from despina.gateway.health import LIVENESS_PATH

logger = logging.getLogger(__name__)

_STILL_SERVED = (LIVENESS_PATH, "/metrics")
_LAST_WORDS_SECONDS = 2  # for the errors of requests that were cut off to reach their clients
_REFUSAL = ApiError(503, "the server is stopping", code="server_stopping")


class Drain:
    """Counts the open requests, and waits for them."""

    def __init__(self) -> None:
        self.has_begun = False
        self.call_groups: set[CallGroup] = set()  # of the open requests
        self._num_open = 0
        self._is_idle = asyncio.Event()
        self._is_idle.set()

    def enter(self) -> None:
        self._num_open += 1
        self._is_idle.clear()

    def leave(self) -> None:
        self._num_open -= 1
        if not self._num_open:
            self._is_idle.set()

    async def finish(self, timeout: float) -> None:
        """Refuse new requests, and return once the open ones have ended. After `timeout`, they fail."""
        self.has_begun = True
        await self._wait(timeout)
        if not self._num_open:
            return
        logger.warning("%d requests are cut off, at the shutdown timeout of %g s", self._num_open, timeout)
        for calls in self.call_groups:
            calls.fail(ApiError(503, "the server has stopped (--shutdown-timeout)", code=_REFUSAL.code))
        await self._wait(_LAST_WORDS_SECONDS)

    async def _wait(self, timeout: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_idle.wait(), timeout)


class DrainMiddleware:
    """Counts the open requests for a Drain, and refuses new ones once it has begun."""

    def __init__(self, app: ASGIApp, drain: Drain) -> None:
        self._app = app
        self._drain = drain

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _STILL_SERVED:
            await self._app(scope, receive, send)
        elif self._drain.has_begun:
            await _refuse(scope, receive, send)
        else:
            self._drain.enter()
            try:
                await self._app(scope, receive, send)
            finally:
                self._drain.leave()


async def _refuse(scope: Scope, receive: Receive, send: Send) -> None:
    # Closing with the body unread would reset the connection, and the client might never see the 503.
    while (await receive()).get("more_body"):
        pass
    headers = {"Connection": "close"}  # so that the retry is routed anew
    body = msgspec.json.encode(_REFUSAL.body(scope["path"]))
    response = Response(body, _REFUSAL.status, headers, "application/json")
    await response(scope, receive, send)
