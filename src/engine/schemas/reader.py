"""Resolves a schema's references, unions and intersections into variants.

A schema is an intersection of unions. Its own keywords, its `$ref` and each part of its `allOf` must all
hold, and so must one branch of its `anyOf`. The reader multiplies these factors out into one flat union.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import product
from typing import Any, NamedTuple

from despina.engine.schemas.references import References
from despina.engine.schemas.variant import CONSTANTS, JSON_TYPES, Schema, Variant, kind_of, read_keyword

_MAX_VARIANTS = 20_000  # that an intersection of unions may have
# A schema with only these says nothing of a value by itself.
_LINKS = frozenset({"$ref", "allOf", "anyOf", "$defs", "definitions", "title", "description"})


class _Option(NamedTuple):
    """One branch of a union. It gives a variant for each of its JSON types."""

    kinds: frozenset[str]  # `number` comes only together with `integer`
    parts: tuple[Schema, ...] = ()

    @property
    def identity(self) -> Hashable:
        return self.kinds, frozenset(map(id, self.parts))


_Union = list[_Option]
_ANYTHING = _Option(frozenset(JSON_TYPES.values()))


class SchemaReader:
    """Reads the parts of one schema, each only once."""

    def __init__(self, root: Schema, closes_objects: bool = False) -> None:
        """With `closes_objects`, `additionalProperties` is false by default."""
        self.root = root
        self._closes_objects = closes_objects
        self._references = References(root)
        self._known: dict[int, _Union] = {}  # by the id of a schema
        self._kept: list[Schema] = []  # those schemas, so that no other gets their ids
        self._open: set[int] = set()  # the ids of the schemas that are being read

    def variants(self, schemas: Sequence[Any]) -> list[Variant]:
        """List the alternatives for a value that satisfies all of `schemas`, which are parts of the root."""
        factors = [self._options(schema) for schema in schemas]
        variants = []
        for option in _intersection(factors):
            kinds = option.kinds
            if "number" in kinds:
                kinds -= {"integer"}
            variants += [Variant(kind, option.parts) for kind in sorted(kinds)]
        return variants

    def _options(self, schema: Any) -> _Union:
        if isinstance(schema, bool):
            return [_ANYTHING] if schema else []
        if not isinstance(schema, dict):
            raise ValueError(f"a schema must be an object or a boolean, and not {schema!r:.100}")
        key = id(schema)
        if key in self._open:
            raise ValueError("a `$ref` leads back to itself, with no object or array in between")
        if key not in self._known:
            self._open.add(key)
            try:
                self._known[key] = _intersection(self._factors(schema))
                self._kept.append(schema)
            finally:
                self._open.remove(key)
        return self._known[key]

    def _factors(self, schema: Schema) -> list[_Union]:
        """Return the unions that `schema` intersects.

        Their order becomes that of an object's keys, so the schema's own keywords stand where its
        `properties` do.
        """
        if schema.get("not") in ({}, True):  # zod's way to say never
            return [[]]
        itself = [self._own_option(schema)]
        factors = [] if "properties" in schema else [itself]
        for keyword, value in schema.items():
            if keyword == "properties":
                factors.append(itself)
            elif keyword == "const":
                factors.append(_constant_options([value]))
            elif value is None:
                continue
            elif keyword == "$ref":
                target = self._references.target(schema)
                factors.append(self._options(target))
            elif keyword == "allOf":
                parts = read_keyword(schema, keyword, list)
                factors += [self._options(part) for part in parts]
            elif keyword in ("anyOf", "oneOf"):
                branches = read_keyword(schema, keyword, list)
                factors.append([option for branch in branches for option in self._options(branch)])
            elif keyword == "enum":
                values = read_keyword(schema, keyword, list)
                factors.append(_constant_options(values))
        return factors

    def _own_option(self, schema: Schema) -> _Option:
        """Return what `schema` says by its own keywords, apart from its references and unions."""
        if schema.keys() <= _LINKS:
            return _ANYTHING
        if self._closes_objects and schema.get("type") == "object" and "properties" in schema:
            schema = {"additionalProperties": False} | schema
        return _Option(_kinds(schema), (schema,))


def _kinds(schema: Schema) -> frozenset[str]:
    stated = read_keyword(schema, "type", str | list[str], default=_ANYTHING.kinds)
    if isinstance(stated, str):
        stated = [stated]
    kinds = frozenset(stated)
    unknown = kinds - _ANYTHING.kinds
    if unknown:
        raise ValueError(f"there is no `type` {min(unknown):.100}")
    if "number" in kinds:
        kinds |= {"integer"}
    return kinds


def _intersection(factors: list[_Union]) -> _Union:
    """Multiply `factors` out.

    Repeated factors and options are dropped. Otherwise two references to one schema would double the options
    at each level.
    """
    distinct_factors = {}
    for factor in factors:
        identities = tuple(option.identity for option in factor)
        distinct_factors[identities] = factor

    options = [_ANYTHING]
    for factor in distinct_factors.values():
        if len(options) > 1 and len(options) * len(factor) > _MAX_VARIANTS:
            raise ValueError(f"its unions combine in over {_MAX_VARIANTS} ways")
        distinct: dict[Hashable, _Option] = {}
        for left, right in product(options, factor):
            kinds = left.kinds & right.kinds
            if kinds:
                parts = {id(part): part for part in left.parts + right.parts}
                both = _Option(kinds, tuple(parts.values()))
                distinct.setdefault(both.identity, both)
        options = list(distinct.values())
    return options


def _constant_options(values: list[Any]) -> _Union:
    """Return an option for each array and object among `values`, and one for each type of the others."""
    schemas = []
    scalars = defaultdict(list)
    for value in values:
        if isinstance(value, dict):
            schemas.append(_constant_object(value))
        elif isinstance(value, list):
            schemas.append(_constant_array(value))
        else:
            scalars[kind_of(value)].append(value)
    for kind, constants in scalars.items():
        schemas.append({"type": kind, CONSTANTS: constants})
    return [_Option(_kinds(schema), (schema,)) for schema in schemas]


def _constant_object(value: dict[str, Any]) -> Schema:
    return {
        "type": "object",
        "properties": {key: {"const": member} for key, member in value.items()},
        "required": list(value),
        "additionalProperties": False,
    }


def _constant_array(value: list[Any]) -> Schema:
    return {
        "type": "array",
        "prefixItems": [{"const": item} for item in value],
        "items": False,
        "minItems": len(value),
    }
