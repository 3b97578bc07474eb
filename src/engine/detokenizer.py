"""Turns tokens into text one at a time, and never takes back what it has given."""

from despina.engine.tokenizer import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to
_MAX_CONTEXT = 8


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded behind some context."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: list[int], skip_special_tokens: bool) -> None:
        self._decode = tokenizer.decode
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._window: list[int] = []  # the context, then the tokens not yet given in full
        self._num_given = 0  # characters of the window's text
        self._restart([token_id for token_id in prompt_ids[-_MAX_CONTEXT:] if token_id not in self._skipped])

    def add(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        self._window.append(token_id)
        text = self._decode(self._window)
        new_text = text.rstrip(_UNFINISHED)[self._num_given :]
        self._num_given += len(new_text)
        if not text.endswith(_UNFINISHED):
            self._restart(self._window)
        return new_text

    def flush(self) -> str:
        """The broken character that the answer ends in, if any."""
        return self._decode(self._window)[self._num_given :]

    def _restart(self, token_ids: list[int]) -> None:
        """Shrink the window to the shortest tail that reads as whole characters, if there is one."""
        for length in range(1, min(len(token_ids), _MAX_CONTEXT) + 1):
            text = self._decode(token_ids[-length:])
            if text and _UNFINISHED not in (text[0], text[-1]):
                self._window, self._num_given = token_ids[-length:], len(text)
                return


class StopStrings:
    """Ends the text at the first stop string, and holds back what could be the start of one."""

    def __init__(self, stops: list[str], include: bool) -> None:
        self._stops, self._include = stops, include
        self._held = ""

    def add(self, new_text: str, is_last: bool) -> tuple[str, bool]:
        """The text that is safe to give, and whether a stop string was found."""
        text = self._held + new_text
        # The one that is complete first wins, so that the result does not depend on how tokens cut the text.
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, start = min(found)
            return text[: end if self._include else start], True
        safe = (
            len(text)
            if is_last
            else min((_start_of_tail(text, stop) for stop in self._stops), default=len(text))
        )
        self._held = text[safe:]
        return text[:safe], False


def _start_of_tail(text: str, stop: str) -> int:
    """Where the longest tail of `text` begins that `stop` starts with."""
    at = max(0, len(text) - len(stop) + 1)
    while (at := text.find(stop[0], at)) >= 0:
        if stop.startswith(text[at:]):
            return at
        at += 1
    return len(text)
