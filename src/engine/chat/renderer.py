"""Renders a conversation with its tools and options, and plans how the reply is constrained and read."""

import inspect
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from despina.engine.chat.call_turns import CallWriter, with_numbered_ids
from despina.engine.chat.effort import EffortVariables
from despina.engine.chat.formats import CALL_FORMATS, PLAIN_CALLS, THOUGHT_FORMATS, Stage
from despina.engine.chat.messages import ChatMessage, texts_of
from despina.engine.chat.model_formats import ModelFormats
from despina.engine.chat.options import ChatOptions
from despina.engine.chat.reply_grammar import ReplyGrammar
from despina.engine.chat.reply_parser import ReplyPlan
from despina.engine.chat.reply_template import template_for
from despina.engine.chat.template import ChatTemplate
from despina.engine.chat.thinking_budget import ThinkingBudget, blank_token_ids, marker_of
from despina.engine.chat.tools import Function, ToolChoice, as_template_tool, read_tools, with_plain_schema
from despina.engine.chat.turns import (
    alternating,
    leading_system_messages,
    with_calls_as_text,
    with_one_system_message,
    with_short_ids,
    with_single_calls,
    with_tools_as_text,
    with_user_first,
    without_system_messages,
)
from despina.engine.config.settings import Settings
from despina.engine.config.vllm_settings import from_json
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import InvalidRequest, LoadError

_STAND_IN = "DespinaStandsIn"  # for a user's words
_TAIL_LENGTH = 100  # characters at a prompt's end, in which a thought's marker is looked for
# Whether the roles are made to alternate, and whether the tools' schemas are made plain.
_ATTEMPTS = ((False, False), (True, False), (False, True), (True, True))


class Chat(NamedTuple):
    """A rendered conversation."""

    text: str
    reply: ReplyPlan | None = None  # if the reply is to be taken apart
    grammar: ReplyGrammar | None = None
    budget: ThinkingBudget | None = None


