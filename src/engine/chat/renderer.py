"""Renders a conversation with its tools and options, and plans how the reply is constrained and read."""

import inspect
import re
from functools import cache, cached_property, partial
from itertools import takewhile
from typing import Any, NamedTuple

import msgspec

from despina.engine.chat.formats import CALL_FORMATS, PLAIN_CALLS, THOUGHT_FORMATS, Stage
from despina.engine.chat.messages import ChatMessage, EarlierCall, parts_of
from despina.engine.chat.reply_parser import ReplyPlan, ReplyTemplate
from despina.engine.chat.template import ChatTemplate
from despina.engine.chat.tools import ToolChoice, read_tools
from despina.engine.chat.turns import (
    as_plain_turns,
    with_one_system_message,
    with_short_ids,
    with_single_calls,
)
from despina.engine.config.settings import Settings
from despina.engine.config.vllm_settings import from_json
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.structured_output.params import ReplyGrammar
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import InvalidRequest, LoadError, describe

_PROBE_CALL = EarlierCall("a1b2c3d4e", "probe", {"depth": "full"})
_PROBE_SCHEMA = {"type": "object", "properties": {"depth": {"type": "string", "description": "How deep"}}}
_PROBE: dict[str, Any] = {"name": "probe", "description": "Despina probes", "parameters": _PROBE_SCHEMA}
_PROBE_CHAT = [
    ChatMessage("user", "Hello"),
    ChatMessage("assistant", "", (_PROBE_CALL,)),
    ChatMessage("tool", "Done", (_PROBE_CALL,)),
]
_STAND_IN = "DespinaStandsIn"  # for a user's words


class Chat(NamedTuple):
    text: str
    reply: ReplyPlan | None = None
    grammar: ReplyGrammar | None = None


def refuse_chat_options(params: SamplingParams) -> None:
    """Refuse the options that would be lost on a prompt which is not made from `messages`."""
    for name in ("tools", "chat_template_kwargs", "continue_final_message", "separate_reasoning"):
        if getattr(params, name):
            raise InvalidRequest(f"`{name}` needs the prompt as `messages`")
    read_tools([], params.tool_choice, True)


def _read_choice(params: SamplingParams) -> ToolChoice:
    return read_tools(params.tools, from_json(params.tool_choice), params.parallel_tool_calls)


@cache
def _reply_template(thought_format: str | None, call_format: str | None) -> ReplyTemplate:
    fields = {"content": dict[str, Any]()} | (
        THOUGHT_FORMATS[thought_format].fields if thought_format else {}
    )
    if (form := CALL_FORMATS.get(call_format or "")) is None:
        return ReplyTemplate(fields)
    return ReplyTemplate(fields | {"tool_calls": form.field}, form.value_close * (form.arguments == "gemma"))


def _complete(tool: dict[str, Any]) -> dict[str, Any]:
    """Fill in a tool's optional keys, since templates assume them."""
    function = {key: value for key, value in tool["function"].items() if value is not None}
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return tool | {
        "function": function | {key: one for key, one in defaults.items() if not function.get(key)}
    }


