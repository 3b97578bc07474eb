"""Rewrites a tool's schema for a chat template that walks it, and fails on one that is unusual.

The result is only what the model reads. Its calls are still held to the real schema.
"""

import json
from typing import Any

from despina.engine.schemas.loosening import loosened
from despina.engine.schemas.variant import Schema

_MAX_DEPTH = 8  # a template recurses for each level


def plain_schema(parameters: Schema) -> Schema:
    """Return a schema in which every part has one `type` and a `description`, and only the usual keywords."""
    return _plain(loosened(parameters) | {"type": "object"}, depth=0)


def _plain(schema: Any, depth: int) -> Schema:
    """Return a plain part. The keywords that it leaves out are told in its description."""
    others = dict(schema) if isinstance(schema, dict) else {}
    kind = others.pop("type") if isinstance(others.get("type"), str) else "any"
    plain: Schema = {"type": kind}
    is_walked = depth < _MAX_DEPTH
    if kind == "object":
        properties = others.pop("properties", {}) if is_walked else {}
        plain["properties"] = {key: _plain(part, depth + 1) for key, part in properties.items()}
        plain["required"] = others.pop("required", [])
    if kind == "array":
        has_one_schema = is_walked and isinstance(others.get("items"), dict)
        plain["items"] = _plain(others.pop("items") if has_one_schema else {}, depth + 1)
    if kind == "string" and all(isinstance(value, str) for value in others.get("enum", [None])):
        plain["enum"] = others.pop("enum")

    description = str(others.pop("description", None) or "")
    if others:
        description += f" {json.dumps(others, ensure_ascii=False)}"
    plain["description"] = description.strip()
    return plain
