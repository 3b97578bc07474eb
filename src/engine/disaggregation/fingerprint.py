"""A digest of all that a block's bytes depend on, apart from what its key in the prefix cache covers."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path

import msgspec

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import Settings
from despina.engine.runner.model_runner import ModelRunner

_PIECE_BYTES = 4 << 20
_MODEL_FILES = ("config.json", "params.json", "hf_quant_config.json")
# A media item's key covers its file, and these say what the encoder is given for that.
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_MISTRAL_PROCESSOR_FILE = "tekken.json"
_CONFIG_FILES = (*_MODEL_FILES, *_PROCESSOR_FILES, _MISTRAL_PROCESSOR_FILE)


def _piece_digest(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return hashlib.sha256(file.read(_PIECE_BYTES)).digest()


def _file_digest(path: Path) -> str:
    """Hash every byte, since two fine-tunes may differ in one small tensor. Threads share the pieces."""
    offsets = range(0, path.stat().st_size, _PIECE_BYTES)
    with ThreadPoolExecutor(thread_name_prefix="despina-digest") as threads:
        digests = threads.map(partial(_piece_digest, path), offsets)
        return hashlib.sha256(b"".join(digests)).hexdigest()


def _weight_files(checkpoint: Checkpoint) -> list[Path]:
    gguf = checkpoint.gguf
    if gguf is None:
        return checkpoint.weight_files()
    if gguf.mmproj:
        return [*gguf.model, gguf.mmproj]
    return list(gguf.model)


def fingerprint_of(checkpoint: Checkpoint, settings: Settings, runner: ModelRunner) -> str:
    """Return a digest that two engines share if one can use the other's blocks. Their paths may differ."""
    model = runner.model
    layout = runner.pool.layout
    if settings.load_format == "dummy":
        weights = [f"random, from the seed {settings.seed or 0}"]
    else:
        weights = [_file_digest(path) for path in _weight_files(checkpoint)]
    facts = {
        # transformers has the media's processors, the rotary frequencies and many models' code.
        "versions": [version("despina"), version("transformers")],
        "weights": weights,
        "configs": [checkpoint.read_json(name) for name in _CONFIG_FILES],
        "overrides": settings.hf_overrides,
        "quantization": settings.quantization,
        "decoder": type(model.decoder).__name__,
        "dtypes": [str(model.dtype), str(model.precision), str(layout.dtype)],
        "device": model.device.type,
        "ranks": model.shard.num_ranks,
        "expert_parallel": settings.enable_expert_parallel,
        "layers": repr(list(layout.layers)),
        "states": repr(list(layout.states)),
        "block_size": layout.block_size,
    }
    return hashlib.sha256(msgspec.json.encode(facts, order="sorted")).hexdigest()
