"""Rewrites the engine's errors to name what the client has sent, and not what that was translated to."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_MESSAGE = re.compile(r"(?<=`)messages\[(\d{1,9})\][^`]*")
_TOOL = re.compile(r"(?<=`)tools\[(\d{1,9})\](\.function\.parameters|\.function|\.custom)?")


class Places(NamedTuple):
    """Where in the client's request each of the engine's messages and tools has come from."""

    messages: Sequence[str] = ()
    tools: Sequence[str] = ()
    schema_key: str | None = None  # of a tool, unless the client nests its tools as the engine does

    def reword(self, error: str) -> str:
        return _TOOL.sub(self._tool, _MESSAGE.sub(self._message, error))

    def _message(self, found: re.Match[str]) -> str:
        """The place within the message is left out, since one of the client's parts may have made several."""
        index = int(found[1])
        return self.messages[index] if index < len(self.messages) else found[0]

    def _tool(self, found: re.Match[str]) -> str:
        index = int(found[1])
        if index >= len(self.tools):
            return found[0]
        inner = found[2] or ""
        if self.schema_key:
            inner = f".{self.schema_key}" if inner == ".function.parameters" else ""
        return self.tools[index] + inner
