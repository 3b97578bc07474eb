"""Writes the Lark rules for the values that a JSON schema allows.

llguidance has a compiler of schemas, but it fixes the order of the keys, and bans escapes and exponents that
JSON has. A model that wants one of these is pushed into another value, with no error.
"""

import json
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import combinations
from typing import Any

from despina.engine.schemas.reader import SchemaReader
from despina.engine.schemas.variant import GRAMMAR, Scalar, Variant
from despina.engine.structured_output.lark import NOTHING, Rules, either, quoted, repeated
from despina.engine.structured_output.members import Members, write_members
from despina.engine.structured_output.numbers import integers, multiples, numbers
from despina.engine.structured_output.pattern_parser import UnsupportedPattern
from despina.engine.structured_output.strings import JsonStringWriter, StringWriter
from despina.engine.structured_output.text_grammar import write_text
from despina.engine.structured_output.unenforced import Unenforced

# It is bounded, or a small model could write white space until `max_tokens`.
WHITESPACE = r"[ \t\r\n]{1,32}"
_MAX_OVERLAPPING = 4  # with more `patternProperties` than these, an unlisted key matches at most one
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_SCALAR = "SCALAR"  # the name of a terminal for a whole value starts with this

# Makes a member from the rule for its key and the schemas of its value. It is None if they allow no value.
MemberWriter = Callable[[str, list[Any]], str | None]


