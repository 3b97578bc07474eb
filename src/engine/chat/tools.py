"""Checks a request's `tools` and `tool_choice`."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from despina.engine.schemas.variant import Schema
from despina.errors import InvalidRequest

GEMMA_KEY = r"[^{}\[\],:<\s\x00-\x1f][^{}\[\],:<]*"  # one that may stand without quotes


class Function(msgspec.Struct, frozen=True):
    name: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.-]{1,128}\Z")]
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None

    @property
    def schema(self) -> Schema:
        return {"type": "object"} | (self.parameters or {"properties": {}})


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


class ToolChoice(NamedTuple):
    functions: dict[int, Function]  # that may be called, by their index in `tools`
    is_required: bool = False
    is_parallel: bool = True


def _convert(value: Any, kind: Any, place: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        cause = str(error).replace(" - at `$", f" at `{place}")
        raise InvalidRequest(f"`{place}` is not valid: {cause:.300}") from error


def read_tools(tools: list[Schema], choice: str | Schema | None, is_parallel: bool) -> ToolChoice:
    functions: dict[int, Function] = {}
    indices: dict[str, int] = {}
    for index, tool in enumerate(tools):
        function = functions[index] = _convert(tool, _Tool, f"tools[{index}]").function
        _convert(function.schema, _Parameters, f"tools[{index}].function.parameters")
        if indices.setdefault(function.name, index) != index:
            raise InvalidRequest(f"`tools[{index}]`: an earlier tool is also called {function.name}")
    if choice in (None, "auto", "none"):
        return ToolChoice({} if choice == "none" else functions, False, is_parallel)
    if isinstance(choice, str) and choice != "required":
        raise InvalidRequest(
            f"`tool_choice` cannot be {choice!r:.100}: use none, auto, required or a function"
        )
    if not functions:
        raise InvalidRequest("`tool_choice` asks for a call, but there are no `tools`")
    if choice == "required":
        return ToolChoice(functions, True, is_parallel)
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = _convert(choice.get("allowed_tools"), _Allowed, "tool_choice.allowed_tools")
    else:
        allowed = _Allowed("required", [_convert(choice, _Tool, "tool_choice")])
        is_parallel = False
    names = [tool.function.name for tool in allowed.tools]
    if unknown := [name for name in names if name not in indices] or ["no tool"] * (not names):
        raise InvalidRequest(f"`tool_choice` names {unknown[0]}, which is not among the `tools`")
    chosen = {indices[name]: functions[indices[name]] for name in names}
    return ToolChoice(chosen, allowed.mode == "required", is_parallel)
