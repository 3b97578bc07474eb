"""Calls a streaming model through BLS, from many threads at once. Triton's stub has three races there.

One is not ours to avoid here: a thread that wakes in the iterator keeps its mutex while it waits for the GIL.
If a further response comes just then, and a thread with the GIL starts a call, all three wait for ever. So
the model behind must send at most one response after the first.
"""

from contextlib import AbstractContextManager
from typing import Any


def responses_to(call: Any, own_sender: Any, starting: AbstractContextManager[Any]) -> list[Any]:
    """All of them. `starting` is held until the first; `own_sender` has not yet sent its last response."""
    responses: list[Any] = []
    while not responses:  # calls that fail to start share one id, and can take each other's error
        with starting:
            iterator = call.exec(decoupled=True)
        responses = list(iterator)
        # A clean-up thread now drops Triton's reference to the iterator. Were that the last, it would free
        # NumPy arrays without the GIL. The same thread answers this question, and in order.
        own_sender.is_cancelled()
    return responses
