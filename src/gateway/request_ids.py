"""Gives each request its `Exchange`, with the id and the trace context that its client sent."""

import re
from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from despina.gateway.errors import is_anthropics
from despina.gateway.exchange import Exchange

ID_HEADER = "X-Request-Id"
ANTHROPICS_ID_HEADER = "request-id"

# An id reaches Triton's log and its error messages, so it has no spaces, quotes or brackets.
_REQUEST_ID = re.compile(r"[\w.:/+=@|;,-]{1,128}", re.ASCII)
# As in W3C's Trace Context. Versions after 00 may add fields, and the four that are known still hold.
_TRACE_PARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-((?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2})(-.*)?"
)
_TRACE_STATE = re.compile(r"[ -~]{1,512}")  # gRPC fails a call whose metadata has other characters


def _trace_headers(headers: Headers) -> dict[str, str]:
    """Return the trace context, without what is malformed: a bad header must not fail its request."""
    parent = _TRACE_PARENT.fullmatch(headers.get("traceparent", ""))
    if parent is None:
        return {}
    usable = {"traceparent": f"00-{parent[1]}"}
    state = ",".join(headers.getlist("tracestate"))
    if _TRACE_STATE.fullmatch(state):
        usable["tracestate"] = state
    return usable


class RequestIds:
    """Makes the request's `Exchange`, and puts its id on the reply."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        exchange = Exchange(trace_headers=_trace_headers(headers), user_agent=headers.get("user-agent", ""))
        given_id = headers.get(ID_HEADER, "")
        if _REQUEST_ID.fullmatch(given_id):
            exchange.request_id = given_id
        scope.setdefault("state", {})["exchange"] = exchange
        header_names = [ID_HEADER.lower().encode()]
        if is_anthropics(scope["path"]):
            header_names.append(ANTHROPICS_ID_HEADER.encode())

        def send_with_id(message: Message) -> Awaitable[None]:  # no coroutine, since every token passes here
            if message["type"] == "http.response.start":
                id_headers = [(name, exchange.request_id.encode()) for name in header_names]
                message["headers"] = [*message.get("headers", ()), *id_headers]
            return send(message)

        await self._app(scope, receive, send_with_id)
