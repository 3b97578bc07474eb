"""The grammar of a chat reply: a free thought, and then text, a structured answer or tool calls.

The frontend makes a `ReplyGrammar`, which only describes it. A grammar worker writes the rules.
"""

from collections.abc import Callable

import msgspec

from despina.engine.chat.argument_grammar import write_arguments
from despina.engine.chat.formats import CALL_FORMATS, PLAIN_CALLS, THOUGHT_FORMATS, Stage, ThoughtFormat
from despina.engine.chat.lax_tools import with_free_parts
from despina.engine.chat.tools import Function
from despina.engine.structured_output.lark import MARKER, Rules, either, quoted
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

    @property
    def parameter(self) -> str:
        return "tools"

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
        self._form = CALL_FORMATS[reply.call_format or PLAIN_CALLS]

    def write(self) -> str:
        reply = self._reply
        rules = self._rules
        thought = THOUGHT_FORMATS.get(reply.thought_format or "")
        self._define_free_text(thought)
        if reply.stage == "answer":  # the prompt has left no room for a thought
            thought = None

        answer_open = thought.answer_open if thought else ""
        text = f"{rules.literal(answer_open)} {self._text()}"
        options = []
        if not reply.is_required:
            options.append(text)
        if reply.functions:
            options.append(self._calls())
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
            markers.append(self._form.trigger)

        specials = self._rules.specials
        allowed_ids = set(specials.ids.values()) - specials.end_ids
        for marker in markers:
            first_token = MARKER.search(marker)
            if first_token and first_token[0] in specials.ids:
                allowed_ids.discard(specials.ids[first_token[0]])

        rule = "free: TEXT"
        if allowed_ids:
            id_list = ",".join(map(str, sorted(allowed_ids)))
            rule += f" (<[{id_list}]> TEXT)*"
        self._rules.lines.append(rule)

    def _thought(self, thought: ThoughtFormat) -> str:
        """Return the rule for the rest of a thought that the prompt has opened, or for an optional one."""
        rules = self._rules
        body = rules.until("free", thought.close)
        after = rules.literal(thought.after) or "SPACE?"
        if self._reply.stage == "thought":
            return f"{body} {after}"
        return f"(SPACE? {rules.literal(thought.open)} {body} {after})?"

    def _text(self) -> str:
        """Return the rule for a reply without calls."""
        trigger = self._form.trigger
        if self._reply.answer:
            return f"@{ANSWER}"
        if self._reply.functions:
            return self._rules.fill(self._form.text) or "free"
        # No call is allowed. `free` bans a trigger that is a special token, but not one that is plain text.
        if not trigger or trigger in self._rules.specials.ids:
            return "free"
        return self._rules.add(f"TEXT & ~(TEXT {quoted(trigger)} TEXT)", "WITHOUT_CALLS")

    def _calls(self) -> str:
        """Return the rule for a reply with one call or more."""
        reply = self._reply
        rules = self._rules
        form = self._form
        options = [self._call(function) for function in reply.functions.values()]
        call = rules.add(either(options))

        if not form.trigger:
            lead = ""
        elif reply.is_required or reply.answer:
            lead = f"SPACE? {rules.literal(form.trigger)}"
        else:
            lead = rules.until("free", form.trigger)
        further_calls = ""
        if form.separator and reply.is_parallel:
            further_calls = f"({rules.fill(form.separator)} {call})*"
        return f"{lead} {rules.fill(form.begin)} {call} {further_calls} {rules.fill(form.end)}"

    def _call(self, function: Function) -> str:
        name = quoted(function.name)
        arguments = write_arguments(self._rules, self._form, function)
        return self._rules.fill(self._form.call, NAME=name, QUOTED_NAME=quoted(name), ARGUMENTS=arguments)
