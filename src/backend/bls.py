"""Helpers for the unary proxy's BLS calls to a streaming model, made from many threads at once.

The streaming model knows such a call by a request parameter, and works around two bugs in Triton 2.51's stub:

- It sends at most one response after the first. A thread that wakes in the iterator keeps its mutex while it
  waits for the GIL. If a further response comes then, while a thread with the GIL starts a call, all hang.
- It sends an error as text. An error response loses its status and its call's id, so one that comes after
  the first response never reaches the caller.
"""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

_ERROR_MARK = b"\xff"  # never part of UTF-8


class Failure(NamedTuple):
    """An error of the streaming model, as the proxy is to pass it on."""

    message: str
    status: str  # such as INVALID_ARG


def error_as_text(message: str, status: str) -> bytes:
    """Encode an error as an element of `text_output` that no real text can equal."""
    return _ERROR_MARK + f"{status} {message}".encode()


def error_in(text: bytes) -> Failure | None:
    """Return the error that `error_as_text` has encoded in `text`, or None for ordinary text."""
    if not text.startswith(_ERROR_MARK):
        return None
    status, _, message = text.removeprefix(_ERROR_MARK).decode().partition(" ")
    return Failure(message, status)


def responses_to(call: Any, own_sender: Any, starting: AbstractContextManager[Any]) -> list[Any]:
    """Return all responses to `call`, holding `starting` until the first. `own_sender` must still be open."""
    responses: list[Any] = []
    while not responses:  # calls that fail to start share one id, and can take each other's error
        with starting:
            iterator = call.exec(decoupled=True)
        responses = list(iterator)
        # A clean-up thread now drops Triton's reference to the iterator. Were that the last, it would free
        # NumPy arrays without the GIL. The same thread serves this call, in order, so this waits for it.
        own_sender.is_cancelled()
    return responses
