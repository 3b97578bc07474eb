"""Rewrites a conversation's roles, tool calls and results into what a chat template can take."""

import hashlib
import json
import re
from collections.abc import Callable
from itertools import groupby, takewhile
from typing import Any

from despina.engine.chat.messages import ChatMessage, EarlierCall, joined_messages, parts_of
from despina.engine.chat.template import ChatTemplate

_INSTRUCTIONS = """You can use these tools:
{tools}

To use one, write its name and arguments in this form, and wait for its result:
<tool_call>
{{"name": "NAME", "arguments": {{"KEY": "VALUE"}}}}
</tool_call>"""
_AFTER_RESULTS = "\n\nUse this to answer my question."
# These stand where a template demands a turn and the history has none. Some refuse an empty one.
_USER_STAND_IN = ChatMessage("user", "...")
_ASSISTANT_STAND_IN = ChatMessage("assistant", "...")

_Escape = Callable[[str], str]


def with_short_ids(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Give each call an id of nine letters or digits, as Mistral's templates demand."""
    turns = []
    for message in messages:
        calls = tuple(map(_with_short_id, message.calls))
        turns.append(message._replace(calls=calls))
    return turns


def _with_short_id(call: EarlierCall) -> EarlierCall:
    if re.fullmatch("[A-Za-z0-9]{9}", call.id):
        return call
    digest = hashlib.sha256(call.id.encode()).hexdigest()
    return call._replace(id=digest[:9])


def with_single_calls(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Split parallel calls into turns of one call, each followed by its result.

    Some templates write only the first call of a turn.
    """
    turns = []
    for index, message in enumerate(messages):
        if message.role == "tool":
            continue
        if not message.calls:
            turns.append(message)
            continue
        # A turn's results follow it in the order of its calls, unless it ends the conversation.
        results = messages[index + 1 : index + 1 + len(message.calls)]
        # gpt-oss's template has only one place for the text and the reasoning of such a turn.
        turn = message._replace(reasoning="") if message.content else message
        for position, call in enumerate(message.calls):
            turns.append(turn._replace(calls=(call,)))
            turns += results[position : position + 1]
            turn = ChatMessage("assistant", "")
    return turns


def leading_system_messages(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Return the system messages that come before any other."""
    return list(takewhile(lambda message: message.role == "system", messages))


def with_one_system_message(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Join the system messages at the start, and make any later one a user's."""
    leading = leading_system_messages(messages)
    turns = []
    if leading:
        parts = [part for message in leading for part in parts_of(message)]
        turns.append(_joined(ChatMessage("system", parts)))
    for message in messages[len(leading) :]:
        if message.role == "system":
            turns.append(message._replace(role="user"))
        else:
            turns.append(message)
    return turns


def without_system_messages(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Make each system message a user's. Those at the start become the start of the first user turn."""
    turns = [message._replace(role="user") if message.role == "system" else message for message in messages]
    if messages[0].role != "system":
        return turns
    end = len(leading_system_messages(messages))
    if end < len(messages) and messages[end].role == "user":
        end += 1
    return [joined_messages(turns[:end]), *turns[end:]]


def with_user_first(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Put a stand-in for the user after the leading system messages, unless the user speaks there."""
    start = len(leading_system_messages(messages))
    if start < len(messages) and messages[start].role == "user":
        return messages
    return [*messages[:start], _USER_STAND_IN, *messages[start:]]


def alternating(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Return the conversation in the form that the strictest templates demand.

    It has at most one system message, and then the user and the assistant take turns, the user first. Calls
    and their results belong to the assistant's turn, which ends in a text.
    """
    spoken = []
    for message in with_one_system_message(messages):
        if message.content or message.calls:
            spoken.append(message)
    turns: list[ChatMessage] = []
    for role, run in groupby(spoken, lambda message: message.role):
        if role == "user" and turns and turns[-1].role == "tool":
            turns.append(_ASSISTANT_STAND_IN)
        if role == "tool":
            turns += run
        else:
            turns.append(joined_messages(list(run)))
    return with_user_first(turns)


def with_tools_as_text(
    messages: list[ChatMessage], tools: list[dict[str, Any]], template: ChatTemplate, escape: _Escape
) -> list[ChatMessage]:
    """Describe `tools` in the first message, for a template that knows none."""
    turns = list(messages)
    if not tools:
        return turns

    tool_lines = [_dump(tool["function"], escape) for tool in tools]
    instructions = _INSTRUCTIONS.format(tools="\n".join(tool_lines))
    if turns[0].role == "system":
        turns[0] = _joined(turns[0], after=instructions)
    elif template.takes_system:
        turns.insert(0, ChatMessage("system", instructions))
    else:
        if turns[0].role != "user":
            turns.insert(0, ChatMessage("user", ""))
        # The instructions' markers must stay real, so the user's own text is escaped first.
        escaped = template.without_markers(turns[0])
        turns[0] = _joined(escaped, before=instructions)._replace(has_real_markers=True)
    return turns


def with_calls_as_text(messages: list[ChatMessage], escape: _Escape) -> list[ChatMessage]:
    """Write calls in Hermes's format, and each run of results as one user message."""
    turns: list[ChatMessage] = []
    for index, message in enumerate(messages):
        if message.role == "tool":
            # A result is in plain words: a model that never saw Hermes's tags around one would copy them.
            result = escape(f"The tool {message.calls[0].name} returned:\n{message.content}")
            starts_run = messages[index - 1].role != "tool"
            ends_run = index + 1 == len(messages) or messages[index + 1].role != "tool"
            if starts_run:
                turns.append(ChatMessage("user", ""))
            if ends_run:
                result += _AFTER_RESULTS
            turns[-1] = _joined(turns[-1], after=result)
        elif message.calls:
            calls = [_call_as_text(call, escape) for call in message.calls]
            turns.append(_joined(message, after="\n".join(calls)))
        else:
            turns.append(message)
    return turns


def _call_as_text(call: EarlierCall, escape: _Escape) -> str:
    body = _dump({"name": call.name, "arguments": call.arguments}, escape)
    return f"<tool_call>\n{body}\n</tool_call>"


def _dump(value: Any, escape: _Escape) -> str:
    return escape(json.dumps(value, ensure_ascii=False))


def _joined(message: ChatMessage, before: str = "", after: str = "") -> ChatMessage:
    """Return `message` with text around its content, and without its calls. Mere text becomes one string."""
    parts = [before, *parts_of(message), after]
    parts = [part for part in parts if part]
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return message._replace(content="\n\n".join(texts), calls=())
    return message._replace(content=parts, calls=())
