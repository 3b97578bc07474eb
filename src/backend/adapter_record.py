"""What has been done to a model's adapters since the server started, for the instances that load later.

It is kept in the temporary folder, to outlive every instance, and under `despina serve` Triton too.
"""

import hashlib
import os
import tempfile
from pathlib import Path

import msgspec
import psutil

from despina.backend.lifeline import ADDRESS_VARIABLE
from despina.errors import LoadError

_START_TIME_FIELD = 19  # in /proc/PID/stat, counted from the end of the command's name


class Entry(msgspec.Struct):
    """The last change of one name."""

    name: str
    listed_folder: str | None  # what multi_lora.json said of the name at that time
    path: str | None = None  # None if the name was unloaded
    digest: str = ""


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _server_identity() -> list[object]:
    """Return what tells this run of the server from any other, even one with the same process id."""
    process_id = os.getppid()
    if ADDRESS_VARIABLE in os.environ:  # Triton's parent is `despina serve`
        process_id = psutil.Process(process_id).ppid()
    status = Path(f"/proc/{process_id}/stat").read_bytes()
    _, _, after_name = status.rpartition(b")")
    start_ticks = after_name.split()[_START_TIME_FIELD]
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    namespace = os.stat("/proc/self/ns/pid").st_ino
    return [boot_id, namespace, process_id, start_ticks]


class AdapterRecord:
    """A folder with a small file for each name. The instances share it, and all write the same."""

    def __init__(self, model: list[str | None]) -> None:
        """`model` names the model and its weights. Other weights have a record of their own."""
        key = _digest([_server_identity(), model])
        self._folder = Path(tempfile.gettempdir(), f"despina-adapters-{key}")

    def read(self) -> list[Entry]:
        if not self._folder.exists():
            return []
        self._check_owner()
        files = self._folder.glob("*.json")
        return [msgspec.json.decode(file.read_bytes(), type=Entry) for file in files]

    def write(self, entry: Entry) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._check_owner()
        file = self._folder / f"{_digest(entry.name)}.json"
        if entry.path is None and entry.listed_folder is None:  # no instance would start with this name
            file.unlink(missing_ok=True)
            return
        with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as draft:
            draft.write(msgspec.json.encode(entry))
        os.replace(draft.name, file)

    def _check_owner(self) -> None:
        if self._folder.lstat().st_uid != os.geteuid():
            raise LoadError(f"{self._folder} belongs to another user; set TMPDIR to a private folder")
