"""/v1/responses, without stored state: turns its request into chat messages and sampling parameters."""

from collections.abc import AsyncIterator, Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from despina.gateway import limits
from despina.gateway.calls import CallGroup
from despina.gateway.errors import ApiError
from despina.gateway.fields import Fields
from despina.gateway.lacking import SPECIAL_TOKENS_OF_CHAT, Lacking
from despina.gateway.models import query
from despina.gateway.response_events import ResponseWriter

_Json = dict[str, Any]
_STATEFUL = "nothing is stored here; send the whole conversation as `input`"
_IN_CHAT = "use /v1/chat/completions"
_LACKING = {
    **SPECIAL_TOKENS_OF_CHAT,
    "background": Lacking([False], _STATEFUL),
    "conversation": Lacking(["", {}], _STATEFUL),
    "include": Lacking([[], ["reasoning.encrypted_content"]]),  # reasoning comes as plain text
    "logprobs": Lacking([False], _IN_CHAT),
    "n": Lacking([1], _IN_CHAT),
    "previous_response_id": Lacking([""], _STATEFUL),
    "prompt": Lacking(["", {}], _STATEFUL),
    "prompt_logprobs": Lacking([], _IN_CHAT),
    "top_logprobs": Lacking([0], _IN_CHAT),
    "truncation": Lacking(["disabled"], "shorten `input`"),
}


class _Part(msgspec.Struct, gc=False):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    file_data: str | None = None
    file_url: str | None = None


class _Item(msgspec.Struct):
    type: str = "message"
    role: str = ""
    content: str | list[_Part] | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: str | list[_Part] = ""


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


def _part(part: _Part, place: str) -> _Json:
    has_text = part.text is not None or part.refusal is not None
    if part.type in ("input_text", "output_text", "refusal") and has_text:
        return {"type": "text", "text": part.text or part.refusal or ""}
    if part.type == "input_image" and part.image_url:
        return {"type": "image_url", "image_url": part.image_url}
    file = part.file_data or part.file_url
    if part.type == "input_file" and file:
        return {"type": "file", "file": {"file_data": file}}
    advice = "give `input_text`, `input_image` with `image_url`, or `input_file` with `file_data`"
    raise ApiError(400, f"`{place}`: {advice}; this `{part.type:.50}` is not supported", "input")


def _content(content: str | list[_Part] | None, place: str) -> str | list[_Json] | None:
    if isinstance(content, list):
        return [_part(part, f"{place}[{index}]") for index, part in enumerate(content)]
    return content


class _Conversation:
    """Turns input items into chat messages. A run of an assistant's reasoning, text and calls becomes one."""

    def __init__(self) -> None:
        self.messages: list[_Json] = []
        self._call_ids: set[str] = set()

    def add(self, item: _Item, place: str) -> None:
        if item.type == "message":
            self._add_message(item, place)
        elif item.type == "reasoning":
            self._add_reasoning(item)
        elif item.type == "function_call":
            self._add_call(item)
        elif item.type == "function_call_output":
            self._add_result(item, place)
        elif item.type == "item_reference":
            raise ApiError(400, f"`{place}`: {_STATEFUL}", "input")
        else:
            raise ApiError(400, f"`{place}`: the type `{item.type:.50}` is not supported", "input")

    def _assistant_message(self, unless_it_has: Iterable[str] = ()) -> _Json:
        """Return the last message if it is the assistant's and lacks those keys, and else start a new one."""
        if self.messages:
            last = self.messages[-1]
            if last["role"] == "assistant" and last.keys().isdisjoint(unless_it_has):
                return last
        self.messages.append({"role": "assistant"})
        return self.messages[-1]

    def _add_message(self, item: _Item, place: str) -> None:
        if not item.role:
            raise ApiError(400, f"`{place}` needs a `role`, or a `type` other than `message`", "input")
        content = _content(item.content, f"{place}.content")
        if item.role == "assistant":
            message = self._assistant_message(unless_it_has=["content"])
            message["content"] = content
        else:
            self.messages.append({"role": item.role, "content": content})

    def _add_reasoning(self, item: _Item) -> None:
        if not isinstance(item.content, list):
            return
        thought = "".join(part.text or "" for part in item.content)
        if thought:
            message = self._assistant_message(unless_it_has=["reasoning", "content", "tool_calls"])
            message["reasoning"] = thought

    def _add_call(self, item: _Item) -> None:
        function = {"name": item.name, "arguments": item.arguments}
        calls = self._assistant_message().setdefault("tool_calls", [])
        calls.append({"id": item.call_id, "function": function})
        self._call_ids.add(item.call_id)

    def _add_result(self, item: _Item, place: str) -> None:
        if item.call_id not in self._call_ids:
            raise ApiError(400, f"`{place}`: its `call_id` {item.call_id!r:.100} answers no call", "input")
        content = _content(item.output, f"{place}.output")
        self.messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})


