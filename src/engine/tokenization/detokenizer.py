"""Incremental detokenisation: turns tokens into text one at a time, and never revises emitted text."""

from bisect import bisect_left
from codecs import utf_8_decode

from despina.engine.tokenization.tokenizer import Tokenizer


class Detokenizer:
    """Reads the tokens' bytes as UTF-8.

    A tokenizer's own `decode` would not do: after one invalid byte, byte fallback also replaces the valid
    characters before it, which have been emitted by then.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_ids: list[int], skip_special_tokens: bool) -> None:
        self._tokenizer, self._bytes_of = tokenizer, tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._is_first = self._skipped.issuperset(prompt_ids)  # of the whole text
        self._held = b""  # the start of a character

    def add(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        data = self._held + self._bytes_of(token_id)
        if self._is_first:
            self._is_first = False
            if not self._tokenizer.decode([token_id]).startswith(" "):  # some drop a text's leading space
                data = data.removeprefix(b" ")
        text, num_read = utf_8_decode(data, "replace", False)
        self._held = data[num_read:]
        return text

    def flush(self) -> str:
        """Return the replacement for an incomplete character at the end of the output, if there is one."""
        return self._held.decode(errors="replace")


class StopStrings:
    """Ends the text at the first stop string, and holds back what could be the start of one.

    One thread serves every stream, so the work must not grow with the number of stop strings.
    """

    def __init__(self, stops: list[str], include: bool) -> None:
        self._stops, self._include = sorted(stops), include
        self._initials, self._finals = ({stop[at] for stop in stops} for at in (0, -1))
        self._whole, self._lengths = set(stops), sorted({len(stop) for stop in stops}, reverse=True)
        self._held = ""  # the text's longest tail that starts a stop string

    def add(self, new_text: str, is_last: bool) -> tuple[str, bool]:
        """Append `new_text`, and return the text that is safe to emit and whether a stop string was found."""
        if not self._held and self._initials.isdisjoint(new_text):
            return new_text, False
        text, start = self._held + new_text, 0
        # The one that is complete first wins, so that the result does not depend on how tokens cut the text.
        for end in range(len(self._held) + 1, len(text) + 1):
            while start < end and not self._starts_a_stop(text[start:end]):
                start += 1
            for length in self._lengths if text[end - 1] in self._finals else ():
                if length <= end - start and text[end - length : end] in self._whole:
                    return text[: end if self._include else end - length], True
        safe = len(text) if is_last else start
        self._held = text[safe:]
        return text[:safe], False

    def _starts_a_stop(self, tail: str) -> bool:
        at = bisect_left(self._stops, tail)
        return at < len(self._stops) and self._stops[at].startswith(tail)
