"""Turns tokens into text one at a time, and never takes back what it has given."""

from bisect import bisect_left
from codecs import utf_8_decode

from despina.engine.tokenizer import Tokenizer


class Detokenizer:
    """Reads the tokens' bytes as UTF-8.

    A tokenizer's own `decode` would not do: after one invalid byte, byte fallback also replaces the valid
    characters before it, which have been given by then.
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
        """The broken character that the answer ends in, if any."""
        return self._held.decode(errors="replace")


class StopStrings:
    """Ends the text at the first stop string, and holds back what could be the start of one.

    One thread serves every stream, so the work must not grow with the number of stop strings.
    """

    def __init__(self, stops: list[str], include: bool) -> None:
        self._stops, self._include = sorted(stops), include
        self._initials = {stop[0] for stop in stops}
        self._starts: list[str] = []  # the text's tails that start a stop string, longest first

    def add(self, new_text: str, is_last: bool) -> tuple[str, bool]:
        """The text that is safe to give, and whether a stop string was found."""
        if not self._starts and self._initials.isdisjoint(new_text):
            return new_text, False
        text = (self._starts[0] if self._starts else "") + new_text
        # The one that is complete first wins, so that the result does not depend on how tokens cut the text.
        for end, character in enumerate(new_text, len(text) - len(new_text) + 1):
            tails, self._starts = [start + character for start in (*self._starts, "")], []
            for tail in tails:
                at = bisect_left(self._stops, tail)
                if at < len(self._stops) and self._stops[at].startswith(tail):
                    if self._stops[at] == tail:
                        return text[: end if self._include else end - len(tail)], True
                    self._starts.append(tail)
        if is_last:
            self._starts = []
        return text[: len(text) - len(self._starts[0])] if self._starts else text, False
