"""Translates the tools of /v1/chat/completions. If all are functions, they reach Triton unparsed."""

from typing import Any

import msgspec

from despina.gateway import limits
from despina.gateway.errors import ApiError
from despina.gateway.fields import Fields
from despina.gateway.toolbox import Toolbox

_Json = dict[str, Any]


class _Typed(msgspec.Struct, gc=False):
    type: str = "function"


def _has_only_functions(fields: Fields) -> bool:
    try:
        return all(tool.type == "function" for tool in fields.look("tools", list[_Typed], []))
    except ApiError:  # the engine says what is wrong with them
        return True


def _lifted(value: Any) -> Any:
    """Write a tool, a choice or a format as /v1/responses does: not under its type's name, but beside it."""
    if not isinstance(value, dict):
        return value
    kind = value.get("type")
    inner = value.get(kind) if isinstance(kind, str) else None
    return {**inner, "type": kind} if isinstance(inner, dict) else value


def _lifted_tool(value: Any) -> Any:
    tool = _lifted(value)
    if isinstance(tool, dict) and "format" in tool:
        return tool | {"format": _lifted(tool["format"])}
    return tool


def _lifted_with_members(value: Any) -> Any:
    """Lift a tool or a choice, and the tools that it lists."""
    lifted = _lifted_tool(value)
    if isinstance(lifted, dict) and isinstance(lifted.get("tools"), list):
        return lifted | {"tools": [_lifted_tool(tool) for tool in lifted["tools"]]}
    return lifted


def translate_tools(fields: Fields) -> Toolbox:
    """Leave in `tools` and `tool_choice` only what the engine takes."""
    toolbox = Toolbox()
    if _has_only_functions(fields):
        return toolbox
    fields.check_tool_bytes()
    for index, tool in enumerate(fields.take_each("tools", _Json, limits.RESPONSE_ITEMS)):
        toolbox.add(_lifted_with_members(tool), f"tools[{index}]")
    choice = _lifted_with_members(fields.take("tool_choice", str | _Json, None))
    fields.set_default("tools", toolbox.tools)
    fields.set_default("tool_choice", toolbox.choice(choice))
    return toolbox
