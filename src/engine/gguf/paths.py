"""The files of a GGUF model, and what their names say."""

import re
from dataclasses import dataclass
from pathlib import Path

SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)


@dataclass(frozen=True)
class GgufPaths:
    """The files that a model is served from."""

    model: tuple[Path, ...]
    mmproj: Path | None = None  # a vision model's tower and projector
    are_headers: bool = False  # they are temporary, and have holes where the weights would be


def split_names(name: str) -> list[str]:
    """Return the names of all the files of the model to which the file `name` belongs, in their order."""
    match = SPLIT.fullmatch(name)
    if not match or not int(match["count"]):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{number:05d}-of-{count}{suffix}" for number in range(1, int(count) + 1)]
