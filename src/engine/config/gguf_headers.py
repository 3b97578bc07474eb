"""Fetches only the headers of GGUF files on the hub. That is all that a plan needs."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from despina.engine.config.hub import Snapshot
from despina.engine.gguf.folder import temporary_cache
from despina.engine.gguf.header import BrokenHeader, Header, read_header
from despina.engine.gguf.rope import DIVISORS

_FIRST_BYTES = 1 << 16
_MAX_HEADER_BYTES = 1 << 28


def _fetch_start(snapshot: Snapshot, name: str, path: Path) -> Header:
    """Copy more and more of the file `name` to `path`, until its header is whole."""
    start = 0
    stop = _FIRST_BYTES
    while True:
        data = snapshot.read_range(name, start, stop)
        with path.open("ab") as file:
            file.write(data)
        try:
            return read_header(path)
        except BrokenHeader:
            if len(data) < stop - start or stop >= _MAX_HEADER_BYTES:
                raise
        start = stop
        stop *= 4


def fetch_headers(snapshot: Snapshot, names: Sequence[str]) -> Path:
    """Return a temporary folder with these files, which have holes in the place of their weights."""
    folder = Path(tempfile.mkdtemp(dir=temporary_cache().name))
    for name in names:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        header = _fetch_start(snapshot, name, path)
        with path.open("r+b") as file:
            if header.tensors:
                file.truncate(header.file_size)
            divisors = header.tensors.get(DIVISORS)  # which are a part of the config
            if divisors:
                file.seek(divisors.offset)
                file.write(snapshot.read_range(name, divisors.offset, divisors.offset + divisors.num_bytes))
    return folder
