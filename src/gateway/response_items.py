"""Turns the input items of /v1/responses into chat messages. The engine joins and pairs them."""

from typing import Any

import msgspec

from despina.gateway import limits
from despina.gateway.errors import ApiError
from despina.gateway.fields import decode
from despina.gateway.toolbox import Tool

_Json = dict[str, Any]
_TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text")
_HOSTED_RECORDS = ("mcp_list_tools", "mcp_approval_request", "mcp_approval_response")


class _Part(msgspec.Struct, gc=False):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None
    image_url: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    audio_url: str | None = None
    input_audio: msgspec.Raw = msgspec.Raw()


_Content = str | list[_Part] | None


class Item(msgspec.Struct):
    """An input item of any type. What differs between the types is left as JSON."""

    type: str | None = None
    id: str | None = None
    role: str = ""
    content: _Content = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    input: str | None = None
    arguments: msgspec.Raw = msgspec.Raw()
    action: msgspec.Raw = msgspec.Raw()
    operation: msgspec.Raw = msgspec.Raw()
    output: msgspec.Raw = msgspec.Raw()
    tools: msgspec.Raw = msgspec.Raw()

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or bool(self.type is None and self.id and not self.role)


def _part(part: _Part, place: str) -> _Json:
    has_text = part.text is not None or part.refusal is not None
    if part.type in _TEXT_PARTS and has_text:
        return {"type": "text", "text": part.text or part.refusal or ""}
    if part.type == "thinking":
        return {"type": "thinking", "thinking": part.thinking}
    if part.type in ("input_image", "computer_screenshot") and part.image_url:
        return {"type": "image_url", "image_url": part.image_url}
    if part.type == "input_audio" and part.input_audio:
        return {"type": "input_audio", "input_audio": part.input_audio}
    if part.type in ("input_audio", "audio_url") and part.audio_url:
        return {"type": "audio_url", "audio_url": part.audio_url}
    file = part.file_data or part.file_url
    if part.type == "input_file" and file:
        return {"type": "file", "file": {"file_data": file}}
    advice = "give `input_text`, `input_image` with `image_url`, or `input_file` with `file_data`"
    raise ApiError(400, f"`{place}`: {advice}; this `{part.type:.50}` is not supported", "input")


def _content(content: _Content, place: str) -> str | list[_Json] | None:
    if isinstance(content, list):
        return [_part(part, f"{place}[{index}]") for index, part in enumerate(content)]
    return content


def _as_text(data: msgspec.Raw, place: str) -> str:
    """Return the string that `data` is, or else its JSON."""
    if memoryview(data)[:1] == b'"':
        return decode(data, str, "input", place)
    return bytes(data).decode(errors="replace")


def _output(data: msgspec.Raw, place: str) -> str | list[_Json] | None:
    """Return a tool's output. An object is shown to the model as its JSON."""
    if memoryview(data)[:1] in (b"", b"{"):
        return _as_text(data, place)
    return _content(decode(data, _Content, "input", place), place)


class Conversation:
    """Collects at most one message for each item."""

    def __init__(self) -> None:
        self.messages: list[_Json] = []
        self.places: list[str] = []  # of each message's item
        self.tools: dict[str, _Json] = {}  # that items have brought, by their places
        self._tool_bytes = limits.Budget(limits.TOOL_BYTES)

    def add(self, item: Item, place: str) -> None:
        self._translate(item, place)
        if len(self.places) < len(self.messages):
            self.places.append(place)

    def _translate(self, item: Item, place: str) -> None:
        kind = item.type or "message"
        if kind == "message":
            self._add_message(item, place)
        elif kind == "reasoning":
            self._add_reasoning(item)
        elif kind == "function_call":
            self._add_call(item, "function", arguments=_as_text(item.arguments, f"{place}.arguments"))
        elif kind == "custom_tool_call":
            self._add_call(item, "custom", input=item.input or "")
        elif kind in ("function_call_output", "custom_tool_call_output"):
            self._add_result(item, _output(item.output, f"{place}.output"))
        elif kind == "additional_tools":
            self._add_tools(item, place)
        elif kind.endswith(("_call", "_output")) or kind in _HOSTED_RECORDS:
            self._add_built_in(item, kind, place)
        else:
            raise ApiError(400, f"`{place}`: the type `{kind:.50}` is not supported", "input")

    def _add_message(self, item: Item, place: str) -> None:
        if not item.role:
            raise ApiError(400, f"`{place}` needs a `role`, or a `type` other than `message`", "input")
        content = _content(item.content, f"{place}.content")
        self.messages.append({"role": item.role, "content": content})

    def _add_reasoning(self, item: Item) -> None:
        thought = item.content
        if isinstance(thought, list):
            thought = "".join(part.text or "" for part in thought)
        if thought:
            self.messages.append({"role": "assistant", "reasoning": thought})

    def _add_call(self, item: Item, kind: str, **keys: str) -> None:
        tool = Tool(item.name or "", item.namespace)
        call = {"id": item.call_id or "", "type": kind, kind: {"name": tool.flat_name, **keys}}
        self.messages.append({"role": "assistant", "tool_calls": [call]})

    def _add_result(self, item: Item, content: str | list[_Json] | None) -> None:
        self.messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})

    def _add_tools(self, item: Item, place: str) -> None:
        self._tool_bytes.spend(len(item.tools))
        tools = decode(item.tools, list[_Json], "input", f"{place}.tools")
        for index, tool in enumerate(tools):
            self.tools[f"{place}.tools[{index}]"] = tool

    def _add_built_in(self, item: Item, kind: str, place: str) -> None:
        """Add the use of a built-in tool that the client has run. One that a host ran has no `call_id`."""
        if kind == "local_shell_call_output":  # OpenAI's specification has its call's id under `id`
            item.call_id = item.call_id or item.id
        if not item.call_id:
            return
        if kind.endswith("_call"):
            arguments = _as_text(item.action or item.operation or item.arguments, place)
            self._add_call(item, "function", name=kind.removesuffix("_call"), arguments=arguments)
        elif kind == "computer_call_output":
            screenshot = decode(item.output, _Part, "input", f"{place}.output")
            self._add_result(item, [_part(screenshot, f"{place}.output")])
        else:
            self._add_result(item, _as_text(item.output or item.tools, place))
