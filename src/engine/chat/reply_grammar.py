"""The grammar of a chat reply: a free thought, and then text, a structured answer or tool calls.

The frontend makes a `ReplyGrammar`, which only describes it. A grammar worker writes the rules.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from despina.engine.chat.argument_grammar import write_arguments
from despina.engine.chat.formats import PLAIN_CALLS, THOUGHT_FORMATS, Stage, ThoughtFormat, call_format_of
from despina.engine.chat.lax_tools import with_free_parts
from despina.engine.chat.structural_tag import write_structural_tag
from despina.engine.chat.tools import Function
from despina.engine.structured_output.lark import Rules, either, quoted
from despina.engine.structured_output.outer_grammar import ANSWER
from despina.engine.structured_output.params import StructuredOutputs


class ReplyGrammar(msgspec.Struct, frozen=True, array_like=True):
    """A chat reply that may think or call tools. To the grammar workers, it is an `OuterGrammar`."""

    thought_format: str | None
    stage: Stage
    answer: StructuredOutputs | None
    call_format: str | None = None  # without `functions`, its calls are banned
    functions: dict[int, Function] = {}  # by their index in `tools`
    is_required: bool = False
    is_parallel: bool = True
    own_trigger: str = ""  # see `call_format_of`
    structural_tag: dict[str, Any] | None = None  # it describes all that follows the thought

    @property
    def parameter(self) -> str:
        return "structural_tag" if self.structural_tag else "tools"

    def write(self, rules: Rules) -> str:
        return _ReplyWriter(self, rules).write()

    def loosened(self, compiles: Callable[["ReplyGrammar"], bool]) -> "ReplyGrammar":
        """Leave free what cannot be enforced in the tools that are not `strict`."""

        def compiles_alone(function: Function) -> bool:
            return compiles(msgspec.structs.replace(self, answer=None, functions={0: function}))

        functions = {index: with_free_parts(one, compiles_alone) for index, one in self.functions.items()}
        return msgspec.structs.replace(self, functions=functions)

    def parts(self) -> dict[str, "ReplyGrammar"]:
        """Return the grammar of each tool alone, by the place of its schema in the request."""
        parts = {}
        for index, function in self.functions.items():
            place = f"tools[{index}].{'custom.format' if function.is_custom else 'function.parameters'}"
            parts[place] = msgspec.structs.replace(self, answer=None, functions={index: function})
        return parts


class _ReplyWriter:
    def __init__(self, reply: ReplyGrammar, rules: Rules) -> None:
        self._reply = reply
        self._rules = rules
        self._before_last_text = ""  # the part of `free` up to its last special token
        self._form = call_format_of(reply.call_format or PLAIN_CALLS, reply.own_trigger)
        self._triggers = [text for text in (self._form.trigger, self._form.short_trigger) if text]

    def write(self) -> str:
        reply = self._reply
        rules = self._rules
        thought = THOUGHT_FORMATS.get(reply.thought_format or "")
        self._define_free_text(thought)
        if reply.structural_tag:
            start = write_structural_tag(rules, reply.structural_tag)
            if thought and reply.stage != "answer":
                start = f"{self._thought(thought)} {start}"
            return rules.as_grammar(start)
        text = self._text()
        if thought and thought.answer_close and not reply.answer:
            text += f" ({rules.literal(thought.answer_close)})?"
        if reply.stage == "answer":  # the prompt has left no room for a thought
            thought = None

        answer_open = rules.literal(thought.answer_open) if thought else ""
        if answer_open and thought and not thought.answer_pattern:  # the text is read without it too
            answer_open = f"({answer_open})?"
        options = []
        if not reply.is_required:
            options.append(f"{answer_open} {text}")
        if reply.functions:
            options.append(self._calls(answer_open))
        start = either(options)
        if thought:
            start = f"{self._thought(thought)} {start}"
        return rules.as_grammar(start)

    def _define_free_text(self, thought: ThoughtFormat | None) -> None:
        """Define the rule `free`: text with any special token that is no end token and starts no marker."""
        markers = []
        if thought:
            markers += [thought.open, thought.close]
        if self._reply.call_format:
            markers += self._triggers

        specials = self._rules.specials
        allowed_ids = set(specials.ids.values()) - specials.end_ids
        for marker in markers:
            first_token = specials.pattern.search(marker)
            if first_token:
                allowed_ids.discard(specials.ids[first_token[0]])

        if allowed_ids:
            id_list = ",".join(map(str, sorted(allowed_ids)))
            self._before_last_text = f"(TEXT <[{id_list}]>)*"
        self._rules.lines.append(f"free: {self._before_last_text} TEXT")

    def _free_until(self, marker: str) -> str:
        return f"{self._before_last_text} {self._rules.until('TEXT', marker)}"

    def _thought(self, thought: ThoughtFormat) -> str:
        """Return the rule for the rest of a thought that the prompt has opened, or for an optional one."""
        rules = self._rules
        body = self._free_until(thought.close)
        after = rules.literal(thought.after) or "SPACE?"
        if self._reply.stage == "thought":
            return f"{body} {after}"
        return f"(SPACE? {rules.literal(thought.open)} {body} {after})?"

    def _text(self) -> str:
        """Return the rule for a reply without calls."""
        if self._reply.answer:
            return f"@{ANSWER}"
        if self._reply.functions:
            return self._rules.fill(self._form.text) or "free"
        # No call is allowed. `free` bans a trigger that is a special token, but not one that is plain text.
        plain = [quoted(text) for text in self._triggers if not self._rules.specials.pattern.search(text)]
        if not plain:
            return "free"
        return self._rules.add(f"TEXT & ~(TEXT {either(plain)} TEXT)", "WITHOUT_CALLS")

    def _calls(self, answer_open: str) -> str:
        """Return the rule for a reply with one call or more."""
        reply = self._reply
        rules = self._rules
        form = self._form
        options = [self._call(function) for function in reply.functions.values()]
        call = rules.add(either(options))

        lead = rules.fill(form.begin)
        if form.trigger:
            leads = [f"{self._up_to(form.trigger)} {lead}"]
            if form.short_trigger:
                leads.append(self._up_to(form.short_trigger))
            lead = f"{answer_open} {either(leads)}"
        further_calls = ""
        if form.separator and reply.is_parallel:
            further_calls = f"({rules.fill(form.separator)} {call})*"
        return f"{lead} {call} {further_calls} {rules.fill(form.end)}"

    def _up_to(self, trigger: str) -> str:
        """Return the rule for `trigger` and the text that may come before it."""
        if self._reply.is_required or self._reply.answer:
            return f"SPACE? {self._rules.literal(trigger)}"
        return self._free_until(trigger)

    def _call(self, function: Function) -> str:
        name = quoted(function.name)
        arguments = write_arguments(self._rules, self._form, function)
        rule = self._form.call.replace("{name}", function.name)
        return self._rules.fill(rule, NAME=name, QUOTED_NAME=quoted(name), ARGUMENTS=arguments)
