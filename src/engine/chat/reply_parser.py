"""Takes a streamed reply apart into reasoning, text and tool calls, with transformers' response parser.

That parser only finds the regions here. Each call is then parsed alone, so that one which was cut off or is
malformed comes back as text, and harms nothing else.
"""

import contextlib
import json
import re
import uuid
from collections import deque
from typing import Any, NamedTuple

import msgspec

from despina.engine.chat.tools import GEMMA_KEY, Function
from despina.engine.schemas.argument_types import Allowance, ArgumentTypes, Kinds, kind_of
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import InvalidRequest

_REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")
_CALLS = "tool_calls"
_MARK = "\ufdd0"  # a noncharacter, which keeps a control token that the model spelt out from being one
_HIDDEN = "\ufdd1"  # stands for a special token while stop strings are looked for
_BARE_KEY = re.compile(f"(?<=[{{,]){GEMMA_KEY}(?=:)")
_BARE_NONE = re.compile(r"(?<=[:\[,])None(?=[,\]}])")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
# Of CPU time, for a request: to read its tools, and then to match keys to patterns on the output thread.
_READING_SECONDS = 1.0
_MATCHING_SECONDS = 0.1


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # a JSON object

    def as_openai(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": self.name, "arguments": self.arguments},
        }


class ReplyParts(NamedTuple):
    text: str
    reasoning: str
    tool_calls: list[ToolCall]


def _pattern(field: dict[str, Any], side: str) -> str | None:
    if (texts := field.get(side)) is None:
        return field.get(f"{side}_pattern")
    return "|".join(
        map(re.escape, [texts] if isinstance(texts, str) else sorted(texts, key=len, reverse=True))
    )


class ReplyTemplate:
    """A `response_template`'s `fields`, compiled for finding regions and for parsing one call."""

    def __init__(self, fields: dict[str, dict[str, Any]], quote: str = "") -> None:
        """With a `quote`, a call's JSON has that around its strings, and bare keys."""
        from transformers.utils.chat_parsing.response_templates import load_response_template

        def load(fields: dict[str, dict[str, Any]]) -> Any:
            return load_response_template({"start_anchor": _MARK, "fields": fields})

        regions: dict[str, dict[str, Any]] = {}
        for name, field in fields.items():
            start = _pattern(field, "open")
            end = _pattern(field, "close")
            if name == _CALLS:  # the region keeps its delimiters
                start = f"(?P<start>{start or ''})"
                end = end and f"(?<={end})"
            patterns = {"open_pattern": start, "close_pattern": end}
            regions[name] = {key: one for key, one in patterns.items() if one} | {
                "content_args": {"strip": False},
                "transform": ["{start}", "{content}"] if name == _CALLS else "",
            }
        self.regions = load(regions)
        if call := fields.get(_CALLS):
            # A value between tags is text, and gets its type from the schema.
            self.has_typed_values = call.get("content") not in ("xml-inline", "kv-lines")
            self.end = self.regions.fields[_CALLS].close_re
            self.quote = quote
            self.call = load({_CALLS: call | {"repeats": True}})


def _read_argument_types(functions: dict[str, Function]) -> dict[str, ArgumentTypes]:
    allowance = Allowance(_READING_SECONDS)
    types = {}
    for name, function in functions.items():
        refusal = f"the `parameters` of the tool {name} are not valid"
        try:
            types[name] = ArgumentTypes(function.schema, allowance)
        except RecursionError as error:
            raise InvalidRequest(f"{refusal}: they are nested too deeply") from error
        except TimeoutError as error:
            raise InvalidRequest(
                f"`tools` are too complex: finding their arguments' types took over {_READING_SECONDS:g} s"
            ) from error
        except ValueError as error:
            raise InvalidRequest(f"{refusal}: {error}") from error
    allowance.renew(_MATCHING_SECONDS)
    return types


class ReplyPlan:
    """How to read the replies to one prompt. Making it reads the tools' schemas, so that no reply has to."""

    def __init__(self, template: ReplyTemplate, prefix: str, functions: dict[str, Function]) -> None:
        self.template = template
        self.prefix = prefix  # the part of the reply that is in the prompt
        self.functions = functions
        needs_types = functions and not template.has_typed_values
        self.argument_types = _read_argument_types(functions) if needs_types else {}


class _Trimmer:
    """Holds white space back until text follows it, since that around a thought or a call is layout."""

    def __init__(self, keeps_start: bool) -> None:
        self.keeps_start = keeps_start
        self.has_begun = False
        self.held = ""

    def add(self, text: str) -> str:
        visible = text.rstrip()
        if not visible:
            self.held += text
            return ""
        released = self.held + visible
        self.held = text[len(visible) :]
        if not self.has_begun:
            self.has_begun = True
            return released if self.keeps_start else released.lstrip()
        return released


