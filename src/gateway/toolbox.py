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
_MOST_NAME_LENGTH = 128  # as in the engine. A namespace's name is copied for each of its tools.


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


def _name_of(tool: _Json, place: str, key: str = "name") -> str:
    name = tool.get(key)
    if not isinstance(name, str) or len(name) > _MOST_NAME_LENGTH:
        raise ApiError(400, f"`{place}` needs a `{key}` of at most {_MOST_NAME_LENGTH} characters", place)
    return name


def _objects(tools: Any, place: str) -> list[_Json]:
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ApiError(400, f"`{place}` must be a list of objects", place)
    limits.RESPONSE_ITEMS.check(len(tools), place)
    return tools


def _named_tool(reference: _Json) -> Tool:
    namespace = _name_of(reference, "tool_choice", "namespace") if reference.get("namespace") else None
    return Tool(_name_of(reference, "tool_choice"), namespace, is_custom=reference["type"] == "custom")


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
        self.places: list[str] = []  # of each of those, in the request
        self._by_flat_name: dict[str, Tool] = {}
        self._by_namespace: dict[str, list[Tool]] = {}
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
        for definition, own_place in zip(brought.tools, brought.places, strict=True):
            flat_name = definition[definition["type"]]["name"]
            if flat_name not in self._by_flat_name:
                self._keep(brought.tool_named(flat_name), definition, own_place)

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
            (tool,) = self._chosen([choice])
            return _reference(tool)
        return self._allowed([choice], "required")

    def _allowed(self, tools: list[_Json], mode: Any) -> str | _Json:
        chosen = self._chosen(tools)
        if tools and not chosen:
            if mode == "auto":
                return "none"
            raise hosted_tool_error(tools[0].get("type"))
        allowed = {"mode": mode, "tools": [_reference(tool) for tool in chosen]}
        return {"type": "allowed_tools", "allowed_tools": allowed}

    def _chosen(self, references: list[_Json]) -> list[Tool]:
        """Return the tools that `references` name, but for the hosted ones."""
        tools = []
        namespaces = set()
        for reference in references:
            kind = reference.get("type")
            if kind == "namespace":
                namespaces.add(_name_of(reference, "tool_choice"))
            elif kind in ("function", "custom"):
                tools.append(_named_tool(reference))
        for name in sorted(namespaces):
            tools += self._members_of(name)
        return tools

    def _members_of(self, name: str) -> list[Tool]:
        members = self._by_namespace.get(name)
        if not members:
            message = f"`tool_choice` names the namespace {name:.100}, which is not among the `tools`"
            raise ApiError(400, message, "tool_choice")
        return members

    def _add_namespace(self, namespace: _Json, place: str) -> None:
        name = _name_of(namespace, place)
        about = namespace.get("description")
        for index, member in enumerate(_objects(namespace.get("tools"), f"{place}.tools")):
            own_place = f"{place}.tools[{index}]"
            described = {"type": "function", **member}
            if described["type"] not in ("function", "custom"):
                raise ApiError(400, f"`{own_place}` must be a function or a custom tool", own_place)
            if about and index == 0:  # only once, since it may be a whole manual
                own = member.get("description") or ""
                described["description"] = f"{own}\n\nAbout all `{name}` tools: {about}".lstrip()
            self._add_one(described, own_place, name)

    def _add_one(self, given: _Json, place: str, namespace: str | None = None) -> None:
        tool = Tool(_name_of(given, place), namespace, is_custom=given["type"] == "custom")
        definition = {key: value for key, value in given.items() if key in _KEYS[tool.kind]}
        definition["name"] = tool.flat_name
        if "format" in definition:
            definition["format"] = _nested_format(definition["format"])
        self._keep(tool, {"type": tool.kind, tool.kind: definition}, place)

    def _keep(self, tool: Tool, definition: _Json, place: str) -> None:
        self.tools.append(definition)
        self.places.append(place)
        self._by_flat_name[tool.flat_name] = tool
        if tool.namespace:
            self._by_namespace.setdefault(tool.namespace, []).append(tool)
