"""Checks a request's `tools` and `tool_choice`, and reads what their schemas allow."""

from itertools import islice, product
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import unquote

import msgspec
from msgspec import Meta

from despina.errors import InvalidRequest

Schema = dict[str, Any]
GEMMA_KEY = r"[^{}\[\],:<\s][^{}\[\],:<]*"  # one that may stand without quotes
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
        allowed, is_parallel = _Allowed("required", [_convert(choice, _Tool, "tool_choice")]), False
    names = [tool.function.name for tool in allowed.tools]
    if unknown := [name for name in names if name not in indices] or ["no tool"] * (not names):
        raise InvalidRequest(f"`tool_choice` names {unknown[0]}, which is not among the `tools`")
    chosen = {indices[name]: functions[indices[name]] for name in names}
    return ToolChoice(chosen, allowed.mode == "required", is_parallel)


def _follow(reference: str, root: Schema) -> Any:
    target: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            target = target[
                int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")
            ]
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"the reference {reference:.100} leads nowhere") from error
    return target


def variants(schema: Any, root: Schema) -> list[Schema]:
    """List the alternatives of `schema`, a part of `root`, with references and unions resolved."""
    found, seen, waiting = list[Schema](), set(), [schema]
    while waiting:
        if id(one := waiting.pop()) in seen or one is False:
            continue
        seen.add(id(one))
        one = one if isinstance(one, dict) else {}
        if "$ref" in one:
            waiting.append(_follow(one["$ref"], root))
        elif "allOf" in one:
            own = {key: value for key, value in one.items() if key != "allOf"}
            found += map(
                _merged, islice(product([own], *(variants(part, root) for part in one["allOf"])), 64)
            )
        elif "properties" not in one and (parts := one.get("anyOf") or one.get("oneOf")):
            waiting += parts
        else:
            found.append(one)
    return found


def _merged(parts: tuple[Schema, ...]) -> Schema:
    merged = {key: value for part in parts for key, value in part.items()}
    if "properties" in merged:
        merged["properties"] = {key: one for part in parts for key, one in part.get("properties", {}).items()}
        merged["required"] = [key for part in parts for key in part.get("required", ())]
    return merged


def constants(variant: Schema) -> list[Any] | None:
    return [variant["const"]] if "const" in variant else variant.get("enum")


def types_of(variant: Schema) -> list[str]:
    if (values := constants(variant)) is not None:
        return [JSON_TYPES[type(value)] for value in values]
    stated = variant.get("type", "object" if "properties" in variant else list(JSON_TYPES.values()))
    return [stated] if isinstance(stated, str) else stated
