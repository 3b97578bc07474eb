"""Finds the GGUF files that the setting `model` means, in a folder or on the hub."""

import glob
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from despina.engine.config.gguf_names import choose_mmproj, choose_model, is_gguf, is_mmproj
from despina.engine.config.hub import Snapshot
from despina.engine.config.settings import Settings
from despina.engine.gguf.folder import cached_folder
from despina.engine.gguf.paths import GgufPaths, split_names
from despina.errors import LoadError

logger = logging.getLogger(__name__)

_OWN_WEIGHTS = (".safetensors", ".bin")


def _split_name(name: str) -> tuple[str, str | None]:
    """Split a model's name into a folder or a repository, and any choice of a GGUF file in it."""
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return name, None
    if os.path.isfile(path):
        if path.startswith("/proc/"):  # a descriptor, which stands for a name that is not ASCII
            path = os.path.realpath(path)
        folder, file = os.path.split(os.path.abspath(path))
        return folder, file
    place, colon, choice = name.rpartition(":")
    if colon and place and choice and "://" not in name:
        return place, choice
    if not is_gguf(name):
        return name, None
    owner, *rest = name.split("/", 2)
    if len(rest) < 2 or not owner or os.path.isdir(os.path.expanduser(owner)):
        raise LoadError(f"there is no file {name}")
    return f"{owner}/{rest[0]}", rest[1]


def _names_in(folder: Path, patterns: Sequence[str]) -> list[str]:
    """List the files, without those that macOS puts beside each one that it copies."""
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    files = (path for path in paths if path.is_file() and not path.name.startswith("._"))
    return [str(path.relative_to(folder)) for path in files]


class Source(NamedTuple):
    """The folder or the repository that a model's name means. It may or may not hold GGUF files."""

    place: str
    choice: str | None  # of a GGUF model there: its file, or a tag such as Q4_K_M
    snapshot: Snapshot | None

    @classmethod
    def open(cls, name: str, revision: str | None, download_dir: str | None) -> Self:
        place, choice = _split_name(name)
        if Path(place).expanduser().is_dir():
            return cls(place, choice, snapshot=None)
        return cls(place, choice, Snapshot.open(place, revision, download_dir))

    @property
    def folder(self) -> Path:
        if self.snapshot:
            return self.snapshot.cached_folder()
        return Path(self.place).expanduser().absolute()

    @property
    def _is_only_cache(self) -> bool:
        """Whether the hub did not answer. The cache may then lack some of the repository's files."""
        return self.snapshot is not None and self.snapshot.files is None

    def names(self) -> list[str]:
        """List its files. Without the hub, those are the ones in the cache."""
        if self.snapshot and self.snapshot.files is not None:
            return list(self.snapshot.files)
        if self.snapshot:
            return _names_in(self.folder, ["**/*"])
        names = _names_in(self.folder, ["*"])
        if self.choice and self.choice not in names:  # a tag, or a file one folder down
            names += _names_in(self.folder, ["*/*"])
        return names

    def holds_gguf(self, settings: Settings) -> bool:
        """Say whether GGUF is meant. Unless it is asked for, a checkpoint beside it comes first."""
        if self.choice or "gguf" in (settings.load_format, settings.quantization):
            return True
        names = self.names()
        own_names = [name for name in names if "/" not in name]
        has_config = "config.json" in own_names or "params.json" in own_names
        has_weights = any(name.endswith(_OWN_WEIGHTS) for name in own_names)
        is_checkpoint = has_config and (has_weights or self._is_only_cache)
        return not is_checkpoint and any(map(is_gguf, names))

    def _model_names(self, names: list[str]) -> list[str]:
        place = self.place
        if self._is_only_cache:
            place = f"the cached copy of {place}"
        if not self.snapshot and self.choice and self.choice in names:  # a file may have any ending
            first = self.choice
        else:
            first = choose_model(place, names, self.choice, has_default=self.snapshot is not None)
        parts = split_names(first)
        missing = [name for name in parts if name not in names]
        if missing:
            raise LoadError(f"{place} lacks {', '.join(missing)}, of a model that is split")
        return parts

    def _mmproj_name(self, names: list[str], model: str, settings: Settings) -> str | None:
        """Return its name in this place, or the absolute path of one elsewhere."""
        if not settings.media_limit("image"):
            return None
        if settings.mmproj is None:
            found = choose_mmproj(names, model, is_one_model=self.snapshot is not None)
            if not found and any(map(is_mmproj, names)):
                message = "%s serves only text, as no mmproj has its name. The setting `mmproj` names one"
                logger.warning(message, settings.model)
            return found
        if settings.mmproj in names:
            return settings.mmproj
        path = Path(settings.mmproj).expanduser()
        if not path.is_file():
            raise LoadError(f"`mmproj` is {settings.mmproj}, which is no file, and is not in {self.place}")
        return str(path.absolute())

    def gguf_paths(self, settings: Settings, needs_weights: bool, has_own_tokenizer: bool) -> GgufPaths:
        """Return the model's files. Those on the hub are downloaded once their headers have been checked."""
        names = self.names()
        parts = self._model_names(names)
        mmproj = self._mmproj_name(names, parts[0], settings)
        wanted = [name for name in (*parts, mmproj) if name and name in names]

        def paths_in(folder: Path, are_headers: bool = False) -> GgufPaths:
            model = tuple(folder / name for name in parts)
            return GgufPaths(model, folder / mmproj if mmproj else None, are_headers)

        if self.snapshot is None:
            return paths_in(self.folder)
        logger.info("%s stands for %s", settings.model, ", ".join(wanted))
        if not all(map(self.snapshot.has_cached, wanted)):
            from despina.engine.config.gguf_headers import fetch_headers  # which imports the `gguf` library

            headers = paths_in(fetch_headers(self.snapshot, wanted), are_headers=True)
            if not needs_weights:
                return headers
            cached_folder(headers, has_own_tokenizer)  # which refuses what we cannot serve
        return paths_in(self.snapshot.download([glob.escape(name) for name in wanted]))


def check_gguf_settings(settings: Settings, is_gguf: bool) -> None:
    """Refuse the settings that only GGUF has for another model, and those that GGUF cannot have."""
    if not is_gguf:
        if settings.mmproj:
            raise LoadError(
                f"`mmproj` is only for GGUF, and {settings.model} is a checkpoint of another kind"
            )
        return
    speculation = settings.speculation
    if settings.load_format not in ("auto", "gguf"):
        setting = f"`load_format` {settings.load_format}"
    elif settings.model_impl == "transformers":
        setting = "`model_impl` transformers"
    elif speculation and speculation.method == "mtp":
        setting = "speculation by MTP"
    else:
        return
    raise LoadError(f"{settings.model} is in GGUF, for which {setting} is not supported")
