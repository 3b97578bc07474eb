"""Rewrites a value as JSON while it is written: as JSON, as Python does, or as Gemma 4 does."""

import json
import re

from despina.engine.chat.scanner import Match, Pattern, Reading, Scanner, TextEnded, Write, compiled
from despina.errors import EngineError

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

_GEMMA_QUOTE = '<|"|>'
_GEMMA_STRING_END = compiled(re.escape(_GEMMA_QUOTE))
_BRACKETS = r"(?P<opening>[\[{])|(?P<closing>[\]}])"
_TOKEN = compiled(rf"""(?P<quote>["'])|{_BRACKETS}|[\s,:]+|(?P<word>[^\s,:\[\]{{}}"')<]+)""")
_GEMMA_TOKEN = compiled(
    rf"(?P<quote>{re.escape(_GEMMA_QUOTE)})|{_BRACKETS}|[,:]|(?P<word>[^,:\[\]{{}}<]+)(?P<colon>:)?"
)
_ESCAPE = (
    r"""(?P<escape>\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))|(?P<apostrophe>\\')"""
    r"|\\(?:x(?P<code>[0-9a-fA-F]{2})|U(?P<code>000[0-9a-fA-F]{5}))"
)
_STRING_STOPS = {quote: compiled(f"{_ESCAPE}|{quote}") for quote in "\"'"}
# Some templates of Python's calls do not escape quotes, so there a quote ends a string only before a sign.
_ARGUMENT_STOPS = {quote: compiled(f"{_ESCAPE}|{quote}(?=[,)])") for quote in "\"'"}


class LiteralReader:
    """Reads values from a scanner, and writes them as JSON. What is JSON already stays as it is."""

    def __init__(self, scanner: Scanner, write: Write, is_gemmas: bool) -> None:
        self._scanner = scanner
        self._write = write
        self._token = _GEMMA_TOKEN if is_gemmas else _TOKEN

    def read(self) -> Reading[None]:
        """Read one value."""
        depth = 0
        while True:
            token = yield from self._scanner.take(self._token)
            if token is None:
                raise EngineError("the model has written a call that its grammar does not allow")
            if token["quote"] == _GEMMA_QUOTE:
                yield from self.read_bare_string(_GEMMA_STRING_END)
            elif token["quote"]:
                stops = _STRING_STOPS if depth else _ARGUMENT_STOPS
                yield from self._read_quoted_string(stops[token["quote"]])
            elif token["word"]:
                self._write_word(token)
            else:
                self._write(token[0])
            if token["opening"]:
                depth += 1
            elif token["closing"]:
                depth -= 1
            if depth == 0:
                return

    def read_bare_string(self, end: Pattern) -> Reading[None]:
        """Read a string that has no escapes, and its `end`."""
        self._write('"')
        yield from self._scanner.find([end], self._write_escaped)
        self._write('"')

    def _read_quoted_string(self, stops: Pattern) -> Reading[None]:
        self._write('"')
        while True:
            stop = yield from self._scanner.find([stops], self._write_escaped)
            if stop["escape"]:
                self._write(stop[0])
            elif stop["apostrophe"]:
                self._write("'")
            elif stop["code"]:
                character = chr(int(stop["code"], 16))
                self._write(json.dumps(character)[1:-1])
            else:
                break
        self._write('"')

    def _write_word(self, token: Match) -> None:
        """Write a number, a constant or one of Gemma's bare keys."""
        word = token["word"]
        if token.groupdict().get("colon"):
            self._write(f"{json.dumps(word, ensure_ascii=False)}:")
        elif self._scanner.unread:
            self._write(PYTHON_WORDS.get(word, word))
        else:  # it may be only a part of the word
            raise TextEnded

    def _write_escaped(self, text: str) -> None:
        self._write(json.dumps(text, ensure_ascii=False)[1:-1])