def _typed(text: Any, allowed: Kinds) -> Any:
    """Read `text` as JSON if that gives an `allowed` type. Where a string is allowed too, it may be one."""
    with contextlib.suppress(msgspec.DecodeError, TypeError):
        value = msgspec.json.decode(_PYTHON_WORDS.get(text, text))
        if kind_of(value) in allowed - {"string"}:
            return value
    if isinstance(text, str) and "string" not in allowed:
        raise ValueError("the value does not fit its schema")
    return text


class ReplyParser:
    def __init__(self, plan: ReplyPlan, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._plan = plan
        self._tokenizer = tokenizer
        self._skips_special_tokens = skip_special_tokens
        self._parser = ResponseParser(plan.template.regions, prefix="")
        self._parser.feed(plan.prefix)
        self._text = _Trimmer(keeps_start=True)
        self._reasoning = _Trimmer(keeps_start=False)
        self._tail = ""  # of the text since the last control token
        self._hidden = deque[str]()
        self.has_calls = False

    def guard(self, token_id: int, text: str) -> str:
        """Return the `text` of `token_id`, marked wherever it completes the spelling of a control token."""
        if token_id in self._tokenizer.control_ids:
            self._tail = ""
            if not (self._skips_special_tokens and token_id in self._tokenizer.special_ids):
                return text
            self._hidden.append(text)
            return _HIDDEN
        self._hidden += _HIDDEN * text.count(_HIDDEN)
        start = len(self._tail)
        both = self._tail + text
        self._tail = both[-self._tokenizer.longest_control :]
        for match in reversed(list(self._tokenizer.control_pattern.finditer(both))):
            if (at := match.end() - 1 - start) >= 0:
                text = text[:at] + _MARK + text[at:]
        return text

    def feed(self, new_text: str, is_last: bool) -> ReplyParts:
        """Add `new_text`, which has been through `guard`. Return what is now certain."""
        text = ""
        reasoning = ""
        calls = []
        new_text = re.sub(_HIDDEN, lambda _: self._hidden.popleft(), new_text)
        for event in self._parser.feed(new_text) + (self._parser.finalize()[1] if is_last else []):
            field = event["field"]
            kind = event["type"]
            if field == _CALLS and kind == "region_close":
                calls += (parsed := self._parse_calls(*event["value"]))
                text += "" if parsed else self._text.add(self._visible("".join(event["value"])))
                self.has_calls |= bool(parsed)
                self._text.keeps_start &= not parsed
            elif field in _REASONING_FIELDS:
                reasoning += self._reasoning.add(self._visible(event.get("text", "")))
                self._text.keeps_start = False
            elif field != _CALLS and kind == "region_chunk":
                text += self._text.add(self._visible(event["text"]))
        if is_last and not self.has_calls and (self._text.has_begun or self._text.keeps_start):
            text += self._text.held
        return ReplyParts(text, reasoning, calls)

    def _visible(self, text: str) -> str:
        return (
            self._tokenizer.special_pattern.sub("", text) if self._skips_special_tokens else text
        ).replace(_MARK, "")

    def _parse_calls(self, start: str, body: str) -> list[ToolCall]:
        """Return the calls in a region, or none if it is not whole."""
        from transformers.utils.chat_parsing import parse_response

        template = self._plan.template
        if not (template.has_typed_values or not template.end or template.end.match(body, len(body))):
            return []  # half a list of tags would parse
        if template.quote:  # transformers would take only words as keys, and no control characters
            parts = body.split(template.quote)
            parts[::2] = (_BARE_NONE.sub("null", part) for part in parts[::2])
            parts[::2] = (_BARE_KEY.sub(lambda key: json.dumps(key[0]), part) for part in parts[::2])
            parts[1::2] = (json.dumps(part, ensure_ascii=False) for part in parts[1::2])
            body = "".join(parts)
        try:
            (found,) = parse_response(start + body, template.call, prefix="")[_CALLS]
            return [self._call(**one["function"]) for one in (found if isinstance(found, list) else [found])]
        except TimeoutError as error:  # the call may be valid, so it must not pass for text
            raise InvalidRequest(
                "`tools` are too complex: matching the calls' keys to `patternProperties` took over "
                f"{_MATCHING_SECONDS:g} s"
            ) from error
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            return []

    def _call(self, name: str, arguments: dict[str, Any], **_: Any) -> ToolCall:
        if name not in self._plan.functions:
            raise LookupError(name)
        values = dict(arguments.items())
        if types := self._plan.argument_types.get(name):
            values = {key: _typed(text, types.kinds_of(key)) for key, text in values.items()}
        # Both raise for what JSON cannot hold: a number past a float's range, or half a surrogate pair.
        text = json.dumps(values, ensure_ascii=False, allow_nan=False).encode().decode()
        return ToolCall(f"call_{uuid.uuid4().hex[:24]}", name, text.replace(_MARK, ""))
