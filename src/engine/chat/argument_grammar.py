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
from despina.engine.structured_output.lark import EMPTY, Rules, either, quoted
from despina.engine.structured_output.members import write_members
from despina.engine.structured_output.strings import BareStringWriter
from despina.engine.structured_output.unenforced import Unenforced

_LINE_BREAK = r'"\n"?'
# Qwen3-Coder's template writes these values as Python does.
_PYTHON_WORDS: dict[str, list[Scalar]] = {"boolean": [True, False], "null": [None]}


def write_arguments(rules: Rules, form: CallFormat, function: Function) -> str:
    """Return the name of a rule for the arguments of `function`."""
    reader = SchemaReader(function.schema)
    unenforced = Unenforced(reader, bool(function.strict), is_tool=True)
    if form.arguments == "json":
        writer = JsonWriter(rules, reader, unenforced)
    elif form.arguments == "tags":
        writer = _TagWriter(rules, reader, unenforced, form)
    else:
        writer = _GemmaWriter(rules, reader, unenforced, form)

    options = []
    for variant in writer.variants([reader.root]):
        # A tool that lists its arguments takes no others, unless it says so.
        is_closed = bool(variant.stated("properties")) and not variant.stated("additionalProperties")
        option = writer.object(variant, keeps_order=False, is_closed=is_closed)
        if option:
            options.append(option)
    if not options:
        raise writer.no_value()
    return rules.add(either(options))


class _BareWriter(JsonWriter):
    """The base of the formats whose keys and strings have no escapes."""

    key_syntax: str  # a regex for an unlisted key

    def __init__(self, rules: Rules, reader: SchemaReader, unenforced: Unenforced, form: CallFormat) -> None:
        super().__init__(rules, reader, unenforced, whitespace=None)
        self.form = form
        self.strings = BareStringWriter(rules)
        self.close = rules.literal(form.value_close)

    def variants(self, schemas: Sequence[Any]) -> list[Variant]:
        """List the variants. A schema with `properties` and no type means an object, and not any text."""
        variants = []
        for variant in super().variants(schemas):
            means_object = variant.stated("properties") and not variant.stated("type")
            if variant.kind == "object" or not means_object:
                variants.append(variant)
        return variants

    def listed_key(self, key: str) -> str:
        return quoted(key)

    def unlisted_key(self, conditions: list[str], exclusions: list[str]) -> str:
        terms = [f"/{self.key_syntax}/", *conditions]
        if exclusions:
            terms.append(f"~{either(exclusions)}")
        return self.rules.add(" & ".join(terms), "KEY")


class _GemmaWriter(_BareWriter):
    """Writes Gemma 4's JSON. It has bare keys, which its template sorts, and a token for a quote."""

    key_syntax = GEMMA_KEY
    keeps_order = False

    def string(self, inside: str) -> str:
        text = inside if inside in self.rules.text_rules else self.rules.add(inside, "VALUE")
        closed_text = self.rules.until(text, self.form.value_close)
        return self.rules.add(f"{self.close} {closed_text}")

    def union(self, variants: list[Variant]) -> str | None:
        options = super().union(variants)
        if any(variant.kind == "null" for variant in variants):
            return f'({options} | "None")'  # as its template writes null
        return options

    def listed_key(self, key: str) -> str:
        if re.fullmatch(GEMMA_KEY, key):
            return quoted(key)
        return self.string(quoted(key))


class _TagWriter(_BareWriter):
    """Writes each argument between tags: as bare text if it is a string, and otherwise as JSON."""

    key_syntax = r"[^<>\n]+"

    def __init__(self, rules: Rules, reader: SchemaReader, unenforced: Unenforced, form: CallFormat) -> None:
        super().__init__(rules, reader, unenforced, form)
        self._json = JsonWriter(rules, reader, unenforced)
        self._has_own_lines = form.value_open.endswith('\\n"')  # a value is not on its tags' lines

    def object(self, variant: Variant, keeps_order: bool, is_closed: bool = False) -> str | None:
        members = self.members(variant, self._tag, is_closed)
        if members is None:
            return None
        inside = write_members(self.rules, members, _LINE_BREAK, keeps_order)
        if not inside:
            return EMPTY
        tags = f"({inside} {_LINE_BREAK})"
        return f"{tags}?" if members.may_be_empty else tags

    def _tag(self, key: str, schemas: list[Any]) -> str | None:
        options = self._closed_values(self.variants(schemas))
        if not options:
            return None
        opening = self.rules.fill(self.form.value_open, KEY=key)
        return self.rules.add(f"{opening} {either(options)}")

    def _closed_values(self, variants: list[Variant]) -> list[str]:
        """Return the options for a value together with its closing tag."""
        texts = []
        others = []
        for variant in variants:
            if variant.kind != "string":
                others.append(variant)
                continue
            text = self.string_inside(variant, self.strings)
            if text:
                texts.append(text)
        if self.strings.any_text() in texts:  # which covers the values of every other type
            return [self.rules.until("TEXT", self.form.value_close)]

        options = []
        if self.rules.text_rules.intersection(texts):  # a custom tool's text, which has no alternatives
            text = self.rules.add(f'{texts[0]} "\\n"') if self._has_own_lines else texts[0]
            self.rules.text_rules.add(text)
            options.append(self.rules.until(text, self.form.value_close))
        elif texts:
            options.append(self._closed_text(either(texts)))
        other_values = self._other_values(others)
        if other_values:
            line_break = _LINE_BREAK if self._has_own_lines else ""
            options.append(f"{either(other_values)} {line_break} {self.close}")
        return options

    def _closed_text(self, inside: str) -> str:
        text = self.rules.add(inside, "VALUE")
        if self._has_own_lines:
            # The parser drops a last line break. So the value is followed by one, or does not end in one.
            text = self.rules.add(f'{text} "\\n" | {text} & /(?s:.*[^\\n])?/', "VALUE")
        return self.rules.until(text, self.form.value_close)

    def _other_values(self, variants: list[Variant]) -> list[str]:
        """Return the options for a value that is not a string."""
        words = []
        for variant in variants:
            for value in _PYTHON_WORDS.get(variant.kind, ()):
                if variant.allows(value):
                    words.append(quoted(str(value)))
        as_json = self._json.union(variants)
        if not as_json:
            return []
        return [as_json, *words]
