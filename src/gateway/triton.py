"""The gRPC client. It reads the protobuf messages itself, which costs far less than tritonclient's arrays."""

import asyncio
import contextlib
import struct
from collections.abc import AsyncIterator, Coroutine, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import grpc  # type: ignore[import-untyped]
import msgspec
from tritonclient.grpc import service_pb2, service_pb2_grpc

from despina.gateway.errors import ApiError, from_triton
from despina.wire_errors import GATEWAY_CORRELATION_ID

Inputs = Mapping[str, bytes | bool | list[int]]

_CHECK_SECONDS = 10
_MAX_OPEN_CALLS = 64  # of one HTTP request
_GRACE_SECONDS = 0.1  # before a cancellation, to read the responses that are already on their way
_ALWAYS = {
    "exclude_input_in_output": True,
    **{f"return_{name}": True for name in ("finish_reason", "num_input_tokens", "num_output_tokens")},
}
_CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    "grpc.enable_http_proxy": 0,
    # Triton listens only once its models are loaded, and by then gRPC would wait minutes between tries.
    "grpc.initial_reconnect_backoff_ms": 250,
    "grpc.max_reconnect_backoff_ms": 250,
}


class Delta(NamedTuple):
    """One choice's part of a response."""

    prompt_index: int
    choice_index: int  # among the choices of all the prompts
    text: str
    finish_reason: str | None
    logprobs: bytes | None  # the backend's JSON
    num_input_tokens: int
    num_output_tokens: int
    num_cached_tokens: int = 0
    reasoning: str = ""
    tool_calls: Sequence[dict[str, Any]] = ()
    prompt_logprobs: bytes | None = None  # the backend's JSON, once for each prompt
    segments: Sequence[dict[str, Any]] | None = None  # None if the model has no such output
    audio_seconds: float = 0.0


class Usage:
    """The token counts of one HTTP request. A prompt counts once, however many choices it has."""

    def __init__(self) -> None:
        self.num_input_tokens = self.num_output_tokens = self.num_cached_tokens = 0
        self._prompt_lengths: dict[int, int] = {}

    def add(self, delta: Delta) -> None:
        self.num_cached_tokens += delta.num_cached_tokens * (delta.prompt_index not in self._prompt_lengths)
        self.num_input_tokens += delta.num_input_tokens - self._prompt_lengths.get(delta.prompt_index, 0)
        self._prompt_lengths[delta.prompt_index] = delta.num_input_tokens
        self.num_output_tokens += delta.num_output_tokens

    def as_json(self, input_name: str, output_name: str | None = None) -> dict[str, int]:
        output = {output_name: self.num_output_tokens} if output_name else {}
        total = self.num_input_tokens + self.num_output_tokens
        return {input_name: self.num_input_tokens, **output, "total_tokens": total}


def _request(model: str, inputs: Inputs) -> Any:
    request = service_pb2.ModelInferRequest(model_name=model)
    request.parameters["sequence_id"].int64_param = GATEWAY_CORRELATION_ID
    for name, value in {**_ALWAYS, **inputs}.items():
        if isinstance(value, list):
            request.inputs.add(name=name, datatype="INT32", shape=[len(value)])
            request.raw_input_contents.append(struct.pack(f"<{len(value)}i", *value))
            continue
        request.inputs.add(name=name, datatype="BOOL" if isinstance(value, bool) else "BYTES", shape=[1])
        request.raw_input_contents.append(
            bytes([value]) if isinstance(value, bool) else len(value).to_bytes(4, "little") + value
        )
    return request


def _strings(content: bytes) -> Iterator[bytes]:
    end = 0
    while end < len(content):
        start = end + 4
        end = start + int.from_bytes(content[end:start], "little")
        yield content[start:end]


def _deltas(response: Any, prompt_index: int) -> Iterator[Delta]:
    raw = {one.name: data for one, data in zip(response.outputs, response.raw_output_contents, strict=True)}
    texts, reasons = list(_strings(raw["text_output"])), list(_strings(raw["finish_reason"]))
    logprobs, thoughts, calls, scores, segments = (
        list(_strings(raw[name])) if name in raw else None
        for name in ("logprobs", "reasoning", "tool_calls", "prompt_logprobs", "segments")
    )
    for choice, (num_output_tokens,) in enumerate(struct.iter_unpack("<I", raw["num_output_tokens"])):
        yield Delta(
            prompt_index,
            prompt_index * len(texts) + choice,
            texts[choice].decode(),
            None if reasons[choice] == b"None" else reasons[choice].decode(),
            logprobs[choice] if logprobs else None,
            int.from_bytes(raw["num_input_tokens"], "little"),
            num_output_tokens,
            int.from_bytes(raw.get("num_cached_tokens", b""), "little"),
            thoughts[choice].decode() if thoughts else "",
            msgspec.json.decode(calls[choice]) if calls else (),
            scores[0] if scores and not choice and scores[0] != b"null" else None,
            msgspec.json.decode(segments[choice]) if segments else None,
            *struct.unpack("<f", raw.get("audio_seconds", bytes(4))),
        )


