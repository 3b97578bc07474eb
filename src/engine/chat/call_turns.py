"""Gives a model its earlier calls and its tools in its own format, where its chat template does not."""

import json
import re
import uuid
from collections.abc import Callable
from typing import Any

from despina.engine.chat.formats import CallFormat
from despina.engine.chat.messages import ChatMessage, EarlierCall, parts_of

_TOOL = "### {name}\nDescription: {description}\n\nParameters: {parameters}"
_INSTRUCTIONS = "## Tools\nYou can use these tools:\n\n{tools}\n\nCall them in exactly this form:\n{example}"
_EXAMPLE = EarlierCall("", "NAME", {"KEY": "VALUE"})


def with_numbered_ids(messages: list[ChatMessage], id_form: str) -> list[ChatMessage]:
    """Give each call an id of `id_form`, with its tool's name and its number in the conversation."""
    turns = []
    new_ids = {}
    number = 0
    for message in messages:
        if message.role == "assistant":
            for call in message.calls:
                new_ids[call.id] = id_form.format(name=call.name, number=number)
                number += 1
        calls = tuple(call._replace(id=new_ids.get(call.id, call.id)) for call in message.calls)
        turns.append(message._replace(calls=calls))
    return turns


class CallWriter:
    """Writes the calls and tools of one prompt.

    A message's text cannot hold special tokens. So it gets a secret stand-in for what is written here, which
    `fill` replaces once the template has been applied.
    """

    def __init__(self, form: CallFormat, escape: Callable[[str], str]) -> None:
        self._form = form
        self._escape = escape
        self._secret = uuid.uuid4().hex
        self._texts: list[str] = []

    def with_calls(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        """Move each assistant's calls into its text."""
        turns = []
        for message in messages:
            if message.role == "assistant" and message.calls:
                turn = self._extended(message, self._calls_text(message.calls))
                turns.append(turn._replace(calls=()))
            else:
                turns.append(message)
        return turns

    def with_tools(self, messages: list[ChatMessage], tools: list[dict[str, Any]]) -> list[ChatMessage]:
        """Describe `tools` at the end of the first system message."""
        descriptions = []
        for tool in tools:
            function = tool["function"]
            parameters = json.dumps(function["parameters"], ensure_ascii=False)
            descriptions.append(self._escape(_TOOL.format_map(function | {"parameters": parameters})))
        text = _INSTRUCTIONS.format(tools="\n\n".join(descriptions), example=self._calls_text((_EXAMPLE,)))
        first, *rest = messages
        if first.role == "system":
            return [self._extended(first, f"\n\n{text}"), *rest]
        return [self._extended(ChatMessage("system", ""), text), *messages]

    def fill(self, prompt: str) -> str:
        if not self._texts:
            return prompt
        return re.sub(rf"{self._secret}(\d+);", lambda match: self._texts[int(match[1])], prompt)

    def _extended(self, message: ChatMessage, text: str) -> ChatMessage:
        stand_in = f"{self._secret}{len(self._texts)};"
        self._texts.append(text)
        if isinstance(message.content, str):
            return message._replace(content=message.content + stand_in)
        return message._replace(content=[*parts_of(message), stand_in])

    def _calls_text(self, calls: tuple[EarlierCall, ...]) -> str:
        written = self._form.written
        assert written
        texts = []
        for call in calls:
            before, _, after = written.call.partition("{arguments}")
            head = before.replace("{name}", self._escape(call.name))
            texts.append(head + self._escape(self._arguments_text(call.arguments)) + after)
        return written.begin + written.separator.join(texts) + written.end

    def _arguments_text(self, arguments: dict[str, Any]) -> str:
        if self._form.arguments != "python":
            return json.dumps(arguments, ensure_ascii=False)
        pairs = []
        for key, value in arguments.items():
            is_word = value is None or isinstance(value, bool)
            pairs.append(f"{key}={value if is_word else json.dumps(value, ensure_ascii=False)}")
        return ", ".join(pairs)
