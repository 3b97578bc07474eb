"""A model's files, in a folder or on the Hugging Face hub."""

import json
import logging
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from despina.engine.config.settings import Settings
from despina.errors import LoadError, describe

logger = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


def read_json(path: Path) -> dict[str, Any] | None:
    """Return the JSON object in `path`, or None if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else None
    except (OSError, TypeError, ValueError) as error:
        raise LoadError(f"cannot read {path}: {error}") from error


def _fetch(name: str, patterns: list[str], revision: str | None, download_dir: str | None) -> Path:
    if (folder := Path(name).expanduser()).is_dir():
        return folder.absolute()
    try:
        snapshot = snapshot_download(
            name, revision=revision, cache_dir=download_dir, allow_patterns=patterns, ignore_patterns="*/*"
        )
        return Path(snapshot)
    except Exception as error:
        if partial := getattr(error, "snapshot_path", None):  # as transformers does, try what is there
            logger.warning("Using the files of %s that are in the cache. %s", name, error)
            return Path(partial)
        raise LoadError(
            f"{name!r} is no folder, and the hub did not provide it. {describe(error)}"
        ) from error


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    tokenizer_folder: Path
    revision: str | None = None
    download_dir: str | None = None

    @classmethod
    def open(cls, settings: Settings) -> "Checkpoint":
        """Fetch the config and tokenizer files only, so a model is refused before gigabytes arrive."""
        folder = _fetch(settings.model, _SMALL_FILES, settings.revision, settings.download_dir)
        tokenizer_folder = folder
        if settings.tokenizer not in (None, settings.model):
            tokenizer_folder = _fetch(str(settings.tokenizer), _SMALL_FILES, None, settings.download_dir)
        return cls(settings.model, folder, tokenizer_folder, settings.revision, settings.download_dir)

    def read_json(self, name: str) -> dict[str, Any] | None:
        return read_json(self.folder / name)

    @property
    def is_mistral_format(self) -> bool:
        return (self.folder / "params.json").is_file() and not (self.folder / "config.json").is_file()

    def weight_files(self) -> list[Path]:
        """Return the paths of the safetensors files, downloading any that are missing."""
        single = "consolidated.safetensors" if self.is_mistral_format else "model.safetensors"
        index = self.read_json(f"{single}.index.json")
        shards = sorted(set(index["weight_map"].values())) if index else [single]
        # The single file comes first, as in transformers: saving over shards leaves their index behind.
        for may_download, names in product([False, True], [[single], shards]):
            folder = (
                _fetch(self.name, names, self.revision, self.download_dir) if may_download else self.folder
            )
            if not (missing := [name for name in names if not (folder / name).is_file()]):
                return [folder / name for name in names]
        raise LoadError(
            f"{self.name} lacks {', '.join(missing)}; only safetensors weights are read. "
            "To convert others, load the model with transformers and call `save_pretrained`"
        )
