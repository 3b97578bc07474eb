"""Writes the rule for a call's arguments from its tool's schema: as JSON, as tags, or as Gemma 4 does.

The arguments may come in any order, the required ones too.
"""

import re
from collections.abc import Sequence
from typing import Any

from despina.engine.chat.formats import CallFormat
from despina.engine.chat.tools import GEMMA_KEY, Function
from despina.engine.schemas.reader import SchemaReader
from despina.engine.schemas.variant import Scalar, Variant
from despina.engine.structured_output.json_grammar import JsonWriter
from despina.engine.structured_output.lark import Rules, either, quoted
from despina.engine.structured_output.members import write_members
from despina.engine.structured_output.strings import BareStringWriter
from despina.engine.structured_output.unenforced import Unenforced

_LINE_BREAK = r'"\n"?'
_PYTHON_WORDS: dict[str, list[Scalar]] = {
    "boolean": [True, False],
    "null": [None],
}  # Qwen3-Coder's template writes them as Python does


class _BareWriter(JsonWriter):
    """Its keys and strings have no escapes."""

    key_syntax: str

    def __init__(self, rules: Rules, reader: SchemaReader, unenforced: Unenforced, form: CallFormat) -> None:
        super().__init__(rules, reader, unenforced, whitespace=None)
        self.form = form
        self.strings = BareStringWriter(rules)
        self.close = rules.literal(form.value_close)

    def variants(self, schemas: Sequence[Any]) -> list[Variant]:
        """List the variants. A schema with `properties` and no type means an object, and not any text."""
        return [
            one
            for one in super().variants(schemas)
            if one.kind == "object" or one.stated("type") or not one.stated("properties")
        ]

    def listed_key(self, key: str) -> str:
        return quoted(key)

    def unlisted_key(self, conditions: list[str], exclusions: list[str]) -> str:
        banned = [f"~{either(exclusions)}"] if exclusions else []
        return self.rules.add(" & ".join([f"/{self.key_syntax}/", *conditions, *banned]), "KEY")


class _GemmaWriter(_BareWriter):
    """Gemma 4's JSON has bare keys, which its template sorts, and a token for a quote."""

    key_syntax = GEMMA_KEY
    keeps_order = False

    def string(self, inside: str) -> str:
        text = self.rules.add(inside, "VALUE")
        return self.rules.add(f"{self.close} {self.rules.until(text, self.form.value_close)}")

    def union(self, variants: list[Variant]) -> str | None:
        options = super().union(variants)
        has_null = any(one.kind == "null" for one in variants)
        return f'({options} | "None")' if has_null else options  # as its template writes null

    def listed_key(self, key: str) -> str:
        return quoted(key) if re.fullmatch(GEMMA_KEY, key) else self.string(quoted(key))


class _TagWriter(_BareWriter):
    """Each argument stands between tags: as bare text if it is a string, and else as JSON."""

    key_syntax = r"[^<>\n]+"

    def __init__(self, rules: Rules, reader: SchemaReader, unenforced: Unenforced, form: CallFormat) -> None:
        super().__init__(rules, reader, unenforced, form)
        self._json = JsonWriter(rules, reader, unenforced)
        self._has_own_lines = form.value_open.endswith('\\n"')

    def object(self, variant: Variant, keeps_order: bool, is_closed: bool = False) -> str | None:
        if (members := self.members(variant, self._tag, is_closed)) is None:
            return None
        inside = write_members(self.rules, members, _LINE_BREAK, keeps_order)
        return f"({inside} {_LINE_BREAK})" + "?" * members.may_be_empty if inside else '""'

    def _tag(self, key: str, schemas: list[Any]) -> str | None:
        variants = self.variants(schemas)
        strings = (self.string_inside(one, self.strings) for one in variants if one.kind == "string")
        texts = [text for text in strings if text]
        if self.strings.any_text() in texts:
            options = [self.rules.until("TEXT", self.form.value_close)]
        else:
            options = [self._text(either(texts))] if texts else []
            if others := self._other_values([one for one in variants if one.kind != "string"]):
                options.append(f"{either(others)} {_LINE_BREAK * self._has_own_lines} {self.close}")
        opening = self.rules.fill(self.form.value_open, KEY=key)
        return self.rules.add(f"{opening} {either(options)}") if options else None

    def _text(self, inside: str) -> str:
        text = self.rules.add(inside, "VALUE")
        if self._has_own_lines:  # the last line break is layout, and must not count as a part of the value
            text = self.rules.add(f'{text} "\\n" | {text} & /(?s:.*[^\\n])?/', "VALUE")
        return self.rules.until(text, self.form.value_close)

    def _other_values(self, variants: list[Variant]) -> list[str]:
        words = [word for one in variants for word in _PYTHON_WORDS.get(one.kind, ()) if one.allows(word)]
        as_json = self._json.union(variants)
        return [as_json, *(quoted(str(word)) for word in words)] if as_json else []


def write_arguments(rules: Rules, form: CallFormat, function: Function) -> str:
    reader = SchemaReader(function.schema)
    unenforced = Unenforced(reader, bool(function.strict), is_tool=True)
    if form.arguments == "json":
        writer = JsonWriter(rules, reader, unenforced)
    else:
        writer = (_TagWriter if form.arguments == "tags" else _GemmaWriter)(rules, reader, unenforced, form)
    options: list[str] = []
    for variant in writer.variants([reader.root]):
        is_closed = bool(variant.stated("properties")) and not variant.stated("additionalProperties")
        options += filter(None, [writer.object(variant, keeps_order=False, is_closed=is_closed)])
    if not options:
        raise writer.no_value()
    return rules.add(either(options))