class ChatRenderer:
    def __init__(self, template: ChatTemplate, source: Any, tokenizer: Tokenizer, settings: Settings) -> None:
        """`source` is transformers' tokenizer."""
        self._template = template
        self._escape = partial(tokenizer.escape, all_controls=True)
        arguments = inspect.signature(source.apply_chat_template).parameters
        self._reserved = {*arguments, "messages"} - {"documents"}
        self._defaults = settings.default_chat_template_kwargs
        if reserved := self._reserved.intersection(self._defaults):
            raise LoadError(f"settings: `default_chat_template_kwargs` cannot set `{min(reserved)}`")
        text = template.source_text or ""
        default = "think" if settings.reasoning_parser else None
        self._thought_format = next(
            (name for name, one in THOUGHT_FORMATS.items() if one.sign in text), default
        )
        self._own_spec: dict[str, Any] | None = getattr(source, "response_template", None)
        self._own_template = cache(self._load_own_template)

    def render(self, messages: list[ChatMessage], params: SamplingParams) -> Chat:
        choice = _read_choice(params)
        text, messages = self._write(messages, params, choice)
        if not params.separates_reasoning:
            return Chat(text)
        return self._plan(text, self._stage(text, messages, params), choice, params)

    def render_head(self, messages: list[ChatMessage], params: SamplingParams) -> str:
        """Return what the template writes before the user's first words, or nothing if that is unclear.

        The template sees only the leading system messages, the tools and the simple options. So wherever it
        puts them, the result holds nothing of the user's, and its cost does not grow with the conversation.
        """
        turns = list(takewhile(lambda message: message.role == "system", messages))
        turns.append(ChatMessage("user", _STAND_IN))
        if sum(message.role == "user" for message in messages) > 1:
            # Some templates move the system text or the tools to the last user turn.
            turns += [ChatMessage("assistant", _STAND_IN), ChatMessage("user", _STAND_IN)]
        # A list or an object, such as `documents`, may be the user's own.
        simple_options = {
            name: value
            for name, value in params.chat_template_kwargs.items()
            if not isinstance(value, list | dict)
        }
        params = msgspec.structs.replace(
            params, chat_template_kwargs=simple_options, continue_final_message=False
        )
        try:
            text, _ = self._write(turns, params, _read_choice(params))
        except InvalidRequest:
            return ""
        head, stand_in, _ = text.partition(_STAND_IN)
        return head if stand_in else ""

    def _write(
        self, messages: list[ChatMessage], params: SamplingParams, choice: ToolChoice
    ) -> tuple[str, list[ChatMessage]]:
        """Return the prompt's text, and the turns as the template got them."""
        tools = list(map(_complete, params.tools)) if choice.functions else []
        options = self._options(params, choice)
        if any(one.role == "system" for one in messages[1:]) and not self._template.takes_later_system:
            messages = with_one_system_message(messages)
        if tools or any(message.calls for message in messages):
            if self._call_format or self._has_own_calls:
                messages = self._native_turns(messages)
                options = options | {"tools": tools or None}
            else:
                messages = as_plain_turns(messages, tools, self._template, self._escape)
        return self._template.render(messages, **options), messages

    @cached_property
    def _probed(self) -> str:
        """A conversation with one call as the template writes it, without white space; or else nothing."""
        try:
            text = self._template.render(_PROBE_CHAT, tools=[{"type": "function", "function": _PROBE}])
        except InvalidRequest:
            return ""
        return re.sub(r"\s", "", text) if _PROBE["description"] in text else ""

    @cached_property
    def _call_format(self) -> str | None:
        return next((name for name, one in CALL_FORMATS.items() if one.sign in self._probed), None)

    @property
    def _has_own_calls(self) -> bool:
        """Whether the checkpoint's `response_template` reads calls that its chat template asks for."""
        return bool(self._own_spec and "tool_calls" in self._own_spec.get("fields", ()) and self._probed)

    def _load_own_template(self, with_calls: bool) -> tuple[ReplyTemplate, Any]:
        """Return the checkpoint's `response_template` as ours, and as transformers'."""
        from transformers.utils.chat_parsing.response_templates import load_response_template

        try:
            spec = load_response_template(self._own_spec)
            fields = (self._own_spec or {})["fields"]
            return ReplyTemplate(
                {key: one for key, one in fields.items() if with_calls or key != "tool_calls"}
            ), spec
        except (KeyError, ValueError) as error:
            raise InvalidRequest(
                f"the checkpoint's `response_template` cannot be used; set `separate_reasoning` to false, "
                f"and send no `tools`. {describe(error):.300}"
            ) from error

    def _options(self, params: SamplingParams, choice: ToolChoice) -> dict[str, Any]:
        if reserved := self._reserved.intersection(params.chat_template_kwargs):
            raise InvalidRequest(f"`chat_template_kwargs` cannot set `{min(reserved)}`")
        continues = params.continue_final_message
        effort = params.reasoning_effort
        if continues and (params.add_generation_prompt or choice.is_required):
            raise InvalidRequest(
                "`continue_final_message` goes with neither `add_generation_prompt` nor a required call"
            )
        thinking = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        adds_prompt = not continues and params.add_generation_prompt is not False
        flags = {"add_generation_prompt": adds_prompt, "continue_final_message": continues}
        return self._defaults | thinking | params.chat_template_kwargs | flags

    def _native_turns(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        if form := CALL_FORMATS.get(self._call_format or ""):
            messages = with_short_ids(messages) if form.has_short_ids else messages
            return messages if form.separator else with_single_calls(messages)
        return messages

    def _stage(self, text: str, messages: list[ChatMessage], params: SamplingParams) -> Stage:
        """Return where the prompt `text` leaves the reply. An earlier turn's markers do not count."""
        if (thought := THOUGHT_FORMATS.get(self._thought_format or "")) is None:
            return "answer"
        if params.continue_final_message:
            begun = "".join(part for part in parts_of(messages[-1]) if isinstance(part, str))
            return "thought" if begun.rfind(thought.open) > begun.rfind(thought.close) else "answer"
        if (tail := text[-100:].rstrip()).endswith(thought.open.rstrip()):
            return "thought"
        return "answer" if tail.endswith(thought.close) and not thought.after else "start"

    def _plan(self, text: str, stage: Stage, choice: ToolChoice, params: SamplingParams) -> Chat:
        functions = {one.name: one for one in choice.functions.values()}
        thought_format = self._thought_format
        answer = params.structured_outputs
        # Only our formats have a grammar, so the checkpoint's own serves the replies that need none.
        is_unknown = self._has_own_calls and not self._call_format if functions else not thought_format
        if self._own_spec and is_unknown and not (choice.is_required or answer):
            if strict := [name for name, one in functions.items() if one.strict]:
                raise InvalidRequest(
                    f"the tool {strict[0]} is `strict`, but no grammar holds this model's calls unless "
                    "`tool_choice` requires one"
                )
            template, spec = self._own_template(bool(functions))
            return Chat(text, ReplyPlan(template, spec.truncate_past_last_anchor(text), functions))
        if not (params.tools or thought_format):
            return Chat(text)
        call_format = (self._call_format or PLAIN_CALLS) if params.tools else None
        prefix = ""
        if thought := THOUGHT_FORMATS.get(thought_format or ""):
            prefix = {"start": "", "thought": thought.open, "answer": thought.answer_open}[stage]
        plan = ReplyPlan(
            _reply_template(thought_format, call_format if functions else None), prefix, functions
        )
        # A model that was not trained on this format would repeat its call for ever.
        choice = choice._replace(is_parallel=choice.is_parallel and self._call_format is not None)
        grammar = ReplyGrammar(thought_format, stage, answer, call_format, *choice)
        return Chat(text, plan, grammar if params.tools or answer else None)
