"""The HTTP side: routes, the body size limit, event streams and errors."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from functools import partial
from importlib import metadata
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Message

from despina.engine.system.lifetime import return_freed_memory
from despina.errors import describe
from despina.gateway.adapters import AdapterRoutes
from despina.gateway.calls import CallGroup
from despina.gateway.chat_completions import complete_chat
from despina.gateway.cohere_embed import embed_v1, embed_v2
from despina.gateway.completions import complete_text
from despina.gateway.connections import Server
from despina.gateway.drain import Drain, DrainMiddleware
from despina.gateway.embeddings import classify, embed, pool
from despina.gateway.errors import ApiError
from despina.gateway.exchange import Exchange
from despina.gateway.fields import CHAT_OPTIONS, Fields, read_form, read_json, read_query
from despina.gateway.front import with_front
from despina.gateway.health import Health
from despina.gateway.http_counts import CountingMiddleware
from despina.gateway.messages import count_message_tokens, create_message
from despina.gateway.metrics import MetricsPage
from despina.gateway.models import ModelDirectory
from despina.gateway.options import Options
from despina.gateway.pooling_calls import TRUNCATION_OPTIONS
from despina.gateway.response_store import ResponseStore
from despina.gateway.responses import ResponseRoutes
from despina.gateway.scoring import rerank, rerank_v2, score
from despina.gateway.tokenization import detokenize, tokenize, tokenizer_info
from despina.gateway.transcriptions import transcribe, translate
from despina.gateway.triton import Triton
from despina.gateway.watchdog import Watchdog

_TRIM_SECONDS = 1
_WITH_NAMED_EVENTS = ("/v1/responses", "/v1/messages")  # their streams have no end mark
_TOKENIZER_PATHS = ("/tokenize", "/detokenize", "/tokenizer_info")  # which are the same for every adapter
# The other routes there are OpenAI's or Anthropic's.
_OPTIONAL_MODEL_IN_V1 = ("/v1/rerank", "/v1/score", "/v1/embed")
_SCORING_OPTIONS = (*TRUNCATION_OPTIONS, "documents")

_Reader = Callable[[Request], Awaitable[Fields]]
_Handler = Callable[[Fields, CallGroup], Awaitable[Any]]  # gives JSON, text, events or a whole response


def _json(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


async def _event_stream(events: AsyncIterator[Any], exchange: Exchange, path: str) -> Response:
    """Send server-sent events, as the API at `path` does."""
    is_named = path in _WITH_NAMED_EVENTS
    first = await anext(events)  # before the headers, so that a refusal has its own status

    def encode(event: Any) -> bytes:
        name = b"event: %b\n" % event.get("type", "error").encode() if is_named else b""
        data = msgspec.json.encode(event).translate(None, b"\r\n")  # a client's JSON is echoed as it came
        return b"%bdata: %b\n\n" % (name, data)

    async def lines() -> AsyncIterator[bytes]:
        yield encode(first)
        try:
            async for event in events:
                yield encode(event)
        except ApiError as error:
            exchange.error_status = error.status
            yield encode(error.body(path))
        if not is_named:
            yield b"data: [DONE]\n\n"

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines(), headers=headers, media_type="text/event-stream")


async def _error_response(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        route = f"{request.method} {request.scope['path']:.200}"
        headers = error.headers
        error = ApiError(error.status_code, f"{route}: {error.detail}")
    if not isinstance(error, ApiError):
        error = ApiError(500, describe(error))
    return _json(error.body(request.scope["path"]), error.status, headers)


async def _close_at_end(request: Request, calls: CallGroup, drain: Drain) -> None:
    """Close `calls` on ASGI's disconnect, which comes when the client leaves or the response is complete."""
    drain.call_groups.add(calls)
    while (await request.receive())["type"] != "http.disconnect":
        pass
    drain.call_groups.remove(calls)
    calls.close()


