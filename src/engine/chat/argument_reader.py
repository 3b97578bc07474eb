"""Rewrites a call's arguments as a JSON object while the model writes them in its own format."""

import ast
import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec

from despina.engine.chat.formats import CallFormat
from despina.engine.chat.literal_reader import PYTHON_WORDS, LiteralReader
from despina.engine.chat.reply_template import MARK
from despina.engine.chat.scanner import Match, Reading, Scanner, Write, compiled, discard
from despina.engine.schemas.argument_types import ArgumentTypes, Kinds
from despina.engine.schemas.variant import kind_of

_STRING = frozenset({"string"})
_NO_STRING = frozenset({"number", "boolean", "null", "array", "object"})
_SCALAR = r"(?:-?\d[\d.eE+-]*|true|false|null|True|False|None)"
_BRACKET = compiled(r"[\[{]")
_PYTHON_KEY = compiled(r"""(?:, ?)?(?:(?P<quoted>"(?:[^"\\]|\\.)*")|(?P<key>[^=")]+))=""")

_pattern = cache(compiled)


def typed_value(text: Any, allowed: Kinds) -> Any:
    """Read an argument's `text` as JSON or Python if that gives an `allowed` type, and else as a string."""
    if not isinstance(text, str):
        return text
    for read in (msgspec.json.decode, _read_python):
        try:
            value = read(PYTHON_WORDS.get(text, text))
        except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError, msgspec.DecodeError):
            continue
        if kind_of(value) in allowed - _STRING:
            return value
    return text


def _read_python(text: str) -> Any:
    """Read a list or a dict as Python prints it, which some templates have it do."""
    value = ast.literal_eval(text) if text.startswith(("[", "{")) else text
    if repr(value) != text:
        raise ValueError("Python would not print this")
    return msgspec.json.decode(json.dumps(value))  # which refuses half a surrogate pair


class ArgumentReader:
    """Reads the arguments of the calls in one reply."""

    def __init__(self, form: CallFormat, scanner: Scanner, write: Write) -> None:
        self._form = form
        self._scanner = scanner
        self._write = write
        self._literals = LiteralReader(scanner, write, is_gemmas=form.arguments == "gemma")

    def read(self, types: ArgumentTypes | None) -> Reading[None]:
        """Read one call's arguments. `types` are for values that are written as bare text."""
        if self._form.arguments == "tags":
            yield from self._read_members(_pattern(self._form.key), lambda key: self._read_tag(key, types))
        elif self._form.arguments == "python":
            yield from self._read_members(_PYTHON_KEY, lambda _: self._literals.read())
        else:
            yield from self._literals.read()

    def _read_members(self, key_pattern: Any, read_value: Callable[[Match], Reading[None]]) -> Reading[None]:
        self._write("{")
        separator = ""
        while key := (yield from self._scanner.take(key_pattern)):
            quoted_key = key.groupdict().get("quoted") or json.dumps(key["key"], ensure_ascii=False)
            self._write(f"{separator}{quoted_key}: ")
            yield from read_value(key)
            separator = ", "
        self._write("}")

    def _read_tag(self, key: Match, types: ArgumentTypes | None) -> Reading[None]:
        """Read a value and its closing tag. Only a value whose type is in doubt waits for its end."""
        scanner = self._scanner
        form = self._form
        close = re.escape(form.value_close)
        if form.has_own_lines:
            close = rf"\n?{close}"
        if form.wrapper and (yield from scanner.take(_pattern(re.escape(form.wrapper[0])))):
            close = f"(?:{re.escape(form.wrapper[1])})?{close}"
        end = _pattern(close)

        kinds = self._kinds(key, types)
        if "string" not in kinds and (yield from scanner.peek(_BRACKET)):
            yield from self._literals.read()
            yield from scanner.find([end], discard)
        elif kinds != _STRING and (yield from scanner.peek(_pattern(rf"\s*(?:[\[{{]|{_SCALAR}\s*{close})"))):
            pieces: list[str] = []
            yield from scanner.find([end], pieces.append)
            self._write_typed("".join(pieces).replace(MARK, ""), kinds)
        else:
            yield from self._literals.read_bare_string(end)

    def _kinds(self, key: Match, types: ArgumentTypes | None) -> Kinds:
        if self._form.other_open:
            return _STRING if key["string"] else _NO_STRING
        if types is None:
            return _STRING | _NO_STRING
        return types.kinds_of(key["key"].replace(MARK, ""))

    def _write_typed(self, text: str, kinds: Kinds) -> None:
        if "string" not in kinds:  # so a number keeps its digits, even past a float's range
            scalar = text.strip()
            self._write(PYTHON_WORDS.get(scalar, scalar))
        else:
            self._write(json.dumps(typed_value(text, kinds), ensure_ascii=False))
