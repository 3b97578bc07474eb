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
from despina.backend.joining import JOINS
from despina.backend.lifeline import Lifeline
from despina.errors import LoadError, describe
from despina.wire_errors import CONTROL_PARAMETER, GATEWAY_CORRELATION_ID, split_kind

_MAX_OPEN = 1024  # later callers wait in Triton's queue
# Until its first response, a BLS call holds one of the 32 threads that Triton also sends our responses with.
_MAX_STARTING = 24


def _failure(message: str, status: str = "INTERNAL") -> Any:
    error = pb_utils.TritonError(message, getattr(pb_utils.TritonError, status))
    return pb_utils.InferenceResponse([], error)


def _as_stream(request: Any) -> tuple[list[Any], bytes]:
    """Return `request`'s inputs with streaming on, and the prompt that the proxy must then echo itself."""
    inputs = {tensor.name(): tensor for tensor in request.inputs()}

    def single(name: str) -> Any:
        return inputs[name].as_numpy().item() if name in inputs else None

    if single("stream") or single("embedding_request") or single("tokenizer_request"):
        return list(inputs.values()), b""
    echo = b"" if single("exclude_input_in_output") else single("text_input") or b""
    inputs.pop("exclude_input_in_output", None)
    inputs["stream"] = pb_utils.Tensor("stream", np.array([True]))  # a stream frees Triton's thread at once
    return list(inputs.values()), echo


class TritonPythonModel:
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
        if self._target in (None, "", args["model_name"]):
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
        parameters = {  # BLS takes no floats
            key: str(value) if isinstance(value, float) else value
            for key, value in json.loads(request.parameters() or "{}").items()
        }
        is_from_gateway = request.correlation_id() == GATEWAY_CORRELATION_ID
        call = pb_utils.InferenceRequest(
            model_name=self._target,
            inputs=inputs,
            # The model then refuses a request that would lose an output. Errors come in `text_output`.
            requested_output_names=list({"text_output", *request.requested_output_names()}),
            request_id=request.request_id(),
            correlation_id=bls.GATEWAYS_CORRELATION_ID if is_from_gateway else bls.CORRELATION_ID,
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
        if error := bls.error_in(deltas["text_output"][-1][0]):
            message, status = error
            return _failure(message if is_from_gateway else split_kind(message)[0], status)
        outputs = []
        for name in deltas.keys() & request.requested_output_names():
            elements = [JOINS[name](choice) for choice in zip(*deltas[name], strict=True)]
            if name == "text_output":
                elements = [echo + text for text in elements]
            outputs.append(pb_utils.Tensor(name, np.array(elements, deltas[name][0].dtype)))
        return pb_utils.InferenceResponse(outputs)

    def finalize(self) -> None:
        if hasattr(self, "_callers"):  # Triton also calls this after a failed load
            self._lifeline.close()
            self._callers.shutdown()
