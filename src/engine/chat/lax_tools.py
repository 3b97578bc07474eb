"""Frees those arguments of a tool that is not `strict` which no grammar can be made for.

It runs in a grammar worker, and only once the tool's schema has failed to compile. The parts at fault are
found by trial, since a failure may come from any stage, llguidance included.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from despina.engine.chat.tools import Function
from despina.engine.schemas.argument_types import Allowance, ArgumentTypes
from despina.engine.schemas.variant import Schema

_DEFINITIONS = ("$defs", "definitions")
_TRIAL_KEY = "value"
_READING_SECONDS = 10
_ANY_ARGUMENTS = {"type": "object"}


def with_free_parts(function: Function, compiles: Callable[[Function], bool]) -> Function:
    """Return `function` with as much of its schema as `compiles`. A strict tool stays as it is."""
    if function.strict or compiles(function):
        return function

    def with_schema(schema: Schema) -> Function:
        return msgspec.structs.replace(function, parameters=schema)

    schema = function.schema
    definitions = {keyword: schema[keyword] for keyword in _DEFINITIONS if keyword in schema}

    def holds(part: Any) -> bool:
        return compiles(
            with_schema({"properties": {_TRIAL_KEY: part}, "required": [_TRIAL_KEY]} | definitions)
        )

    # An argument keeps its types, by which a format of bare texts reads it.
    try:
        types = ArgumentTypes(schema, Allowance(_READING_SECONDS))
    except (RecursionError, TimeoutError, ValueError):
        return with_schema(_ANY_ARGUMENTS)
    properties = {}
    for key, part in schema.get("properties", {}).items():
        properties[key] = _freed(part, holds, {"type": sorted(types.kinds_of(key))})
    freed = with_schema(schema | {"properties": properties})
    if compiles(freed):
        return freed
    # The fault is in what the schema says of the arguments as a whole.
    simple = {"properties": properties, "required": schema.get("required"), "additionalProperties": True}
    simplified = with_schema(simple | definitions)
    return simplified if compiles(simplified) else with_schema(_ANY_ARGUMENTS)


def _freed(part: Any, holds: Callable[[Any], bool], last_resort: Schema) -> Any:
    """Return `part` if it `holds`, and otherwise with its faulty members freed, or with only its type."""
    if holds(part):
        return part
    if not isinstance(part, dict):
        return last_resort
    inner = {}
    if "properties" in part:
        inner["properties"] = {key: _freed(member, holds, {}) for key, member in part["properties"].items()}
    if isinstance(part.get("items"), dict):
        inner["items"] = _freed(part["items"], holds, {})
    if inner and holds(part | inner):
        return part | inner
    return {"type": part["type"]} if "type" in part else last_resort
