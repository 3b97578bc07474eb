"""Matches patterns in a text that is still being written.

A reader is a generator, which yields whenever it needs more text. So it is written as if it had the whole
text, and what it finds does not depend on how that was cut into pieces.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import regex

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Write = Callable[[str], None]
# The types of the `regex` module, which can match the beginning of a pattern.
Pattern = Any
Match = Any

_LOOK_BEHIND = 64  # characters that are kept after they have been read


class TextEnded(Exception):
    """The text has ended before a reader found what it was waiting for."""


def compiled(pattern: str) -> Pattern:
    """Compile `pattern` for a scanner."""
    return regex.compile(pattern, regex.DOTALL)


def discard(text: str) -> None:
    """Take text that is only markup."""


class Scanner:
    """A growing text, and how far it has been read."""

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self.has_ended = False
        self.is_cut_off = False  # it has ended at a limit, and so maybe inside a marker

    @property
    def unread(self) -> str:
        return self._text[self._position :]

    def add(self, text: str) -> None:
        num_dropped = max(self._position - _LOOK_BEHIND, 0)
        self._text = self._text[num_dropped:] + text
        self._position -= num_dropped

    def peek(self, pattern: Pattern) -> Reading[Match | None]:
        """Return the match of `pattern` at the start of the unread text, if there is one."""
        while True:
            match = pattern.match(self._text, self._position, partial=True)
            if match is None or self._is_certain(match):
                return match
            yield from self._wait()

    def take(self, pattern: Pattern) -> Reading[Match | None]:
        """Like `peek`, but read past the match."""
        match = yield from self.peek(pattern)
        if match:
            self._position = match.end()
        return match

    def find(self, patterns: Sequence[Pattern], write: Write) -> Reading[Match]:
        """Read past the first match of any of `patterns`. The text before it goes to `write` as it comes."""
        while True:
            may_be_partial = self.is_cut_off or not self.has_ended
            found = [one.search(self._text, self._position, partial=may_be_partial) for one in patterns]
            match = min(filter(None, found), key=self._precedence, default=None)
            start = match.start() if match else len(self._text)
            if start > self._position:
                write(self._text[self._position : start])
                self._position = start
            if match and self._is_certain(match):
                self._position = match.end()
                return match
            yield from self._wait()

    def _precedence(self, match: Match) -> tuple[int, bool, int]:
        """Put the earliest match first. Of two at one place, prefer an uncertain one, then the longer."""
        return match.start(), self._is_certain(match), -match.end()

    def _is_certain(self, match: Match) -> bool:
        """Return whether `match` is whole. One that reaches the end of the text so far might still grow."""
        return not match.partial and (self.has_ended or match.end() < len(self._text))

    def _wait(self) -> Reading[None]:
        if self.has_ended:
            raise TextEnded
        yield
