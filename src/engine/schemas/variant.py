"""One alternative of a schema: a single type, and the keywords that bind a value of that type."""

from collections.abc import Collection
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import msgspec
import regex

from despina.engine.schemas.string_formats import FORMAT_PATTERNS

Schema = dict[str, Any]
Scalar = str | int | float | bool | None
JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
NUMBER_KINDS = ("integer", "number")
CONSTANTS = "_constants"  # our own keyword, for the scalars of one type in an `enum` or a `const`
GRAMMAR = "_grammar"  # our own keyword, for the `syntax` and the `definition` of a custom tool's text

_Count = Annotated[float, msgspec.Meta(ge=0, multiple_of=1)]  # 2.0 is a count too
_Step = Annotated[float, msgspec.Meta(gt=0)]
_UNLIMITED = 2**31 - 1  # generators write such counts for no limit, and Lark takes no larger ones
_MATCH_SECONDS = 1


class Bound(NamedTuple):
    """One end of a range of numbers. Of two lower bounds, the larger tuple is the tighter."""

    value: Decimal
    is_exclusive: bool = False

    def __neg__(self) -> "Bound":
        return Bound(self.value.copy_negate(), self.is_exclusive)

    def is_below(self, other: "Bound") -> bool:
        """Return whether any number lies between this lower bound and the upper bound `other`."""
        if self.value == other.value:
            return not (self.is_exclusive or other.is_exclusive)
        return self.value < other.value


class _ItemSchemas(NamedTuple):
    first: list[Any]  # one for each of an array's first items
    other: Any


def kind_of(value: Any) -> str:
    """Return the JSON type of `value`. An integer counts as a `number`."""
    return JSON_TYPES[type(value)].replace("integer", "number")


def read_keyword(schema: Schema, keyword: str, kind: Any, default: Any = None) -> Any:
    """Return the value of `keyword`, which must have the Python type `kind`."""
    if schema.get(keyword) is None:  # typed clients write null for what is not set
        return default
    try:
        return msgspec.convert(schema[keyword], kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"`{keyword}` cannot be {schema[keyword]!r:.100}: {error}") from error


def matches(pattern: str, text: str) -> bool:
    """Return whether a client's `pattern` is found in `text`, within a limit of time."""
    try:
        return bool(regex.search(pattern, text, timeout=_MATCH_SECONDS))
    except (regex.error, TimeoutError) as error:
        raise ValueError(f"the `pattern` {pattern:.100} cannot be matched: {error}") from error


def _item_schemas(part: Schema) -> _ItemSchemas:
    if isinstance(part.get("items"), list):  # as drafts before 2020 write it
        other = read_keyword(part, "additionalItems", Any, default=True)
        return _ItemSchemas(part["items"], other)
    first = read_keyword(part, "prefixItems", list, default=[])
    other = read_keyword(part, "items", Any, default=True)
    return _ItemSchemas(first, other)


def _decimal(number: Scalar) -> Decimal:
    """Return a number as it was written, without a float's rounding error."""
    return Decimal(str(number))


