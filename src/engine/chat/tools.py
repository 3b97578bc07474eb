"""Checks a request's `tools` and `tool_choice`."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from despina.engine.schemas.variant import Schema
from despina.errors import InvalidRequest

GEMMA_KEY = r"[^{}\[\],:<\s\x00-\x1f][^{}\[\],:<]*"  # a key that Gemma may write without quotes


class Function(msgspec.Struct, frozen=True):
    """A tool that the model may call."""

    name: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.-]{1,128}\Z")]
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None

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


class _Tool(msgspec.Struct):
    type: Literal["function"]
    function: Function


class _Allowed(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _Parameters(msgspec.Struct):
    type: Literal["object"] = "object"
    properties: dict[str, Schema | bool] = {}
    required: list[str] = []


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


def with_optional_keys(tool: dict[str, Any]) -> dict[str, Any]:
    """Fill in a tool's optional keys, since chat templates assume them."""
    function = {}
    for key, value in tool["function"].items():
        if value is not None:
            function[key] = value
    if not function.get("description"):
        function["description"] = ""
    if not function.get("parameters"):
        function["parameters"] = {"type": "object", "properties": {}}
    return tool | {"function": function}


def _read_functions(tools: list[Schema]) -> dict[int, Function]:
    functions = {}
    names = set()
    for index, tool in enumerate(tools):
        place = f"tools[{index}]"
        function = _convert(tool, _Tool, place).function
        _convert(function.schema, _Parameters, f"{place}.function.parameters")
        if function.name in names:
            raise InvalidRequest(f"`{place}`: an earlier tool is also called {function.name}")
        names.add(function.name)
        functions[index] = function
    return functions


def _choose(functions: dict[int, Function], named: list[_Tool]) -> dict[int, Function]:
    """Return those of `functions` that `tool_choice` has `named`."""
    if not named:
        raise InvalidRequest("`tool_choice` names no tool, which is not among the `tools`")
    indices = {function.name: index for index, function in functions.items()}
    chosen = {}
    for tool in named:
        name = tool.function.name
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