class JsonWriter:
    """Writes the rules for JSON values. A method returns None for a schema that allows no value.

    Subclasses write the dialects in which some models give a tool's arguments.
    """

    keeps_order = True  # of the required keys

    def __init__(
        self, rules: Rules, reader: SchemaReader, unenforced: Unenforced, whitespace: str | None = WHITESPACE
    ) -> None:
        # The frontend imports this module for a chat reply's grammar, but only workers need llguidance.
        from llguidance import regex_to_lark

        self.rules = rules
        self.reader = reader
        self.unenforced = unenforced
        self.strings: StringWriter = JsonStringWriter(rules)
        self._blank = ""
        if whitespace:
            self._blank = f"/{regex_to_lark(whitespace, '')}/?"
        self.comma = self._sign(",", before=self._blank, after=self._blank)
        self._names: dict[tuple[int, ...], str | None] = {}  # by the ids of schemas, which the reader keeps
        self._impossible_key: str | None = None  # the last required key that could have no value

    def no_value(self) -> ValueError:
        """Return the error for a schema that gave no rule."""
        if self._impossible_key is None:
            return ValueError("the schema allows no value")
        return ValueError(f"the schema allows no value for its required key `{self._impossible_key:.100}`")

    def variants(self, schemas: Sequence[Any]) -> list[Variant]:
        """List the alternatives for a value, and note their keywords that cannot be enforced."""
        variants = self.reader.variants(schemas)
        for variant in variants:
            self.unenforced.check(variant)
        return variants

    def value(self, schemas: Sequence[Any]) -> str | None:
        """Return the rule for a value that satisfies all of `schemas`."""
        by_id = {id(schema): schema for schema in schemas if schema is not True}
        key = tuple(by_id)
        if key in self._names:
            return self._names[key]

        # A schema may refer to itself, so its rule gets a name and a line before it has a body.
        lines = self.rules.lines
        line_number = len(lines)
        name = f"value{line_number}"
        self._names[key] = name
        lines.append("")
        variants = self.variants(list(by_id.values()))
        body = self.union(variants)
        lines[line_number] = f"{name}: {body or NOTHING}"
        if body is None:
            self._names[key] = None
        return self._names[key]

    def union(self, variants: list[Variant]) -> str | None:
        """Return an expression for a value of any of `variants`."""
        options = []
        for variant in variants:
            option = self._variant(variant)
            if option:
                options.append(option)
        if not options:
            return None
        options = list(dict.fromkeys(options))
        scalars = [option for option in options if option.startswith(_SCALAR)]
        if len(scalars) > 1:  # as one terminal, thousands of constants stay quick
            options = [option for option in options if not option.startswith(_SCALAR)]
            options.append(self._scalar(either(scalars)))
        return either(options)

    def _variant(self, variant: Variant) -> str | None:
        if variant.kind == "string":
            inside = self.string_inside(variant, self.strings)
            return self.string(inside) if inside else None
        if variant.kind == "object":
            return self.object(variant, self.keeps_order)
        if variant.kind == "array":
            return self._array(variant)
        if variant.constants is not None:
            return self._constants(variant.constants)
        if variant.kind == "null":
            return self._scalar('"null"')
        if variant.kind == "boolean":
            return self._scalar('"true" | "false"')
        return self._number(variant)

    def _sign(self, sign: str, before: str = "", after: str = "") -> str:
        return self.rules.add(f'{before} "{sign}" {after}', "SIGN")

    def _brackets(self, opening: str, closing: str, inside: str | None, may_be_empty: bool) -> str | None:
        endings = []
        if inside:
            close = self._sign(closing, before=self._blank)
            endings.append(f"{inside} {close}")
        close_at_once = self._sign(closing)
        if may_be_empty:
            endings.append(close_at_once)
        if not endings:
            return None
        start = self._sign(opening, after=self._blank)
        return self.rules.add(f"{start} {either(endings)}")

    # Scalars.

    def _scalar(self, body: str) -> str:
        return self.rules.add(body, _SCALAR)

    def _constants(self, values: list[Scalar]) -> str | None:
        if not values:
            return None
        literals = [quoted(text) for text in _spellings(values)]
        return self._scalar(either(literals))

    def _number(self, variant: Variant) -> str | None:
        low, high = variant.bounds
        write_range = integers if variant.kind == "integer" else numbers
        in_range = write_range(low, high)
        if in_range is None:
            return None
        conditions = [in_range] + [multiples(step) for step in variant.steps]
        if not all(conditions):
            return self._number_by_llguidance(variant)
        return self._scalar(" & ".join(f"({condition})" for condition in conditions))

    def _number_by_llguidance(self, variant: Variant) -> str:
        """Leave a number to llguidance's own compiler, which alone can ask the lexer for a remainder."""
        is_whole = any(step == step.to_integral_value() for step in variant.steps)
        parts = []
        for part in variant.parts:
            parts.append({key: part[key] for key in _NUMBER_KEYWORDS if key in part})
        schema = {
            "type": "integer" if is_whole else variant.kind,
            "allOf": parts,
            "x-guidance": {"whitespace_flexible": False},
        }
        rule = self.rules.add(f"%json {json.dumps(schema)}")
        if is_whole and variant.kind == "number":
            return self.rules.add(f'{rule} ".0"?')
        return rule

    def string(self, inside: str) -> str:
        """Return the terminal for `inside` between quotes."""
        in_quotes = f'"\\"" ({inside}) "\\""'
        return self.rules.add(in_quotes) if inside in self.rules.text_rules else self._scalar(in_quotes)

    def string_inside(self, variant: Variant, strings: StringWriter) -> str | None:
        """Return the terminal for the strings of `variant`, without their quotes."""
        for grammar in variant.stated(GRAMMAR, dict[str, str]):
            return write_text(self.rules, strings, grammar["syntax"], grammar["definition"])
        if variant.constants is not None:
            constants = [strings.constant(str(value)) for value in variant.constants]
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
        has_length = least > 0 or most is not None
        if has_length or not conditions:
            conditions.append(strings.any_text(least, most))
        return " & ".join(conditions)

    # Arrays.

    def _array(self, variant: Variant) -> str | None:
        least, most = variant.size("Items")
        # The items that have schemas of their own each get a rule. The last rule is for all further items.
        num_rules = max(variant.num_first_items, 1) + 1
        items: list[str] = []
        while len(items) < num_rules and len(items) != most:
            item = self.value(variant.item_schemas(len(items)))
            if item:
                items.append(item)
            else:  # no value fits here, so the array ends before it
                most = len(items)
        if most is not None and least > most:
            return None
        inside = self._items(items, least, most) if items else None
        return self._brackets("[", "]", inside, may_be_empty=least == 0)

    def _items(self, items: list[str], least: int, most: int | None) -> str:
        """Return an expression for one item or more. It is built from the end: each rule holds the rest."""
        rest = ""
        if len(items) != most:
            least_further = max(least - len(items), 0)
            most_further = None if most is None else most - len(items)
            rest = repeated(f"({self.comma} {items[-1]})", least_further, most_further)
        for index in reversed(range(1, len(items))):
            rest = self.rules.add(f"{self.comma} {items[index]} {rest}")
            if index >= least:
                rest += "?"
        return f"{items[0]} {rest}"

    # Objects.

    def object(self, variant: Variant, keeps_order: bool, is_closed: bool = False) -> str | None:
        members = self.members(variant, self._member, is_closed)
        if members is None:
            return None
        inside = write_members(self.rules, members, self.comma, keeps_order)
        return self._brackets("{", "}", inside, members.may_be_empty)

    def _member(self, key: str, schemas: list[Any]) -> str | None:
        value = self.value(schemas)
        if not value:
            return None
        colon = self._sign(":", before=self._blank, after=self._blank)
        return f"{key} {colon} {value}"

    def listed_key(self, key: str) -> str:
        """Return the terminal for a key that the schema names."""
        return self.string(self.strings.constant(key))

    def unlisted_key(self, conditions: list[str], exclusions: list[str]) -> str:
        """Return the terminal for a key that meets all of `conditions`, and none of `exclusions`."""
        if not conditions:
            conditions = [self.strings.any_text()]
        terms = [self.string(condition) for condition in conditions]
        if exclusions:
            terms.append(f"~{self.string(either(exclusions))}")
        return self.rules.add(" & ".join(terms), "KEY")

    def members(self, variant: Variant, write: MemberWriter, is_closed: bool) -> Members | None:
        """Return an object's members. If it `is_closed`, an unlisted key has to match a pattern."""
        name_variants = self.variants(variant.stated("propertyNames"))
        names = [name for name in name_variants if name.kind == "string"]
        listed = self._listed_members(variant, names, write)

        required_keys = set(variant.required)
        for key in variant.required:
            if not listed.get(key):
                self._impossible_key = key
                return None
        required = []
        optional_by_key = {}
        for key, member in listed.items():
            if member and key in required_keys:
                required.append(member)
            elif member:
                optional_by_key[key] = member
        optional = [optional_by_key[key] for key in sorted(optional_by_key)]

        free_names = [name for name in names if name.constants is None]
        other = self._other_member(variant, list(listed), free_names, write, is_closed)
        least, most = variant.size("Properties")
        members = Members(
            required,
            optional,
            other,
            least=max(least - len(required), 0),
            most=None if most is None else most - len(required),
        )
        return members if members.is_possible else None

    def _listed_members(
        self, variant: Variant, names: list[Variant], write: MemberWriter
    ) -> dict[str, str | None]:
        """Return the member for each key that the schema names and that `propertyNames` allows."""
        keys = list(variant.keys)
        for name in names:
            keys += map(str, name.constants or ())
        listed = {}
        for key in dict.fromkeys(keys):
            if any(name.allows(key) for name in names):
                listed[key] = write(self.listed_key(key), variant.value_schemas(key))
        return listed

    def _other_member(
        self, variant: Variant, listed: list[str], names: list[Variant], write: MemberWriter, is_closed: bool
    ) -> str | None:
        """Return the rule for a member whose key is not `listed`, and is one of `names`.

        Its value depends on which `patternProperties` the key matches, so each set of them is an option.
        """
        insides = [self.string_inside(name, self.strings) for name in names]
        allowed_keys = [inside for inside in insides if inside]
        if not allowed_keys:
            return None
        conditions = []
        if self.strings.any_text() not in allowed_keys:
            conditions.append(either(allowed_keys))

        patterns = variant.key_patterns
        excluder = self.strings.excluder
        options = []
        for matched in _pattern_sets(patterns, is_closed):
            schemas = variant.member_schemas(None, matched)
            if any(schema is False for schema in schemas):
                continue
            exclusions = [excluder.constant(key) for key in listed]
            exclusions += [excluder.containing(pattern) for pattern in patterns if pattern not in matched]
            matches = [self.strings.containing(pattern) for pattern in matched]
            key = self.unlisted_key(conditions + matches, exclusions)
            member = write(key, schemas)
            if member:
                options.append(member)
        if not options:
            return None
        return self.rules.add(either(options))


def _pattern_sets(patterns: list[str], is_closed: bool) -> list[tuple[str, ...]]:
    """List the sets of `patterns` that an unlisted key may match."""
    least = 1 if is_closed else 0
    most = len(patterns)
    if most > _MAX_OVERLAPPING:
        most = 1
    sets: list[tuple[str, ...]] = []
    for size in range(least, most + 1):
        sets += combinations(patterns, size)
    return sets


def _spellings(values: list[Scalar]) -> list[str]:
    """Return the usual ways to write constants that are not strings."""
    texts = [json.dumps(value) for value in values]
    floats = [value for value in values if isinstance(value, float)]
    if floats:
        texts += [text.replace("e-0", "e-") for text in texts]
        texts += [_without_exponent(value) for value in floats]
        # Beside 1.5, a model that means 1.0 must be able to finish it.
        for value in values:
            if isinstance(value, int) and float(value) == value:
                texts.append(f"{value}.0")
    return list(dict.fromkeys(texts))


def _without_exponent(value: float) -> str:
    if value.is_integer():
        return str(int(value))
    return f"{Decimal(str(value)):f}"
