"""Compiles a description of a model's replies, in the form of transformers' `response_template`."""

import re
from functools import cache
from typing import Any

from despina.engine.chat.formats import CALL_FORMATS, THOUGHT_FORMATS

CALLS_FIELD = "tool_calls"
# A noncharacter. Put inside the text of a control token that the model spelt out, it keeps that plain text.
MARK = "\ufdd0"

_Field = dict[str, Any]


class ReplyTemplate:
    """A `response_template`'s `fields`, compiled once for finding regions and once for parsing one call."""

    def __init__(self, fields: dict[str, _Field], quote: str = "") -> None:
        """With a `quote`, a call's JSON has that around its strings, and bare keys."""
        regions = {name: _as_region(name, field) for name, field in fields.items()}
        self.regions = _load(regions)
        call = fields.get(CALLS_FIELD)
        if call:
            # A value between tags is text, and gets its type from the schema.
            self.has_typed_values = call.get("content") not in ("xml-inline", "kv-lines")
            self.end = self.regions.fields[CALLS_FIELD].close_re
            self.quote = quote
            self.call = _load({CALLS_FIELD: call | {"repeats": True}})


@cache
def template_for(thought_format: str | None, call_format: str | None) -> ReplyTemplate:
    """Return the template for a pair of our formats."""
    fields: dict[str, _Field] = {"content": {}}
    if thought_format:
        fields.update(THOUGHT_FORMATS[thought_format].fields)
    if not call_format:
        return ReplyTemplate(fields)
    form = CALL_FORMATS[call_format]
    fields[CALLS_FIELD] = form.field
    quote = form.value_close if form.arguments == "gemma" else ""
    return ReplyTemplate(fields, quote)


def _load(fields: dict[str, _Field]) -> Any:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    return load_response_template({"start_anchor": MARK, "fields": fields})


def _as_region(name: str, field: _Field) -> _Field:
    """Return a field with the same delimiters as `field`, whose content is left unparsed."""
    start = _delimiter_pattern(field, "open")
    end = _delimiter_pattern(field, "close")
    region: _Field = {"content_args": {"strip": False}, "transform": ""}
    if name == CALLS_FIELD:
        # A call is parsed later, or returned as text, so its region keeps both delimiters.
        region["transform"] = ["{start}", "{content}"]
        start = f"(?P<start>{start or ''})"
        if end:
            end = f"(?<={end})"
    if start:
        region["open_pattern"] = start
    if end:
        region["close_pattern"] = end
    return region


def _delimiter_pattern(field: _Field, side: str) -> str | None:
    """Return a regex for a field's delimiter, which it may give as a text, a list of texts or a regex."""
    texts = field.get(side)
    if texts is None:
        return field.get(f"{side}_pattern")
    if isinstance(texts, str):
        return re.escape(texts)
    longest_first = sorted(texts, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first))
