"""The formats of reasoning and of tool calls, which formats.toml lists.

A `field` is one of a `response_template`, for transformers' parser. A rule is in llguidance's Lark, where a
quoted string may hold special tokens, and NAME, QUOTED_NAME, KEY and ARGUMENTS are filled in for each tool.
"""

import tomllib
from importlib.resources import files
from typing import Any, Literal

import msgspec

# Where a prompt leaves the reply: free to think, inside its thought, or past that.
Stage = Literal["start", "thought", "answer"]


class ThoughtFormat(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a model writes its reasoning."""

    sign: str  # a text by which a chat template of this format is recognised
    open: str
    close: str
    fields: dict[str, dict[str, Any]]
    after: str = ""  # follows `close`
    answer_open: str = ""  # starts the text of the reply


class CallFormat(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a model writes its tool calls."""

    sign: str  # how a chat template of this format writes a call of `probe`, without white space
    field: dict[str, Any]
    call: str  # a rule, as are the next five
    begin: str = ""  # before the first call
    separator: str = ""  # between two calls; without one, a reply has a single call
    end: str = ""
    text: str = ""  # a reply without calls, if there is no `trigger`
    value_open: str = ""
    value_close: str = ""  # the text that ends a value, or that quotes Gemma's strings
    trigger: str = ""  # the text that starts the calls. Without one, they cannot follow other text
    arguments: Literal["json", "tags", "gemma"] = "json"
    has_short_ids: bool = False  # the template takes only ids of nine letters or digits


_TEXT = files(__package__).joinpath("formats.toml").read_text()
_TABLE = tomllib.loads(_TEXT)
THOUGHT_FORMATS = msgspec.convert(_TABLE["thoughts"], dict[str, ThoughtFormat])
CALL_FORMATS = msgspec.convert(_TABLE["calls"], dict[str, CallFormat])
PLAIN_CALLS = "hermes"  # what a model without a known format is told to write
# A text with every marker of these formats, and those around a result, which only chat templates write.
MARKERS_TEXT = f"{_TEXT} <tool_response> </tool_response>"
