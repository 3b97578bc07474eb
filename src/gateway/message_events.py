"""Writes a reply as the events of Anthropic's /v1/messages, and as the message that they add up to."""

import uuid
from collections.abc import AsyncIterator, Iterator
from typing import Any

import msgspec

from despina.gateway.chat_events import (
    Event,
    Finished,
    Part,
    PartBegan,
    PartEnded,
    PartGrew,
    Started,
    StillWriting,
    is_cut_off,
)
from despina.gateway.deltas import Usage

_Json = dict[str, Any]
# For each kind of part, the type of its deltas and the key of their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def _empty_block(part: Part) -> _Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": part.call_id, "name": part.tool.name, "input": {}}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _usage(usage: Usage) -> _Json:
    """Anthropic's three counts of input tokens add up to the prompt."""
    return {
        "input_tokens": usage.num_input_tokens - usage.num_cached_tokens,
        "cache_read_input_tokens": usage.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.num_output_tokens,
    }


class MessageWriter:
    """Writes one request's events. After the last, `message` is the whole reply."""

    def __init__(self, message_id: str, model_name: str, max_tokens: int | None) -> None:
        self._max_tokens = max_tokens
        self._blocks: list[_Json] = []  # the finished ones
        self._texts: list[str] = []  # of the open one
        self.message: _Json = {
            "id": message_id,
            "type": "message",
            "role": "assistant",
            "model": model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    async def write(self, events: AsyncIterator[Event]) -> AsyncIterator[_Json]:
        async for event in events:
            for written in self._translate(event):
                yield written

    def _translate(self, event: Event) -> Iterator[_Json]:
        match event:
            case PartGrew(part, text):
                self._texts.append(text)
                kind, key = _DELTAS[part.kind]
                yield self._of_block("delta", delta={"type": kind, key: text})
            case PartBegan(part):
                self._texts = []
                yield self._of_block("start", content_block=_empty_block(part))
            case PartEnded(part, is_whole):
                yield from self._end(part, is_whole)
            case Started(usage):
                yield {"type": "message_start", "message": self.message | {"usage": _usage(usage)}}
            case StillWriting():
                yield {"type": "ping"}
            case Finished():
                ending = {"stop_reason": self._stop_reason(event), "stop_sequence": event.stop_string or None}
                self.message |= {"content": self._blocks, "usage": _usage(event.usage), **ending}
                yield {"type": "message_delta", "delta": ending, "usage": self.message["usage"]}
                yield {"type": "message_stop"}

    def _of_block(self, stage: str, **fields: Any) -> _Json:
        return {"type": f"content_block_{stage}", "index": len(self._blocks), **fields}

    def _end(self, part: Part, is_whole: bool) -> Iterator[_Json]:
        block = _empty_block(part)
        text = "".join(self._texts)
        if part.kind == "text":
            block["text"] = text
        elif part.kind == "reasoning":
            # Nothing checks it, but clients send back only a thought that has one.
            block |= {"thinking": text, "signature": uuid.uuid4().hex}
            yield self._of_block("delta", delta={"type": "signature_delta", "signature": block["signature"]})
        elif is_whole:
            block["input"] = msgspec.Raw(text.encode())
        yield self._of_block("stop")
        self._blocks.append(block)

    def _stop_reason(self, end: Finished) -> str:
        if end.stop_string:
            return "stop_sequence"
        if end.reason == "length" and end.usage.num_output_tokens != self._max_tokens:
            return "model_context_window_exceeded"
        if is_cut_off(end.reason):
            return "max_tokens"
        return "tool_use" if end.reason == "tool_calls" else "end_turn"
