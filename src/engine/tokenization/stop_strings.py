"""Finds stop strings in text that arrives a token at a time."""

from bisect import bisect_left, bisect_right

from despina.engine.tokenization.tokenizer import Tokenizer

_MARKS = range(0xD800, 0xE000)  # surrogates, which no decoded text and no stop string holds


def mark_special_tokens(stops: list[str], tokenizer: Tokenizer) -> tuple[list[str], dict[int, str]]:
    """Let `stops` match special tokens that the output leaves out.

    Each special token that they name gets a mark: one character, which stands for it in the text that is
    searched. Return the stop strings, also with marks for their special tokens, and the marks by token id.
    """
    named = dict.fromkeys(token for stop in stops for token in tokenizer.special_tokens_in(stop))
    marks = dict(zip(named, map(chr, _MARKS), strict=False))
    marked = [
        tokenizer.special_pattern.sub(lambda match: marks.get(match[0], match[0]), one) for one in stops
    ]
    return list({*stops, *marked}), {tokenizer.token_id(token): mark for token, mark in marks.items()}


def without_marks(text: str) -> str:
    return text.encode(errors="ignore").decode()


def _shortest_endings(stops: list[str]) -> list[str]:
    """Return the `stops` that end in no other, each written backwards, in order."""
    endings: list[str] = []
    for ending in sorted(stop[::-1] for stop in stops):
        if not (endings and ending.startswith(endings[-1])):
            endings.append(ending)
    return endings


class StopStrings:
    """Ends the text at the first stop string, and holds back what could be the start of one.

    One thread serves every stream, so the work must not grow with the number of stop strings.
    """

    def __init__(self, stops: list[str], include: bool) -> None:
        self._stops = sorted(stops)
        self._include = include
        self._initials, self._finals = ({stop[at] for stop in stops} for at in (0, -1))
        self._whole = set(stops)
        self._lengths = sorted({len(stop) for stop in stops}, reverse=True)
        self._endings = _shortest_endings(stops)
        self.held = ""  # the text's longest tail that starts a stop string

    def add(self, new_text: str, is_last: bool) -> tuple[str, bool]:
        """Append `new_text`, and return the text that is safe to emit and whether a stop string was found."""
        if not self.held and self._initials.isdisjoint(new_text):
            return new_text, False
        text = self.held + new_text
        start = 0
        # The one that is complete first wins, so that the result does not depend on how tokens cut the text.
        for end in range(len(self.held) + 1, len(text) + 1):
            while start < end and not self._starts_a_stop(text[start:end]):
                start += 1
            if text[end - 1] in self._finals and self._ends_in_a_stop(text[start:end]):
                starts = (end - length for length in self._lengths if length <= end)
                first = next(at for at in starts if text[at:end] in self._whole)
                return text[: end if self._include else first], True
        safe = len(text) if is_last else start
        self.held = text[safe:]
        return text[:safe], False

    def _ends_in_a_stop(self, tail: str) -> bool:
        backwards = tail[::-1]
        at = bisect_right(self._endings, backwards)
        return at > 0 and backwards.startswith(self._endings[at - 1])

    def _starts_a_stop(self, tail: str) -> bool:
        at = bisect_left(self._stops, tail)
        return at < len(self._stops) and self._stops[at].startswith(tail)
