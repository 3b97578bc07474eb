"""Control messages: a command for the engine core, its answer, and the frontend's wait for that."""

import itertools
from concurrent.futures import Future
from typing import NamedTuple

from despina.engine.runner.commands import Command
from despina.errors import EngineUnavailable


class Control(NamedTuple):
    """Asks the engine core to carry out a command."""

    call_id: int
    command: Command


class Answer(NamedTuple):
    """The engine core's answer to the `Control` with the same `call_id`."""

    call_id: int
    refusal: str  # empty if every rank has carried the command out


class ControlCalls:
    """The control messages that await their answers. Hold the supervisor's lock to open or to fail them."""

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._open: dict[int, Future[str]] = {}

    def open(self, command: Command) -> tuple[Control, Future[str]]:
        """Return the message to send, and its future refusal."""
        call_id = next(self._ids)
        refusal: Future[str] = Future()
        self._open[call_id] = refusal
        return Control(call_id, command), refusal

    def answer(self, answer: Answer) -> None:
        refusal = self._open.pop(answer.call_id, None)
        if refusal:
            refusal.set_result(answer.refusal)

    def fail_all(self, cause: str) -> None:
        while self._open:
            _, refusal = self._open.popitem()
            refusal.set_exception(EngineUnavailable(cause))
