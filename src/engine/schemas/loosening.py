"""Takes out of a tool's schema what is malformed, so that this part is left free and the rest still holds.

Tools come from many hands, and the client that lists them can seldom mend one. Only `strict` asks for the
schema as it was written.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from despina.engine.schemas.references import References
from despina.engine.schemas.variant import CONSTANTS, GRAMMAR, JSON_TYPES, Schema, kind_of

_TYPE_NAMES = tuple(JSON_TYPES.values())
_MAX_LEAST_COUNT = 100_000  # no reply has room for more characters, items or keys


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value % 1 == 0


def _is_least_count(value: Any) -> bool:
    return _is_count(value) and value <= _MAX_LEAST_COUNT


def _is_open_limit(value: Any) -> bool:
    return isinstance(value, bool | int | float)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_filled_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value)


def _is_list_of_keys(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_text, value))


def _is_type(value: Any) -> bool:
    names = value if _is_filled_list(value) else [value]
    return all(name in _TYPE_NAMES for name in names)


_CHECKS: dict[str, Callable[[Any], bool]] = {
    "type": _is_type,
    "required": _is_list_of_keys,
    "multipleOf": lambda value: _is_number(value) and value > 0,
    **dict.fromkeys(("enum", "allOf", "anyOf", "oneOf", "prefixItems"), _is_filled_list),
    **dict.fromkeys(("$ref", "pattern", "format"), _is_text),
    **dict.fromkeys(("minimum", "maximum"), _is_number),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), _is_open_limit),
    **dict.fromkeys(("minLength", "minItems", "minProperties"), _is_least_count),
    **dict.fromkeys(("maxLength", "maxItems", "maxProperties"), _is_count),
    **dict.fromkeys((CONSTANTS, GRAMMAR), lambda _: False),  # our own keywords mean nothing from a client
}
_RANGES = (
    ("minimum", "maximum"),
    ("minLength", "maxLength"),
    ("minItems", "maxItems"),
    ("minProperties", "maxProperties"),
)
# The keywords whose value is a schema, a list of schemas, or schemas by name.
_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties", "propertyNames")
_SCHEMA_LISTS = ("items", "prefixItems", "allOf", "anyOf", "oneOf")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def loosened(schema: Schema) -> Schema:
    """Return a copy of `schema` without its malformed keywords, and without references that lead nowhere."""
    referring: list[Schema] = []
    root = _copy(schema, referring)
    if referring:
        _drop_dangling(root, referring)
    return root


def _copy(schema: Any, referring: list[Schema]) -> Any:
    """Return a well-formed copy of `schema`, and add its parts that have a `$ref` to `referring`."""
    if not isinstance(schema, dict):
        return schema is not False  # anything else that is no schema allows every value
    copy: Schema = {}
    for keyword, value in schema.items():
        if keyword in _CHECKS and not _CHECKS[keyword](value):
            continue
        if keyword in _SCHEMA_LISTS and isinstance(value, list):
            copy[keyword] = [_copy(part, referring) for part in value]
        elif keyword in _ONE_SCHEMA:
            if value is not None:
                copy[keyword] = _copy(value, referring)
        elif keyword not in _NAMED_SCHEMAS:
            copy[keyword] = value
        elif isinstance(value, dict):
            copy[keyword] = {name: _copy(part, referring) for name, part in value.items()}
    _drop_contradictions(copy)
    if "$ref" in copy:
        referring.append(copy)
    return copy


def _drop_contradictions(schema: Schema) -> None:
    """Drop the keywords that together allow no value. An optional key would otherwise be banned unseen."""
    for least, most in _RANGES:
        if least in schema and most in schema and schema[least] > schema[most]:
            del schema[least], schema[most]
    if "enum" in schema and "type" in schema:
        names = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        kinds = {name.replace("integer", "number") for name in names}
        if kinds.isdisjoint(map(kind_of, schema["enum"])):
            del schema["enum"]


def _drop_dangling(root: Schema, referring: list[Schema]) -> None:
    references = None
    with suppress(ValueError):
        references = References(root)
    for part in referring:
        target = None
        with suppress(ValueError):
            target = references.target(part) if references else None
        if not isinstance(target, dict | bool):
            del part["$ref"]
