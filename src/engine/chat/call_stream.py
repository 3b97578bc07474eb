"""Collects the calls of a reply as they are written, both as deltas and whole."""

import uuid

from despina.engine.chat.reply_template import MARK
from despina.engine.chat.tool_call import ToolCall, ToolCallDelta


class CallStream:
    """The calls of one reply. Each has `begin`, any number of `write`, and then `end` or `cut_off`."""

    def __init__(self) -> None:
        self.count = 0  # of the calls that have begun
        self.are_whole = False  # there is a call, and the last one has ended
        self._open: ToolCall | None = None
        self._fragments: list[str] = []  # of the open call's arguments
        self._calls: list[ToolCall] = []
        self._deltas: list[ToolCallDelta] = []

    def begin(self, name: str) -> None:
        self._open = ToolCall(f"call_{uuid.uuid4().hex[:24]}", name, "")
        self._fragments = []
        self._deltas.append(ToolCallDelta(self.count, "", self._open.id, name))
        self.count += 1
        self.are_whole = False

    def write(self, fragment: str) -> None:
        fragment = fragment.replace(MARK, "")
        self._fragments.append(fragment)
        # A call has at most one delta in each `take`, and that is the last so far.
        last = self._deltas.pop() if self._deltas else ToolCallDelta(self.count - 1, "")
        self._deltas.append(last._replace(arguments=last.arguments + fragment))

    def end(self) -> None:
        self.cut_off()
        self.are_whole = True

    def cut_off(self) -> None:
        """Report the open call, if there is one, with the arguments that it has so far."""
        if self._open:
            self._calls.append(self._open._replace(arguments="".join(self._fragments)))
            self._open = None

    def take(self) -> tuple[list[ToolCall], list[ToolCallDelta]]:
        """Return the calls that have ended and the deltas, both since the last time."""
        news = self._calls, self._deltas
        self._calls = []
        self._deltas = []
        return news
