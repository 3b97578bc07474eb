"""A model's files, in a folder or on the Hugging Face hub."""

import glob
import json
import posixpath
from copy import deepcopy
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from despina.engine.config.gguf_source import Source, check_gguf_settings
from despina.engine.config.hf_overrides import apply_overrides
from despina.engine.config.hub import Snapshot
from despina.engine.config.modules import Module, Obstacle, model_subfolder, read_modules
from despina.engine.config.settings import Settings
from despina.engine.gguf.folder import cached_folder
from despina.engine.gguf.paths import GgufPaths
from despina.errors import LoadError

_WEIGHT_FILES = ["model.safetensors", "pytorch_model.bin"]
_UNUSED_FILES = ["*/*", "*_results.json", "trainer_state.json"]
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json", "params.json"]
_MODULE_CONFIGS = "[0-9]*_*/config.json"
# A model would load without these, and answer wrongly. The last four are sentence-transformers'.
_DECISIVE_FILES = [
    "config.json",
    "params.json",
    "generation_config.json",
    "tokenizer_config.json",
    "hf_quant_config.json",
    "chat_template.j*",
    "additional_chat_templates/*.jinja",
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    _MODULE_CONFIGS,
]
# Model types of remote code, each with the type under which transformers has the same model.
_BUILT_IN_TYPES = {"kimi_k2": "deepseek_v3"}


def _untagged(entries: dict[str, Any]) -> Any:
    """Read a number that JSON lacks, which transformers writes as an object: {"__float__": "Infinity"}."""
    if entries.keys() == {"__float__"}:
        return float(entries["__float__"])
    return entries


def read_json(path: Path) -> dict[str, Any] | None:
    """Return the JSON object in `path`, or None if there is no such file."""
    try:
        if not path.is_file():
            return None
        return dict(json.loads(path.read_bytes(), object_hook=_untagged))
    except (OSError, TypeError, ValueError) as error:
        raise LoadError(f"cannot read {path}: {error}") from error


def _superseded_files(folder: Path) -> list[str]:
    """Return the files that config.json stands in for. A cache that transformers filled lacks them."""
    config = read_json(folder / "config.json")
    if config is None:
        return []
    if config.get("quantization_config"):
        return ["params.json", "hf_quant_config.json"]
    return ["params.json"]


class _Location(NamedTuple):
    root: Path
    subfolder: str  # in which sentence-transformers has put the model, if in any
    snapshot: Snapshot | None  # the commit that `root` holds, if it is the hub's

    @property
    def folder(self) -> Path:
        return self.root / self.subfolder


def _within(subfolder: str, patterns: list[str]) -> list[str]:
    return [posixpath.join(glob.escape(subfolder), pattern) for pattern in patterns]


def _listed_modules(root: Path) -> list[Module]:
    """Return none for a broken modules.json. That is refused later, unless the model is only to generate."""
    try:
        return read_modules(root)
    except Obstacle:
        return []


def _locate(root: Path, snapshot: Snapshot | None) -> _Location:
    """A modules.json that was copied from another checkpoint may name a subfolder which this one lacks."""
    subfolder = model_subfolder(_listed_modules(root))
    return _Location(root, subfolder if (root / subfolder).is_dir() else "", snapshot)


def _fetch_module_files(snapshot: Snapshot, root: Path) -> None:
    """Fetch the small files in the folders of sentence-transformers' modules."""
    modules = _listed_modules(root)
    subfolder = model_subfolder(modules)
    if subfolder:
        snapshot.download(_within(subfolder, _SMALL_FILES), may_lack=True, is_quiet=True)
        snapshot.download(_within(subfolder, _DECISIVE_FILES), is_quiet=True)
    configs = [posixpath.join(module.path, "config.json") for module in modules]
    # Those with the usual names have come already, or do not exist, as a Normalize module's may not.
    unusual = [name for name in configs if not fnmatch(name, _MODULE_CONFIGS)]
    lacking = [glob.escape(name) for name in unusual if not (root / name).is_file()]
    if lacking:
        snapshot.download(lacking, is_quiet=True)


def _fetch_small_files(source: Source) -> _Location:
    """Find a checkpoint's own folder, or the one that it has in the hub's cache."""
    snapshot = source.snapshot
    if snapshot is None:
        return _locate(source.folder, snapshot=None)
    folder = snapshot.download(_SMALL_FILES, _UNUSED_FILES, may_lack=True, is_quiet=True)
    # An offline cache may lack some of the small files, but none of these.
    folder = snapshot.download(_DECISIVE_FILES, _superseded_files(folder), is_quiet=True)
    _fetch_module_files(snapshot, folder)
    return _locate(folder, snapshot)


def _other_tokenizer(settings: Settings) -> _Location | None:
    """Fetch the tokenizer, if the settings name another than the model's own."""
    name = settings.tokenizer or settings.model
    revision = settings.tokenizer_revision
    if name == settings.model and revision in (None, settings.revision):
        return None
    source = Source.open(name, revision, settings.download_dir)
    if source.choice:
        raise LoadError(f"`tokenizer` must be a folder or a repository, and not a file of one: {name}")
    return _fetch_small_files(source)


