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

from despina.engine.chat.reply_template import CALLS_FIELD, MARK, ReplyTemplate
from despina.engine.chat.tool_call import ToolCall, ToolCallDelta
from despina.engine.chat.tools import GEMMA_KEY, Function
from despina.engine.schemas.argument_types import Allowance, ArgumentTypes, Kinds
from despina.engine.schemas.variant import kind_of
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import InvalidRequest

_REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")
_HIDDEN = "\ufdd1"  # a noncharacter, which stands for a special token while stop strings are looked for
_BARE_KEY = re.compile(f"(?<=[{{,]){GEMMA_KEY}(?=:)")
_BARE_NONE = re.compile(r"(?<=[:\[,])None(?=[,\]}])")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
# A request's CPU time for reading its tools, and then for matching keys to patterns on the output thread.
_READING_SECONDS = 1.0
_MATCHING_SECONDS = 0.1


class ReplyParts(NamedTuple):
    """What a piece of a reply adds to each of its parts."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    tool_call_deltas: list[ToolCallDelta]


class ReplyPlan:
    """How to read the replies to one prompt. Making it reads the tools' schemas, so that no reply has to."""

    def __init__(self, template: ReplyTemplate, prefix: str, functions: dict[str, Function]) -> None:
        self.template = template
        self.prefix = prefix  # the part of the reply that is in the prompt
        self.functions = functions
        self.argument_types: dict[str, ArgumentTypes] = {}
        if functions and not template.has_typed_values:
            self.argument_types = _read_argument_types(functions)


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


class _Trimmer:
    """Holds white space back until text follows it. The white space around a thought or a call is layout."""

    def __init__(self, keeps_start: bool) -> None:
        self.keeps_start = keeps_start  # the white space before the first visible text
        self.has_begun = False
        self.held = ""

    def add(self, text: str) -> str:
        """Append `text`, and return what can be emitted."""
        visible = text.rstrip()
        if not visible:
            self.held += text
            return ""
        released = self.held + visible
        self.held = text[len(visible) :]
        if not self.has_begun and not self.keeps_start:
            released = released.lstrip()
        self.has_begun = True
        return released


