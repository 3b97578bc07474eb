"""/v1/responses: translates its request, and stores, retrieves and deletes responses."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from despina.gateway import limits
from despina.gateway.calls import CallGroup
from despina.gateway.chat_request import ChatRequest, take_include_reasoning
from despina.gateway.errors import ApiError
from despina.gateway.fields import Fields, decode, read_query
from despina.gateway.lacking import ONE_CHOICE, Lacking
from despina.gateway.models import query_one
from despina.gateway.places import Places
from despina.gateway.response_events import ResponseWriter
from despina.gateway.response_items import Conversation, Item
from despina.gateway.response_store import ResponseStore
from despina.gateway.toolbox import Toolbox

_Json = dict[str, Any]
_LACKING = {
    **ONE_CHOICE,
    "background": Lacking([False]),
    "conversation": Lacking(["", {}], "use `previous_response_id`"),
    "include": Lacking([[], ["reasoning.encrypted_content"]]),  # reasoning comes as plain text
    "prompt": Lacking(["", {}], "no prompts are stored here, so send its text as `instructions`"),
    "truncation": Lacking(["disabled"], "shorten `input`"),
}
# The fields that a response repeats, and what it says if the request has none.
_ECHOED: _Json = {
    "instructions": None,
    "max_output_tokens": None,
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "temperature": None,
    "text": None,
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: msgspec.Raw = msgspec.Raw()
    strict: bool | None = None

    def __post_init__(self) -> None:
        if self.type == "json_schema" and not self.schema:
            raise ValueError("the type `json_schema` needs a `schema`")


class _Text(msgspec.Struct):
    format: _Format | None = None


class _Reasoning(msgspec.Struct):
    effort: str | None = None


def _structured_outputs(text: _Text) -> _Json | None:
    if text.format is None or text.format.type == "text":
        return None
    if text.format.type == "json_object":
        return {"json_object": True}
    return {"json": text.format.schema, "strict": bool(text.format.strict)}


def _echoed(fields: Fields) -> _Json:
    """Return the fields that the response repeats. Parts of them are never decoded, and so not checked."""
    given = {name: fields.peek(name) for name in _ECHOED} | {"metadata": fields.metadata}
    for name, data in given.items():
        try:
            bytes(data or b"").decode()
        except UnicodeDecodeError as error:
            raise ApiError(400, f"`{name}` is not valid UTF-8", name) from error
    return {name: data or _ECHOED.get(name) for name, data in given.items()}


def _new_items(fields: Fields, is_required: bool) -> list[msgspec.Raw]:
    if fields.has_list("input") or not (is_required or fields.peek("input")):
        return list(fields.take_each("input", msgspec.Raw, limits.RESPONSE_ITEMS))
    message = {"role": "user", "content": fields.take("input", str | list[Item])}
    return [msgspec.Raw(msgspec.json.encode(message))]


def _toolbox(fields: Fields, conversation: Conversation) -> Toolbox:
    fields.check_tool_bytes()
    toolbox = Toolbox()
    for index, tool in enumerate(fields.take_each("tools", _Json, limits.RESPONSE_ITEMS)):
        toolbox.add(tool, f"tools[{index}]")
    for place, tool in conversation.tools.items():
        toolbox.add_unless_known(tool, place)
    return toolbox


def _chat_request(fields: Fields, conversation: Conversation) -> ChatRequest:
    messages = msgspec.json.encode(conversation.messages)
    toolbox = _toolbox(fields, conversation)
    shows_reasoning = take_include_reasoning(fields)
    parameters = fields.sampling_parameters(
        tools=toolbox.tools,
        tool_choice=toolbox.choice(fields.take("tool_choice", str | _Json, None)),
        max_tokens=fields.take("max_output_tokens", Annotated[int, Meta(ge=1)], None),
        structured_outputs=_structured_outputs(fields.take("text", _Text, _Text())),
        reasoning_effort=fields.take("reasoning", _Reasoning, _Reasoning()).effort,
    )
    return ChatRequest(fields.model, messages, parameters, toolbox, shows_reasoning)


class ResponseRoutes:
    """The routes under /v1/responses."""

    def __init__(self, store: ResponseStore) -> None:
        self._store = store

    async def create(self, fields: Fields, calls: CallGroup) -> _Json | AsyncIterator[_Json]:
        fields.refuse_each(_LACKING)
        fields.drop("stream_options", "max_tool_calls")  # the last is for built-in tools
        tenant = calls.exchange.tenant
        head = _echoed(fields) | {
            "model": fields.model_name,
            "store": fields.take("store", bool, default=True) and self._store.is_on,
        }
        streams = fields.take("stream", bool, default=False)
        items, conversation = self._history(fields, tenant)
        request = _chat_request(fields, conversation)
        calls.places = Places(conversation.places, request.toolbox.places, "parameters")
        wanted_id = "resp_" + calls.exchange.request_id.removeprefix("resp_")  # vLLM's clients give it whole
        head["id"] = self._store.new_id(tenant, wanted_id, is_stored=bool(head["store"]))

        async def count_tokens(text: str) -> int:
            answer = await query_one(calls, fields.model, {"prompt": text, "add_special_tokens": False})
            return answer["count"]

        writer = ResponseWriter(head, count_tokens, lambda whole: self._store.keep(tenant, whole, items))
        events = writer.write(request.events(calls, streams))
        if streams:
            return events
        all_events = [event async for event in events]
        return all_events[-1]["response"]

    async def retrieve_or_delete(self, request: Request) -> Response:
        fields = await read_query(request)
        fields.refuse("stream", [False])
        tenant = request.state.exchange.tenant
        response_id = request.path_params["id"]
        stored = self._store.find(tenant, response_id)
        if stored is None:
            raise self._store.not_found(404, response_id, None, "response_not_found")
        if request.method != "DELETE":
            return Response(stored.response, media_type="application/json")
        self._store.delete(tenant, response_id)
        return JSONResponse({"id": response_id, "object": "response", "deleted": True})

    def _history(self, fields: Fields, tenant: str) -> tuple[list[msgspec.Raw], Conversation]:
        """Return the items of the earlier responses and of `input`, and the messages that they make."""
        conversation = Conversation()
        if instructions := fields.take("instructions", str, ""):
            conversation.add(Item(role="system", content=instructions), "instructions")
        items = self._earlier_items(fields.take("previous_response_id", str, ""), tenant)
        for index, data in enumerate(items):
            place = f"previous_response_id[{index}]"
            conversation.add(decode(data, Item, "previous_response_id", place), place)

        new_items = _new_items(fields, is_required=not items)
        limits.RESPONSE_ITEMS.check(len(items) + len(new_items), "input")
        referred_bytes = limits.Budget(limits.REFERRED_BYTES)
        for index, sent in enumerate(new_items):
            place = f"input[{index}]"
            data = sent
            item = decode(data, Item, "input", place)
            if item.is_reference:
                data = self._referred_item(item.id or "", tenant, referred_bytes)
                item = decode(data, Item, "input", place)
            conversation.add(item, place)
            items.append(data)
        return items, conversation

    def _earlier_items(self, response_id: str, tenant: str) -> list[msgspec.Raw]:
        if not response_id:
            return []
        stored = self._store.find(tenant, response_id)
        if stored is None:
            raise self._store.not_found(
                400, response_id, "previous_response_id", "previous_response_not_found"
            )
        limits.BodyCounter().add(stored.items)  # or a long chain could gather what no body may hold
        return msgspec.json.decode(stored.items, type=list[msgspec.Raw])

    def _referred_item(self, item_id: str, tenant: str, budget: limits.Budget) -> msgspec.Raw:
        item = self._store.find_item(tenant, item_id)
        if item is None:
            raise self._store.not_found(400, item_id, "input", "item_not_found")
        budget.spend(len(item))
        return item
