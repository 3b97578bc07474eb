"""The formats of reasoning and of tool calls, which formats.toml lists.

A rule is in llguidance's Lark, where a quoted string may hold special tokens. NAME, QUOTED_NAME, KEY and
ARGUMENTS are filled in for each tool, and so is {name} inside a string. A pattern is a regex for reading a
reply, in which NAME stands for any tool's name.
"""

import re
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
    is_first: bool = False  # `open` counts only at a reply's start
    prompt_ends: tuple[str, ...] = ()  # other than `open`, with which a prompt leaves the thought open
    after: str = ""  # follows `close`
    answer_open: str = ""  # starts the text of the reply
    answer_close: str = ""  # may end it
    answer_pattern: str = ""  # if there is one, text counts only from its match up to `close`
    layout: tuple[str, ...] = ()  # otherwise, the markers that are left out of the text
    wrapper: tuple[str, str] | None = None  # plain texts that may stand around the answer after a thought


class WrittenCalls(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The text of a turn's calls, for a chat template that cannot write them."""

    begin: str
    call: str  # with {name} and {arguments}
    separator: str
    end: str


class CallFormat(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a model writes its tool calls."""

    # Recognising it.
    sign: str = ""  # how a chat template of this format writes a call of `probe`, without white space
    source_signs: tuple[str, ...] = ()  # all of these are in the source of a template that writes no call

    # Its grammar.
    trigger: str = ""  # the text that starts the calls. Without one, they cannot follow other text
    short_trigger: str = ""  # a text that may stand for both `trigger` and `begin`
    begin: str = ""  # before the first call. It is a rule, as are the next six
    call: str = ""
    separator: str = ""  # between two calls; without one, a reply has a single call
    end: str = ""
    text: str = ""  # a reply without calls, if there is no `trigger`
    value_open: str = ""
    other_open: str = ""  # in place of `value_open`, if the tag says that the value is no string
    value_close: str = ""  # the text that ends a value, or that quotes Gemma's strings
    arguments: Literal["json", "tags", "python", "gemma"] = "json"

    # Reading it.
    start: str = ""  # the pattern for what comes before the first `head`
    head: str = ""  # the pattern for a call up to its arguments
    key: str = ""  # the pattern for a value's opening tag; with `other_open`, `string` is a group of it
    excludes_text: bool = False  # a reply is either text or calls
    wrapper: tuple[str, str] | None = None  # texts that may stand around a string

    # Earlier turns.
    has_short_ids: bool = False  # the template takes only ids of nine letters or digits
    numbered_id: str = ""  # the form that the model expects of an id, with {name} and {number}
    written: WrittenCalls | None = None

    @property
    def has_own_lines(self) -> bool:
        """Whether a value is not on the lines of its tags."""
        return self.value_open.endswith('\\n"')


def _with_inherited_keys(tables: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Give each table that is `like` an earlier one the keys that it lacks."""
    complete: dict[str, dict[str, Any]] = {}
    for name, table in tables.items():
        inherited = complete[table.pop("like")] if "like" in table else {}
        complete[name] = inherited | {"source_signs": ()} | table
    return complete


_TEXT = files(__package__).joinpath("formats.toml").read_text(encoding="utf-8")
_TABLE = tomllib.loads(_TEXT)
THOUGHT_FORMATS = msgspec.convert(_TABLE["thoughts"], dict[str, ThoughtFormat])
CALL_FORMATS = msgspec.convert(_with_inherited_keys(_TABLE["calls"]), dict[str, CallFormat])
PLAIN_CALLS = "hermes"  # what a model without a known format is told to write
# A text with every marker of these formats, and those around a result, which only chat templates write.
MARKERS_TEXT = f"{_TEXT} <tool_response> </tool_response>"


def call_format_of(name: str, own_trigger: str) -> CallFormat:
    """Return the format `name`. Its calls also start at `own_trigger`, the marker of an unknown format."""
    form = CALL_FORMATS[name]
    if own_trigger in ("", form.trigger):
        return form
    start = rf"(?:{form.start}|{re.escape(own_trigger)}\s*)"
    return msgspec.structs.replace(form, short_trigger=own_trigger, start=start)
