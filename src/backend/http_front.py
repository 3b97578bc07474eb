"""The unary proxy: a model that gives `tritonclient.http` one response, from a streaming model via BLS."""

import contextlib
import json
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from despina.backend import bls, schema, stub
from despina.backend.lifeline import Lifeline
from despina.engine.outputs.declarations import OUTPUTS
from despina.engine.outputs.joining import join_values
from despina.errors import LoadError, describe
from despina.wire_errors import split_kind
from despina.wire_parameters import CONTROL_PARAMETER, GATEWAY_PARAMETER, PROXY_PARAMETER

_MAX_OPEN = 1024  # later callers wait in Triton's queue
# Until its first response, a BLS call holds one of the 32 threads that Triton also sends our responses with.
_MAX_STARTING = 24


def _failure(message: str, status: str = "INTERNAL") -> Any:
    error = pb_utils.TritonError(message, getattr(pb_utils.TritonError, status))
    return pb_utils.InferenceResponse([], error)


def _as_stream(request: Any) -> tuple[list[Any], bytes]:
    """Return the inputs of `request` with streaming on, and the prompt that the proxy must then echo itself.

    A stream's first response frees Triton's thread at once.
    """
    inputs = {tensor.name(): tensor for tensor in request.inputs()}

    def single(name: str) -> Any:
        if name not in inputs:
            return None
        return inputs[name].as_numpy().item()

    if single("stream") or single("embedding_request") or single("tokenizer_request"):
        return list(inputs.values()), b""
    echo = b""
    if not single("exclude_input_in_output"):
        echo = single("text_input") or b""
    inputs.pop("exclude_input_in_output", None)
    inputs["stream"] = pb_utils.Tensor("stream", np.array([True]))
    return list(inputs.values()), echo


def _forwarded_parameters(request: Any) -> dict[str, Any]:
    parameters = json.loads(request.parameters() or "{}")
    for name, value in parameters.items():
        if isinstance(value, float):  # which BLS does not take
            parameters[name] = str(value)
    parameters[PROXY_PARAMETER] = True
    return parameters


def _joined_tensor(name: str, deltas: list[np.ndarray], echo: bytes) -> Any:
    """Join one output's arrays, one from each response, choice by choice."""
    if OUTPUTS[name].is_array:
        return pb_utils.Tensor(name, deltas[-1])
    elements = []
    for choice_deltas in zip(*deltas, strict=True):
        element = join_values(OUTPUTS[name], choice_deltas)
        if name == "text_output":
            element = echo + element
        elements.append(element)
    return pb_utils.Tensor(name, np.array(elements, deltas[0].dtype))


class TritonPythonModel:
    """The proxy, as Triton's Python backend loads it. Each open request has a thread."""

    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        config.set_model_transaction_policy({"decoupled": False})
        return schema.complete(config)

    def initialize(self, args: dict[str, str]) -> None:
        self._lifeline = Lifeline(args["model_name"])
        with self._lifeline.loading():
            self._load(args)

    def _load(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"]).get("parameters", {})
        self._target = parameters.get("model", {}).get("string_value")
        if not self._target or self._target == args["model_name"]:
            raise LoadError(
                "name the streaming model in config.pbtxt: "
                'parameters { key: "model" value: { string_value: "NAME" } }'
            )
        stub.check_numpy()
        self._open = threading.Semaphore(_MAX_OPEN)
        self._starting = threading.Semaphore(_MAX_STARTING)
        self._callers = ThreadPoolExecutor(_MAX_OPEN, "despina-proxy")

    def execute(self, requests: list[Any]) -> None:
        """Start `requests` without waiting for responses, or Triton would hand over one at a time."""
        for request in requests:
            self._open.acquire()
            self._callers.submit(self._serve, request, request.get_response_sender())

    def _serve(self, request: Any, sender: Any) -> None:
        try:
            response = self._call(request, sender)
        except Exception as error:
            response = _failure(describe(error))
        self._open.release()
        sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def _call(self, request: Any, sender: Any) -> Any:
        inputs, echo = _as_stream(request)
        parameters = _forwarded_parameters(request)
        call = pb_utils.InferenceRequest(
            model_name=self._target,
            inputs=inputs,
            # The model then refuses a request that would lose an output. Errors come in `text_output`.
            requested_output_names=list({"text_output", *request.requested_output_names()}),
            request_id=request.request_id(),
            parameters=parameters,
            trace=request.trace(),
        )
        # A control message is answered at once, and must not wait behind the requests that it aborts.
        starting = contextlib.nullcontext() if CONTROL_PARAMETER in parameters else self._starting
        deltas = defaultdict(list)
        for response in bls.responses_to(call, sender, starting):
            if response.has_error():
                return pb_utils.InferenceResponse([], response.error())
            for tensor in response.output_tensors():
                deltas[tensor.name()].append(tensor.as_numpy())

        last_texts = deltas["text_output"][-1]
        failure = bls.error_in(last_texts[0])
        if failure:
            message = failure.message
            if parameters.get(GATEWAY_PARAMETER) is not True:  # only the gateway gets the error's kind
                message, _ = split_kind(message)
            return _failure(message, failure.status)
        names = deltas.keys() & request.requested_output_names()
        outputs = [_joined_tensor(name, deltas[name], echo) for name in names]
        return pb_utils.InferenceResponse(outputs)

    def finalize(self) -> None:
        if hasattr(self, "_callers"):  # Triton also calls this after a failed load
            self._lifeline.close()
            self._callers.shutdown()
