"""Writes a reply as the events of /v1/responses. The last one holds the whole response."""

import itertools
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, NamedTuple

from despina.gateway.deltas import Delta, Usage
from despina.gateway.errors import ApiError

_Json = dict[str, Any]
_QUIET_SECONDS = 10  # after which an event tells the client that the stream lives


class _TextItem(NamedTuple):
    """A kind of output item that holds text."""

    id_prefix: str
    keys: _Json  # the item's own, beside those that all have
    part: _Json  # its one content part, without the text


_TEXT_ITEMS = {
    "reasoning": _TextItem("rs", keys={"summary": []}, part={"type": "reasoning_text"}),
    "message": _TextItem(
        "msg", keys={"role": "assistant"}, part={"type": "output_text", "annotations": [], "logprobs": []}
    ),
}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


class ResponseWriter:
    """Turns one request's deltas into numbered events, and keeps the output items for the last event."""

    def __init__(
        self, request_fields: _Json, count_tokens: Callable[[str], Awaitable[int]], shows_reasoning: bool
    ) -> None:
        self._count_tokens = count_tokens
        self._shows_reasoning = shows_reasoning
        self._thoughts: list[str] = []
        self._last_sent = time.monotonic()
        head = {"object": "response", "created_at": int(time.time()), "store": False}
        self._head = request_fields | head | {"error": None, "incomplete_details": None, "usage": None}
        self._numbers = itertools.count()
        self._items: list[_Json] = []  # the finished ones
        self._open: _Json | None = None  # an item that holds text
        self._texts: list[str] = []  # of that item

    async def events(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[_Json]:
        usage = Usage()
        has_begun = False
        try:
            async for delta in deltas:
                if not has_begun:
                    yield self._response("created", status="in_progress")
                    yield self._response("in_progress", status="in_progress")
                has_begun = True
                usage.add(delta)
                for event in self._add(delta):
                    yield event
                if time.monotonic() > self._last_sent + _QUIET_SECONDS:  # a long call is being written
                    yield self._response("in_progress", status="in_progress")
        except ApiError as error:
            if not has_begun:
                raise
            yield self._response(
                "failed", status="failed", error={"code": "server_error", "message": str(error)}
            )
            raise
        status = "completed"
        details = None
        if delta.finish_reason in ("length", "repetition"):
            status = "incomplete"
            details = {"reason": "max_output_tokens"}
        for event in self._finish_output(status):
            yield event
        counts = await self._usage_json(usage)
        yield self._response(status, status=status, incomplete_details=details, usage=counts)

    def _finish_output(self, status: str) -> Iterator[_Json]:
        """Close the open item. A response with no item at all gets an empty message."""
        if not self._items and self._open is None:
            yield from self._add_text("message", "")
        yield from self._close(status)

    async def _usage_json(self, usage: Usage) -> _Json:
        thought = "".join(self._thoughts)
        num_reasoning_tokens = await self._count_tokens(thought) if thought else 0
        counts: _Json = usage.as_json("input_tokens", "output_tokens")
        counts["input_tokens_details"] = {"cached_tokens": usage.num_cached_tokens, "cache_write_tokens": 0}
        counts["output_tokens_details"] = {"reasoning_tokens": num_reasoning_tokens}
        return counts

    def _event(self, kind: str, **fields: Any) -> _Json:
        self._last_sent = time.monotonic()
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response(self, kind: str, **fields: Any) -> _Json:
        return self._event(kind, response=self._head | {"output": list(self._items)} | fields)

    def _of_item(self, kind: str, item: _Json, **fields: Any) -> _Json:
        return self._event(kind, output_index=len(self._items), item_id=item["id"], **fields)

    def _add(self, delta: Delta) -> Iterator[_Json]:
        if delta.reasoning:
            self._thoughts.append(delta.reasoning)
            if self._shows_reasoning:
                yield from self._add_text("reasoning", delta.reasoning)
        if delta.text:
            yield from self._add_text("message", delta.text)
        for call in delta.tool_calls:
            yield from self._close("completed")
            name = call["function"]["name"]
            arguments = call["function"]["arguments"]
            item = {"id": _new_id("fc"), "type": "function_call", "call_id": call["id"], "name": name}
            yield self._added(item | {"arguments": ""})
            yield self._of_item("function_call_arguments.delta", item, delta=arguments)
            yield self._of_item("function_call_arguments.done", item, name=name, arguments=arguments)
            yield self._done(item | {"arguments": arguments, "status": "completed"})

    def _added(self, item: _Json) -> _Json:
        return self._event(
            "output_item.added", output_index=len(self._items), item=item | {"status": "in_progress"}
        )

    def _done(self, item: _Json) -> _Json:
        self._items.append(item)
        return self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _add_text(self, kind: str, text: str) -> Iterator[_Json]:
        prefix, keys, part = _TEXT_ITEMS[kind]
        if self._open is None or self._open["type"] != kind:
            yield from self._close("completed")
            self._open = {"id": _new_id(prefix), "type": kind, "content": [], **keys}
            self._texts = []
            yield self._added(self._open)
            yield self._of_item("content_part.added", self._open, content_index=0, part=part | {"text": ""})
        self._texts.append(text)
        yield self._of_item(f"{part['type']}.delta", self._open, content_index=0, delta=text, logprobs=[])

    def _close(self, status: str) -> Iterator[_Json]:
        item = self._open
        if item is None:
            return
        self._open = None
        text = "".join(self._texts)
        part = _TEXT_ITEMS[item["type"]].part | {"text": text}
        yield self._of_item(f"{part['type']}.done", item, content_index=0, text=text, logprobs=[])
        yield self._of_item("content_part.done", item, content_index=0, part=part)
        yield self._done(item | {"content": [part], "status": status})