class ChatRenderer:
    """Turns conversations into the text of prompts, for one model."""

    def __init__(self, template: ChatTemplate, source: Any, tokenizer: Tokenizer, settings: Settings) -> None:
        """`source` is transformers' tokenizer."""
        self._template = template
        self._tokenizer = tokenizer
        self._source = source
        self._efforts = EffortVariables(template)
        self._escape = partial(tokenizer.escape, all_controls=True)
        # A template's variable cannot have the name of one of transformers' own arguments.
        arguments = inspect.signature(source.apply_chat_template).parameters
        self._reserved_names = {*arguments, "messages"} - {"documents"}
        self._default_variables = settings.default_chat_template_kwargs
        reserved = self._reserved_names.intersection(self._default_variables)
        if reserved:
            raise LoadError(f"settings: `default_chat_template_kwargs` cannot set `{min(reserved)}`")
        self._formats = ModelFormats(
            template,
            tokenizer,
            response_template=getattr(source, "response_template", None),
            has_reasoning_parser=bool(settings.reasoning_parser),
        )

    def render(self, messages: list[ChatMessage], options: ChatOptions) -> Chat:
        try:
            choice = _read_choice(options)
            text, turns = self._write(messages, options, choice)
        except RecursionError as error:
            raise InvalidRequest("`tools` are nested too deeply") from error
        if options.documents and text == self._text_or_nothing(messages, options._replace(documents=[])):
            raise InvalidRequest(
                "this model's chat template does not write `documents`; put them in a message"
            )
        stage = self._stage(text, turns, options)
        budget = self._budget(stage, options)
        if not options.separates_reasoning:
            return Chat(text, budget=budget)

        functions = {function.name: function for function in choice.functions.values()}
        if self._needs_own_template(choice, options):
            return Chat(text, self._plan_with_own_template(text, functions), budget=budget)
        if not options.tools and not self._formats.thought_format:
            return Chat(text)
        if functions and not choice.is_required:
            self._formats.check_free_choice()
        return Chat(
            text,
            reply=self._plan(stage, functions, has_answer=bool(options.structured_outputs)),
            grammar=self._grammar(stage, choice, options),
            budget=budget,
        )

    def render_head(self, messages: list[ChatMessage], options: ChatOptions) -> str:
        """Return what the template writes before the user's first words, or nothing if that is unclear.

        The template sees only the leading system messages, the tools and the simple options. So wherever it
        puts them, the result holds nothing of the user's, and its cost does not grow with the conversation.
        """
        turns = leading_system_messages(messages)
        turns.append(ChatMessage("user", _STAND_IN))
        num_user_turns = sum(message.role == "user" for message in messages)
        if num_user_turns > 1:
            # Some templates move the system text or the tools to the last user turn.
            turns.append(ChatMessage("assistant", _STAND_IN))
            turns.append(ChatMessage("user", _STAND_IN))
        # The documents, and any other list or object, may be the user's own.
        simple_variables = {
            name: value
            for name, value in options.chat_template_kwargs.items()
            if not isinstance(value, list | dict)
        }
        options = options._replace(
            chat_template_kwargs=simple_variables, documents=[], continue_final_message=False
        )
        head, stand_in, _ = self._text_or_nothing(turns, options).partition(_STAND_IN)
        return head if stand_in else ""

    def constrain(
        self, text: str, options: ChatOptions, structural_tag: dict[str, Any] | None, may_think: bool
    ) -> Chat:
        """Return the grammar and the budget for the reply to a prompt of another's, which ends in `text`."""
        thought_format = self._formats.thought_format if may_think else None
        if may_think and thought_format is None:
            raise InvalidRequest(
                "the reply may think before its structured answer, but this model's chat template shows no "
                "thought; load it with `reasoning_parser` if it writes <think>"
            )
        stage = self._stage(text, [], options)
        grammar = None
        if structural_tag or may_think:
            grammar = ReplyGrammar(
                thought_format, stage, options.structured_outputs, structural_tag=structural_tag
            )
        return Chat(text, grammar=grammar, budget=self._budget(stage, options))

    # The prompt.

    def _text_or_nothing(self, messages: list[ChatMessage], options: ChatOptions) -> str:
        """Return the prompt's text, or nothing if the template refuses."""
        try:
            text, _ = self._write(messages, options, _read_choice(options))
        except InvalidRequest:
            return ""
        return text

    def _write(
        self, messages: list[ChatMessage], options: ChatOptions, choice: ToolChoice
    ) -> tuple[str, list[ChatMessage]]:
        """Return the prompt's text, and the turns as the template got them."""
        tools = []
        if choice.functions:
            tools = [as_template_tool(tool) for tool in options.tools]
        variables = self._variables(options, choice)

        # No template declares what it demands. So it gets what the client sent, and then ever plainer forms.
        refusals = []
        for alternates, has_plain_schemas in _ATTEMPTS:
            if has_plain_schemas and not tools:
                break
            shown = list(map(with_plain_schema, tools)) if has_plain_schemas else tools
            turns, tool_variables = self._fit(messages, shown, alternates)
            try:
                if options.continue_final_message:
                    _check_continued(messages, turns)
                if tool_variables and self._formats.call_format:
                    text = self._write_in_format(self._formats.call_format, turns, variables | tool_variables)
                    return text, turns
                return self._template.render(turns, **variables | tool_variables), turns
            except InvalidRequest as refusal:
                refusals.append(refusal)
        raise refusals[-1]

    def _fit(
        self, messages: list[ChatMessage], tools: list[dict[str, Any]], alternates: bool
    ) -> tuple[list[ChatMessage], dict[str, Any]]:
        """Return the turns as the template can write them, and the variables that give it the tools."""
        template = self._template
        if not template.takes_system:
            messages = without_system_messages(messages)
        elif any(message.role == "system" for message in messages[1:]) and not template.takes_later_system:
            messages = with_one_system_message(messages)

        uses_tools = tools or any(message.calls for message in messages)
        is_native = uses_tools and (self._formats.call_format or self._formats.has_own_calls)
        if not is_native:
            messages = with_calls_as_text(messages, self._escape)
        if alternates:
            messages = alternating(messages)
        elif (tools and is_native and not template.takes_call_first) or self._loses_system(messages):
            messages = with_user_first(messages)
        if is_native:
            return self._native_turns(messages), {"tools": tools or None}
        return with_tools_as_text(messages, tools, template, self._escape), {}

    def _loses_system(self, messages: list[ChatMessage]) -> bool:
        is_alone = all(message.role == "system" for message in messages)
        return is_alone and not self._template.takes_system_alone

    def _write_in_format(self, name: str, messages: list[ChatMessage], variables: dict[str, Any]) -> str:
        """Apply the template, and write the calls or the tools that it leaves out in the format `name`."""
        writer = CallWriter(CALL_FORMATS[name], self._escape)
        if not self._formats.writes_calls:
            messages = writer.with_calls(messages)
        if variables["tools"] and not self._formats.lists_tools:
            messages = writer.with_tools(messages, variables["tools"])
        return writer.fill(self._template.render(messages, **variables))

    def _variables(self, options: ChatOptions, choice: ToolChoice) -> dict[str, Any]:
        """Return the template's variables, other than the messages and the tools."""
        reserved = self._reserved_names.intersection(options.chat_template_kwargs)
        if reserved:
            raise InvalidRequest(f"`chat_template_kwargs` cannot set `{min(reserved)}`")
        continues = options.continue_final_message
        if continues and (options.add_generation_prompt or choice.is_required):
            raise InvalidRequest(
                "`continue_final_message` goes with neither `add_generation_prompt` nor a required call"
            )
        variables = dict(self._default_variables)
        if options.reasoning_effort:
            variables.update(self._efforts.of(options.reasoning_effort, options.chat_template_kwargs))
        variables.update(options.chat_template_kwargs)
        if options.documents:
            if "documents" in options.chat_template_kwargs:
                raise InvalidRequest("`documents` is also in `chat_template_kwargs`; send it once")
            variables["documents"] = options.documents
        variables["add_generation_prompt"] = not continues and options.add_generation_prompt is not False
        variables["continue_final_message"] = continues
        return variables

    def _native_turns(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        """Fit the earlier calls to what the template of the model's format can write."""
        if self._formats.call_format is None:
            return messages
        form = CALL_FORMATS[self._formats.call_format]
        if form.has_short_ids:
            messages = with_short_ids(messages)
        if form.numbered_id:
            messages = with_numbered_ids(messages, form.numbered_id)
        if not form.separator:
            messages = with_single_calls(messages)
        return messages

    # The reply.

    def _needs_own_template(self, choice: ToolChoice, options: ChatOptions) -> bool:
        """Return whether the checkpoint's `response_template` reads the reply, since no format of ours does.

        Only our formats have grammars, so it cannot serve a reply that needs one.
        """
        formats = self._formats
        needs_grammar = choice.is_required or options.structured_outputs
        if needs_grammar or not formats.has_own_template:
            return False
        if choice.functions:
            return formats.has_own_calls and not formats.call_format
        return not formats.thought_format

    def _plan_with_own_template(self, text: str, functions: dict[str, Function]) -> ReplyPlan:
        for name, function in functions.items():
            if function.strict:
                kind = "custom" if function.is_custom else "strict"
                raise InvalidRequest(
                    f"the tool {name} is `{kind}`, but no grammar holds this model's calls unless "
                    "`tool_choice` requires one"
                )
        template = self._formats.own_template(with_calls=bool(functions))
        prefix = template.transformers.truncate_past_last_anchor(text)
        return ReplyPlan(template.ours, prefix, functions)

    def _stage(self, text: str, turns: list[ChatMessage], options: ChatOptions) -> Stage:
        """Return where the prompt `text` leaves the reply. An earlier turn's markers do not count."""
        if self._formats.thought_format is None:
            return "answer"
        thought = THOUGHT_FORMATS[self._formats.thought_format]
        if options.continue_final_message:
            begun = "".join(texts_of(turns[-1]))
            is_open = begun.rfind(thought.open) > begun.rfind(thought.close)
            return "thought" if is_open else "answer"
        tail = text[-_TAIL_LENGTH:].rstrip()
        if tail.endswith((thought.open.rstrip(), *thought.prompt_ends)):
            return "thought"
        if thought.answer_open and tail.endswith(thought.answer_open):
            return "answer"
        if tail.endswith(thought.close) and not thought.after:
            return "answer"
        return "start"

    def _budget(self, stage: Stage, options: ChatOptions) -> ThinkingBudget | None:
        if options.thinking_token_budget is None:
            return None
        if self._formats.thought_format is None:
            self._formats.check_no_own_thought()
            return None
        return replace(
            self._empty_budget, num_tokens=options.thinking_token_budget, is_open=stage == "thought"
        )

    @cached_property
    def _empty_budget(self) -> ThinkingBudget:
        """The parts of a budget that are the same for all requests, and may take long to find."""
        thought = THOUGHT_FORMATS[self._formats.thought_format or ""]
        return ThinkingBudget(
            num_tokens=0,
            open=marker_of(thought.open, self._tokenizer, self._source),
            close=marker_of(thought.close, self._tokenizer, self._source),
            is_open=False,
            lead_ids=blank_token_ids(self._tokenizer) if thought.is_first else None,
        )

    def _plan(self, stage: Stage, functions: dict[str, Function], has_answer: bool) -> ReplyPlan:
        thought_format = self._formats.thought_format
        prefix = ""
        if thought_format and stage == "thought":
            prefix = THOUGHT_FORMATS[thought_format].open
        elif thought_format and stage == "answer":
            prefix = THOUGHT_FORMATS[thought_format].answer_open
        call_format = None
        if functions:
            call_format = self._formats.call_format or PLAIN_CALLS
        template = template_for(thought_format, call_format, self._formats.own_trigger)
        return ReplyPlan(template, prefix, functions, has_answer)

    def _grammar(self, stage: Stage, choice: ToolChoice, options: ChatOptions) -> ReplyGrammar | None:
        if not options.tools and not options.structured_outputs:
            return None
        call_format = None
        if options.tools:
            call_format = self._formats.call_format or PLAIN_CALLS
        # A model that was not trained on the format would repeat its call for ever.
        is_parallel = choice.is_parallel and self._formats.call_format is not None
        return ReplyGrammar(
            thought_format=self._formats.thought_format,
            stage=stage,
            answer=options.structured_outputs,
            call_format=call_format,
            functions=choice.functions,
            is_required=choice.is_required,
            is_parallel=is_parallel,
            own_trigger=self._formats.own_trigger,
        )


def _check_continued(messages: list[ChatMessage], turns: list[ChatMessage]) -> None:
    """Refuse `turns` in which the reply would go on with another's words than in `messages`."""
    if (messages[-1].role == "assistant") != (turns[-1].role == "assistant"):
        raise InvalidRequest("the chat template cannot continue the final message, which has no text")


def _read_choice(options: ChatOptions) -> ToolChoice:
    choice = from_json(options.tool_choice)
    return read_tools(options.tools, choice, options.parallel_tool_calls)
