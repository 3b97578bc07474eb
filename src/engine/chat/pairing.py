"""Puts a history into the order that every template assumes: a turn's calls, and at once their results.

A client records items as they happen. So one reply may be several messages, results come as their tools
finish, and anything may lie between a call and its result. Many templates write no ids, and their models
pair calls with results by position.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from despina.engine.chat.messages import (
    ChatMessage,
    EarlierCall,
    Part,
    attachments_in,
    joined_contents,
    joined_messages,
    texts_of,
)
from despina.errors import InvalidRequest

MAX_CALLS = 128  # in one turn
_NO_RESULT = "No result was recorded for this call."


class Result(NamedTuple):
    """A tool's result, before it is known which call it answers."""

    call_id: str | None
    name: str | None  # of the tool
    content: str | list[Part]
    place: str  # in the messages, for errors


@dataclass
class _Exchange:
    """A call, and its result once that has come."""

    call: EarlierCall
    result: Result | None = None


@dataclass
class _Turn:
    """The messages that make one turn, which are several only for an assistant."""

    messages: list[ChatMessage] = field(default_factory=list)
    exchanges: list[_Exchange] = field(default_factory=list)


def paired(items: list[ChatMessage | Result]) -> list[ChatMessage]:
    """Return the conversation in which each turn with calls is followed by their results, in their order."""
    history = _History()
    for index, item in enumerate(items):
        if isinstance(item, Result):
            history.add_result(item)
        else:
            history.add_message(item, is_last=index + 1 == len(items))
    messages = []
    for turn in history.turns:
        messages += _written_out(turn, is_last=turn is history.turns[-1])
    return messages


class _History:
    """Collects the turns, and keeps track of the calls that wait for a result."""

    def __init__(self) -> None:
        self.turns: list[_Turn] = []
        self._reply: _Turn | None = None  # the assistant's turn, if the last item was a part of it
        self._latest_calls: list[_Exchange] = []  # of the last turn that has any
        # Some clients number the calls anew in each turn, so an id has a queue for each turn that uses it.
        self._waiting: dict[str, list[deque[_Exchange]]] = defaultdict(list)
        self._queues: dict[str, deque[_Exchange]] = {}  # those of the last turn

    def add_message(self, message: ChatMessage, is_last: bool) -> None:
        turn = self._reply
        if turn is None or not _continues(turn, message, is_last):
            turn = _Turn()
            self.turns.append(turn)
            self._queues = {}
        turn.messages.append(message)
        for call in message.calls:
            exchange = _Exchange(call)
            turn.exchanges.append(exchange)
            self._latest_calls = turn.exchanges
            if call.id not in self._queues:
                self._queues[call.id] = deque()
                self._waiting[call.id].append(self._queues[call.id])
            self._queues[call.id].append(exchange)
        self._reply = turn if message.role == "assistant" else None

    def add_result(self, result: Result) -> None:
        self._reply = None
        if result.call_id is None:
            self._call_without_id(result).result = result
        elif exchange := self._call_with_id(result.call_id):
            exchange.result = result
        else:
            # The client has trimmed the call away, or the tool has answered twice.
            heading = f"The tool {result.name} returned:" if result.name else "A tool returned:"
            content = joined_contents([heading, result.content], separator="\n")
            self.turns.append(_Turn([ChatMessage("user", content)]))

    def _call_with_id(self, call_id: str) -> _Exchange | None:
        """Return the first unanswered call with this id, in the latest turn that has one."""
        queues = self._waiting[call_id]
        while queues:
            if not queues[-1]:
                queues.pop()
                continue
            exchange = queues[-1].popleft()
            if exchange.result is None:
                return exchange
        return None

    def _call_without_id(self, result: Result) -> _Exchange:
        """Return the first of the latest calls that is unanswered, and if possible of the result's tool."""
        unanswered = [exchange for exchange in self._latest_calls if exchange.result is None]
        if not unanswered:
            raise InvalidRequest(f"`{result.place}` has no `tool_call_id`, and answers no open call")
        of_its_tool = [exchange for exchange in unanswered if exchange.call.name == result.name]
        return (of_its_tool or unanswered)[0]


def _continues(reply: _Turn, message: ChatMessage, is_last: bool) -> bool:
    """Return whether `message` is a further item of the assistant's `reply`. A second text is a new turn."""
    if message.role != "assistant" or len(reply.exchanges) + len(message.calls) > MAX_CALLS:
        return False
    if message.calls:
        return True
    if reply.exchanges:
        return not is_last  # the last one may be there to be continued
    return not reply.messages[-1].content


def _written_out(turn: _Turn, is_last: bool) -> list[ChatMessage]:
    """Return a turn as one message, followed by a result for each of its calls."""
    calls = _with_distinct_ids([exchange.call for exchange in turn.exchanges])
    messages = [joined_messages(turn.messages)._replace(calls=calls)]
    if is_last and not any(exchange.result for exchange in turn.exchanges):
        return messages

    results = []
    for call, exchange in zip(calls, turn.exchanges, strict=True):
        content = exchange.result.content if exchange.result else _NO_RESULT
        results.append(ChatMessage("tool", content, calls=(call,)))
    for result in results:
        messages.append(result._replace(content="\n".join(texts_of(result))))
    # Few templates take media in a result.
    media = attachments_in(results)
    if media:
        messages.append(ChatMessage("user", [*media]))
    return messages


def _with_distinct_ids(calls: list[EarlierCall]) -> tuple[EarlierCall, ...]:
    """Number the calls that repeat an id, since some templates find a result's tool by it."""
    distinct: dict[str, EarlierCall] = {}
    for index, call in enumerate(calls):
        call_id = call.id
        while call_id in distinct:
            call_id += f"_{index}"
        distinct[call_id] = call._replace(id=call_id)
    return tuple(distinct.values())
