"""A call of a tool in a model's reply. Auto-complete and the gateway import it, so it needs no parser."""

from typing import Any, NamedTuple


class ToolCall(NamedTuple):
    """A function that the model asks its client to call."""

    id: str
    name: str
    arguments: str  # a JSON object or a custom tool's text, or its beginning if the call is cut off
    is_custom: bool = False

    def as_openai(self) -> dict[str, Any]:
        if self.is_custom:
            return {"id": self.id, "type": "custom", "custom": {"name": self.name, "input": self.arguments}}
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": self.name, "arguments": self.arguments},
        }


class ToolCallDelta(NamedTuple):
    """A piece of a call, as it is written. Only a call's first delta has its `id` and its `name`."""

    position: int  # of the call in its reply
    arguments: str
    id: str = ""
    name: str = ""
    is_custom: bool = False

    def as_json(self) -> dict[str, Any]:
        head = {"id": self.id, "name": self.name} if self.id else {}
        return {"index": self.position, **head, "input" if self.is_custom else "arguments": self.arguments}
