"""Finds out from a model's chat template in which formats the model writes reasoning and tool calls."""

import re
from functools import cached_property
from typing import Any, NamedTuple

from despina.engine.chat.formats import CALL_FORMATS, THOUGHT_FORMATS
from despina.engine.chat.messages import ChatMessage, EarlierCall
from despina.engine.chat.reply_template import CALLS_FIELD, ReplyTemplate
from despina.engine.chat.template import ChatTemplate
from despina.errors import InvalidRequest, describe

_PROBE_DESCRIPTION = "Despina probes"
_PROBE_SCHEMA = {"type": "object", "properties": {"depth": {"type": "string", "description": "How deep"}}}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": _PROBE_DESCRIPTION, "parameters": _PROBE_SCHEMA},
}
_PROBE_CALL = EarlierCall("a1b2c3d4e", "probe", {"depth": "full"})
_PROBE_CHAT = [
    ChatMessage("user", "Hello"),
    ChatMessage("assistant", "", calls=(_PROBE_CALL,)),
    ChatMessage("tool", "Done", calls=(_PROBE_CALL,)),
]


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
        self, template: ChatTemplate, response_template: dict[str, Any] | None, has_reasoning_parser: bool
    ) -> None:
        self._template = template
        self._own_spec = response_template or {}
        self._own_templates: dict[bool, OwnTemplate] = {}  # by whether they read calls
        self.has_own_template = bool(response_template)
        self.thought_format = _thought_format_in(template.source_text or "")
        if self.thought_format is None and has_reasoning_parser:
            self.thought_format = "think"

    @cached_property
    def call_format(self) -> str | None:
        for name, form in CALL_FORMATS.items():
            if form.sign in self._probe_text:
                return name
        return None

    @property
    def has_own_calls(self) -> bool:
        """Whether the checkpoint's `response_template` reads calls, and its chat template asks for them."""
        if CALLS_FIELD not in self._own_spec.get("fields", ()):
            return False
        return bool(self._probe_text)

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
            return OwnTemplate(ReplyTemplate(fields), theirs)
        except (KeyError, ValueError) as error:
            raise InvalidRequest(
                f"the checkpoint's `response_template` cannot be used; set `separate_reasoning` to false, "
                f"and send no `tools`. {describe(error):.300}"
            ) from error

    @cached_property
    def _probe_text(self) -> str:
        """A conversation with one call, as the template writes it but without white space.

        It is empty if the template refuses tools, or leaves them out.
        """
        try:
            text = self._template.render(_PROBE_CHAT, tools=[_PROBE_TOOL])
        except InvalidRequest:
            return ""
        if _PROBE_DESCRIPTION not in text:
            return ""
        return re.sub(r"\s", "", text)


def _thought_format_in(template_text: str) -> str | None:
    for name, form in THOUGHT_FORMATS.items():
        if form.sign in template_text:
            return name
    return None
