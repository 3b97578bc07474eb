"""Anthropic's /v1/messages and /v1/messages/count_tokens: translates their requests."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from despina.gateway import limits
from despina.gateway.calls import CallGroup
from despina.gateway.chat_request import ChatRequest, take_include_reasoning
from despina.gateway.context_edits import edit_context
from despina.gateway.errors import ApiError
from despina.gateway.fields import Fields, decode
from despina.gateway.lacking import ONE_CHOICE, Lacking
from despina.gateway.message_blocks import Content, Message, chat_messages, system_messages
from despina.gateway.message_events import MessageWriter
from despina.gateway.places import Places
from despina.gateway.toolbox import Toolbox, hosted_tool_error

_Json = dict[str, Any]
_LACKING = {
    **ONE_CHOICE,
    "container": Lacking([]),
    "mcp_servers": Lacking([[]], "give their tools as `tools`, and run them in the client"),
}
# These steer Anthropic's caches, billing and machines.
_IGNORED = ("cache_control", "diagnostics", "inference_geo", "speed")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_EFFORTS = {"low": "low", "medium": "medium"}  # any other is `high`, the most that templates know


class _Tool(msgspec.Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: msgspec.Raw = msgspec.Raw()
    input_examples: list[msgspec.Raw] | None = None
    strict: bool | None = None

    @property
    def whole_description(self) -> str:
        """No chat template has a place for the examples, so they follow the description."""
        lines = [self.description] if self.description else []
        for example in self.input_examples or ():
            lines.append(f"Example input: {bytes(example).decode(errors='replace')}")
        return "\n".join(lines)

    @property
    def is_built_in(self) -> bool:
        return self.type not in (None, "custom")


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] | None = None
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: str | None = None


class _Format(msgspec.Struct):
    type: Literal["json_schema"]
    schema: msgspec.Raw


class _OutputConfig(msgspec.Struct):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _Format | None = None
    task_budget: msgspec.Raw = msgspec.Raw(b"null")

    def __post_init__(self) -> None:
        if memoryview(self.task_budget) != b"null":
            raise ValueError("`task_budget` is not supported; use `max_tokens`")


class _Metadata(msgspec.Struct):
    user_id: Annotated[str, Meta(max_length=limits.NAME_BYTES.most)] | None = None


def _messages(fields: Fields) -> tuple[list[_Json], list[str]]:
    """Return the chat messages, and the place in the request of each."""
    if fields.peek("messages") is None:
        raise ApiError(400, "`messages` is required", "messages")
    messages = system_messages(fields.take("system", Content, None))
    places = ["system"] * len(messages)
    for index, message in enumerate(fields.take_each("messages", Message, limits.RESPONSE_ITEMS)):
        place = f"messages[{index}]"
        translated = chat_messages(message, place)
        messages += translated
        places += [place] * len(translated)
    edit_context(fields, messages)
    return messages, places


def _stop_strings(fields: Fields) -> list[str]:
    stop = fields.take("stop", str | list[str], None) or []  # the sampling parameter
    return fields.take("stop_sequences", list[str], []) + ([stop] if isinstance(stop, str) else stop)


def _ends_in_a_prefill(messages: list[_Json]) -> bool:
    last = messages[-1] if messages else {}
    return last.get("role") == "assistant" and bool(last["content"]) and not last.get("tool_calls")


def _toolbox(tools: list[_Tool]) -> Toolbox:
    toolbox = Toolbox()
    for index, tool in enumerate(tools):
        given: _Json = {"type": tool.type if tool.is_built_in else "function", "name": tool.name}
        description = tool.whole_description
        optional = {"description": description, "parameters": tool.input_schema, "strict": tool.strict}
        given |= {key: value for key, value in optional.items() if value}
        toolbox.add(given, f"tools[{index}]")
    return toolbox


def _tool_choice(choice: _ToolChoice, tools: list[_Tool]) -> str | _Json:
    if choice.type != "tool":
        return _CHOICES[choice.type]
    if any(tool.is_built_in and tool.name == choice.name for tool in tools):
        raise hosted_tool_error(choice.name)
    return {"type": "function", "name": choice.name}


def _reasoning_effort(thinking: _Thinking, output: _OutputConfig) -> str | None:
    if thinking.type == "disabled":
        return "none"
    if thinking.type or output.effort:
        return _EFFORTS.get(output.effort or "high", "high")
    return None


def _chat_request(fields: Fields, calls: CallGroup) -> ChatRequest:
    fields.refuse_each(_LACKING)
    fields.drop(*_IGNORED)
    messages, places = _messages(fields)
    fields.check_tool_bytes()
    tools = list(fields.take_each("tools", _Tool, limits.RESPONSE_ITEMS))
    toolbox = _toolbox(tools)
    calls.places = Places(places, toolbox.places, "input_schema")
    choice = fields.take("tool_choice", _ToolChoice, _ToolChoice())
    thinking = fields.take("thinking", _Thinking, _Thinking())
    output = fields.take("output_config", _OutputConfig, _OutputConfig())
    earlier_format = fields.take("output_format", _Format, None)  # its place while it was in beta
    wanted = output.format or earlier_format
    metadata = decode(fields.metadata, _Metadata, "metadata") if fields.metadata else _Metadata()
    fields.set_default("stop", _stop_strings(fields))
    shows_reasoning = take_include_reasoning(fields) and thinking.display != "omitted"
    parameters = fields.sampling_parameters(
        tools=toolbox.tools,
        tool_choice=toolbox.choice(_tool_choice(choice, tools)),
        parallel_tool_calls=False if choice.disable_parallel_tool_use else None,
        reasoning_effort=_reasoning_effort(thinking, output),
        thinking_token_budget=thinking.budget_tokens if thinking.type == "enabled" else None,
        structured_outputs={"json": wanted.schema} if wanted else None,
        continue_final_message=_ends_in_a_prefill(messages) or None,
        user=metadata.user_id,
    )
    return ChatRequest(fields.model, msgspec.json.encode(messages), parameters, toolbox, shows_reasoning)


async def create_message(fields: Fields, calls: CallGroup) -> _Json | AsyncIterator[_Json]:
    """Serve /v1/messages."""
    streams = fields.take("stream", bool, default=False)
    max_tokens = fields.look("max_tokens", Annotated[int, Meta(ge=1)], None)
    request = _chat_request(fields, calls)
    writer = MessageWriter(f"msg_{calls.exchange.request_id}", fields.model_name, max_tokens)
    events = writer.write(request.events(calls, streams))
    if streams:
        return events
    async for _ in events:
        pass
    return writer.message


async def count_message_tokens(fields: Fields, calls: CallGroup) -> _Json:
    """Serve /v1/messages/count_tokens."""
    fields.drop("stream")
    return {"input_tokens": await _chat_request(fields, calls).count_tokens(calls)}
