"""Writes the rule for a call's arguments from its tool's schema: as JSON, tags, Python or Gemma 4's.

The arguments may come in any order, the required ones too.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from despina.engine.chat.formats import CallFormat
from despina.engine.chat.tools import GEMMA_KEY, Function
from despina.engine.schemas.reader import SchemaReader
from despina.engine.schemas.variant import GRAMMAR, Scalar, Variant
from despina.engine.structured_output.json_grammar import JsonWriter
from despina.engine.structured_output.lark import EMPTY, Rules, either, quoted
from despina.engine.structured_output.members import write_members
from despina.engine.structured_output.strings import BareStringWriter
from despina.engine.structured_output.unenforced import Unenforced

_LINE_BREAK = r'"\n"?'
_PYTHON_KEY = r"[A-Za-z_][A-Za-z0-9_.-]*"
# Several templates write these values as Python does.
_PYTHON_WORDS: dict[str, list[Scalar]] = {"boolean": [True, False], "null": [None]}


def write_arguments(rules: Rules, form: CallFormat, function: Function) -> str:
    """Return the name of a rule for the arguments of `function`."""
    reader = SchemaReader(function.schema)
    unenforced = Unenforced(reader, bool(function.strict), is_tool=True)
    if form.arguments == "json":
        writer = JsonWriter(rules, reader, unenforced)
    elif form.arguments == "tags":
        writer = _TagWriter(rules, reader, unenforced, form)
    elif form.arguments == "python":
        writer = _PythonWriter(rules, reader, unenforced, form)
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

    key_syntax = r'[^<>"\n]+'

    def __init__(self, rules: Rules, reader: SchemaReader, unenforced: Unenforced, form: CallFormat) -> None:
        super().__init__(rules, reader, unenforced, form)
        self._json = JsonWriter(rules, reader, unenforced)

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
        variants = self.variants(schemas)
        texts = []
        for variant in variants:
            text = self.string_inside(variant, self.strings) if variant.kind == "string" else None
            if text:
                texts.append(text)
        is_any_text = self.strings.any_text() in texts

        options = []
        opening = self.rules.fill(self.form.value_open, KEY=key)
        if is_any_text:
            options.append(f"{opening} {self.rules.until('TEXT', self.form.value_close)}")
        elif texts:
            options.append(f"{opening} {self._closed_text(texts)}")
        # Any text covers the values of every other type, unless those have a tag of their own.
        if self.form.other_open or not is_any_text:
            others = self._other_values([variant for variant in variants if variant.kind != "string"])
            if others:
                opening = self.rules.fill(self.form.other_open or self.form.value_open, KEY=key)
                line_break = _LINE_BREAK if self.form.has_own_lines else ""
                options.append(f"{opening} {either(others)} {line_break} {self.close}")
        return self.rules.add(either(options)) if options else None

    def _closed_text(self, texts: list[str]) -> str:
        if self.form.wrapper:
            texts = self._with_wrapped(texts, self.form.wrapper)
        if texts[0] in self.rules.text_rules:  # a custom tool's text, which has no alternatives
            line_break = "\n" if self.form.has_own_lines else ""
            return self.rules.until(texts[0], line_break + self.form.value_close)
        text = self.rules.add(either(texts), "VALUE")
        if self.form.has_own_lines:
            # The parser drops a last line break. So the value is followed by one, or does not end in one.
            text = self.rules.add(f'{text} "\\n" | {text} & /(?s:.*[^\\n])?/', "VALUE")
        return self.rules.until(text, self.form.value_close)

    def _with_wrapped(self, texts: list[str], wrapper: tuple[str, str]) -> list[str]:
        """Let `texts` also stand inside the format's wrapper."""
        opening, closing = (" ".join(map(quoted, side)) for side in wrapper)
        wrapped = f"{opening} {either(texts)} {closing}"
        if texts[0] not in self.rules.text_rules:
            return [*texts, wrapped]
        rule = self.rules.add(either([*texts, wrapped]))
        self.rules.text_rules.add(rule)
        return [rule]

    def _other_values(self, variants: list[Variant]) -> list[str]:
        """Return the options for a value that is not a string."""
        as_json = self._json.union(variants)
        if not as_json:
            return []
        return [as_json, *_python_words(variants)]


class _PythonWriter(_BareWriter):
    """Writes the arguments as those of a call in Python."""

    key_syntax = _PYTHON_KEY

    def __init__(self, rules: Rules, reader: SchemaReader, unenforced: Unenforced, form: CallFormat) -> None:
        super().__init__(rules, reader, unenforced, form)
        self._values = _PythonValueWriter(rules, reader, unenforced)

    def object(self, variant: Variant, keeps_order: bool, is_closed: bool = False) -> str | None:
        members = self.members(variant, self._argument, is_closed)
        if members is None:
            return None
        inside = write_members(self.rules, members, "/, ?/", keeps_order)
        if not inside:
            return EMPTY
        return f"({inside})?" if members.may_be_empty else inside

    def listed_key(self, key: str) -> str:
        return quoted(key if re.fullmatch(_PYTHON_KEY, key) else json.dumps(key, ensure_ascii=False))

    def _argument(self, key: str, schemas: list[Any]) -> str | None:
        value = self._values.value(schemas)
        return f'{key} "=" {value}' if value else None


class _PythonValueWriter(JsonWriter):
    """Writes JSON that may also have Python's constants, and strings in single quotes."""

    def union(self, variants: list[Variant]) -> str | None:
        as_json = super().union(variants)
        if not as_json:
            return None
        options = [as_json, *_python_words(variants)]
        bare = BareStringWriter(self.rules)
        for variant in variants:
            # A custom tool's grammar may need a quote or a backslash, so its text stays in JSON's quotes.
            may_be_bare = variant.kind == "string" and not variant.stated(GRAMMAR)
            inside = self.string_inside(variant, bare) if may_be_bare else None
            if inside == bare.any_text():
                options.append(r"""/'([^'\\]|\\['"\\nrt])*'/""")
            elif inside:  # without escapes, which the conditions would count as characters
                options.append(self.rules.add(rf""" "'" (({inside}) & /[^'\\]*/) "'" """, "VALUE"))
        return either(options)


def _python_words(variants: list[Variant]) -> list[str]:
    words = []
    for variant in variants:
        for value in _PYTHON_WORDS.get(variant.kind, ()):
            if variant.allows(value):
                words.append(quoted(str(value)))
    return words
