"""A digest of all that a block's bytes depend on, apart from what its key in the prefix cache covers."""

import hashlib
import os
from importlib.metadata import version
from pathlib import Path

import msgspec

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import Settings
from despina.engine.runner.model_runner import ModelRunner

# To hash a large model whole would take minutes. So of a large file, only the start of each stretch counts.
_SMALL_FILE_BYTES = 64 << 20
_STRETCH_BYTES = 1 << 20
_SAMPLE_BYTES = 4 << 10
_MODEL_FILES = ("config.json", "params.json", "hf_quant_config.json")
# A media item's key covers its file, and these say what the encoder is given for that.
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_CONFIG_FILES = (*_MODEL_FILES, *_PROCESSOR_FILES)


def _file_digest(path: Path) -> str:
    size = path.stat().st_size
    sample_bytes = _STRETCH_BYTES if size <= _SMALL_FILE_BYTES else _SAMPLE_BYTES
    digest = hashlib.sha256(size.to_bytes(8))
    with path.open("rb") as file:
        for offset in range(0, size, _STRETCH_BYTES):
            digest.update(os.pread(file.fileno(), sample_bytes, offset))
    return digest.hexdigest()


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
        "version": version("despina"),
        "weights": weights,
        "configs": [checkpoint.read_json(name) for name in _CONFIG_FILES],
        "overrides": settings.hf_overrides,
        "quantization": settings.quantization,
        "decoder": type(model.decoder).__name__,
        "dtypes": [str(model.dtype), str(model.precision), str(layout.dtype)],
        "device": model.device.type,
        "ranks": model.shard.num_ranks,
        "layers": repr(list(layout.layers)),
        "states": repr(list(layout.states)),
        "block_size": layout.block_size,
    }
    return hashlib.sha256(msgspec.json.encode(facts, order="sorted")).hexdigest()
