"""Builders of Triton responses."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from despina.backend.bls import error_as_text
from despina.backend.requests import ReplyFormat
from despina.backend.schema import OUTPUTS
from despina.engine.outputs.output import Logprob, Output
from despina.errors import EngineUnavailable, InvalidRequest, Overloaded
from despina.wire_errors import kind_of, message_of

_STEPS_AT_ONCE = 32
_NUMPY_TYPES = {"TYPE_STRING": np.object_, "TYPE_FP32": np.float32, "TYPE_UINT32": np.uint32}
_STATUSES: dict[type[Exception], str] = {
    InvalidRequest: "INVALID_ARG",
    Overloaded: "UNAVAILABLE",
    EngineUnavailable: "UNAVAILABLE",
}


def _logprobs_json(steps: Sequence[dict[int, Logprob] | None], reply: ReplyFormat) -> bytes:
    tokens = [{id_: entry._asdict() for id_, entry in step.items()} if step else None for step in steps]
    if reply.tokenizer:
        for id_, entry in (item for token in tokens if token for item in token.items()):
            if (data := reply.tokenizer.token_bytes(id_)) != entry["decoded_token"].encode():
                entry["bytes"] = list(data)
    return json.dumps(tokens).encode()


def prompt_logprobs_json(output: Output, reply: ReplyFormat) -> bytes:
    if not (output.prompt_logprobs and output.prompt_token_ids):
        return b"null"
    first_id, (first, *rest) = output.prompt_token_ids[0], output.prompt_logprobs
    if reply.tokenizer:  # the gateway needs that token's text
        first = {first_id: Logprob(0.0, 0, reply.tokenizer.token_text(first_id))}
    steps = [first, *rest]
    # In pieces, since the encoder holds the GIL until it is done.
    pieces = (steps[start : start + _STEPS_AT_ONCE] for start in range(0, len(steps), _STEPS_AT_ONCE))
    return b"[%s]" % b", ".join(_logprobs_json(piece, reply)[1:-1] for piece in pieces)


def data_response(choices: Sequence[Output], reply: ReplyFormat, prompt_logprobs: bytes = b"null") -> Any:
    values: dict[str, Callable[[Output], object]] = {
        "text_output": lambda output: (reply.echo + output.text).encode(),
        "finish_reason": lambda output: str(output.finish_reason).encode(),
        "cumulative_logprob": lambda output: output.cumulative_logprob or 0.0,
        "logprobs": lambda output: (
            _logprobs_json(output.logprobs or (), reply) if reply.shows_logprobs else b"null"
        ),
        "num_input_tokens": lambda output: output.num_input_tokens,
        "num_output_tokens": lambda output: len(output.token_ids),
        "num_cached_tokens": lambda output: output.num_cached_tokens,
        "segments": lambda output: json.dumps([segment._asdict() for segment in output.segments]).encode(),
        "audio_seconds": lambda output: output.audio_seconds,
        "reasoning": lambda output: output.reasoning.encode(),
        "tool_calls": lambda output: json.dumps([call.as_openai() for call in output.tool_calls]).encode(),
        "prompt_logprobs": lambda _: prompt_logprobs,
    }
    tensors = []
    for name, (data_type, size) in OUTPUTS.items():
        if name in reply.outputs:
            elements = list(map(values[name], choices if size < 0 else choices[:1]))
            tensors.append(pb_utils.Tensor(name, np.array(elements, _NUMPY_TYPES[data_type])))
    return pb_utils.InferenceResponse(output_tensors=tensors)


def _failure(message: str, status: str, as_text: bool) -> Any:
    printable = message.encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
    if as_text:
        text = np.array([error_as_text(printable, status)], np.object_)
        return pb_utils.InferenceResponse(output_tensors=[pb_utils.Tensor("text_output", text)])
    error = pb_utils.TritonError(printable, getattr(pb_utils.TritonError, status))
    return pb_utils.InferenceResponse(output_tensors=[], error=error)


def error_response(error: Exception, as_text: bool, with_kind: bool) -> Any:
    return _failure(message_of(error, with_kind), _STATUSES.get(kind_of(error), "INTERNAL"), as_text)


def cancelled_response(as_text: bool) -> Any:
    return _failure("Request was cancelled", "CANCELLED", as_text)
