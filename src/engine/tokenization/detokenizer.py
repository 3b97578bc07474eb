"""Incremental detokenisation: turns tokens into text one at a time, and never revises emitted text."""

from codecs import utf_8_decode

from despina.engine.tokenization.tokenizer import Tokenizer


class Detokenizer:
    """Reads the tokens' bytes as UTF-8.

    A tokenizer's own `decode` would not do: after one invalid byte, byte fallback also replaces the valid
    characters before it, which have been emitted by then.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_ids: list[int], skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._bytes_of = tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._is_first = self._skipped.issuperset(prompt_ids)  # the next token starts the whole text
        self._held = b""  # the start of a character

    def add(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        data = self._held + self._bytes_of(token_id)
        if self._is_first:
            self._is_first = False
            if not self._tokenizer.decode([token_id]).startswith(" "):  # some drop a text's leading space
                data = data.removeprefix(b" ")
        is_final = False  # so that the start of a character at the end is left unread
        text, num_read = utf_8_decode(data, "replace", is_final)
        self._held = data[num_read:]
        return text

    def flush(self) -> str:
        """Return the replacement for an incomplete character at the end of the output, if there is one."""
        return self._held.decode(errors="replace")
