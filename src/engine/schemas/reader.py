"""Resolves a schema's references, unions and intersections into variants."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import combinations, product
from typing import Any, NamedTuple

from despina.engine.schemas.references import References
from despina.engine.schemas.variant import JSON_TYPES, Schema, Variant, read_keyword

_MAX_VARIANTS = 20_000  # that an intersection of unions may have
_DISCRIMINATOR_DEPTH = 2  # how deep in two objects a key is sought that tells them apart
# A schema with only these says nothing of a value by itself.
_LINKS = frozenset({"$ref", "allOf", "anyOf", "$defs", "definitions", "title", "description"})


class _Option(NamedTuple):
    kinds: frozenset[str]  # `number` comes only together with `integer`
    parts: tuple[Schema, ...] = ()

    @property
    def identity(self) -> Hashable:
        return self.kinds, frozenset(map(id, self.parts))


_ANYTHING = _Option(frozenset(JSON_TYPES.values()))


def _kinds(schema: Schema) -> frozenset[str]:
    stated = read_keyword(schema, "type", str | list[str], _ANYTHING.kinds)
    kinds = frozenset([stated] if isinstance(stated, str) else stated)
    if unknown := kinds - _ANYTHING.kinds:
        raise ValueError(f"there is no `type` {min(unknown):.100}")
    return kinds | {"integer"} if "number" in kinds else kinds


def _distinct(options: Iterable[_Option]) -> list[_Option]:
    """Drop repeats. Otherwise two references to one schema would double the options at each level."""
    found: dict[Hashable, _Option] = {}
    for option in options:
        found.setdefault(option.identity, option)
    return list(found.values())


def _intersection(factors: list[list[_Option]]) -> list[_Option]:
    options = [_ANYTHING]
    distinct_factors = {tuple(option.identity for option in factor): factor for factor in factors}
    for factor in distinct_factors.values():
        if len(options) > 1 and len(options) * len(factor) > _MAX_VARIANTS:
            raise ValueError(f"its unions combine in over {_MAX_VARIANTS} ways")
        options = _distinct(
            _Option(kinds, tuple({id(part): part for part in one.parts + other.parts}.values()))
            for one, other in product(options, factor)
            if (kinds := one.kinds & other.kinds)
        )
    return options


def _constant_options(values: list[Any]) -> list[_Option]:
    """Return an option for each array and object among `values`, and one for each type of the others."""
    schemas: list[Schema] = []
    scalars = defaultdict(list)
    for value in values:
        if isinstance(value, dict):
            properties = {key: {"const": one} for key, one in value.items()}
            closed = {"required": list(value), "additionalProperties": False}
            schemas.append({"type": "object", "properties": properties} | closed)
        elif isinstance(value, list):
            items = [{"const": one} for one in value]
            schemas.append({"type": "array", "prefixItems": items, "items": False, "minItems": len(items)})
        else:
            scalars[JSON_TYPES[type(value)].replace("integer", "number")].append(value)
    schemas += [{"type": kind, "_constants": some} for kind, some in scalars.items()]
    return [_Option(_kinds(schema), (schema,)) for schema in schemas]


def _are_distinct_constants(variants: list[Variant]) -> bool:
    values = [value for one in variants for value in one.constants or ()]
    return all(one.constants is not None for one in variants) and len(values) == len(set(values))


class SchemaReader:
    def __init__(self, root: Schema, closes_objects: bool = False) -> None:
        """With `closes_objects`, `additionalProperties` is false by default."""
        self.root = root
        self._closes_objects = closes_objects
        self._references = References(root)
        self._known: dict[int, tuple[list[_Option], Schema]] = {}  # by the id of a schema, kept alive here
        self._open: set[int] = set()

    def variants(self, schemas: Sequence[Any]) -> list[Variant]:
        """List the alternatives for a value that satisfies all of `schemas`, which are parts of the root."""
        return [
            Variant(kind, parts)
            for kinds, parts in _intersection([self._options(one) for one in schemas])
            for kind in sorted(kinds - {"integer"} if "number" in kinds else kinds)
        ]

    def _options(self, schema: Any) -> list[_Option]:
        if isinstance(schema, bool):
            return [_ANYTHING] * schema
        if not isinstance(schema, dict):
            raise ValueError(f"a schema must be an object or a boolean, and not {schema!r:.100}")
        if id(schema) in self._open:
            raise ValueError("a `$ref` leads back to itself, with no object or array in between")
        if id(schema) not in self._known:
            self._open.add(id(schema))
            try:
                self._known[id(schema)] = _intersection(self._factors(schema)), schema
            finally:
                self._open.remove(id(schema))
        return self._known[id(schema)][0]

    def _factors(self, schema: Schema) -> list[list[_Option]]:
        """Return the unions that `schema` intersects. Their order is that of an object's keys."""
        if schema.get("not") in ({}, True):  # zod's way to say never
            return [[]]
        own = schema
        if self._closes_objects and schema.get("type") == "object" and "properties" in schema:
            own = {"additionalProperties": False} | schema
        itself = [_ANYTHING if schema.keys() <= _LINKS else _Option(_kinds(schema), (own,))]
        factors = [] if "properties" in schema else [itself]
        for keyword in schema:
            if keyword == "properties":
                factors.append(itself)
            elif schema[keyword] is None and keyword != "const":
                continue
            elif keyword == "$ref":
                factors.append(self._options(self._references.target(schema)))
            elif keyword == "allOf":
                factors += [self._options(one) for one in read_keyword(schema, keyword, list)]
            elif keyword in ("anyOf", "oneOf"):
                branches = read_keyword(schema, keyword, list)
                factors.append([option for one in branches for option in self._options(one)])
            elif keyword == "enum":
                factors.append(_constant_options(read_keyword(schema, keyword, list)))
            elif keyword == "const":
                factors.append(_constant_options([schema[keyword]]))
        return factors

    def are_exclusive(self, schema: Schema, kind: str) -> bool:
        """Whether it is certain that no value of the type `kind` satisfies two of `schema`'s `oneOf`."""
        kinds = ["integer", "number"] if kind in ("integer", "number") else [kind]
        shared = {"discriminator": schema.get("discriminator")}
        unions = [
            [Variant(one.kind, (*one.parts, shared)) for one in self.variants([branch]) if one.kind in kinds]
            for branch in schema["oneOf"]
        ]
        variants = [one for union in unions for one in union]
        # There may be thousands, which are too many to compare in pairs.
        if _are_distinct_constants(variants):
            return True
        if kind == "object" and any(self._tells_apart(key, variants) for key in variants[0].required):
            return True
        return all(self._are_apart(*pair, _DISCRIMINATOR_DEPTH) for pair in combinations(unions, 2))

    def _tells_apart(self, key: str, objects: list[Variant]) -> bool:
        values = [value for one in objects for value in self.variants(one.value_schemas(key))]
        return all(key in one.required for one in objects) and _are_distinct_constants(values)

    def _are_apart(self, some: list[Variant], others: list[Variant], depth: int) -> bool:
        return not any(self._may_overlap(one, other, depth) for one, other in product(some, others))

    def _may_overlap(self, one: Variant, other: Variant, depth: int) -> bool:
        if one.kind != other.kind and {one.kind, other.kind} != {"integer", "number"}:
            return False
        for listing, rest in ((one, other), (other, one)):
            if listing.constants is not None:
                return any(map(rest.allows, listing.constants))
        if one.kind != "object" or not depth:
            return True
        for key in one.required + other.required:
            values, other_values = (self.variants(side.value_schemas(key)) for side in (one, other))
            if self._are_apart(values, other_values, depth - 1):
                return False
        return True