class ReplyParser:
    """Reads one reply. Each token's text goes through `guard`, then the stop strings, and then to `feed`."""

    def __init__(self, plan: ReplyPlan, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._plan = plan
        self._tokenizer = tokenizer
        self._skips_special_tokens = skip_special_tokens
        self._parser = ResponseParser(plan.template.regions, prefix="")
        self._parser.feed(plan.prefix)
        self._text = _Trimmer(keeps_start=True)
        self._reasoning = _Trimmer(keeps_start=False)
        self._tail = ""  # the end of the text since the last control token
        self._hidden = deque[str]()  # what each _HIDDEN that has not yet been fed stands for
        self.has_calls = False
        self._num_calls = 0

    def guard(self, token_id: int, text: str) -> str:
        """Return the `text` of `token_id`, marked wherever it completes the spelling of a control token.

        Only the real token may open or close a region. A special token that the output leaves out is hidden,
        so that no stop string matches it.
        """
        tokenizer = self._tokenizer
        if token_id in tokenizer.control_ids:
            self._tail = ""
            if self._skips_special_tokens and token_id in tokenizer.special_ids:
                self._hidden.append(text)
                return _HIDDEN
            return text

        # If the model writes the stand-in itself, that stands for itself.
        self._hidden += _HIDDEN * text.count(_HIDDEN)
        tail_length = len(self._tail)
        recent = self._tail + text
        self._tail = recent[-tokenizer.longest_control :]
        spellings = list(tokenizer.control_pattern.finditer(recent))
        for spelling in reversed(spellings):
            last_character = spelling.end() - 1 - tail_length  # as an index into `text`
            if last_character >= 0:
                text = text[:last_character] + MARK + text[last_character:]
        return text

    def feed(self, new_text: str, is_last: bool) -> ReplyParts:
        """Add `new_text`, which has been through `guard`. Return what is now certain."""
        new_text = re.sub(_HIDDEN, lambda _: self._hidden.popleft(), new_text)
        events = self._parser.feed(new_text)
        if is_last:
            _, last_events = self._parser.finalize()
            events = events + last_events

        text = ""
        reasoning = ""
        calls = []
        for event in events:
            field = event["field"]
            kind = event["type"]
            if field == CALLS_FIELD and kind == "region_close":
                start, body = event["value"]
                new_calls = self._parse_calls(start, body)
                if new_calls:
                    calls += new_calls
                    self.has_calls = True
                    self._text.keeps_start = False
                else:
                    text += self._text.add(self._visible(start + body))
            elif field in _REASONING_FIELDS:
                thought = self._visible(event.get("text", ""))
                reasoning += self._reasoning.add(thought)
                self._text.keeps_start = False
            elif field != CALLS_FIELD and kind == "region_chunk":
                text += self._text.add(self._visible(event["text"]))

        # The white space at the end is a part of the text, unless it only follows a thought or a call.
        if is_last and not self.has_calls and (self._text.has_begun or self._text.keeps_start):
            text += self._text.held
        deltas = []
        for call in calls:
            deltas.append(ToolCallDelta(self._num_calls, call.arguments, call.id, call.name))
            self._num_calls += 1
        return ReplyParts(text, reasoning, calls, deltas)

    def _visible(self, text: str) -> str:
        if self._skips_special_tokens:
            text = self._tokenizer.special_pattern.sub("", text)
        return text.replace(MARK, "")

    def _parse_calls(self, start: str, body: str) -> list[ToolCall]:
        """Return the calls in a region, or none if it is cut off or malformed."""
        from transformers.utils.chat_parsing import parse_response

        template = self._plan.template
        if not template.has_typed_values and template.end:
            # Half a list of tags would parse, so check that the region is closed.
            is_closed = template.end.match(body, len(body))
            if not is_closed:
                return []
        if template.quote:
            body = _as_json(body, template.quote)
        try:
            (found,) = parse_response(start + body, template.call, prefix="")[CALLS_FIELD]
            if not isinstance(found, list):
                found = [found]
            return [self._call(**call["function"]) for call in found]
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
        values = dict(arguments.items())  # `dict` alone would also take a list of pairs
        types = self._plan.argument_types.get(name)
        if types:
            for key, value in values.items():
                values[key] = _typed(value, types.kinds_of(key))
        # A call that JSON cannot hold is malformed, so the next two lines are meant to raise for it.
        text = json.dumps(values, ensure_ascii=False, allow_nan=False)  # a number past a float's range
        text.encode()  # half a surrogate pair
        call_id = f"call_{uuid.uuid4().hex[:24]}"
        return ToolCall(call_id, name, text.replace(MARK, ""))


def _as_json(body: str, quote: str) -> str:
    """Rewrite Gemma's arguments, which have bare keys and `quote` around their strings, as JSON.

    transformers' own reader would take only words as keys, and no control characters in strings.
    """
    pieces = []
    for index, piece in enumerate(body.split(quote)):
        is_string = index % 2 == 1
        if is_string:
            pieces.append(json.dumps(piece, ensure_ascii=False))
        else:
            with_nulls = _BARE_NONE.sub("null", piece)
            pieces.append(_BARE_KEY.sub(lambda key: json.dumps(key[0]), with_nulls))
    return "".join(pieces)


def _typed(text: Any, allowed: Kinds) -> Any:
    """Read an argument's `text` as JSON if that gives an `allowed` type, and otherwise as a string."""
    with contextlib.suppress(msgspec.DecodeError, TypeError):
        value = msgspec.json.decode(_PYTHON_WORDS.get(text, text))
        if kind_of(value) in allowed - {"string"}:
            return value
    if isinstance(text, str) and "string" not in allowed:
        raise ValueError("the value does not fit its schema")
    return text