def _failure(error: Any) -> ApiError:
    if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
        return ApiError(503, f"Triton does not answer; it may be starting or stopping: {error.details()}")
    return from_triton(error.details() or error.code().name)


class Triton:
    def __init__(self, url: str) -> None:
        self._channel = grpc.aio.insecure_channel(url, list(_CHANNEL_OPTIONS.items()))
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._tasks: set[asyncio.Task[None]] = set()  # the event loop holds only weak references
        # A stream for each prompt. On a shared one, none could be cancelled alone.
        self.start_call = self._channel.unary_stream(
            "/inference.GRPCInferenceService/ModelStreamInfer",
            request_serializer=service_pb2.ModelInferRequest.SerializeToString,
            response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
        )

    def run_in_background(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` as a task that outlives the HTTP request that started it."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def is_ready(self, name: str | None = None) -> bool:
        """Return whether the model `name` is ready, or without one the server."""
        with contextlib.suppress(grpc.RpcError, ValueError):  # protobuf refuses half a surrogate pair
            if name is None:
                return (
                    await self._stub.ServerReady(service_pb2.ServerReadyRequest(), timeout=_CHECK_SECONDS)
                ).ready
            return (
                await self._stub.ModelReady(service_pb2.ModelReadyRequest(name=name), timeout=_CHECK_SECONDS)
            ).ready
        return False

    async def streaming_models(self) -> dict[str, set[str]]:
        """Return the names of each ready, decoupled model's inputs."""
        try:
            request = service_pb2.RepositoryIndexRequest(ready=True)
            index = await self._stub.RepositoryIndex(request, timeout=_CHECK_SECONDS)
        except grpc.RpcError as error:
            raise _failure(error) from error
        models = {}
        for name in sorted({model.name for model in index.models}):
            with contextlib.suppress(grpc.RpcError):  # it has just been unloaded
                request = service_pb2.ModelConfigRequest(name=name)
                config = (await self._stub.ModelConfig(request, timeout=_CHECK_SECONDS)).config
                if config.model_transaction_policy.decoupled:
                    models[name] = {one.name for one in config.input}
        return models

    async def close(self) -> None:
        await self._channel.close(grace=_CHECK_SECONDS)


class CallGroup:
    """The gRPC calls of one HTTP request, one for each prompt.

    A cancellation that crosses a call's last response keeps Triton 2.51 from ever unloading the model. So
    each call is read to its end, however slow the HTTP client, and only unfinished ones are cancelled.
    """

    def __init__(self, triton: Triton) -> None:
        self._triton = triton
        self._events: asyncio.Queue[Delta | Exception | None] = asyncio.Queue()  # None ends a call
        self._cancellable: set[Any] = set()
        self._is_closed = False

    async def infer(self, model: str, requests: Sequence[Inputs]) -> AsyncIterator[Delta]:
        waiting, num_open = enumerate(requests), len(requests)
        for _ in range(min(num_open, _MAX_OPEN_CALLS)):
            self._triton.run_in_background(self._call_sequentially(model, waiting))
        while num_open:
            event = await self._events.get()
            if event is None:
                num_open -= 1
            elif isinstance(event, Exception):
                raise event
            else:
                yield event

    def close(self) -> None:
        self._is_closed = True
        self._events.put_nowait(ApiError(499, "the client has left"))
        if self._cancellable:
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._cancel)

    def _cancel(self) -> None:
        while self._cancellable:
            self._cancellable.pop().cancel()

    async def _call_sequentially(self, model: str, waiting: Iterator[tuple[int, Inputs]]) -> None:
        try:
            while not self._is_closed and (request := next(waiting, None)):
                await self._call(model, *request)
        except Exception as error:
            self._events.put_nowait(_failure(error) if isinstance(error, grpc.RpcError) else error)

    async def _call(self, model: str, prompt_index: int, inputs: Inputs) -> None:
        call, is_over = self._triton.start_call(_request(model, inputs)), False
        if (
            "embedding_request" not in inputs and "tokenizer_request" not in inputs
        ):  # whose first response is its last
            self._cancellable.add(call)
        while (message := await call.read()) is not grpc.aio.EOF:
            response = message.infer_response
            is_over = bool(message.error_message) or response.parameters["triton_final_response"].bool_param
            if is_over:
                self._cancellable.discard(call)
            if message.error_message:
                self._events.put_nowait(from_triton(message.error_message))
                continue
            for delta in _deltas(response, prompt_index):
                self._events.put_nowait(delta)
            if is_over:
                self._events.put_nowait(None)
        if not is_over:
            raise ApiError(500, "Triton ended the stream before the output was complete")
