"""The HTTP side: routes, the API key, the body size limit, event streams and errors."""

import hmac
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Message

from despina.errors import describe
from despina.gateway.completions import complete_chat, complete_text
from despina.gateway.connections import Server
from despina.gateway.embeddings import embed
from despina.gateway.errors import ApiError
from despina.gateway.fields import Fields, read_form, read_json
from despina.gateway.transcriptions import transcribe
from despina.gateway.triton import CallGroup, Triton

_Reader = Callable[[Request], Awaitable[Fields]]
_Handler = Callable[[Fields, CallGroup], Awaitable[Any]]  # gives a JSON object, text, or a stream of events


def _json(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def _event(body: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)


async def _event_stream(events: AsyncIterator[object]) -> Response:
    first = await anext(events)  # before the headers, so that a refusal has its own status

    async def lines() -> AsyncIterator[bytes]:
        yield _event(first)
        try:
            async for event in events:
                yield _event(event)
        except ApiError as error:
            yield _event(error.body)
        yield b"data: [DONE]\n\n"

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines(), headers=headers, media_type="text/event-stream")


async def _error_response(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        route = f"{request.method} {request.scope['path']:.200}"
        headers, error = error.headers, ApiError(error.status_code, f"{route}: {error.detail}")
    if not isinstance(error, ApiError):
        error = ApiError(500, describe(error))
    return _json(error.body, error.status, headers)


async def _close_at_end(request: Request, calls: CallGroup) -> None:
    """Close `calls` on ASGI's disconnect, which comes when the client leaves or the response is complete."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    calls.close()


class _Gateway:
    def __init__(self, triton: Triton, api_key: str | None, max_body_bytes: int) -> None:
        self._triton, self._api_key, self._max_body_bytes = triton, api_key, max_body_bytes
        self._start_time = int(time.time())

    def routes(self) -> list[Route]:
        return [
            Route("/v1/models", self._models),
            Route("/v1/models/{name}", self._models),
            self._post("/v1/chat/completions", read_json, complete_chat),
            self._post("/v1/completions", read_json, complete_text),
            self._post("/v1/embeddings", read_json, embed),
            self._post("/v1/audio/transcriptions", read_form, transcribe),
        ]

    async def _models(self, request: Request) -> Response:
        self._check_key(request)
        models = {
            name: {"id": name, "object": "model", "created": self._start_time, "owned_by": "despina"}
            for name in await self._triton.streaming_models()
        }
        if (name := request.path_params.get("name")) is None:
            return _json({"object": "list", "data": list(models.values())})
        if name not in models:
            raise ApiError(404, f"no streaming model `{name:.200}` is ready", "model", "model_not_found")
        return _json(models[name])

    def _post(self, path: str, read: _Reader, handle: _Handler) -> Route:
        async def endpoint(request: Request) -> Response:
            self._check_key(request)
            fields, calls = await read(self._limited(request)), CallGroup(self._triton)
            self._triton.run_in_background(_close_at_end(request, calls))
            reply = await handle(fields, calls)
            if isinstance(reply, AsyncIterator):
                return await _event_stream(reply)
            return PlainTextResponse(reply) if isinstance(reply, str) else _json(reply)

        return Route(path, endpoint, methods=["POST"])

    def _check_key(self, request: Request) -> None:
        if self._api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(key.strip(), os.fsencode(self._api_key)):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            raise ApiError(401, message, code="invalid_api_key")

    def _limited(self, request: Request) -> Request:
        """Wrap `request` to limit its body size. Bytes are counted too: a chunked body states no length."""
        stated, received = int(request.headers.get("content-length", 0)), 0

        def check(size: int) -> None:
            if size > self._max_body_bytes:
                limit = f"{self._max_body_bytes} bytes (--openai-max-body-bytes)"
                raise ApiError(413, f"the body is over the limit of {limit}", code="request_too_large")

        async def receive() -> Message:
            nonlocal received
            message = await request.receive()
            received += len(message.get("body", b""))
            check(received)
            return message

        check(stated)
        return Request(request.scope, receive)


async def serve(listener: socket.socket, triton_url: str, api_key: str | None, max_body_bytes: int) -> None:
    triton = Triton(triton_url)
    # Only what falls through to `Exception` is logged.
    handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _error_response)
    app = Starlette(routes=_Gateway(triton, api_key, max_body_bytes).routes(), exception_handlers=handlers)
    try:
        await Server(app).serve([listener])
    finally:
        await triton.close()
