"""A call of a tool in a model's reply. Auto-complete and the gateway import it, so it needs no parser."""

from typing import Any, NamedTuple


class ToolCall(NamedTuple):
    """A function that the model asks its client to call."""

    id: str
    name: str
    arguments: str  # a JSON object

    def as_openai(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": self.name, "arguments": self.arguments},
        }
