"""Turns a client's tools into the engine's list of functions and custom tools, and finds the way back."""

from typing import Any, NamedTuple

from despina.gateway import limits
from despina.gateway.errors import ApiError

_Json = dict[str, Any]
# The kinds of tools that the engine takes, and the keys of each that a model is to see.
_KEYS = {
    "function": ("name", "description", "parameters", "strict"),
    "custom": ("name", "description", "format"),
}


class Tool(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # it takes a text, and not arguments

    @property
    def kind(self) -> str:
        return "custom" if self.is_custom else "function"

    @property
    def flat_name(self) -> str:
        """The name by which the model knows it."""
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


def _name_of(tool: _Json, place: str) -> str:
    name = tool.get("name")
    if not isinstance(name, str):
        raise ApiError(400, f"`{place}` needs a `name`", place)
    return name


def _objects(tools: Any, place: str) -> list[_Json]:
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ApiError(400, f"`{place}` must be a list of objects", place)
    limits.RESPONSE_ITEMS.check(len(tools), place)
    return tools


def _reference(tool: Tool) -> _Json:
    return {"type": tool.kind, tool.kind: {"name": tool.flat_name}}


def _nested_format(form: Any) -> Any:
    """Write a custom tool's format as chat completions do."""
    if not (isinstance(form, dict) and form.get("type") == "grammar"):
        return form
    return {"type": "grammar", "grammar": {key: value for key, value in form.items() if key != "type"}}


def hosted_tool_error(name: object) -> ApiError:
    """Return the refusal of a `tool_choice` that forces a tool which only its maker's servers can run."""
    message = f"`tool_choice` forces {name!r:.100}, a built-in tool that is not here; give it as a function"
    return ApiError(400, message, "tool_choice", "unsupported_parameter")


class Toolbox:
    """The tools of one request. They are given as /v1/responses writes them."""

    def __init__(self) -> None:
        self.tools: list[_Json] = []  # as the engine takes them
        self._by_flat_name: dict[str, Tool] = {}
        self._left_out: list[str] = []  # the types of the hosted tools

    def add(self, tool: _Json, place: str) -> None:
        """Add a tool. Any but a function, a custom tool or a namespace is hosted, and is left out."""
        kind = tool.get("type")
        if kind in ("function", "custom"):
            self._add_one(tool, place)
        elif kind == "namespace":
            self._add_namespace(tool, place)
        elif isinstance(kind, str):
            self._left_out.append(kind)
        else:
            raise ApiError(400, f"`{place}` needs a `type`", place)

    def add_unless_known(self, tool: _Json, place: str) -> None:
        """Add a tool that an item of the history brings. Another item, or `tools`, may have it too."""
        brought = Toolbox()
        brought.add(tool, place)
        for definition in brought.tools:
            flat_name = definition[definition["type"]]["name"]
            if flat_name not in self._by_flat_name:
                self._by_flat_name[flat_name] = brought.tool_named(flat_name)
                self.tools.append(definition)

    def tool_named(self, flat_name: str) -> Tool:
        return self._by_flat_name.get(flat_name) or Tool(flat_name)

    def choice(self, choice: str | _Json | None) -> str | _Json | None:
        """Translate `tool_choice`."""
        if choice == "required" and self._left_out and not self.tools:
            raise hosted_tool_error(self._left_out[0])
        if not isinstance(choice, dict):
            return choice
        if choice.get("type") == "allowed_tools":
            return self._allowed(_objects(choice.get("tools"), "tool_choice.tools"), choice.get("mode"))
        if choice.get("type") in ("function", "custom"):
            (tool,) = self._chosen(choice)
            return _reference(tool)
        return self._allowed([choice], "required")

    def _allowed(self, tools: list[_Json], mode: Any) -> str | _Json:
        chosen = [tool for given in tools for tool in self._chosen(given)]
        if tools and not chosen:
            if mode == "auto":
                return "none"
            raise hosted_tool_error(tools[0].get("type"))
        allowed = {"mode": mode, "tools": [_reference(tool) for tool in chosen]}
        return {"type": "allowed_tools", "allowed_tools": allowed}

    def _chosen(self, chosen: _Json) -> list[Tool]:
        kind = chosen.get("type")
        if kind not in ("function", "custom", "namespace"):
            return []
        name = _name_of(chosen, "tool_choice")
        if kind != "namespace":
            return [Tool(name, chosen.get("namespace"), is_custom=kind == "custom")]
        members = [tool for tool in self._by_flat_name.values() if tool.namespace == name]
        if not members:
            message = f"`tool_choice` names the namespace {name:.100}, which is not among the `tools`"
            raise ApiError(400, message, "tool_choice")
        return members

    def _add_namespace(self, namespace: _Json, place: str) -> None:
        name = _name_of(namespace, place)
        about = namespace.get("description")
        for index, member in enumerate(_objects(namespace.get("tools"), f"{place}.tools")):
            described = {"type": "function", **member}
            if about and index == 0:  # only once, since it may be a whole manual
                own = member.get("description") or ""
                described["description"] = f"{own}\n\nAbout all `{name}` tools: {about}".lstrip()
            self._add_one(described, f"{place}.tools[{index}]", name)

    def _add_one(self, given: _Json, place: str, namespace: str | None = None) -> None:
        tool = Tool(_name_of(given, place), namespace, is_custom=given["type"] == "custom")
        definition = {key: value for key, value in given.items() if key in _KEYS[tool.kind]}
        definition["name"] = tool.flat_name
        if "format" in definition:
            definition["format"] = _nested_format(definition["format"])
        self._by_flat_name[tool.flat_name] = tool
        self.tools.append({"type": tool.kind, tool.kind: definition})
