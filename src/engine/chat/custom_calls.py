"""Turns the calls of custom tools, which a model writes as functions' calls, back into their text."""

import json
import re
from collections.abc import Sequence

from despina.engine.chat.custom_tools import INPUT_KEY
from despina.engine.chat.tool_call import ToolCall, ToolCallDelta
from despina.engine.chat.tools import Function

_OPENING = re.compile(rf'\s*\{{\s*"{INPUT_KEY}"\s*:\s*"')
# The start of a JSON string's inside, up to its quote or to an escape that is not yet complete.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?i:(?!d[89a-f])[0-9a-f]{4}|d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}))*+'
)


class _Text:
    """Reads one call's text out of its arguments, as they come."""

    def __init__(self) -> None:
        self.has_begun = False
        self.pieces: list[str] = []
        self._unread = ""

    def add(self, arguments: str) -> str:
        """Append a piece of the `arguments`, and return the text that it completes."""
        self._unread += arguments
        if not self.has_begun:
            opening = _OPENING.match(self._unread)
            if not opening:
                return ""
            self.has_begun = True
            self._unread = self._unread[opening.end() :]
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        piece = json.loads(f'"{whole[0]}"', strict=False)
        self.pieces.append(piece)
        return piece


class CustomCalls:
    """Rewrites one reply's calls and their deltas. Those of functions pass unchanged."""

    def __init__(self, functions: dict[str, Function]) -> None:
        self._functions = functions
        self._texts: dict[str, _Text] = {}  # by the id of a call
        self._current: _Text | None = None  # if the call that is being written is a custom tool's

    def rewrite(
        self, calls: Sequence[ToolCall], deltas: Sequence[ToolCallDelta]
    ) -> tuple[tuple[ToolCall, ...], tuple[ToolCallDelta, ...]]:
        """Take the `calls` that have just ended, and the `deltas` since the last time."""
        new_deltas = [delta for delta in map(self._delta, deltas) if delta.id or delta.arguments]
        return tuple(map(self._call, calls)), tuple(new_deltas)

    def _delta(self, delta: ToolCallDelta) -> ToolCallDelta:
        if delta.id:  # a call begins
            self._current = None
            function = self._functions.get(delta.name)
            if function and function.is_custom:
                self._current = _Text()
                self._texts[delta.id] = self._current
        if self._current is None:
            return delta
        return delta._replace(arguments=self._current.add(delta.arguments), is_custom=True)

    def _call(self, call: ToolCall) -> ToolCall:
        text = self._texts.pop(call.id, None)
        if text is None:
            return call
        return call._replace(arguments="".join(text.pieces), is_custom=True)
