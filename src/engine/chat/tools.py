"""Checks a request's `tools` and `tool_choice`, and reads what their schemas allow."""

import re
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import unquote

import msgspec
from msgspec import Meta

from despina.errors import InvalidRequest

Schema = dict[str, Any]
JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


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
    if (name := _convert(choice, _Tool, "tool_choice").function.name) not in indices:
        raise InvalidRequest(f"`tool_choice` names {name}, which is not among the `tools`")
    return ToolChoice({indices[name]: functions[indices[name]]}, True, False)


def _follow(reference: str, root: Schema) -> Any:
    target: Any = root
    try:
        for step in re.split("/", unquote(reference.removeprefix("#")))[1:]:
            target = target[
                int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")
            ]
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"the reference {reference:.100} leads nowhere") from error
    return target


def variants(schema: Any, root: Schema) -> list[Schema]:
    """List the alternatives of `schema`, a part of `root`, with references and unions resolved."""
    found, seen, waiting = [], set(), [schema]
    while waiting:
        if id(one := waiting.pop()) in seen or one is False:
            continue
        seen.add(id(one))
        one = one if isinstance(one, dict) else {}
        if "$ref" in one:
            waiting.append(_follow(one["$ref"], root))
        elif "properties" not in one and (
            parts := one.get("anyOf") or one.get("oneOf") or one.get("allOf", [])[:1]
        ):
            waiting += parts
        else:
            found.append(one)
    return found


def constants(variant: Schema) -> list[Any] | None:
    return [variant["const"]] if "const" in variant else variant.get("enum")


def types_of(variant: Schema) -> list[str]:
    if (values := constants(variant)) is not None:
        return [JSON_TYPES[type(value)] for value in values]
    stated = variant.get("type", "object" if "properties" in variant else list(JSON_TYPES.values()))
    return [stated] if isinstance(stated, str) else stated
