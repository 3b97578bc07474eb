"""Says which regions a model's replies have: from our formats, or from a checkpoint's `response_template`."""

import re
from functools import cache
from typing import Any, Literal, NamedTuple

from despina.engine.chat.formats import THOUGHT_FORMATS, CallFormat, ThoughtFormat, call_format_of
from despina.engine.chat.scanner import Pattern, compiled

CALLS_FIELD = "tool_calls"
# A noncharacter. Put inside the text of a control token that the model spelt out, it keeps that plain text.
MARK = "\ufdd0"

REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")
_NAME = r'(?P<name>[^\s",<>()\[\]{}]{1,256})'
_NEVER = "(?!)"

_Field = dict[str, Any]
Part = Literal["text", "reasoning", "calls", "markup"]


class Region(NamedTuple):
    """A stretch of a reply between two markers. One of markup is only its opening marker."""

    part: Part
    open: Pattern
    close: Pattern = compiled(_NEVER)
    partner: Pattern = None  # markup that counts only after this markup


class ReplyTemplate(NamedTuple):
    """How to take a model's replies apart."""

    regions: list[Region]
    outside: Part  # what lies between the regions
    form: CallFormat | None = None  # of the calls, if it is one of ours. Their region then runs to the end
    head: Pattern = None  # starts each further call in `form`
    own_calls: Any = None  # otherwise, transformers' template that parses a whole region of calls
    has_typed_values: bool = True  # if not, a value is bare text, and gets its type from the schema


@cache
def template_for(thought_format: str | None, call_format: str | None, own_trigger: str = "") -> ReplyTemplate:
    """Return the template for a pair of our formats. `call_format_of` explains `own_trigger`."""
    thought = THOUGHT_FORMATS.get(thought_format or "")
    regions = _thought_regions(thought) if thought else []
    outside: Part = "markup" if thought and thought.answer_pattern else "text"
    if not call_format:
        return ReplyTemplate(regions, outside)
    form = call_format_of(call_format, own_trigger)
    head = form.head.replace("NAME", _NAME)
    regions.append(Region("calls", compiled(form.start + head)))
    has_typed_values = form.arguments != "tags" or bool(form.other_open)
    return ReplyTemplate(regions, outside, form, compiled(head), has_typed_values=has_typed_values)


def _thought_regions(thought: ThoughtFormat) -> list[Region]:
    close = compiled(re.escape(thought.close))
    lead = r"\A\s*" if thought.is_first else ""
    regions = [Region("reasoning", compiled(lead + re.escape(thought.open)), close)]
    if thought.answer_pattern:
        regions.append(Region("text", compiled(thought.answer_pattern), close))
    for marker in thought.layout:
        regions.append(Region("markup", compiled(re.escape(marker))))
    if thought.wrapper:
        opening, closing = map(re.escape, thought.wrapper)
        after_thought = compiled(rf"(?<={close.pattern}\s*){opening}")
        regions.append(Region("markup", after_thought, partner=compiled(rf"{closing}\s*\Z")))
    return regions


def template_from(fields: dict[str, _Field]) -> ReplyTemplate:
    """Return the template for the `fields` of a checkpoint's `response_template`."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    regions = []
    outside: Part = "markup"
    for name, field in fields.items():
        part = _part_of(name)
        start = _delimiter_pattern(field, "open")
        end = compiled(_delimiter_pattern(field, "close") or _NEVER)
        if start:
            regions.append(Region(part, compiled(start), end))
        else:
            outside = part
            regions.append(Region("markup", end))
    call = fields.get(CALLS_FIELD)
    if not call:
        return ReplyTemplate(regions, outside)
    if outside == "calls":
        raise ValueError(f"its `{CALLS_FIELD}` has no opening marker")
    own_calls = load_response_template(
        {"start_anchor": MARK, "fields": {CALLS_FIELD: call | {"repeats": True}}}
    )
    has_typed_values = call.get("content") not in ("xml-inline", "kv-lines")
    return ReplyTemplate(regions, outside, own_calls=own_calls, has_typed_values=has_typed_values)


def _part_of(field_name: str) -> Part:
    if field_name == CALLS_FIELD:
        return "calls"
    return "reasoning" if field_name in REASONING_FIELDS else "text"


def _delimiter_pattern(field: _Field, side: str) -> str | None:
    """Return a regex for a field's delimiter, which it may give as a text, a list of texts or a regex."""
    texts = field.get(side)
    if texts is None:
        return field.get(f"{side}_pattern")
    if isinstance(texts, str):
        return re.escape(texts)
    longest_first = sorted(texts, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first))
