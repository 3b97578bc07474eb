"""The `n` answers to one question, which end together on an error or a cancellation."""

import threading
from collections.abc import Callable

from despina.engine.frontend.output import Output
from despina.engine.frontend.request_state import Answer, OutputCallback
from despina.engine.inputs.prompt import ChildPrompt, Parts
from despina.errors import DespinaError


class Choices:
    """The others start at the first one's first token: its prompt's blocks are then there to share."""

    def __init__(self, callback: OutputCallback, on_start_or_end: Callable[[], None]) -> None:
        self.answers: list[Answer] = []
        self.lock = threading.RLock()  # of all the answers; a listener may cancel, and so may the collector
        self._listener, self._on_start_or_end = callback, on_start_or_end
        self._first_part: ChildPrompt | None = None
        self._has_started = self._is_over = False

    def leading(self, parts: Parts) -> Parts:
        """For a question of one part, which `following` then repeats."""
        self._first_part = next(parts)
        yield self._first_part

    def following(self) -> Parts:
        assert self._first_part is not None
        yield self._first_part

    def hear(self, event: Output | DespinaError) -> None:
        if self._is_over:
            return
        if not isinstance(event, Output):
            self.end()
        elif not self._has_started:
            self._has_started = True
            self._on_start_or_end()
            for answer in self.answers[1:]:
                answer.start()
        self._listener(event)
        if not self._is_over and isinstance(event, Output) and event.finish_reason:
            self.answers = [answer for answer in self.answers if not answer.is_over]  # they refer to us

    def end(self) -> None:
        with self.lock:
            answers, self.answers, self._is_over = self.answers, [], True
            self._on_start_or_end()
            for answer in answers:
                answer.end()
