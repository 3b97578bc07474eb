"""Builds Triton responses."""

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from despina.backend.requests import ReplyFormat
from despina.backend.schema import OUTPUTS
from despina.engine.output import Output
from despina.errors import EngineUnavailable, InvalidRequest, describe

_NUMPY_TYPES = {"TYPE_STRING": np.object_, "TYPE_FP32": np.float32, "TYPE_UINT32": np.uint32}


def _logprobs_json(output: Output, reply: ReplyFormat) -> str:
    if output.logprobs is None or not reply.shows_logprobs:
        return "null"
    return json.dumps([{id_: entry._asdict() for id_, entry in token.items()} for token in output.logprobs])


def data_response(output: Output, reply: ReplyFormat) -> Any:
    values = {
        "text_output": (reply.echo + output.text).encode(),
        "finish_reason": str(output.finish_reason).encode(),
        "cumulative_logprob": output.cumulative_logprob,
        "logprobs": _logprobs_json(output, reply).encode(),
        "num_input_tokens": output.num_input_tokens,
        "num_output_tokens": len(output.token_ids),
    }
    tensors = [
        pb_utils.Tensor(name, np.array([values[name]], _NUMPY_TYPES[data_type]))
        for name, (data_type, _) in OUTPUTS.items()
        if name == "text_output" or name in reply.outputs
    ]
    return pb_utils.InferenceResponse(output_tensors=tensors)


def _failure(message: str, code: Any) -> Any:
    printable = message.encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
    return pb_utils.InferenceResponse(output_tensors=[], error=pb_utils.TritonError(printable, code))


def error_response(error: Exception) -> Any:
    """Clients of the vLLM backend match on these words."""
    codes = pb_utils.TritonError
    if isinstance(error, EngineUnavailable):
        return _failure(f"Model is unavailable due to unhealthy vLLM engine: {error}", codes.UNAVAILABLE)
    code = codes.INVALID_ARG if isinstance(error, InvalidRequest) else codes.INTERNAL
    return _failure(f"Error generating stream: {describe(error)}", code)


def cancelled_response() -> Any:
    return _failure("Request was cancelled", pb_utils.TritonError.CANCELLED)
