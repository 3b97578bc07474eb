"""Reads the metadata of a file's architecture, and refuses each key that nothing has read."""

from typing import Any

import numpy as np

from despina.engine.gguf.file import GgufFile
from despina.errors import LoadError

_REQUIRED: Any = object()
# Outside the architecture's own keys, llama.cpp computes by those that start so.
_COMPUTING_PREFIXES = ("adapter.", "prism.", "general.tensor_extra.")
# Some of Gemma 3's files describe the tower so. We go by the mmproj, as llama.cpp does.
_TOWER_PREFIXES = ("vision.", "mm.")


def shortest_float(value: float) -> float:
    """Return the number that was written as the float32 `value`, such as 0.6 for 0.60000002."""
    return float(str(np.float32(value)))


class Keys:
    """The keys of one architecture, named without its prefix: `block_count` for `llama.block_count`."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self._prefix = f"{file.architecture}."
        self._read: set[str] = set()

    def get(self, name: str, default: Any = _REQUIRED) -> Any:
        key = self._prefix + name
        self._read.add(key)
        if default is _REQUIRED:
            return self.file.require(key)
        return self.file.metadata.get(key, default)

    def refusal(self, name: str) -> LoadError:
        """Return the error for the value that the key `name` has."""
        value = self.get(name, None)
        return LoadError(
            f"{self.file.path} has `{self._prefix}{name}` of {value!r:.100}, which is not supported"
        )

    def count(self, name: str, default: int = _REQUIRED) -> int:
        """Read a whole number, which may be repeated for each layer. Only one that defaults to 0 may be 0."""
        value = self.get(name, default)
        if isinstance(value, list) and len(set(value)) == 1:
            value = value[0]
        lowest = 0 if default == 0 else 1
        if type(value) is not int or value < lowest:
            raise self.refusal(name)
        return value

    def number(self, name: str, default: float = _REQUIRED) -> float:
        """Read a number above 0. One that defaults to 0 may be 0."""
        value = self.get(name, default)
        is_positive = type(value) in (int, float) and 0 < value < np.inf
        if not is_positive and not value == default == 0:
            raise self.refusal(name)
        return shortest_float(value)

    def by_layer(self, name: str, num_layers: int, default: Any = _REQUIRED) -> list[int]:
        """Read a whole number or a flag for each layer. The file may have one for all."""
        value = self.get(name, default)
        values = value if isinstance(value, list) else [value] * num_layers
        if len(values) < num_layers or not all(isinstance(item, int) for item in values):
            raise self.refusal(name)
        return values[:num_layers]

    def expect(self, name: str, *allowed: Any) -> None:
        """Refuse the key `name` if it has another value than these."""
        if self.get(name, allowed[0]) not in allowed:
            raise self.refusal(name)

    def has_tensor(self, name: str) -> bool:
        return name in self.file.tensors

    def refuse_unread(self) -> None:
        prefixes = (self._prefix, *_COMPUTING_PREFIXES)
        of_tower = tuple(self._prefix + prefix for prefix in _TOWER_PREFIXES)
        computing = [key for key in self.file.metadata if key.startswith(prefixes)]
        unread = [key for key in computing if key not in self._read and not key.startswith(of_tower)]
        if unread:
            listed = ", ".join(f"`{key}`" for key in unread)
            raise LoadError(f"{self.file.path} has keys that are not supported: {listed}")