class _Gateway:
    def __init__(self, triton: Triton, drain: Drain, store: ResponseStore, options: Options) -> None:
        self._embed = partial(embed, prefers_openai_tokens=options.prefers_openai_tokens)
        self._drain = drain
        self._triton = triton
        self._max_body_bytes = options.max_body_bytes
        self._start_time = int(time.time())
        self._watchdog = Watchdog(triton)
        self._directory = ModelDirectory(triton, self._watchdog)
        self._health = Health(triton, self._directory, self._watchdog)
        self._adapters = AdapterRoutes(triton, self._directory, self._watchdog)
        self._responses = ResponseRoutes(store)

    def routes(self) -> list[Route]:
        return [
            *self._health.routes(),
            Route("/version", self._version),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            self._route(
                "/v1/chat/completions", read_json, complete_chat, (*CHAT_OPTIONS, "return_token_ids", "store")
            ),
            self._route(
                "/v1/responses", read_json, self._responses.create, (*CHAT_OPTIONS, "include", "store")
            ),
            Route("/v1/responses/{id:path}", self._responses.retrieve_or_delete, methods=["GET", "DELETE"]),
            self._route("/v1/messages", read_json, create_message, CHAT_OPTIONS),
            self._route("/v1/messages/count_tokens", read_json, count_message_tokens, CHAT_OPTIONS),
            self._route("/v1/completions", read_json, complete_text, ["return_token_ids"]),
            self._route("/v1/embeddings", read_json, self._embed, TRUNCATION_OPTIONS),
            self._route("/pooling", read_json, pool, TRUNCATION_OPTIONS),
            self._route("/classify", read_json, classify, TRUNCATION_OPTIONS),
            self._route("/score", read_json, score, _SCORING_OPTIONS),
            self._route("/v1/score", read_json, score, _SCORING_OPTIONS),
            self._route("/rerank", read_json, rerank, _SCORING_OPTIONS),
            self._route("/v1/rerank", read_json, rerank, _SCORING_OPTIONS),
            self._route("/v2/rerank", read_json, rerank_v2, _SCORING_OPTIONS),
            self._route("/v1/embed", read_json, embed_v1, TRUNCATION_OPTIONS),
            self._route("/v2/embed", read_json, embed_v2, TRUNCATION_OPTIONS),
            self._route("/v1/audio/transcriptions", read_form, transcribe, ["timestamp_granularities"]),
            self._route("/v1/audio/translations", read_form, translate, ["timestamp_granularities"]),
            self._route("/tokenize", read_json, tokenize, CHAT_OPTIONS),
            self._route("/detokenize", read_json, detokenize),
            self._route("/tokenizer_info", read_query, tokenizer_info),
            self._adapter_route("/v1/load_lora_adapter", self._adapters.load),
            self._adapter_route("/v1/unload_lora_adapter", self._adapters.unload),
        ]

    async def _version(self, request: Request) -> Response:
        return _json({"version": metadata.version("despina")})

    async def _models(self, request: Request) -> Response:
        common = {"object": "model", "created": self._start_time, "owned_by": "despina"}
        models = {
            name: {"id": name, **common, "parent": model if lora_name else None, "max_model_len": length}
            for name, (model, lora_name, length, _) in (await self._directory.list()).items()
        }
        name = request.path_params.get("name")
        if name is None:
            return _json({"object": "list", "data": list(models.values())})
        if name not in models:
            raise ApiError(404, f"no streaming model `{name:.200}` is ready", "model", "model_not_found")
        return _json(models[name])

    def _route(self, path: str, read: _Reader, handle: _Handler, options: Collection[str] = ()) -> Route:
        """Make a route that calls a model. It takes `options` that other routes refuse."""

        async def endpoint(request: Request) -> Response:
            exchange = request.state.exchange
            fields = await read(self._limited(request))
            calls = CallGroup(self._triton, exchange, self._watchdog)
            fields.refuse_unsupported(options)
            await self._choose_model(fields, path)
            exchange.model = fields.model_name
            self._adapters.keep_lists_whole(fields, calls)
            self._triton.run_in_background(_close_at_end(request, calls, self._drain))
            reply = await handle(fields, calls)
            if isinstance(reply, AsyncIterator):
                return await _event_stream(reply, exchange, path)
            if isinstance(reply, Response):
                return reply
            return PlainTextResponse(reply) if isinstance(reply, str) else _json(reply)

        return Route(path, endpoint, methods=["GET" if read is read_query else "POST"])

    def _adapter_route(self, path: str, change: Callable[[Fields], Awaitable[str]]) -> Route:
        async def endpoint(request: Request) -> Response:
            return PlainTextResponse(await change(await read_json(self._limited(request))))

        return Route(path, endpoint, methods=["POST"])

    async def _choose_model(self, fields: Fields, path: str) -> None:
        """Read `model`. vLLM's and Cohere's own routes may leave it out."""
        is_required = path.startswith("/v1/") and path not in _OPTIONAL_MODEL_IN_V1
        if not is_required and fields.peek("model") is None:
            fields.set_default("model", await self._directory.only())
        fields.model_name = fields.take("model", str)
        fields.model, lora_name, *_ = await self._directory.find(fields.model_name)
        if lora_name and path not in _TOKENIZER_PATHS:
            fields.set_default("lora_name", lora_name)

    def _limited(self, request: Request) -> Request:
        """Wrap `request` to limit its body size. Bytes are counted too: a chunked body states no length."""
        stated = int(request.headers.get("content-length", 0))
        received = 0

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


async def _keep_memory_flat(store: ResponseStore) -> None:
    """Large bodies arrive in small pieces, which would leave the heap at the size of its peak."""
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        store.drop_old()
        return_freed_memory()


async def serve(listener: socket.socket, triton_url: str, options: Options) -> None:
    """Serve OpenAI's API on `listener` until a signal comes and the open requests have ended."""
    triton = Triton(triton_url)
    # Only what falls through to `Exception` is logged.
    handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _error_response)
    drain = Drain()
    store = ResponseStore(options.store_bytes, options.store_seconds)
    gateway = _Gateway(triton, drain, store, options)
    middleware = [Middleware(DrainMiddleware, drain)]
    metrics = MetricsPage(triton)
    routes = [*gateway.routes(), metrics.route()]
    app = Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)
    counted_app = CountingMiddleware(with_front(app, options), metrics.http_counts, routes)
    server = Server(counted_app, options)
    trimming = asyncio.create_task(_keep_memory_flat(store))
    try:
        await server.serve_until_drained(listener, drain, options.shutdown_timeout)
    finally:
        trimming.cancel()
        await triton.close()