@dataclass(frozen=True)
class Variant:
    """A value of the JSON type `kind`, which satisfies the keywords of all the `parts`.

    The reader has already resolved the parts' unions and references, so those keywords are ignored here.
    """

    kind: str
    parts: tuple[Schema, ...]

    def stated(self, keyword: str, kind: Any = Any) -> list[Any]:
        """Return the value of `keyword` in each part that has it."""
        values = []
        for part in self.parts:
            if part.get(keyword) is not None:
                values.append(read_keyword(part, keyword, kind))
        return values

    def size(self, noun: str) -> tuple[int, int | None]:
        """Return the least and the most of `noun`: Length, Items or Properties."""
        minimums = self.stated(f"min{noun}", _Count)
        maximums = self.stated(f"max{noun}", _Count)
        least = int(max(minimums, default=0))
        most = min(maximums, default=_UNLIMITED)
        if most >= _UNLIMITED:
            return least, None
        return least, int(most)

    # Scalars.

    @cached_property
    def constants(self) -> list[Scalar] | None:
        """The values that are allowed, if the schema lists them."""
        lists = self.stated(CONSTANTS)
        if not lists:
            return None
        common = set.intersection(*map(set, lists))
        return [value for value in lists[0] if value in common and self._fits(value)]

    def allows(self, value: Scalar) -> bool:
        """Return whether `value`, which is of this variant's type, is valid."""
        if self.constants is None:
            return self._fits(value)
        return value in self.constants

    def _fits(self, value: Scalar) -> bool:
        if isinstance(value, str):
            return self._string_fits(value)
        if self.kind in NUMBER_KINDS:
            return self._number_fits(_decimal(value))
        return True

    def _string_fits(self, text: str) -> bool:
        least, most = self.size("Length")
        if len(text) < least:
            return False
        if most is not None and len(text) > most:
            return False
        return all(matches(pattern, text) for pattern in self.patterns)

    def _number_fits(self, number: Decimal) -> bool:
        low, high = self.bounds
        steps = list(self.steps)
        if self.kind == "integer":
            steps.append(Decimal(1))
        if any(Fraction(number) % Fraction(step) for step in steps):
            return False
        point = Bound(number)
        if low and not low.is_below(point):
            return False
        return not high or point.is_below(high)

    @cached_property
    def patterns(self) -> list[str]:
        """The patterns that a string must match, with those of its formats."""
        names = self.stated("format", str)
        formats = [FORMAT_PATTERNS[name] for name in names if name in FORMAT_PATTERNS]
        return self.stated("pattern", str) + formats

    @cached_property
    def steps(self) -> list[Decimal]:
        """What a number must be a multiple of."""
        return [_decimal(step) for step in self.stated("multipleOf", _Step)]

    @cached_property
    def bounds(self) -> tuple[Bound | None, Bound | None]:
        """A number's tightest lower and upper bound."""
        lower = self._bounds("minimum", "exclusiveMinimum")
        upper = self._bounds("maximum", "exclusiveMaximum")
        low = max(lower, default=None)
        # Negated, an upper bound compares as a lower one.
        high = max(upper, key=lambda bound: -bound, default=None)
        return low, high

    def _bounds(self, inclusive: str, exclusive: str) -> list[Bound]:
        found = []
        for part in self.parts:
            limit = read_keyword(part, inclusive, int | float)
            # This is a limit of its own, except in draft 4, where it is a flag on the other.
            open_limit = read_keyword(part, exclusive, bool | int | float, default=False)
            if limit is not None:
                found.append(Bound(_decimal(limit), is_exclusive=open_limit is True))
            if not isinstance(open_limit, bool):
                found.append(Bound(_decimal(open_limit), is_exclusive=True))
        return found

    # Arrays.

    @property
    def num_first_items(self) -> int:
        """How many of an array's items have schemas of their own."""
        counts = [len(_item_schemas(part).first) for part in self.parts]
        return max(counts, default=0)

    def item_schemas(self, index: int) -> list[Any]:
        """Return the schemas that the item at `index` must satisfy."""
        schemas = []
        for part in self.parts:
            first, other = _item_schemas(part)
            schemas.append(first[index] if index < len(first) else other)
        return schemas

    # Objects.

    @cached_property
    def required(self) -> list[str]:
        """The keys that an object needs. Pydantic needs a discriminator even if that has a default."""
        required = []
        for keys in self.stated("required", list[str]):
            required += keys
        for key in self._discriminators:
            if key in self._described:
                required.append(key)
        return list(dict.fromkeys(required))

    @cached_property
    def keys(self) -> list[str]:
        """The keys that an object's schema lists, in its order."""
        return list(dict.fromkeys(self._described + self.required))

    @cached_property
    def key_patterns(self) -> list[str]:
        patterns: list[str] = []
        for by_pattern in self.stated("patternProperties", dict):
            patterns += by_pattern.keys()
        return list(dict.fromkeys(patterns))

    @property
    def _described(self) -> list[str]:
        """The keys in `properties`."""
        keys: list[str] = []
        for properties in self.stated("properties", dict):
            keys += properties.keys()
        return keys

    @property
    def _discriminators(self) -> list[str]:
        """The keys that OpenAPI's `discriminator` names."""
        keys = []
        for discriminator in self.stated("discriminator"):
            if isinstance(discriminator, dict) and discriminator.get("propertyName"):
                keys.append(discriminator["propertyName"])
        return keys

    def value_schemas(self, key: str) -> list[Any]:
        """Return the schemas that the value of `key` must satisfy."""
        matched = [pattern for pattern in self.key_patterns if matches(pattern, key)]
        return self.member_schemas(key, matched)

    def member_schemas(self, key: str | None, matched: Collection[str]) -> list[Any]:
        """Return the schemas for the value of a key that has `matched` patterns. None is an unlisted key."""
        schemas = []
        for part in self.parts:
            own = []
            if key in (part.get("properties") or ()):
                own.append(part["properties"][key])
            by_pattern = part.get("patternProperties") or {}
            for pattern, schema in by_pattern.items():
                if pattern in matched:
                    own.append(schema)
            if not own:
                own.append(read_keyword(part, "additionalProperties", Any, default=True))
            schemas += own
        return schemas