@dataclass(frozen=True)
class Checkpoint:
    """The folders of a model and its tokenizer, with the settings that say how to read them."""

    name: str
    folder: Path
    tokenizer_folder: Path
    snapshot: Snapshot | None = None  # if the model is the hub's
    tokenizer_snapshot: Snapshot | None = None
    model_impl: str = "auto"
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    quantization: str | None = None  # the setting
    is_for_generation: bool = False  # the settings say so, whatever a modules.json suggests
    subfolder: str = ""  # the end of `folder`, if sentence-transformers has put the model below its own files
    gguf: GgufPaths | None = None  # then `folder` is in our cache, and has what these files' metadata say

    @classmethod
    def open(cls, settings: Settings, needs_weights: bool = True) -> "Checkpoint":
        """Fetch the config and tokenizer files only, so a model is refused before gigabytes arrive.

        GGUF has them in one file with the weights, which is fetched whole if the caller `needs_weights`.
        """
        source = Source.open(settings.model, settings.revision, settings.download_dir)
        is_gguf = source.holds_gguf(settings)
        check_gguf_settings(settings, is_gguf)
        tokenizer = _other_tokenizer(settings)
        gguf = None
        model_impl = settings.model_impl
        if is_gguf:
            gguf = source.gguf_paths(settings, needs_weights, has_own_tokenizer=tokenizer is None)
            folder = cached_folder(gguf, has_own_tokenizer=tokenizer is None)
            model = _Location(folder, "", source.snapshot)
            model_impl = "despina"
        else:
            model = _fetch_small_files(source)
        tokenizer = tokenizer or model
        return cls(
            name=settings.model,
            folder=model.folder,
            subfolder=model.subfolder,
            tokenizer_folder=tokenizer.folder,
            snapshot=model.snapshot,
            tokenizer_snapshot=tokenizer.snapshot,
            model_impl=model_impl,
            hf_overrides=settings.hf_overrides,
            quantization=settings.quantization,
            is_for_generation="generate" in (settings.runner, settings.task),
            gguf=gguf,
        )

    def pin(self, settings: Settings) -> Settings:
        """Return `settings` with commits for revisions, so that ranks and restarts read the same files."""
        speculative_config = settings.speculative_config
        draft_snapshot = self._draft_snapshot(settings)
        if draft_snapshot:
            speculative_config = speculative_config | {"revision": draft_snapshot.commit}
        return msgspec.structs.replace(
            settings,
            revision=self.snapshot.commit if self.snapshot else settings.revision,
            tokenizer_revision=self.tokenizer_snapshot.commit if self.tokenizer_snapshot else None,
            speculative_config=speculative_config,
        )

    def _draft_snapshot(self, settings: Settings) -> Snapshot | None:
        """Return the draft model's commit, if there is a draft model and it comes from the hub."""
        draft = settings.speculation
        if draft is None or not draft.model:
            return None
        is_the_target = draft.model == settings.model and draft.revision == settings.revision
        if is_the_target and self.snapshot:
            return self.snapshot
        return Source.open(draft.model, draft.revision, settings.download_dir).snapshot

    @property
    def root(self) -> Path:
        """The folder that holds sentence-transformers' modules.json, if there is one."""
        depth = len(Path(self.subfolder).parts)
        return self.folder.parents[depth - 1] if depth else self.folder

    def read_json(self, name: str) -> dict[str, Any] | None:
        return read_json(self.folder / name)

    def read_config(self) -> dict[str, Any]:
        """Return config.json with `hf_overrides` applied, and with transformers' name for its type."""
        config = self.read_json("config.json")
        if config is None:
            raise LoadError(f"{self.name} has no config.json")
        if str(config.get("model_type")) in _BUILT_IN_TYPES:
            config["model_type"] = _BUILT_IN_TYPES[config["model_type"]]
        overrides = deepcopy(self.hf_overrides)  # transformers writes into its RoPE entries
        return apply_overrides(config, overrides)

    @property
    def may_take_media(self) -> bool:
        """Whether it has a processor's files. Only its family knows for sure."""
        return any((self.folder / name).is_file() for name in _PROCESSOR_FILES)

    @property
    def is_mistral_format(self) -> bool:
        has_params = (self.folder / "params.json").is_file()
        has_config = (self.folder / "config.json").is_file()
        return has_params and not has_config

    def weight_files(self) -> list[Path]:
        """Return the paths of the weights, downloading any that are missing. Safetensors come first."""
        single_names = _WEIGHT_FILES
        if self.is_mistral_format:
            single_names = ["consolidated.safetensors"]
        lacking = []
        for single_name in single_names:
            names = self._find_weights(single_name)
            missing = self._missing(names)
            if not missing:
                return [self.folder / name for name in names]
            lacking.append(", ".join(missing))
        raise LoadError(f"{self.name} lacks {', and also '.join(lacking)}")

    def module_weight_file(self, path: str) -> Path:
        """Return the weights of the sentence-transformers module at `path`, downloading them if need be."""
        names = [posixpath.join(path, name) for name in _WEIGHT_FILES]
        for name in names:
            if (self.root / name).is_file():
                return self.root / name
        if self.snapshot:
            for name in names:
                self.snapshot.download([glob.escape(name)], may_lack=True, is_quiet=True)
                if (self.root / name).is_file():
                    return self.root / name
        raise LoadError(f"{self.name} lacks {', and also '.join(names)}")

    def _find_weights(self, single_name: str) -> list[str]:
        """Return the file called `single_name`, or else the shards that its index lists.

        The single file comes first, as in transformers, because saving over shards leaves their index behind.
        Nothing is downloaded if either is here already. If neither can be had, some of the result is missing.
        """
        index_name = f"{single_name}.index.json"
        choices = [[single_name]]
        index = self.read_json(index_name)
        if index:
            choices.append(sorted(set(index["weight_map"].values())))
        for names in choices:
            if not self._missing(names):
                return names
        if self.snapshot:
            for names in choices:
                # With the index, something matches even if the model is in shards.
                patterns = [*map(glob.escape, names), index_name]
                self.snapshot.download(_within(self.subfolder, patterns), may_lack=True)
                if not self._missing(names):
                    return names
        return choices[-1]

    def _missing(self, names: list[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).is_file()]
