"""Anthropic's `context_management`. Old thoughts can be cleared, and any other edit is refused."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from despina.gateway.errors import ApiError
from despina.gateway.fields import Fields, decode

_FIELD = "context_management"
_CLEAR_THINKING = "clear_thinking_20251015"


class _Edit(msgspec.Struct, gc=False):
    type: str
    keep: msgspec.Raw = msgspec.Raw(b'{"type": "thinking_turns"}')


class _Edits(msgspec.Struct):
    edits: Annotated[list[_Edit], Meta(max_length=16)] = []


class _Keep(msgspec.Struct):
    type: Literal["all", "thinking_turns"]
    value: Annotated[int, Meta(ge=1)] = 1


def _clear_thoughts(messages: list[dict[str, Any]], num_kept: int) -> None:
    """Keep the thoughts of the last `num_kept` turns that have any. A turn goes on after a tool's result."""
    turns: list[list[dict[str, Any]]] = [[]]
    last_role = ""
    for message in messages:
        if message["role"] == "user" and last_role != "tool":
            turns.append([])
        if message.get("reasoning"):
            turns[-1].append(message)
        last_role = message["role"]
    thoughtful_turns = [turn for turn in turns if turn]
    for turn in thoughtful_turns[:-num_kept]:
        for message in turn:
            del message["reasoning"]


def edit_context(fields: Fields, messages: list[dict[str, Any]]) -> None:
    """Take the field, and make its edits in the chat `messages`."""
    for index, edit in enumerate(fields.take(_FIELD, _Edits, _Edits()).edits):
        place = f"{_FIELD}.edits[{index}]"
        if edit.type != _CLEAR_THINKING:
            message = f"`{place}`: the type `{edit.type:.50}` is not supported; shorten `messages` yourself"
            raise ApiError(400, message, _FIELD, "unsupported_parameter")
        keep = decode(edit.keep, Literal["all"] | _Keep, _FIELD, f"{place}.keep")
        if isinstance(keep, _Keep) and keep.type == "thinking_turns":
            _clear_thoughts(messages, keep.value)
