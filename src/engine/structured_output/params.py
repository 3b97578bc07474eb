"""What a grammar is made from: the `structured_outputs` sampling parameter, or the shape of a chat reply."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from despina.engine.chat.formats import Stage
from despina.engine.chat.tools import Function

_KINDS = ("json", "json_object", "regex", "choice", "grammar")


class StructuredOutputs(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    json: str | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    strict: bool = False

    def __post_init__(self) -> None:
        if sum(getattr(self, kind) not in (None, False) for kind in _KINDS) != 1:
            raise ValueError(f"give exactly one of {', '.join(_KINDS)}")


class ReplyGrammar(msgspec.Struct, frozen=True, array_like=True):
    """A chat reply that may think or call tools. Its JSON is a list, which tells it from the other's."""

    thought_format: str | None
    stage: Stage
    answer: StructuredOutputs | None
    call_format: str | None = None  # without `functions`, its calls are banned
    functions: dict[int, Function] = {}  # by their index in `tools`
    is_required: bool = False
    is_parallel: bool = True
