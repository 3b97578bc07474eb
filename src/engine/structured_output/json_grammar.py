"""Writes the Lark rules for the values that a JSON schema allows.

llguidance's compiler of schemas fixes the order of the keys, and bans escapes and exponents that JSON has.
A model that wants one of these is pushed into another value, with no error.
"""

import json
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import combinations
from typing import Any

from llguidance import regex_to_lark

from despina.engine.schemas.reader import SchemaReader
from despina.engine.schemas.variant import Scalar, Variant
from despina.engine.structured_output.lark import NOTHING, Rules, either, quoted, repeated
from despina.engine.structured_output.members import Members, write_members
from despina.engine.structured_output.numbers import integers, multiples, numbers
from despina.engine.structured_output.pattern_parser import UnsupportedPattern
from despina.engine.structured_output.strings import JsonStringWriter, StringWriter
from despina.engine.structured_output.unenforced import Unenforced

# Unbounded, a small model can write white space until `max_tokens`.
WHITESPACE = r"[ \t\r\n]{1,32}"
_MAX_OVERLAPPING = 4  # with more `patternProperties` than these, an unlisted key matches at most one
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")

# Makes a member from the rule for its key and the schemas of its value. It is None if they allow no value.
MemberWriter = Callable[[str, list[Any]], str | None]


def _spellings(values: list[Scalar]) -> list[str]:
    """Return the usual ways to write constants that are not strings."""
    texts = list(map(json.dumps, values))
    if floats := [one for one in values if isinstance(one, float)]:
        texts += [text.replace("e-0", "e-") for text in texts]
        texts += [str(int(one)) if one.is_integer() else f"{Decimal(str(one)):f}" for one in floats]
        # Beside 1.5, a model that means 1.0 must be able to finish it.
        texts += [f"{one}.0" for one in values if isinstance(one, int) and float(one) == one]
    return list(dict.fromkeys(texts))


