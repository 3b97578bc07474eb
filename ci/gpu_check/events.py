"""Pass a part's findings to the runner as they come, as lines of JSON in a file."""

import json
import os
from typing import Any, BinaryIO

PATH_VARIABLE = "GPU_CHECK_EVENTS"


def emit(kind: str, **fields: Any) -> None:
    """Send one event. A part that was started by hand has nobody to send it to."""
    if path := os.environ.get(PATH_VARIABLE):
        with open(path, "a") as file:
            file.write(json.dumps([kind, fields]) + "\n")


def read_new(file: BinaryIO) -> list[tuple[str, dict[str, Any]]]:
    """Return the events written since the last call. Half a line is left for the next."""
    *lines, unfinished = file.read().split(b"\n")
    file.seek(-len(unfinished), os.SEEK_CUR)
    return [tuple(json.loads(line)) for line in lines]
