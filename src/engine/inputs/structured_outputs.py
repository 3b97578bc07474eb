"""The parameter `structured_outputs`, and the grammar that it stands for."""

from typing import Annotated, Any

import llguidance
import msgspec
from msgspec import Meta

from despina.errors import InvalidRequest

_KINDS = ("json", "json_object", "regex", "choice", "grammar")
# Unbounded, a small model can write white space until `max_tokens`.
_WHITESPACE = r"[ \t\r\n]{1,32}"


def _strict(schema: Any) -> Any:
    """Return `schema` with `additionalProperties` false by default on each object that lists properties."""
    if isinstance(schema, list):
        return list(map(_strict, schema))
    if not isinstance(schema, dict):
        return schema
    is_open = schema.get("type") == "object" and "properties" in schema
    return ({"additionalProperties": False} if is_open else {}) | {k: _strict(v) for k, v in schema.items()}


class StructuredOutputs(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    json: str | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        if sum(getattr(self, kind) not in (None, False) for kind in _KINDS) != 1:
            raise ValueError(f"give exactly one of {', '.join(_KINDS)}")

    def to_grammar(self) -> str:
        """Return the grammar in llguidance's format. Most errors only show when it is compiled."""
        try:
            if self.regex is not None:
                return llguidance.grammar_from("regex", self.regex)
            if self.choice is not None:
                return llguidance.grammar_from("choice", msgspec.json.encode(self.choice).decode())
            if self.grammar is not None:
                return llguidance.grammar_from("grammar", self.grammar)
            return self._json_grammar()
        except Exception as error:  # its reader of EBNF raises all kinds
            raise InvalidRequest(f"`structured_outputs` is not valid: {error!s:.500}") from error

    def _json_grammar(self) -> str:
        schema = {"type": "object"} if self.json is None else self.json
        schema = msgspec.json.decode(schema, type=dict) if isinstance(schema, str) else schema
        options: Any = {"whitespace_pattern": self.whitespace_pattern or _WHITESPACE}
        if self.disable_any_whitespace:
            options = {"whitespace_flexible": False}
        schema = _strict(schema) if self.disable_additional_properties else schema
        return llguidance.LLMatcher.grammar_from_json_schema(schema, defaults=options)
