"""Rewrites a conversation's tool calls, results and system messages into what a chat template can take."""

import hashlib
import json
import re
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from despina.engine.chat.messages import ChatMessage, EarlierCall, parts_of
from despina.engine.chat.template import ChatTemplate

_INSTRUCTIONS = """You can use these tools:
{tools}

To use one, write its name and arguments in this form, and wait for its result:
<tool_call>
{{"name": "NAME", "arguments": {{"KEY": "VALUE"}}}}
</tool_call>"""
_AFTER_RESULTS = "\n\nUse this to answer my question."


def with_short_ids(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Give each call an id of nine letters or digits, as Mistral's templates demand."""

    def shortened(call: EarlierCall) -> EarlierCall:
        is_short = re.fullmatch("[A-Za-z0-9]{9}", call.id)
        return call if is_short else call._replace(id=hashlib.sha256(call.id.encode()).hexdigest()[:9])

    return [message._replace(calls=tuple(map(shortened, message.calls))) for message in messages]


def with_single_calls(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Split parallel calls into turns of one, each before its result. Some templates write only the first."""
    turns: list[ChatMessage] = []
    waiting: list[EarlierCall] = []  # of the last assistant message, and not yet in a turn
    for message in messages:
        if message.role == "tool" and message.calls[0] in waiting:
            waiting.remove(message.calls[0])
            if turns[-1].role == "assistant":
                turns[-1] = turns[-1]._replace(calls=message.calls)
            else:
                turns.append(ChatMessage("assistant", "", message.calls))
        elif message.role != "tool":
            waiting = list(message.calls)
        # gpt-oss's template has one place for the text and the reasoning of such a turn.
        reasoning = "" if message.calls and message.content else message.reasoning
        turns.append(message._replace(calls=message.calls[:1], reasoning=reasoning))
    return turns


def _joined(message: ChatMessage, before: str = "", after: str = "") -> ChatMessage:
    parts = [part for part in (before, *parts_of(message), after) if part]
    texts = [part for part in parts if isinstance(part, str)]
    return message._replace(content="\n\n".join(texts) if len(texts) == len(parts) else parts, calls=())


def with_one_system_message(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Join the system messages at the start, and make any later one a user's."""
    count = sum(1 for _ in takewhile(lambda message: message.role == "system", messages))
    first = [_joined(ChatMessage("system", [part for one in messages[:count] for part in parts_of(one)]))]
    later = (one._replace(role="user") if one.role == "system" else one for one in messages[count:])
    return [*first * bool(count), *later]


def as_plain_turns(
    messages: list[ChatMessage],
    tools: list[dict[str, Any]],
    template: ChatTemplate,
    escape: Callable[[str], str],
) -> list[ChatMessage]:
    """Write `tools`, calls and results as text, for a template that knows none of them."""

    def dump(value: Any) -> str:
        return escape(json.dumps(value, ensure_ascii=False))

    turns: list[ChatMessage] = []
    for at, message in enumerate(messages):
        if message.role == "tool":
            # In words, since a model that never saw Hermes's tags around a result would copy them.
            result = escape(f"The tool {message.calls[0].name} returned:\n{message.content}")
            earlier = turns.pop() if messages[at - 1].role == "tool" else ChatMessage("user", "")
            is_last = at + 1 == len(messages) or messages[at + 1].role != "tool"
            turns.append(_joined(earlier, after=result + _AFTER_RESULTS * is_last))
        elif message.calls:
            calls = (dump({"name": name, "arguments": arguments}) for _, name, arguments in message.calls)
            turns.append(
                _joined(message, after="\n".join(f"<tool_call>\n{one}\n</tool_call>" for one in calls))
            )
        else:
            turns.append(message)
    if not tools:
        return turns
    instructions = _INSTRUCTIONS.format(tools="\n".join(dump(tool["function"]) for tool in tools))
    if turns[0].role == "system":
        return [_joined(turns[0], after=instructions), *turns[1:]]
    if template.takes_system:
        return [ChatMessage("system", instructions), *turns]
    first = _joined(template.without_markers(turns[0]), before=instructions)
    return [first._replace(has_real_markers=True), *turns[1:]]
