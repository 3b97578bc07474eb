"""Checks a request's `tools` and `tool_choice`."""

from typing import Any, Literal, NamedTuple

import msgspec

from despina.engine.chat.custom_tools import CustomTool, ToolName
from despina.engine.schemas.loosening import loosened
from despina.engine.schemas.plain_schema import plain_schema
from despina.engine.schemas.variant import Schema
from despina.errors import InvalidRequest

GEMMA_KEY = r"[^{}\[\],:<\s\x00-\x1f][^{}\[\],:<]*"  # a key that Gemma may write without quotes


class Function(msgspec.Struct, frozen=True):
    """A tool that the model may call."""

    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    is_custom: bool = False  # its only argument is a custom tool's text

    @property
    def schema(self) -> Schema:
        """The schema of its arguments. Without `parameters`, it takes none."""
        parameters = self.parameters or {"properties": {}}
        return {"type": "object"} | parameters


class ToolChoice(NamedTuple):
    """Which calls a reply may or must have."""

    functions: dict[int, Function]  # that may be called, by their index in `tools`
    is_required: bool = False
    is_parallel: bool = True


class _SentFunction(msgspec.Struct):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class _FunctionTool(msgspec.Struct, tag="function"):
    function: _SentFunction

    @property
    def name(self) -> str:
        return self.function.name


class _CustomTool(msgspec.Struct, tag="custom"):
    custom: CustomTool

    @property
    def name(self) -> str:
        return self.custom.name


_Tool = _FunctionTool | _CustomTool


class _Allowed(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _Parameters(msgspec.Struct):
    type: Literal["object"] = "object"
    properties: dict[str, Schema | bool] = {}
    required: list[str] | None = None


def read_tools(tools: list[Schema], choice: str | Schema | None, is_parallel: bool) -> ToolChoice:
    """Check `tools`, and return those that `choice` allows."""
    functions = _read_functions(tools)
    if choice == "none":
        return ToolChoice({}, is_parallel=is_parallel)
    if choice in (None, "auto"):
        return ToolChoice(functions, is_parallel=is_parallel)
    if isinstance(choice, str) and choice != "required":
        raise InvalidRequest(
            f"`tool_choice` cannot be {choice!r:.100}: use none, auto, required or a function"
        )
    if not functions:
        raise InvalidRequest("`tool_choice` asks for a call, but there are no `tools`")
    if choice == "required":
        return ToolChoice(functions, is_required=True, is_parallel=is_parallel)
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = _convert(choice.get("allowed_tools"), _Allowed, "tool_choice.allowed_tools")
        chosen = _choose(functions, allowed.tools)
        return ToolChoice(chosen, is_required=allowed.mode == "required", is_parallel=is_parallel)
    named = _convert(choice, _Tool, "tool_choice")
    chosen = _choose(functions, [named])
    return ToolChoice(chosen, is_required=True, is_parallel=False)


def as_template_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Return a checked tool as chat templates assume it: a function, with all of its optional keys."""
    if tool["type"] == "custom":
        custom = msgspec.convert(tool["custom"], CustomTool)
        described = {
            "name": custom.name,
            "description": custom.description,
            "parameters": custom.shown_schema,
        }
        tool = {"type": "function", "function": described}
    function = {}
    for key, value in tool["function"].items():
        if value is not None:
            function[key] = value
    if not function.get("description"):
        function["description"] = ""
    if not function.get("parameters"):
        function["parameters"] = {"type": "object", "properties": {}}
    return tool | {"function": function}


def with_plain_schema(tool: dict[str, Any]) -> dict[str, Any]:
    """Return a template's tool with a schema that any template can walk."""
    function = tool["function"]
    return tool | {"function": function | {"parameters": plain_schema(function["parameters"])}}


def _read_functions(tools: list[Schema]) -> dict[int, Function]:
    functions = {}
    names = set()
    for index, tool in enumerate(tools):
        place = f"tools[{index}]"
        function = _as_function(_convert(tool, _Tool, place), place)
        if function.name in names:
            raise InvalidRequest(f"`{place}`: an earlier tool is also called {function.name}")
        names.add(function.name)
        functions[index] = function
    return functions


def _as_function(tool: _Tool, place: str) -> Function:
    if isinstance(tool, _CustomTool):
        custom = tool.custom
        return Function(custom.name, custom.description, custom.schema, strict=True, is_custom=True)
    sent = tool.function
    function = Function(sent.name, sent.description, sent.parameters, sent.strict)
    if function.strict:
        _convert(function.schema, _Parameters, f"{place}.function.parameters")
        return function
    # Arguments are an object, whatever the schema says.
    parameters = loosened(function.schema) | {"type": "object"}
    return msgspec.structs.replace(function, parameters=parameters)


def _choose(functions: dict[int, Function], named: list[_Tool]) -> dict[int, Function]:
    """Return those of `functions` that `tool_choice` has `named`."""
    if not named:
        raise InvalidRequest("`tool_choice` names no tool, which is not among the `tools`")
    indices = {function.name: index for index, function in functions.items()}
    chosen = {}
    for tool in named:
        name = tool.name
        if name not in indices:
            raise InvalidRequest(f"`tool_choice` names {name}, which is not among the `tools`")
        index = indices[name]
        chosen[index] = functions[index]
    return chosen


def _convert(value: Any, kind: Any, place: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        cause = str(error).replace(" - at `$", f" at `{place}")
        raise InvalidRequest(f"`{place}` is not valid: {cause:.300}") from error
