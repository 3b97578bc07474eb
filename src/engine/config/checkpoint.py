"""A model's files, in a folder or on the Hugging Face hub."""

import glob
import json
import re
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import msgspec

from despina.engine.config.hub import Snapshot
from despina.engine.config.settings import Settings
from despina.errors import LoadError

_NOT_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_POSITION_KEYS = ("rope_parameters", "rope_scaling", "max_position_embeddings", *_NOT_SCALING)
_GGUF = re.compile(r"(\.gguf|-gguf:\w+)$", re.IGNORECASE)  # a file, or a repository and its variant
_NO_GGUF = "is in GGUF, which is not supported; use the 16-bit checkpoint, with `quantization` int8 or int4"
_UNUSED_FILES = ["*/*", "*_results.json", "trainer_state.json"]
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
# A model would load without these, and answer wrongly. The last is for the modules of an embedder.
_DECISIVE_FILES = [
    "config.json",
    "params.json",
    "generation_config.json",
    "tokenizer_config.json",
    "hf_quant_config.json",
    "chat_template.j*",
    "additional_chat_templates/*.jinja",
    "modules.json",
    "[0-9]*_*/config.json",
]


def _untagged(entries: dict[str, Any]) -> Any:
    """transformers writes a number that JSON lacks as an object, such as {"__float__": "Infinity"}."""
    return float(entries["__float__"]) if entries.keys() == {"__float__"} else entries


def read_json(path: Path) -> dict[str, Any] | None:
    """Return the JSON object in `path`, or None if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes(), object_hook=_untagged)) if path.is_file() else None
    except (OSError, TypeError, ValueError) as error:
        raise LoadError(f"cannot read {path}: {error}") from error


def _superseded_files(folder: Path) -> list[str]:
    """Return the files that config.json stands in for. A cache that transformers filled lacks them."""
    if (config := read_json(folder / "config.json")) is None:
        return []
    return ["params.json", "hf_quant_config.json"] if config.get("quantization_config") else ["params.json"]


def _fetch_small_files(
    name: str, revision: str | None, download_dir: str | None
) -> tuple[Path, Snapshot | None]:
    """Return the folder `name`, or that of the hub's model `name` and the commit that it holds."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder.absolute(), None
    snapshot = Snapshot.open(name, revision, download_dir)
    folder = snapshot.download(_SMALL_FILES, _UNUSED_FILES, may_lack=True, is_quiet=True)
    return snapshot.download(_DECISIVE_FILES, _superseded_files(folder), is_quiet=True), snapshot


def _with_rope(old: dict[str, Any], new: dict[str, Any] | None) -> dict[str, Any]:
    """Override `old`, a config's `rope_parameters`. Those that are not about scaling stay, unless given."""
    if any(isinstance(value, dict) for value in old.values()):
        if not new or not new.keys() <= old.keys():
            raise LoadError(f"`hf_overrides`: give `rope_parameters` for each of {', '.join(old)} by name")
        return old | {kind: _with_rope(old[kind] or {}, one) for kind, one in new.items()}
    return {key: value for key, value in old.items() if key in _NOT_SCALING} | (new or {})


def _text_overrides(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return those of `overrides` that only the language model's part of `config` can honour."""
    only_in_text = config["text_config"].keys() - config.keys()
    return {key: value for key, value in overrides.items() if key in only_in_text or key in _POSITION_KEYS}


def _overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """As in vLLM, the override of a part's config is merged into it, and any other value replaces the old."""
    config = dict(config)
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = _overridden(config["text_config"], _text_overrides(config, overrides))
        # transformers fails on a scaled RoPE in a config without positions of its own.
        overrides = {key: one for key, one in overrides.items() if key in config or key not in _POSITION_KEYS}
    for key, value in overrides.items():
        rope = config.get("rope_parameters")  # transformers 4 wrote its entries as keys of their own
        if rope and key in ("rope_scaling", "rope_parameters"):
            config["rope_parameters"] = _with_rope(rope, value)
        elif rope and key in _NOT_SCALING:
            config["rope_parameters"] = rope | _with_rope(rope, {key: value})
        elif config.get("rope_scaling") and key in ("rope_scaling", "rope_parameters"):
            config["rope_scaling"] = _with_rope(config["rope_scaling"], value) or None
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
    snapshot: Snapshot | None = None  # if the model is the hub's
    tokenizer_snapshot: Snapshot | None = None
    model_impl: str = "auto"
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    quantization: str | None = None  # the setting
    is_for_generation: bool = False  # the settings say so, whatever a modules.json suggests

    @classmethod
    def open(cls, settings: Settings) -> "Checkpoint":
        """Fetch the config and tokenizer files only, so a model is refused before gigabytes arrive."""
        if _GGUF.search(settings.model):
            raise LoadError(f"{settings.model} {_NO_GGUF}")
        folder, snapshot = _fetch_small_files(settings.model, settings.revision, settings.download_dir)
        tokenizer_folder = folder
        tokenizer_snapshot = snapshot
        name = settings.tokenizer or settings.model
        revision = settings.tokenizer_revision
        if name != settings.model or revision not in (None, settings.revision):
            tokenizer_folder, tokenizer_snapshot = _fetch_small_files(name, revision, settings.download_dir)
        return cls(
            settings.model,
            folder,
            tokenizer_folder,
            snapshot,
            tokenizer_snapshot,
            settings.model_impl,
            settings.hf_overrides,
            settings.quantization,
            is_for_generation="generate" in (settings.runner, settings.task),
        )

    def pin(self, settings: Settings) -> Settings:
        """Return `settings` with commits for revisions, so that ranks and restarts read the same files."""
        speculative = settings.speculative_config
        if (draft := settings.speculation) and draft.model and not Path(draft.model).expanduser().is_dir():
            is_own = (draft.model, draft.revision) == (settings.model, settings.revision)
            own = self.snapshot if is_own else None
            snapshot = own or Snapshot.open(draft.model, draft.revision, settings.download_dir)
            speculative = speculative | {"revision": snapshot.commit}
        return msgspec.structs.replace(
            settings,
            revision=self.snapshot.commit if self.snapshot else settings.revision,
            tokenizer_revision=self.tokenizer_snapshot.commit if self.tokenizer_snapshot else None,
            speculative_config=speculative,
        )

    def read_json(self, name: str) -> dict[str, Any] | None:
        return read_json(self.folder / name)

    def read_config(self) -> dict[str, Any]:
        """Return config.json with `hf_overrides` applied."""
        if (config := self.read_json("config.json")) is None:
            is_gguf = "gguf" in self.name.lower() or any(self.folder.glob("*.gguf"))
            raise LoadError(f"{self.name} {_NO_GGUF if is_gguf else 'has no config.json'}")
        return _overridden(config, deepcopy(self.hf_overrides))  # transformers writes into its RoPE entries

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
                if may_download and self.snapshot:
                    # With the index, something matches even if the model is in shards.
                    self.snapshot.download([*map(glob.escape, names), f"{single}.index.json"], may_lack=True)
                if not (missing := [name for name in names if not (self.folder / name).is_file()]):
                    return [self.folder / name for name in names]
            lacks.append(", ".join(missing))
        raise LoadError(f"{self.name} lacks {', and also '.join(lacks)}")
