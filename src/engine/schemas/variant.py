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
_Count = Annotated[float, msgspec.Meta(ge=0, multiple_of=1)]  # 2.0 is a count too
_UNLIMITED = 2**31 - 1  # generators write such counts for no limit, and Lark takes no larger ones
_MATCH_SECONDS = 1


class Bound(NamedTuple):
    value: Decimal
    is_exclusive: bool = False

    def __neg__(self) -> "Bound":
        return Bound(self.value.copy_negate(), self.is_exclusive)

    def is_below(self, other: "Bound") -> bool:
        """Whether any number lies between this lower bound and the upper bound `other`."""
        if self.value == other.value:
            return not (self.is_exclusive or other.is_exclusive)
        return self.value < other.value


def read_keyword(schema: Schema, keyword: str, kind: Any, default: Any = None) -> Any:
    if schema.get(keyword) is None:  # typed clients write null for what is not set
        return default
    try:
        return msgspec.convert(schema[keyword], kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"`{keyword}` cannot be {schema[keyword]!r:.100}: {error}") from error


def matches(pattern: str, text: str) -> bool:
    try:
        return bool(regex.search(pattern, text, timeout=_MATCH_SECONDS))
    except (regex.error, TimeoutError) as error:
        raise ValueError(f"the `pattern` {pattern:.100} cannot be matched: {error}") from error


def _items(part: Schema) -> tuple[list[Any], Any]:
    """Return the schemas of an array's first items, and that of the others. Drafts name them differently."""
    if isinstance(part.get("items"), list):
        return part["items"], read_keyword(part, "additionalItems", Any, True)
    return read_keyword(part, "prefixItems", list, []), read_keyword(part, "items", Any, True)


@dataclass(frozen=True)
class Variant:
    """A value must satisfy the own keywords of all the `parts`. Their unions and references are resolved."""

    kind: str
    parts: tuple[Schema, ...]

    def stated(self, keyword: str, kind: Any = Any) -> list[Any]:
        return [read_keyword(part, keyword, kind) for part in self.parts if part.get(keyword) is not None]

    def size(self, noun: str) -> tuple[int, int | None]:
        """Return the least and the most of `noun`: Length, Items or Properties."""
        least = self.stated(f"min{noun}", _Count)
        most = self.stated(f"max{noun}", _Count)
        return int(max(least, default=0)), min((int(one) for one in most if one < _UNLIMITED), default=None)

    @cached_property
    def constants(self) -> list[Scalar] | None:
        """The values that are allowed, if the schema lists them."""
        if not (lists := self.stated("_constants")):
            return None
        common = set.intersection(*map(set, lists))
        return [value for value in lists[0] if value in common and self._fits(value)]

    def allows(self, value: Scalar) -> bool:
        """Whether `value`, which is of this variant's type, is valid."""
        return self._fits(value) if self.constants is None else value in self.constants

    def _fits(self, value: Scalar) -> bool:
        if isinstance(value, str):
            least, most = self.size("Length")
            has_length = least <= len(value) and (most is None or len(value) <= most)
            return has_length and all(matches(pattern, value) for pattern in self.patterns)
        if self.kind not in ("integer", "number"):
            return True
        point, (low, high) = Bound(Decimal(str(value))), self.bounds
        steps = self.steps + [Decimal(1)] * (self.kind == "integer")
        is_multiple = all(Fraction(point.value) % Fraction(step) == 0 for step in steps)
        return is_multiple and (not low or low.is_below(point)) and (not high or point.is_below(high))

    @cached_property
    def patterns(self) -> list[str]:
        """The patterns that a string must match, with those of its formats."""
        formats = [FORMAT_PATTERNS[name] for name in self.stated("format", str) if name in FORMAT_PATTERNS]
        return self.stated("pattern", str) + formats

    @cached_property
    def steps(self) -> list[Decimal]:
        """What a number must be a multiple of."""
        return [
            Decimal(str(step)) for step in self.stated("multipleOf", Annotated[float, msgspec.Meta(gt=0)])
        ]

    @cached_property
    def bounds(self) -> tuple[Bound | None, Bound | None]:
        """A number's lower and upper bound."""
        lowest = max(self._bounds("minimum", "exclusiveMinimum"), default=None)
        highest = max((-one for one in self._bounds("maximum", "exclusiveMaximum")), default=None)
        return lowest, highest and -highest

    def _bounds(self, inclusive: str, exclusive: str) -> list[Bound]:
        found = []
        for part in self.parts:
            limit = read_keyword(part, inclusive, int | float)
            open_limit = read_keyword(part, exclusive, bool | int | float, False)  # a flag in draft 4
            if limit is not None:
                found.append(Bound(Decimal(str(limit)), open_limit is True))
            if not isinstance(open_limit, bool):
                found.append(Bound(Decimal(str(open_limit)), True))
        return found

    @property
    def num_first_items(self) -> int:
        """How many of an array's items have schemas of their own."""
        return max((len(_items(part)[0]) for part in self.parts), default=0)

    def item_schemas(self, index: int) -> list[Any]:
        return [first[index] if index < len(first) else other for first, other in map(_items, self.parts)]

    @cached_property
    def required(self) -> list[str]:
        """The keys that an object needs. Pydantic needs a discriminator even if that has a default."""
        stated = [key for keys in self.stated("required", list[str]) for key in keys]
        return list(dict.fromkeys(stated + [key for key in self.discriminators if key in self._described]))

    @property
    def _described(self) -> list[str]:
        return [key for properties in self.stated("properties", dict) for key in properties]

    @cached_property
    def keys(self) -> list[str]:
        """The keys that an object's schema lists, in its order."""
        return list(dict.fromkeys(self._described + self.required))

    @cached_property
    def key_patterns(self) -> list[str]:
        return list(dict.fromkeys(one for some in self.stated("patternProperties", dict) for one in some))

    @property
    def discriminators(self) -> list[str]:
        """The keys that OpenAPI's `discriminator` names."""
        stated = self.stated("discriminator")
        return [key for one in stated if isinstance(one, dict) and (key := one.get("propertyName"))]

    def value_schemas(self, key: str) -> list[Any]:
        return self.member_schemas(key, [one for one in self.key_patterns if matches(one, key)])

    def member_schemas(self, key: str | None, matched: Collection[str]) -> list[Any]:
        """Return the schemas for the value of `key`, or of an unlisted key, that has `matched` patterns."""
        schemas = []
        for part in self.parts:
            by_pattern = part.get("patternProperties") or {}
            own = [one for pattern, one in by_pattern.items() if pattern in matched]
            if key in (part.get("properties") or ()):
                own.insert(0, part["properties"][key])
            schemas += own or [read_keyword(part, "additionalProperties", Any, True)]
        return schemas
