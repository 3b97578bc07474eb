"""Reads the arguments of an earlier call, which are whatever a model wrote and a client kept of it."""

from typing import Any

import msgspec

_MAX_ENCODINGS = 3  # how often a client may have written the arguments as JSON
_MAX_DEPTH = 64  # a template recurses for each level
_WRAPPER_KEY = "arguments"


def read_arguments(sent: Any) -> dict[str, Any]:
    """Return the arguments as an object, which is all that templates take.

    What is no object, such as one that was cut off, becomes the value of a single key. So the model still
    sees what it wrote, and can make sense of the tool's complaint.
    """
    value = sent
    for _ in range(_MAX_ENCODINGS):
        if not isinstance(value, str):
            break
        try:
            value = msgspec.json.decode(value.strip() or "null")
        except (msgspec.DecodeError, RecursionError):
            break
    if _is_deeper(value, _MAX_DEPTH):
        value = sent if isinstance(sent, str) else msgspec.json.encode(sent).decode()
    if isinstance(value, dict):
        return value
    if value is None or value == []:
        return {}
    return {_WRAPPER_KEY: value}


def _is_deeper(value: Any, depth: int) -> bool:
    """Return whether `value` has more than `depth` levels of lists and objects."""
    if not isinstance(value, dict | list):
        return False
    members = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(member, depth - 1) for member in members)
