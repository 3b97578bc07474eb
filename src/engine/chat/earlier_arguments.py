"""Reads the arguments of an earlier call, which are whatever a model wrote and a client kept of it."""

from typing import Any

import msgspec

_MAX_ENCODINGS = 3  # how often a client may have written the arguments as JSON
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
    if isinstance(value, dict):
        return value
    if value is None or value == []:
        return {}
    return {_WRAPPER_KEY: value}
