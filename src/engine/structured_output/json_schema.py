"""Rewrites the parts of a JSON schema that llguidance would refuse, or would enforce less than it can."""

import re
from typing import Any

# The keywords whose values hold schemas. Others, such as `const` and `default`, hold data.
_NESTING = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_NESTING_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_DECIMAL = "^(?!^[-+.]*$)"  # how some releases of pydantic begin a Decimal's pattern
_VERSIONED_UUID = re.compile(r"uuid([1-8])")


def prepare_schema(schema: Any, closes_objects: bool) -> Any:
    """Return `schema` rewritten. With `closes_objects`, `additionalProperties` is false by default."""
    if isinstance(schema, list):
        return [prepare_schema(one, closes_objects) for one in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key in _NESTING:
            result[key] = prepare_schema(value, closes_objects)
        elif key in _NESTING_BY_NAME and isinstance(value, dict):
            result[key] = {name: prepare_schema(one, closes_objects) for name, one in value.items()}
    if closes_objects and schema.get("type") == "object" and "properties" in schema:
        result.setdefault("additionalProperties", False)
    if "format" in schema and _LOOKAROUND.search(str(schema.get("pattern"))):
        del result["pattern"]  # zod spells out its formats so; llguidance knows the common ones
    if str(result.get("pattern")).startswith(_DECIMAL):
        result["pattern"] = r"^[+-]?[0-9]+(\.[0-9]+)?$"
    if match := _VERSIONED_UUID.fullmatch(str(schema.get("format"))):  # pydantic's
        result["format"] = "uuid"
        result.setdefault("pattern", f"^.{{14}}{match[1]}.{{4}}[89ab]")
    return result
