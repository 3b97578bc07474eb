"""A model's files, in a folder or on the Hugging Face hub."""

import json
import logging
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, model_info, snapshot_download
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import filter_repo_objects

from despina.engine.config.settings import Settings
from despina.errors import LoadError, describe

logger = logging.getLogger(__name__)

_NOT_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_HUB_SECONDS = 30
_GGUF = re.compile(r"(\.gguf|-gguf:\w+)$", re.IGNORECASE)  # a file, or a repository and its variant
_NO_GGUF = "is in GGUF, which is not supported; use the 16-bit checkpoint, with `quantization` int8 or int4"
_UNUSED_FILES = ["*/*", "*_results.json", "trainer_state.json"]
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


def _untagged(entries: dict[str, Any]) -> Any:
    """transformers writes a number that JSON lacks as an object, such as {"__float__": "Infinity"}."""
    return float(entries["__float__"]) if entries.keys() == {"__float__"} else entries


def read_json(path: Path) -> dict[str, Any] | None:
    """Return the JSON object in `path`, or None if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes(), object_hook=_untagged)) if path.is_file() else None
    except (OSError, TypeError, ValueError) as error:
        raise LoadError(f"cannot read {path}: {error}") from error


def _download(name: str, files: Iterable[str], revision: str | None, download_dir: str | None) -> list[Path]:
    """Download the files by name, as transformers does. Some mirrors do not list a repository's tree."""
    with ThreadPoolExecutor(8) as pool:
        downloads = {
            one: pool.submit(hf_hub_download, name, one, revision=revision, cache_dir=download_dir)
            for one in files
        }
    for file, download in downloads.items():
        if error := download.exception():  # without its template, say, a model would serve and be wrong
            raise LoadError(f"cannot download {file} of {name}. {describe(error)}") from error
    return [Path(download.result()) for download in downloads.values()]


def fetch(
    name: str, patterns: list[str], revision: str | None = None, download_dir: str | None = None
) -> Path:
    """Return the folder `name`, or that of the hub's model `name` with the files that match `patterns`."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder.absolute()
    failure = None
    try:
        stored = [
            one.rfilename for one in model_info(name, revision=revision, timeout=_HUB_SECONDS).siblings or ()
        ]
    except Exception as error:
        failure = error
    else:
        wanted = filter_repo_objects(stored, allow_patterns=patterns, ignore_patterns=_UNUSED_FILES)
        if paths := _download(name, wanted, revision, download_dir):
            return paths[0].parent  # another process may point the cache's branch elsewhere at any time
    try:
        cached = snapshot_download(
            name, revision=revision, cache_dir=download_dir, allow_patterns=[], local_files_only=True
        )
    except Exception as error:
        cause = failure or error
        raise LoadError(
            f"{name!r} is no folder, and the hub did not provide it. {describe(cause)}"
        ) from cause
    if failure and not isinstance(failure, OfflineModeIsEnabled):  # as transformers does, try what is there
        logger.warning("Using the files of %s that are in the cache. %s", name, describe(failure))
    return Path(cached)


def _with_rope(old: dict[str, Any], new: dict[str, Any] | None) -> dict[str, Any]:
    """Override `old`, a config's `rope_parameters`. Those that are not about scaling stay, unless given."""
    if any(isinstance(value, dict) for value in old.values()):
        if not new or not new.keys() <= old.keys():
            raise LoadError(f"`hf_overrides`: give `rope_parameters` for each of {', '.join(old)} by name")
        return old | {kind: _with_rope(old[kind] or {}, one) for kind, one in new.items()}
    return {key: value for key, value in old.items() if key in _NOT_SCALING} | (new or {})


def _overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """As in vLLM, the override of a part's config is merged into it, and any other value replaces the old."""
    config = dict(config)
    for key, value in overrides.items():
        rope = config.get("rope_parameters")  # transformers 4 wrote its entries as keys of their own
        if rope and key in ("rope_scaling", "rope_parameters"):
            config["rope_parameters"] = _with_rope(rope, value)
        elif rope and key in _NOT_SCALING:
            config["rope_parameters"] = rope | _with_rope(rope, {key: value})
        elif key.endswith("_config") and isinstance(value, dict) and isinstance(config.get(key), dict):
            config[key] = _overridden(config[key], value)
        else:
            config["rope_scaling" if key == "rope_parameters" and "rope_scaling" in config else key] = value
    return config


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    tokenizer_folder: Path
    revision: str | None = None
    download_dir: str | None = None
    model_impl: str = "auto"
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    quantization: str | None = None  # the setting

    @classmethod
    def open(cls, settings: Settings) -> "Checkpoint":
        """Fetch the config and tokenizer files only, so a model is refused before gigabytes arrive."""
        if _GGUF.search(settings.model):
            raise LoadError(f"{settings.model} {_NO_GGUF}")
        folder = fetch(settings.model, _SMALL_FILES, settings.revision, settings.download_dir)
        tokenizer_folder = folder
        name, revision = settings.tokenizer or settings.model, settings.tokenizer_revision
        if name != settings.model or revision not in (None, settings.revision):
            tokenizer_folder = fetch(name, _SMALL_FILES, revision, settings.download_dir)
        return cls(
            settings.model,
            folder,
            tokenizer_folder,
            settings.revision,
            settings.download_dir,
            settings.model_impl,
            settings.hf_overrides,
            settings.quantization,
        )

    def read_json(self, name: str) -> dict[str, Any] | None:
        return read_json(self.folder / name)

    def read_config(self) -> dict[str, Any]:
        """Return config.json with `hf_overrides` applied."""
        if (config := self.read_json("config.json")) is None:
            is_gguf = "gguf" in self.name.lower() or any(self.folder.glob("*.gguf"))
            raise LoadError(f"{self.name} {_NO_GGUF if is_gguf else 'has no config.json'}")
        return _overridden(config, self.hf_overrides)

    @property
    def is_mistral_format(self) -> bool:
        return (self.folder / "params.json").is_file() and not (self.folder / "config.json").is_file()

    def weight_files(self) -> list[Path]:
        """Return the paths of the weights, downloading any that are missing. Safetensors come first."""
        singles = (
            ["consolidated.safetensors"]
            if self.is_mistral_format
            else ["model.safetensors", "pytorch_model.bin"]
        )
        lacks = []
        for single in singles:
            index = self.read_json(f"{single}.index.json")
            # The single file comes first, as in transformers: saving over shards leaves their index behind.
            choices = [[single], sorted(set(index["weight_map"].values()))] if index else [[single]]
            for may_download, names in product([False, True], choices):
                folder = (
                    fetch(self.name, names, self.revision, self.download_dir) if may_download else self.folder
                )
                if not (missing := [name for name in names if not (folder / name).is_file()]):
                    return [folder / name for name in names]
            lacks.append(", ".join(missing))
        raise LoadError(f"{self.name} lacks {', and also '.join(lacks)}")
