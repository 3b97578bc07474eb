"""An opened GGUF model, which may be split over several files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from despina.engine.gguf.header import GgufTensor, Header, read_header
from despina.errors import LoadError


def _check_size(path: Path, header: Header) -> None:
    size = path.stat().st_size
    if size < header.file_size:
        raise LoadError(
            f"{path} is cut short: it has {size:,} bytes, and its tensors need {header.file_size:,}"
        )


def _check_splits(paths: Sequence[Path], headers: Sequence[Header]) -> None:
    """Refuse files that are not exactly the parts of one model, each in its place."""
    num_tensors = sum(len(header.tensors) for header in headers)
    for index, (path, header) in enumerate(zip(paths, headers, strict=True)):
        count = header.metadata.get("split.count") or 1
        own_index = header.metadata.get("split.no", 0)
        if (own_index, count) != (index, len(paths)):
            raise LoadError(
                f"{path} is part {own_index + 1} of {count}, but its name makes it part {index + 1} of "
                f"{len(paths)}; split files are named as in model-00001-of-00002.gguf"
            )
    for path, header in zip(paths, headers, strict=True):
        if header.metadata.get("split.tensors.count", num_tensors) != num_tensors:
            raise LoadError(f"{path} and the other split files are not of one model")


@dataclass(frozen=True)
class GgufFile:
    """The metadata and the tensors of a model, or of a vision model's projector."""

    path: Path  # of the first file
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]

    @classmethod
    def open(cls, paths: Sequence[Path]) -> Self:
        """Read the headers of a model's files, which are in their order."""
        headers = [read_header(path) for path in paths]
        _check_splits(paths, headers)
        tensors: dict[str, GgufTensor] = {}
        for path, header in zip(paths, headers, strict=True):
            _check_size(path, header)
            if not tensors.keys().isdisjoint(header.tensors):
                raise LoadError(f"{path} repeats tensors of the other split files")
            tensors |= header.tensors
        return cls(paths[0], headers[0].metadata, tensors)

    @property
    def architecture(self) -> str:
        return str(self.require("general.architecture"))

    def require(self, key: str) -> Any:
        """Return the value of `key`, without which the file cannot be served."""
        if key not in self.metadata:
            raise LoadError(f"{self.path} lacks the key `{key}`")
        return self.metadata[key]
