"""Finds out from a model's chat template in which formats the model writes reasoning and tool calls."""

import logging
import re
from typing import Any, NamedTuple

from despina.engine.chat.formats import CALL_FORMATS, THOUGHT_FORMATS
from despina.engine.chat.messages import ChatMessage, EarlierCall
from despina.engine.chat.reply_template import CALLS_FIELD, REASONING_FIELDS, ReplyTemplate, template_from
from despina.engine.chat.template import ChatTemplate
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import InvalidRequest, describe

logger = logging.getLogger(__name__)

_PROBE_DESCRIPTION = "Despina probes"
_PROBE_SCHEMA = {"type": "object", "properties": {"depth": {"type": "string", "description": "How deep"}}}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": _PROBE_DESCRIPTION, "parameters": _PROBE_SCHEMA},
}
_PROBE_CALL = EarlierCall("a1b2c3d4e", "probe", {"depth": "full"})
_PROBE_RESULT = "Done"
_PROBE_CHAT = [
    ChatMessage("user", "Hello"),
    ChatMessage("assistant", "", calls=(_PROBE_CALL,)),
    ChatMessage("tool", _PROBE_RESULT, calls=(_PROBE_CALL,)),
]
_MARKER = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]|[A-Za-z_]{4,}[:\[]")  # such as <call>, [CALL] or Action:


class OwnTemplate(NamedTuple):
    """A checkpoint's `response_template`, in the two forms that are needed."""

    ours: ReplyTemplate
    transformers: Any


class ModelFormats:
    """A model's formats, by their names in formats.toml. A format that is not listed there is None.

    A checkpoint may also describe its replies itself, with a `response_template`. That can read a reply, but
    gives no grammar.
    """

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        response_template: dict[str, Any] | None,
        has_reasoning_parser: bool,
    ) -> None:
        self._template = template
        self._own_spec = response_template or {}
        self._own_templates: dict[bool, OwnTemplate] = {}  # by whether they read calls
        self.has_own_template = bool(response_template)

        source = template.source_text or ""
        self._probe_text = self._trial(_PROBE_CHAT)
        self.lists_tools = _PROBE_DESCRIPTION in self._probe_text + self._trial(_PROBE_CHAT[:1])
        self.thought_format = _thought_format_in(source + self._probe_text)
        if self.thought_format is None and has_reasoning_parser:
            self.thought_format = "think"
        self.call_format = self._shown_call_format()
        self.writes_calls = self.call_format is not None  # the template does so itself
        if self.call_format is None:
            self.call_format = _call_format_in(source, tokenizer)
        if self.call_format and not self.lists_tools and not template.takes_system:
            self.call_format = None  # there is no place to describe the tools in

        self.has_unknown_calls = self.lists_tools and not self.call_format and not self.has_own_calls
        # The marker with which the model would begin a call in that format.
        self.own_trigger = self._find_own_trigger() if self.has_unknown_calls else ""
        if self.has_unknown_calls:
            self._warn_of_unknown_calls()

    @property
    def has_own_calls(self) -> bool:
        """Whether the checkpoint's `response_template` reads calls, and its chat template asks for them."""
        if CALLS_FIELD not in self._own_spec.get("fields", ()):
            return False
        return self.lists_tools

    def check_free_choice(self) -> None:
        """Refuse to leave it to the model whether it calls, if a call could then pass for text."""
        if self.has_unknown_calls and not self.own_trigger:
            raise InvalidRequest(
                "this model writes calls in a format that Despina cannot read, so `tool_choice` cannot be "
                "auto: set it to required, none or a function"
            )

    def check_no_own_thought(self) -> None:
        """Refuse a budget for a thought that only the checkpoint's `response_template` describes."""
        if any(name in REASONING_FIELDS for name in self._own_spec.get("fields", ())):
            raise InvalidRequest(
                "`thinking_token_budget` cannot be held: this model's thoughts have no known format"
            )

    def own_template(self, with_calls: bool) -> OwnTemplate:
        """Return the checkpoint's `response_template`. Without calls, what looks like a call stays text."""
        if with_calls not in self._own_templates:
            self._own_templates[with_calls] = self._load_own_template(with_calls)
        return self._own_templates[with_calls]

    def _load_own_template(self, with_calls: bool) -> OwnTemplate:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        try:
            theirs = load_response_template(self._own_spec)
            fields = dict(self._own_spec["fields"])
            if not with_calls:
                fields.pop(CALLS_FIELD, None)
            return OwnTemplate(template_from(fields), theirs)
        except (KeyError, ValueError) as error:
            raise InvalidRequest(
                f"the checkpoint's `response_template` cannot be used; set `separate_reasoning` to false, "
                f"and send no `tools`. {describe(error):.300}"
            ) from error

    def _trial(self, messages: list[ChatMessage]) -> str:
        """Return `messages` with one tool as the template writes them, or nothing if it refuses."""
        if not self._template.source_text:
            return ""
        try:
            return self._template.render(messages, tools=[_PROBE_TOOL])
        except InvalidRequest:
            return ""

    def _shown_call_format(self) -> str | None:
        """Return the format in which the template writes a call. The model must also learn of its tools."""
        text = re.sub(r"\s", "", self._probe_text)
        for name, form in CALL_FORMATS.items():
            if form.sign and form.sign in text and (self.lists_tools or form.written):
                return name
        return None

    def _find_own_trigger(self) -> str:
        """Return the first marker that the template writes before a call's name, and not before an answer."""
        answered = self._trial([_PROBE_CHAT[0], ChatMessage("assistant", "~")])
        before_answer, _, after_answer = answered.rpartition("~")
        if not before_answer or not self._probe_text.startswith(before_answer):
            return ""
        opening, name, _ = self._probe_text.removeprefix(before_answer).partition(_PROBE_CALL.name)
        if not name or _PROBE_RESULT in opening:
            return ""
        thought = THOUGHT_FORMATS.get(self.thought_format or "")
        for marker in _MARKER.findall(opening):
            if marker not in after_answer and not (thought and marker in thought.open + thought.close):
                return marker
        return ""

    def _warn_of_unknown_calls(self) -> None:
        outcome = "A request with `tools` needs a `tool_choice` other than auto"
        if self.own_trigger:
            outcome = f"A call that the model begins with {self.own_trigger} is held to the plain format too"
        logger.warning(
            "The chat template takes tools in a format that Despina cannot read, so they are offered in the "
            "plain format, which the model may follow less well. %s.",
            outcome,
        )


def _call_format_in(template_text: str, tokenizer: Tokenizer) -> str | None:
    """Return the format of a template that writes no call, if the model has a token for its trigger."""
    for name, form in CALL_FORMATS.items():
        has_signs = form.source_signs and all(sign in template_text for sign in form.source_signs)
        if has_signs and tokenizer.control_pattern.fullmatch(form.trigger):
            return name
    return None


def _thought_format_in(template_text: str) -> str | None:
    for name, form in THOUGHT_FORMATS.items():
        if form.sign in template_text:
            return name
    return None