def _messages(items: Iterable[_Item]) -> list[_Json]:
    conversation = _Conversation()
    for index, item in enumerate(items):
        conversation.add(item, f"input[{index}]")
    return conversation.messages


def _function(tool: _Json, place: str) -> _Json:
    """Write a function as chat completions do."""
    kind = tool.get("type")
    if kind != "function":
        raise ApiError(400, f"`{place}` has the type {kind!r:.50}; only functions are supported", place)
    return {"type": kind, "function": {key: value for key, value in tool.items() if key != "type"}}


def _tool_choice(choice: str | _Json | None) -> str | _Json | None:
    if not isinstance(choice, dict):
        return choice
    allowed = choice.get("tools")
    if choice.get("type") != "allowed_tools" or not isinstance(allowed, list):
        return _function(choice, "tool_choice")
    limits.RESPONSE_ITEMS.check(len(allowed), "tool_choice")
    functions = [_function(tool, "tool_choice") if isinstance(tool, dict) else tool for tool in allowed]
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": functions}}


def _structured_outputs(text: _Text) -> _Json | None:
    if text.format is None or text.format.type == "text":
        return None
    if text.format.type == "json_object":
        return {"json_object": True}
    return {"json": text.format.schema, "strict": bool(text.format.strict)}


def _conversation(fields: Fields) -> list[_Json]:
    if fields.has_list("input"):
        messages = _messages(fields.take_each("input", _Item, limits.RESPONSE_ITEMS))
    else:
        messages = [{"role": "user", "content": fields.take("input", str | list[_Item])}]
    instructions = fields.take("instructions", str, "")
    if instructions:
        messages.insert(0, {"role": "system", "content": instructions})
    return messages


async def respond(fields: Fields, calls: CallGroup) -> _Json | AsyncIterator[_Json]:
    """Serve /v1/responses."""
    fields.refuse_each(_LACKING)
    fields.drop("store", "stream_options", "max_tool_calls")  # the last is for built-in tools
    echoed = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    for name in (*echoed, "instructions", "max_output_tokens", "reasoning", "temperature", "text", "top_p"):
        echoed[name] = fields.peek(name) or echoed.get(name)
    messages = _conversation(fields)
    for name in ("tools", "tool_choice"):  # these are parsed whole, schemas and all
        limits.TOOL_BYTES.check(len(fields.peek(name) or b""), name)
    tools = fields.take_each("tools", _Json, limits.RESPONSE_ITEMS)
    shows_reasoning = fields.take("include_reasoning", bool, default=True)
    streams = fields.take("stream", bool, default=False)
    parameters = fields.sampling_parameters(
        tools=[_function(tool, f"tools[{index}]") for index, tool in enumerate(tools)],
        tool_choice=_tool_choice(fields.take("tool_choice", str | _Json, None)),
        max_tokens=fields.take("max_output_tokens", Annotated[int, Meta(ge=1)], None),
        structured_outputs=_structured_outputs(fields.take("text", _Text, _Text())),
        reasoning_effort=fields.take("reasoning", _Reasoning, _Reasoning()).effort,
    )
    inputs = {"messages": msgspec.json.encode(messages), "sampling_parameters": parameters, "stream": streams}

    async def count_tokens(text: str) -> int:
        question = {"prompt": text, "add_special_tokens": False}
        (answer,) = await query(calls, fields.model, [question])
        return answer["count"]

    # vLLM's clients give the whole id.
    response_id = "resp_" + calls.exchange.request_id.removeprefix("resp_")
    head = echoed | {"id": response_id, "model": fields.model_name}
    writer = ResponseWriter(head, count_tokens, shows_reasoning)
    events = writer.events(calls.infer(fields.model, [inputs]))
    if streams:
        return events
    all_events = [event async for event in events]
    return all_events[-1]["response"]
