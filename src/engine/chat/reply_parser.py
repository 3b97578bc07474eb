"""Takes a streamed reply apart into reasoning, text and tool calls."""

import contextlib
import json
import re
from collections import deque
from typing import Any, NamedTuple

from despina.engine.chat.argument_reader import ArgumentReader, typed_value
from despina.engine.chat.call_stream import CallStream
from despina.engine.chat.reply_template import CALLS_FIELD, MARK, Part, Region, ReplyTemplate
from despina.engine.chat.scanner import Match, Reading, Scanner, TextEnded, compiled, discard
from despina.engine.chat.tool_call import ToolCall, ToolCallDelta
from despina.engine.chat.tools import Function
from despina.engine.schemas.argument_types import Allowance, ArgumentTypes
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import InvalidRequest

_HIDDEN = "\ufdd1"  # a noncharacter, which stands for a special token while stop strings are looked for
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

    def __init__(
        self, template: ReplyTemplate, prefix: str, functions: dict[str, Function], has_answer: bool = False
    ) -> None:
        """`has_answer` says that a reply without calls is a structured answer."""
        self.template = template
        self.prefix = prefix  # the part of the reply that is in the prompt
        self.functions = functions
        # The grammar allows nothing after a text, so what looks like a marker there is a part of it.
        excludes_text = bool(template.form and template.form.excludes_text)
        self.ends_with_text = has_answer or excludes_text
        # Such a format's calls have no marker, so their start may as well be that of the answer.
        self.answer_may_look_like_call = has_answer and excludes_text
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
        self._plan = plan
        self._tokenizer = tokenizer
        self._skips_special_tokens = skip_special_tokens
        self._tail = ""  # the end of the text since the last control token
        self._hidden = deque[str]()  # what each _HIDDEN that has not yet been fed stands for

        self._text = _Trimmer(keeps_start=True)
        self._reasoning = _Trimmer(keeps_start=False)
        self._calls = CallStream()
        self._part = plan.template.outside  # that is being read
        self._pieces: list[tuple[Part, str]] = []  # of text and reasoning, since the last `feed`
        self._is_rest_text = False
        self._scanner = Scanner()
        self._reading = self._read_reply()
        self._scanner.add(plan.prefix)
        next(self._reading)
        self._pieces.clear()

    @property
    def ends_with_calls(self) -> bool:
        """Whether the reply has calls, and none of them is cut off."""
        return self._calls.are_whole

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
        spellings = list(tokenizer.guarded_pattern.finditer(recent))
        for spelling in reversed(spellings):
            last_character = spelling.end() - 1 - tail_length  # as an index into `text`
            if last_character >= 0:
                text = text[:last_character] + MARK + text[last_character:]
        return text

    def feed(self, new_text: str, is_last: bool, is_cut_off: bool = False) -> ReplyParts:
        """Add `new_text`, which has been through `guard`. Return what is now certain."""
        self._scanner.add(re.sub(_HIDDEN, lambda _: self._hidden.popleft(), new_text))
        self._scanner.has_ended = is_last
        self._scanner.is_cut_off = is_cut_off
        try:
            next(self._reading)
        except TextEnded:
            self._end()
        except TimeoutError as error:
            raise InvalidRequest(
                "`tools` are too complex: matching the calls' keys to `patternProperties` took over "
                f"{_MATCHING_SECONDS:g} s"
            ) from error

        text = ""
        reasoning = ""
        for part, piece in self._pieces:
            if part == "text":
                text += self._text.add(self._visible(piece))
            elif part == "reasoning":
                reasoning += self._reasoning.add(self._visible(piece))
                self._text.keeps_start = False
            elif part == "calls":
                self._text.keeps_start = False
        self._pieces.clear()

        # The white space at the end is a part of the text, unless it only follows a thought or a call.
        if is_last and not self._calls.count and (self._text.has_begun or self._text.keeps_start):
            text += self._text.held
        return ReplyParts(text, reasoning, *self._calls.take())

    def _visible(self, text: str) -> str:
        if self._skips_special_tokens:
            text = self._tokenizer.special_pattern.sub("", text)
        return text.replace(MARK, "")

    def _write(self, text: str) -> None:
        self._pieces.append((self._part, text))
        if self._plan.ends_with_text and self._part == "text" and text.strip():
            self._is_rest_text = True

    def _end(self) -> None:
        """End the reply. If it is cut off, the unread text is the beginning of what may be a marker."""
        self._calls.cut_off()
        rest = self._scanner.unread
        # One character, such as "<", is more likely text, unless a call could begin with it.
        longest_text = 0 if self._part == "text" and self._plan.functions else 1
        may_be_answer = self._part == "text" and self._plan.answer_may_look_like_call
        if self._is_rest_text or may_be_answer or len(rest.strip()) <= longest_text:
            self._write(rest)

    def _read_reply(self) -> Reading[None]:
        template = self._plan.template
        regions = {region.open: region for region in template.regions}
        while True:
            self._part = template.outside
            opening = yield from self._scanner.find(list(regions), self._write)
            region = regions[opening.re]
            if self._is_rest_text:
                self._write(opening[0])
                yield from self._scanner.find([], self._write)
            elif region.part == "calls" and template.form:
                yield from self._read_calls(opening)
            elif region.part == "calls":
                yield from self._read_own_calls(opening, region)
            elif region.part != "markup":
                self._part = region.part
                self._write("")  # even an empty thought makes the white space after it layout
                yield from self._scanner.find([region.close], self._write)
            elif region.partner:
                regions[region.partner] = Region("markup", region.partner)
            elif not opening[0]:  # a checkpoint's pattern may match nothing, and would do so for ever
                del regions[opening.re]

    def _read_calls(self, head: Match) -> Reading[None]:
        """Read calls in one of our formats. Their grammar allows nothing else up to the reply's end."""
        plan = self._plan
        assert plan.template.form
        if head["name"] not in plan.functions:  # a structured answer may look like a call
            self._write(head[0])
            return
        self._part = "calls"
        arguments = ArgumentReader(plan.template.form, self._scanner, self._calls.write)
        while True:
            self._calls.begin(head["name"])
            yield from arguments.read(plan.argument_types.get(head["name"]))
            self._calls.end()
            head = yield from self._find_next_head(after=head["name"])

    def _find_next_head(self, after: str) -> Reading[Match]:
        """Skip the markup after a call. A further closing tag there shows that its text has held one."""
        template = self._plan.template
        assert template.form
        close = template.form.value_close
        patterns = [template.head]
        function = self._plan.functions.get(after)
        if close and function and function.is_custom:  # a recursive grammar cannot ban the tag
            patterns.append(compiled(re.escape(close)))
        found = yield from self._scanner.find(patterns, discard)
        if found.re is not template.head:
            raise InvalidRequest(
                f"the text for the tool {after} has {close}, which ends a value in this model's format; "
                "give the tool a grammar that excludes it"
            )
        return found

    # The calls of a checkpoint's `response_template`, which only transformers can parse, and only whole.

    def _read_own_calls(self, opening: Match, region: Region) -> Reading[None]:
        self._part = "calls"
        pieces = [opening[0]]
        is_closed = False
        with contextlib.suppress(TextEnded):
            closing = yield from self._scanner.find([region.close], pieces.append)
            pieces.append(closing[0])
            is_closed = True
        text = "".join(pieces)

        # Half a list of tags would parse, so it counts only if the model has ended it.
        may_be_whole = is_closed or self._plan.template.has_typed_values or not self._scanner.is_cut_off
        calls = self._parse_own_calls(text) if may_be_whole else []
        for name, arguments in calls:
            self._write("")
            self._calls.begin(name)
            self._calls.write(arguments)
            self._calls.end()
        if not calls and (is_closed or not self._scanner.is_cut_off):
            self._pieces.append(("text", text))  # no grammar has held it, and it is malformed
        elif not calls and (name := region.open.match(text).groupdict().get("name")) in self._plan.functions:
            self._calls.begin(name)
        if not is_closed:
            raise TextEnded

    def _parse_own_calls(self, text: str) -> list[tuple[str, str]]:
        """Return the name and the arguments of each call in a region, or nothing if it is malformed."""
        from transformers.utils.chat_parsing import parse_response

        try:
            (found,) = parse_response(text, self._plan.template.own_calls, prefix="")[CALLS_FIELD]
            if not isinstance(found, list):
                found = [found]
            return [self._own_call(**call["function"]) for call in found]
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            return []

    def _own_call(self, name: str, arguments: dict[str, Any], **_: Any) -> tuple[str, str]:
        if name not in self._plan.functions:
            raise LookupError(name)
        values = dict(arguments.items())  # `dict` alone would also take a list of pairs
        types = self._plan.argument_types.get(name)
        if types:
            for key, text in values.items():
                kinds = types.kinds_of(key)
                values[key] = typed_value(text, kinds)
                if isinstance(values[key], str) and "string" not in kinds:
                    raise ValueError("the value does not fit its schema")
        # A call that JSON cannot hold is malformed, so the next two lines are meant to raise for it.
        as_json = json.dumps(values, ensure_ascii=False, allow_nan=False)  # a number past a float's range
        as_json.encode()  # half a surrogate pair
        return name, as_json
