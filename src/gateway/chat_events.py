"""The one stream of events that the three chat APIs write, each in its own words.

A reply is a row of parts: thoughts, texts and tool calls. Each begins, grows and ends before the next begins.
"""

import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from despina.gateway.deltas import Delta, Usage, text_of_call
from despina.gateway.toolbox import Tool, Toolbox

_QUIET_SECONDS = 10  # after which the client is told that the stream lives


class Part(NamedTuple):
    """A stretch of a reply. The text of a call is its arguments as JSON, or a custom tool's input."""

    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    tool: Tool = Tool("")


class Started(NamedTuple):
    """The model has taken the request, so its prompt's tokens are known."""

    usage: Usage


class PartBegan(NamedTuple):
    """A part has begun, and has no text yet."""

    part: Part


class PartGrew(NamedTuple):
    """The open part has more text."""

    part: Part
    text: str


class PartEnded(NamedTuple):
    """The open part has ended, or has been cut off."""

    part: Part
    is_whole: bool


class StillWriting(NamedTuple):
    """The model has for a while written only what the client is not shown."""


class Finished(NamedTuple):
    """The reply has ended, after all of its parts."""

    reason: str | None
    stop_string: str
    usage: Usage
    thought: str  # all of it, even if it was not shown


PartEvent = PartBegan | PartGrew | PartEnded
Event = Started | PartEvent | StillWriting | Finished

_REASONING = Part("reasoning")
TEXT = Part("text")


def is_cut_off(finish_reason: str | None) -> bool:
    """Return whether a limit ended the reply, and not the model or a stop string."""
    return finish_reason in ("length", "repetition")


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


class PartSplitter:
    """Turns the deltas of one choice into the events of its parts."""

    def __init__(self, toolbox: Toolbox, shows_reasoning: bool) -> None:
        self._toolbox = toolbox
        self._shows_reasoning = shows_reasoning
        self._open: Part | None = None
        self._call_index = -1  # of the latest call
        self._arguments: list[str] = []  # of that call

    def add(self, delta: Delta) -> Iterator[PartEvent]:
        later_fragments = []
        for fragment in self._fragments(delta):
            if fragment["index"] == self._call_index:  # it was written before anything else in this delta
                yield from self._add_to_call(fragment)
            else:
                later_fragments.append(fragment)
        if delta.reasoning and self._shows_reasoning:
            yield from self._add_text(_REASONING, delta.reasoning)
        if delta.text:
            yield from self._add_text(TEXT, delta.text)
        for fragment in later_fragments:
            if fragment["index"] != self._call_index:
                yield from self._begin_call(fragment)
            yield from self._add_to_call(fragment)
        if delta.finish_reason:
            yield from self._end(delta.finish_reason)

    def _fragments(self, delta: Delta) -> Sequence[dict[str, Any]]:
        """A config that is not auto-completed may lack `tool_call_deltas`. Each call then comes whole."""
        if delta.tool_call_deltas is not None:
            return delta.tool_call_deltas
        numbered = enumerate(delta.tool_calls, self._call_index + 1)
        return [{"index": index, "id": call["id"], **call[call["type"]]} for index, call in numbered]

    def _add_text(self, part: Part, text: str) -> Iterator[PartEvent]:
        if self._open is not part:
            yield from self._begin(part)
        yield PartGrew(part, text)

    def _begin_call(self, fragment: dict[str, Any]) -> Iterator[PartEvent]:
        yield from self._begin(Part("call", fragment["id"], self._toolbox.tool_named(fragment["name"])))
        self._call_index = fragment["index"]
        self._arguments = []

    def _add_to_call(self, fragment: dict[str, Any]) -> Iterator[PartEvent]:
        assert self._open is not None
        text = text_of_call(fragment)
        self._arguments.append(text)
        if text:
            yield PartGrew(self._open, text)

    def _begin(self, part: Part) -> Iterator[PartEvent]:
        yield from self._end(finish_reason=None)
        self._open = part
        yield PartBegan(part)

    def _end(self, finish_reason: str | None) -> Iterator[PartEvent]:
        """End the open part. With no `finish_reason`, another part follows it."""
        part = self._open
        if part is None:
            return
        self._open = None
        if part.kind != "call":
            is_whole = not is_cut_off(finish_reason)
        elif part.tool.is_custom:
            is_whole = finish_reason in (None, "tool_calls")
        else:
            # A limit may come just after a call, and a stop string may come inside of one.
            is_whole = _is_json("".join(self._arguments))
        yield PartEnded(part, is_whole)


async def events_of(deltas: AsyncIterator[Delta], splitter: PartSplitter) -> AsyncIterator[Event]:
    """Yield all the events of a reply that has one choice."""
    usage = Usage()
    thoughts = []
    last_event_time = None
    async for delta in deltas:
        usage.add(delta)
        thoughts.append(delta.reasoning)
        now = time.monotonic()
        if last_event_time is None:
            last_event_time = now
            yield Started(usage)
        for event in splitter.add(delta):
            last_event_time = now
            yield event
        if now > last_event_time + _QUIET_SECONDS:
            last_event_time = now
            yield StillWriting()
    yield Finished(delta.finish_reason, delta.stop_string, usage, "".join(thoughts))