class JsonWriter:
    """Methods that return None do so for a schema that allows no value."""

    keeps_order = True  # of the required keys

    def __init__(
        self, rules: Rules, reader: SchemaReader, unenforced: Unenforced, whitespace: str | None = WHITESPACE
    ) -> None:
        self.rules = rules
        self.reader = reader
        self.unenforced = unenforced
        self.strings: StringWriter = JsonStringWriter(rules)
        self._blank = f"/{regex_to_lark(whitespace, '')}/?" if whitespace else ""
        self.comma = self._sign(",", self._blank, self._blank)
        self._names: dict[tuple[int, ...], str | None] = {}  # by the ids of schemas, which the reader keeps
        self._impossible_key: str | None = None  # the last required one that can have no value

    def no_value(self) -> ValueError:
        """Return the error for a schema that gave no rule."""
        detail = (
            "" if self._impossible_key is None else f" for its required key `{self._impossible_key:.100}`"
        )
        return ValueError(f"the schema allows no value{detail}")

    def _sign(self, sign: str, before: str = "", after: str = "") -> str:
        return self.rules.add(f'{before} "{sign}" {after}', "SIGN")

    def variants(self, schemas: Sequence[Any]) -> list[Variant]:
        variants = self.reader.variants(schemas)
        for variant in variants:
            self.unenforced.check(variant)
        return variants

    def value(self, schemas: Sequence[Any]) -> str | None:
        """Return the rule for a value that satisfies all of `schemas`."""
        schemas = list({id(one): one for one in schemas if one is not True}.values())
        if (key := tuple(map(id, schemas))) not in self._names:
            at = len(lines := self.rules.lines)
            self._names[key] = f"value{at}"  # a schema may refer to itself, so the name comes first
            lines.append("")
            body = self.union(self.variants(schemas))
            lines[at] = f"value{at}: {body or NOTHING}"
            if body is None:
                self._names[key] = None
        return self._names[key]

    def union(self, variants: list[Variant]) -> str | None:
        options = list(dict.fromkeys(one for variant in variants if (one := self._variant(variant))))
        terminals = [one for one in options if one.startswith("SCALAR")]
        if len(terminals) > 1:  # as one terminal, thousands of constants stay quick
            options = [one for one in options if not one.startswith("SCALAR")]
            options.append(self._scalar(either(terminals)))
        return either(options) if options else None

    def _scalar(self, body: str) -> str:
        return self.rules.add(body, "SCALAR")

    def _variant(self, variant: Variant) -> str | None:
        if variant.kind == "string":
            inside = self.string_inside(variant, self.strings)
            return inside and self.string(inside)
        if variant.kind == "object":
            return self.object(variant, self.keeps_order)
        if variant.kind == "array":
            return self._array(variant)
        if variant.constants is not None:
            texts = list(map(quoted, _spellings(variant.constants)))
            return self._scalar(either(texts)) if texts else None
        if variant.kind in ("integer", "number"):
            return self._number(variant)
        return self._scalar('"null"' if variant.kind == "null" else '"true" | "false"')

    def _number(self, variant: Variant) -> str | None:
        body = (integers if variant.kind == "integer" else numbers)(*variant.bounds)
        if body is None:
            return None
        conditions = list(map(multiples, variant.steps))
        if all(conditions):
            return self._scalar(" & ".join(f"({one})" for one in [body, *conditions]))
        # Only llguidance's own compiler can ask its lexer for a remainder.
        is_whole = any(step == step.to_integral_value() for step in variant.steps)
        parts = [{key: part[key] for key in _NUMBER_KEYWORDS if key in part} for part in variant.parts]
        schema = {"type": "integer" if is_whole else variant.kind, "allOf": parts}
        rule = self.rules.add(f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}")
        return self.rules.add(f'{rule} ".0"?') if is_whole and variant.kind == "number" else rule

    def string(self, inside: str) -> str:
        return self._scalar(f'"\\"" ({inside}) "\\""')

    def string_inside(self, variant: Variant, strings: StringWriter) -> str | None:
        """Return the terminal for the strings of `variant`, without their quotes."""
        if variant.constants is not None:
            constants = [strings.constant(str(one)) for one in variant.constants]
            return either(constants) if constants else None
        least, most = variant.size("Length")
        if most is not None and least > most:
            return None
        conditions = []
        for pattern in variant.patterns:
            try:
                conditions.append(f"({strings.containing(pattern)})")
            except UnsupportedPattern as error:
                self.unenforced.skip_pattern(variant, pattern, error)
        if least or most is not None or not conditions:
            conditions.append(strings.any_text(least, most))
        return " & ".join(conditions)

    def _brackets(self, opening: str, closing: str, inside: str | None, may_be_empty: bool) -> str | None:
        ends = [f"{inside} {self._sign(closing, before=self._blank)}"] if inside else []
        ends += [self._sign(closing)] * may_be_empty
        return self.rules.add(f"{self._sign(opening, after=self._blank)} {either(ends)}") if ends else None

    def _array(self, variant: Variant) -> str | None:
        (least, most), num_first = variant.size("Items"), variant.num_first_items
        items: list[str] = []  # the last may repeat
        while len(items) != most and len(items) <= max(num_first, 1):
            if item := self.value(variant.item_schemas(len(items))):
                items.append(item)
            else:
                most = len(items)
        if most is not None and least > most:
            return None
        rest = ""
        if items and len(items) != most:
            further = max(least - len(items), 0), most and most - len(items)
            rest = repeated(f"({self.comma} {items[-1]})", *further)
        for at in reversed(range(1, len(items))):
            rest = self.rules.add(f"{self.comma} {items[at]} {rest}") + "?" * (at >= least)
        return self._brackets("[", "]", f"{items[0]} {rest}" if items else None, least == 0)

    def object(self, variant: Variant, keeps_order: bool, is_closed: bool = False) -> str | None:
        if (members := self.members(variant, self._member, is_closed)) is None:
            return None
        inside = write_members(self.rules, members, self.comma, keeps_order)
        return self._brackets("{", "}", inside, members.may_be_empty)

    def _member(self, key: str, schemas: list[Any]) -> str | None:
        value = self.value(schemas)
        return value and f"{key} {self._sign(':', self._blank, self._blank)} {value}"

    def listed_key(self, key: str) -> str:
        return self.string(self.strings.constant(key))

    def unlisted_key(self, conditions: list[str], exclusions: list[str]) -> str:
        """Return the terminal for a key that meets all of `conditions`, and none of `exclusions`."""
        allowed = [self.string(one) for one in conditions or [self.strings.any_text()]]
        banned = [f"~{self.string(either(exclusions))}"] if exclusions else []
        return self.rules.add(" & ".join(allowed + banned), "KEY")

    def members(self, variant: Variant, write: MemberWriter, is_closed: bool) -> Members | None:
        """Return an object's members. If it `is_closed`, an unlisted key has to match a pattern."""
        names = [one for one in self.variants(variant.stated("propertyNames")) if one.kind == "string"]
        named = [str(key) for one in names for key in one.constants or ()]
        listed = {
            key: write(self.listed_key(key), variant.value_schemas(key))
            for key in dict.fromkeys(variant.keys + named)
            if any(one.allows(key) for one in names)
        }
        if impossible := [key for key in variant.required if not listed.get(key)]:
            self._impossible_key = impossible[0]
            return None
        needed = set(variant.required)
        required = [member for key, member in listed.items() if member and key in needed]
        optional = [member for key in sorted(listed.keys() - needed) if (member := listed[key])]
        free_names = [one for one in names if one.constants is None]
        other = self._other_member(variant, list(listed), free_names, write, is_closed)
        least, most = variant.size("Properties")
        room = None if most is None else most - len(required)
        members = Members(required, optional, other, max(least - len(required), 0), room)
        return members if members.is_possible else None

    def _other_member(
        self, variant: Variant, listed: list[str], names: list[Variant], write: MemberWriter, is_closed: bool
    ) -> str | None:
        """Return the rule for a member whose key is not `listed`, and is one of `names`."""
        if not (insides := [inside for one in names if (inside := self.string_inside(one, self.strings))]):
            return None
        conditions = [] if self.strings.any_text() in insides else [either(insides)]
        patterns = variant.key_patterns
        excluder = self.strings.excluder
        options = list[str]()
        most_matches = len(patterns) if len(patterns) <= _MAX_OVERLAPPING else 1
        for num_matches in range(is_closed, most_matches + 1):
            for matched in combinations(patterns, num_matches):
                schemas = variant.member_schemas(None, matched)
                if any(one is False for one in schemas):
                    continue
                exclusions = [excluder.constant(key) for key in listed]
                exclusions += [excluder.containing(one) for one in patterns if one not in matched]
                key = self.unlisted_key(conditions + list(map(self.strings.containing, matched)), exclusions)
                options += filter(None, [write(key, schemas)])
        return self.rules.add(either(options)) if options else None
