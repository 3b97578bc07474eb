"""Finds stop strings in text that arrives a token at a time."""

import re
from bisect import bisect_left, bisect_right

from despina.engine.tokenization.tokenizer import Tokenizer

_MARKS = range(0xD800, 0xE000)  # surrogates, which no decoded text and no stop string holds


def mark_special_tokens(stops: list[str], tokenizer: Tokenizer) -> tuple[list[str], dict[int, str]]:
    """Let `stops` match special tokens that the output leaves out.

    Each special token that they name gets a mark: one character, which stands for it in the text that is
    searched. Return the stop strings, also with marks for their special tokens, and the marks by token id.
    """
    marks: dict[str, str] = {}
    for stop in stops:
        for token in tokenizer.special_tokens_in(stop):
            if token not in marks and len(marks) < len(_MARKS):
                marks[token] = chr(_MARKS[len(marks)])

    def mark_of(match: re.Match[str]) -> str:
        token = match[0]
        return marks.get(token, token)

    all_stops = set(stops)
    for stop in stops:
        all_stops.add(tokenizer.special_pattern.sub(mark_of, stop))
    marks_by_id = {tokenizer.token_id(token): mark for token, mark in marks.items()}
    return list(all_stops), marks_by_id


def without_marks(text: str) -> str:
    """Drop the marks of `mark_special_tokens`. They are the only characters that UTF-8 cannot encode."""
    return text.encode(errors="ignore").decode()


def _shortest_endings(stops: list[str]) -> list[str]:
    """Return the `stops` that end in no other, each written backwards, in order."""
    endings: list[str] = []
    for ending in sorted(stop[::-1] for stop in stops):
        if not endings or not ending.startswith(endings[-1]):
            endings.append(ending)
    return endings


class StopStrings:
    """Ends the text at the first stop string, and holds back what could be the start of one.

    One thread serves every stream, so the work must not grow with the number of stop strings. They are
    therefore kept sorted, forwards and backwards, and searched by bisection.
    """

    def __init__(self, stops: list[str], include: bool) -> None:
        """With `include`, the text ends after its stop string, and not before it."""
        self._stops = sorted(stops)
        self._include = include
        self._first_characters = {stop[0] for stop in stops}
        self._last_characters = {stop[-1] for stop in stops}
        self._stop_set = set(stops)
        self._lengths = sorted({len(stop) for stop in stops}, reverse=True)
        self._endings = _shortest_endings(stops)
        self.held = ""  # the text's longest tail that starts a stop string
        self.found = ""  # the stop string that has ended the text

    def add(self, new_text: str, is_last: bool) -> tuple[str, bool]:
        """Append `new_text`, and return the text that is safe to emit and whether a stop string was found."""
        if not self.held and self._first_characters.isdisjoint(new_text):
            return new_text, False
        text = self.held + new_text
        start = 0  # of the longest tail of `text[:end]` that starts a stop string
        # The one that is complete first wins, so that the result does not depend on how tokens cut the text.
        for end in range(len(self.held) + 1, len(text) + 1):
            while start < end and not self._starts_a_stop(text[start:end]):
                start += 1
            may_end_here = text[end - 1] in self._last_characters
            if may_end_here and self._ends_in_a_stop(text[start:end]):
                return self._cut(text[:end]), True
        if is_last:
            start = len(text)
        self.held = text[start:]
        return text[:start], False

    def _cut(self, text: str) -> str:
        """Return what is emitted of a `text` that ends in a stop string. Of several, the longest counts."""
        self.found = next(text[-length:] for length in self._lengths if text[-length:] in self._stop_set)
        return text if self._include else text.removesuffix(self.found)

    def _ends_in_a_stop(self, tail: str) -> bool:
        backwards = tail[::-1]
        index = bisect_right(self._endings, backwards)
        if index == 0:
            return False
        # No ending starts with another, so only the one that sorts just before can match.
        return backwards.startswith(self._endings[index - 1])

    def _starts_a_stop(self, tail: str) -> bool:
        index = bisect_left(self._stops, tail)
        if index == len(self._stops):
            return False
        # The stop strings that start with `tail` sort right after it.
        return self._stops[index].startswith(tail)
