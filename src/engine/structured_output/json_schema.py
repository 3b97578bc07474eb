"""Rewrites the parts of a JSON schema that llguidance would refuse, or would enforce less than it can."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

# Unbounded, a small model can write white space until `max_tokens`.
WHITESPACE = r"[ \t\r\n]{1,32}"
# The keywords whose values hold schemas. Others, such as `const` and `default`, hold data.
_NESTING = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_NESTING_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_DECIMAL = "^(?!^[-+.]*$)"  # how some releases of pydantic begin a Decimal's pattern
_VERSIONED_UUID = re.compile(r"uuid([1-8])")


def prepare_schema(
    schema: Any, closes_objects: bool, keeps_pattern: Callable[[str], bool] | None = None
) -> Any:
    """Return `schema` rewritten. With `closes_objects`, `additionalProperties` is false by default."""
    prepare = partial(prepare_schema, closes_objects=closes_objects, keeps_pattern=keeps_pattern)
    if isinstance(schema, list):
        return list(map(prepare, schema))
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key in _NESTING:
            result[key] = prepare(value)
        elif key in _NESTING_BY_NAME and isinstance(value, dict):
            result[key] = {name: prepare(one) for name, one in value.items()}
    if closes_objects and schema.get("type") == "object" and "properties" in schema:
        result.setdefault("additionalProperties", False)
    if str(result.get("pattern")).startswith(_DECIMAL):
        result["pattern"] = r"^[+-]?[0-9]+(\.[0-9]+)?$"
    if "format" in schema and _LOOKAROUND.search(str(result.get("pattern"))):
        del result["pattern"]  # zod spells out its formats so; llguidance knows the common ones
    if keeps_pattern and isinstance(pattern := result.get("pattern"), str) and not keeps_pattern(pattern):
        del result["pattern"]
    if match := _VERSIONED_UUID.fullmatch(str(schema.get("format"))):  # pydantic's
        result["format"] = "uuid"
        result.setdefault("pattern", f"^.{{14}}{match[1]}.{{4}}[89ab]")
    return result
