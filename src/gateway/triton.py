"""The gRPC client of Triton."""

import asyncio
import contextlib
import struct
from collections.abc import Coroutine, Mapping
from typing import Any, NamedTuple

import grpc  # type: ignore[import-untyped]
import msgspec
from tritonclient.grpc import service_pb2, service_pb2_grpc

from despina.gateway.deltas import read_text
from despina.gateway.errors import ApiError, from_triton
from despina.wire_parameters import CONTROL_PARAMETER, GATEWAY_PARAMETER

Inputs = Mapping[str, bytes | bool | list[int]]

_CHECK_SECONDS = 10
_CLOSE_SECONDS = 5
_CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    "grpc.enable_http_proxy": 0,
    # Triton listens only once its models are loaded, and by then gRPC would wait minutes between tries.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 100,
}


class ModelKind(NamedTuple):
    """What a model's configuration tells of it."""

    streams: bool
    backend: str
    inputs: set[str]
    num_instances: int

    @property
    def is_despinas(self) -> bool:
        """Whether it is a model of Despina's, or the unary proxy of one.

        Any other would take a control message for a prompt. The backend `vllm` may be either Triton's own or
        Despina under that name, so this goes by an input that only Despina's auto-complete adds.
        """
        return self.backend == "despina" or "tokenizer_request" in self.inputs


def _kind_of(config: Any) -> ModelKind:
    num_instances = 0
    for group in config.instance_group:
        num_instances += group.count * max(1, len(group.gpus))
    return ModelKind(
        streams=config.model_transaction_policy.decoupled,
        backend=config.backend,
        inputs={tensor.name for tensor in config.input},
        num_instances=num_instances,
    )


def build_request(model: str, inputs: Inputs) -> Any:
    """Build a call to `model`, which is marked as the gateway's."""
    request = service_pb2.ModelInferRequest(model_name=model)
    request.parameters[GATEWAY_PARAMETER].bool_param = True
    for name, value in inputs.items():
        if isinstance(value, list):
            request.inputs.add(name=name, datatype="INT32", shape=[len(value)])
            content = struct.pack(f"<{len(value)}i", *value)
        elif isinstance(value, bool):
            request.inputs.add(name=name, datatype="BOOL", shape=[1])
            content = bytes([value])
        else:
            request.inputs.add(name=name, datatype="BYTES", shape=[1])
            content = len(value).to_bytes(4, "little") + value
        request.raw_input_contents.append(content)
    return request


def from_grpc(error: Any) -> ApiError:
    """Turn the failure of a gRPC call into the error that the HTTP client gets."""
    if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
        return ApiError(503, f"Triton does not answer; it may be starting or stopping: {error.details()}")
    return from_triton(error.details() or error.code().name)


class Triton:
    """A connection to the server.

    A gRPC cancellation that crosses a call's last response keeps Triton 2.51 from ever unloading the model.
    So a call to a model has no deadline, and is read to its end by a task that nothing cancels.
    """

    def __init__(self, url: str) -> None:
        self._channel = grpc.aio.insecure_channel(url, list(_CHANNEL_OPTIONS.items()))
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._tasks: set[asyncio.Task[Any]] = set()  # the event loop holds only weak references
        # A stream for each prompt, so that a long response holds up no other.
        self._stream_infer = self._channel.unary_stream(
            "/inference.GRPCInferenceService/ModelStreamInfer",
            response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
        )

    def start_call(self, request: Any, metadata: tuple[tuple[str, str], ...] = ()) -> Any:
        """Serialise `request` here. gRPC would hide a failure to do so, and send an empty request."""
        return self._stream_infer(request.SerializeToString(), metadata=metadata)

    def run_in_background(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run `work` as a task that outlives the HTTP request that started it."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def control(self, model: str, kind: str, body: Any = None) -> list[Any]:
        """Send a control message to every instance of `model`, and return their answers.

        A model whose process has died never answers. The caller may stop waiting at any time.
        """
        request = build_request(model, {"text_input": b""})  # the one input that a config may require
        message = msgspec.json.encode({"kind": kind, "body": body})
        request.parameters[CONTROL_PARAMETER].string_param = message.decode()
        call = self.run_in_background(self._answers_to(request))
        outcome = await asyncio.shield(call)
        if isinstance(outcome, ApiError):
            raise outcome
        return list(outcome)

    async def _answers_to(self, request: Any) -> list[Any] | ApiError:
        """Return an error rather than raise it, since there may be nobody left to catch it."""
        try:
            (message,) = [message async for message in self.start_call(request)]
            if message.error_message:
                return from_triton(message.error_message)
            return msgspec.json.decode(read_text(message.infer_response), type=list[Any])
        except grpc.RpcError as error:
            return from_grpc(error)
        except (ValueError, LookupError, msgspec.DecodeError):
            return ApiError(400, f"the model `{request.model_name}` is not served by Despina")

    async def is_ready(self, name: str | None = None) -> bool:
        """Return whether the model `name` is ready, or without one the server."""
        with contextlib.suppress(grpc.RpcError, ValueError):  # protobuf refuses half a surrogate pair
            if name is None:
                request = service_pb2.ServerReadyRequest()
                response = await self._stub.ServerReady(request, timeout=_CHECK_SECONDS)
            else:
                request = service_pb2.ModelReadyRequest(name=name)
                response = await self._stub.ModelReady(request, timeout=_CHECK_SECONDS)
            return response.ready
        return False

    async def kind_of(self, model: str) -> ModelKind:
        try:
            request = service_pb2.ModelConfigRequest(name=model)
            response = await self._stub.ModelConfig(request, timeout=_CHECK_SECONDS)
        except grpc.RpcError as error:
            raise from_grpc(error) from error
        return _kind_of(response.config)

    async def ready_models(self) -> dict[str, ModelKind]:
        index = await self._index(only_ready=True)
        models = {}
        for name in sorted({model.name for model in index}):
            with contextlib.suppress(ApiError):  # it has just been unloaded
                models[name] = await self.kind_of(name)
        return models

    async def streaming_models(self) -> dict[str, ModelKind]:
        """Return the models that are ready and decoupled."""
        models = await self.ready_models()
        return {name: kind for name, kind in models.items() if kind.streams}

    async def model_states(self) -> set[tuple[str, str]]:
        """Return the name and state of each model version that has ever begun to load."""
        index = await self._index(only_ready=False)
        return {(model.name, model.state) for model in index if model.state}

    async def _index(self, only_ready: bool) -> Any:
        """Return the repository's entries, one for each version of each model."""
        try:
            request = service_pb2.RepositoryIndexRequest(ready=only_ready)
            response = await self._stub.RepositoryIndex(request, timeout=_CHECK_SECONDS)
        except grpc.RpcError as error:
            raise from_grpc(error) from error
        return response.models

    async def close(self) -> None:
        """Let the calls that are being aborted end first, since closing cancels them."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_CLOSE_SECONDS)
        await self._channel.close()
