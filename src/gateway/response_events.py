"""Writes a reply as the events of /v1/responses. The last one holds the whole response."""

import itertools
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, NamedTuple

from despina.gateway.chat_events import (
    TEXT,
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
from despina.gateway.errors import OVERFLOW, ApiError

_Json = dict[str, Any]


class _ItemKind(NamedTuple):
    """How a kind of output item is written."""

    id_prefix: str
    keys: _Json  # the item's own, beside those that all have
    event: str  # the name of the events for its text, before `.delta` and `.done`
    text_key: str
    content_part: _Json | None = None  # that holds the text, unless the item itself does


_REASONING = _ItemKind(
    "rs", {"type": "reasoning", "summary": []}, "reasoning_text", "text", {"type": "reasoning_text"}
)
_MESSAGE = _ItemKind(
    "msg",
    {"type": "message", "role": "assistant"},
    "output_text",
    "text",
    {"type": "output_text", "annotations": [], "logprobs": []},
)
_FUNCTION_CALL = _ItemKind("fc", {"type": "function_call"}, "function_call_arguments", "arguments")
_CUSTOM_CALL = _ItemKind("ctc", {"type": "custom_tool_call"}, "custom_tool_call_input", "input")


def _kind_of(part: Part) -> _ItemKind:
    if part.kind == "call":
        return _CUSTOM_CALL if part.tool.is_custom else _FUNCTION_CALL
    return _REASONING if part.kind == "reasoning" else _MESSAGE


class ResponseWriter:
    """Writes one request's numbered events, and keeps the output items for the last."""

    def __init__(
        self, head: _Json, count_tokens: Callable[[str], Awaitable[int]], keep: Callable[[_Json], bool]
    ) -> None:
        """If `head` has `store`, `keep` gets the whole response, and says whether it has stored it."""
        self._count_tokens = count_tokens
        self._keep = keep
        self._head = head | {"object": "response", "created_at": int(time.time())}
        self._head |= {"error": None, "incomplete_details": None, "usage": None}
        self._numbers = itertools.count()
        self._items: list[_Json] = []  # the finished ones
        self._item: _Json = {}  # the open one
        self._texts: list[str] = []  # of that item

    async def write(self, events: AsyncIterator[Event]) -> AsyncIterator[_Json]:
        has_started = False
        try:
            async for event in events:
                has_started = True
                for written in self._translate(event):
                    yield written
                if isinstance(event, Finished):
                    yield await self._last_event(event)
        except ApiError as error:
            if has_started:
                yield self._failure("server_error", error)
            elif error.code == OVERFLOW:  # Codex knows an overflow only as an event, and not by a status
                yield self._event("created", response=self._response("in_progress"))
                yield self._failure(OVERFLOW, error)
            raise

    def _failure(self, code: str, error: ApiError) -> _Json:
        failure = {"code": code, "message": str(error)}
        return self._event("failed", response=self._response("failed", error=failure, store=False))

    def _translate(self, event: Event) -> Iterator[_Json]:
        match event:
            case PartGrew(part, text):
                self._texts.append(text)
                yield self._of_text(_kind_of(part), "delta", delta=text)
            case PartBegan(part):
                yield from self._begin(part)
            case PartEnded(part, is_whole):
                yield from self._end(part, is_whole)
            case Started():
                yield self._event("created", response=self._response("in_progress"))
                yield self._event("in_progress", response=self._response("in_progress"))
            case StillWriting():
                yield self._event("in_progress", response=self._response("in_progress"))
            case Finished(reason) if not self._items:  # a response has at least a message
                yield from self._begin(TEXT)
                yield from self._end(TEXT, is_whole=not is_cut_off(reason))

    async def _last_event(self, end: Finished) -> _Json:
        usage: _Json = end.usage.as_json("input_tokens", "output_tokens")
        num_reasoning_tokens = await self._count_tokens(end.thought) if end.thought else 0
        usage["input_tokens_details"] = {
            "cached_tokens": end.usage.num_cached_tokens,
            "cache_write_tokens": 0,
        }
        usage["output_tokens_details"] = {"reasoning_tokens": num_reasoning_tokens}
        if is_cut_off(end.reason):
            details = {"reason": "max_output_tokens"}
            response = self._response("incomplete", usage=usage, incomplete_details=details)
        else:
            response = self._response("completed", usage=usage)
        if response["store"]:  # before the event, upon which a client may name the response at once
            response["store"] = self._keep(response)
        return self._event(response["status"], response=response)

    def _event(self, kind: str, **fields: Any) -> _Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str, **fields: Any) -> _Json:
        return self._head | {"output": list(self._items), "status": status} | fields

    def _of_item(self, kind: str, **fields: Any) -> _Json:
        return self._event(kind, output_index=len(self._items), item_id=self._item["id"], **fields)

    def _of_text(self, kind: _ItemKind, stage: str, **fields: Any) -> _Json:
        if kind.content_part:
            fields["content_index"] = 0
        if kind is _MESSAGE:
            fields["logprobs"] = []
        return self._of_item(f"{kind.event}.{stage}", **fields)

    def _begin(self, part: Part) -> Iterator[_Json]:
        kind = _kind_of(part)
        self._texts = []
        self._item = {"id": f"{kind.id_prefix}_{uuid.uuid4().hex}", **kind.keys, "status": "in_progress"}
        if kind.content_part:
            self._item["content"] = []
        else:
            self._item |= {"call_id": part.call_id, "name": part.tool.name, kind.text_key: ""}
        if part.tool.namespace:
            self._item["namespace"] = part.tool.namespace
        yield self._event("output_item.added", output_index=len(self._items), item=self._item)
        if kind.content_part:
            yield self._of_item("content_part.added", content_index=0, part=kind.content_part | {"text": ""})

    def _end(self, part: Part, is_whole: bool) -> Iterator[_Json]:
        kind = _kind_of(part)
        filled: _Json = {kind.text_key: "".join(self._texts)}
        name = {"name": part.tool.name} if kind is _FUNCTION_CALL else {}
        yield self._of_text(kind, "done", **filled, **name)
        if kind.content_part:
            content_part = kind.content_part | filled
            yield self._of_item("content_part.done", content_index=0, part=content_part)
            filled = {"content": [content_part]}
        item = self._item | filled | {"status": "completed" if is_whole else "incomplete"}
        yield self._event("output_item.done", output_index=len(self._items), item=item)
        self._items.append(item)
