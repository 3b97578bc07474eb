"""Builds Triton's responses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from despina.backend.bls import error_as_text
from despina.engine.outputs.declarations import OUTPUTS, Type
from despina.engine.outputs.elements import ReplyFormat
from despina.engine.outputs.output import Output
from despina.errors import ContextOverflow, EngineUnavailable, InvalidRequest, Overloaded
from despina.wire_errors import kind_of, message_of

_NUMPY_TYPES = {Type.COUNT: np.uint32, Type.FLOAT: np.float32}  # the others are strings
_STATUSES: dict[type[Exception], str] = {
    ContextOverflow: "INVALID_ARG",
    InvalidRequest: "INVALID_ARG",
    Overloaded: "UNAVAILABLE",
    EngineUnavailable: "UNAVAILABLE",
}


def data_response(choices: Sequence[Output], reply: ReplyFormat) -> Any:
    """Return the response that holds a delta of each of a request's choices."""
    tensors = []
    for name, declaration in OUTPUTS.items():
        if name not in reply.outputs:
            continue
        if declaration.is_array:
            array = declaration.element(choices[0], reply)
            if array is not None:
                tensors.append(pb_utils.Tensor(name, array))
            continue
        shown = choices if declaration.is_per_choice else choices[:1]
        elements = [declaration.element(choice, reply) for choice in shown]
        dtype = _NUMPY_TYPES.get(declaration.type, np.object_)
        tensors.append(pb_utils.Tensor(name, np.array(elements, dtype)))
    return pb_utils.InferenceResponse(output_tensors=tensors)


def error_response(error: Exception, as_text: bool, with_kind: bool) -> Any:
    """Return the response for `error`. The unary proxy gets it `as_text`, and `bls.py` says why."""
    status = _STATUSES.get(kind_of(error), "INTERNAL")
    return _failure(message_of(error, with_kind), status, as_text)


def cancelled_response(as_text: bool) -> Any:
    """Return the last response of a request that its client has cancelled, or the gateway has aborted."""
    return _failure("Request was cancelled", "CANCELLED", as_text)


def _failure(message: str, status: str, as_text: bool) -> Any:
    printable = message.encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
    if as_text:
        text = np.array([error_as_text(printable, status)], np.object_)
        tensor = pb_utils.Tensor("text_output", text)
        return pb_utils.InferenceResponse(output_tensors=[tensor])
    error = pb_utils.TritonError(printable, getattr(pb_utils.TritonError, status))
    return pb_utils.InferenceResponse(output_tensors=[], error=error)
