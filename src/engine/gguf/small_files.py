"""Describes a GGUF model in the small files of a transformers checkpoint."""

from importlib.metadata import version
from typing import Any

import numpy as np

from despina.engine.gguf.file import GgufFile
from despina.engine.gguf.header import GgufTensor
from despina.engine.gguf.keys import shortest_float
from despina.engine.gguf.mmproj import vision_files
from despina.engine.gguf.model import QUANTIZED_TYPES, GgufModel
from despina.engine.gguf.paths import GgufPaths
from despina.engine.gguf.tokenizer import special_token_ids, tokenizer_files
from despina.errors import LoadError

# By the ends of the keys that start with `general.sampling.`.
_SAMPLING_NAMES = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_OTHER_SAMPLERS = ("mirostat", "xtc_probability")


def _sampling_defaults(file: GgufFile) -> dict[str, Any]:
    for name in _OTHER_SAMPLERS:
        key = f"general.sampling.{name}"
        if file.metadata.get(key):
            raise LoadError(f"{file.path} has `{key}`, for a sampler that is not supported")
    defaults = {}
    for name, our_name in _SAMPLING_NAMES.items():
        value = file.metadata.get(f"general.sampling.{name}")
        if value is not None:
            defaults[our_name] = shortest_float(value) if isinstance(value, float) else value
    if defaults.keys() - {"repetition_penalty"}:
        defaults["do_sample"] = True
    return defaults


def _fits_bfloat16(tensor: GgufTensor) -> bool:
    low_halves = tensor.float32_values().view(np.uint16)[::2]
    return not low_halves.any()


def _dtype(tensors: list[GgufTensor]) -> str:
    """Return the checkpoint's dtype. It is bfloat16 only if that rounds none of its plain matrices."""
    matrices = [tensor for tensor in tensors if len(tensor.shape) > 1]
    wide = [tensor for tensor in matrices if tensor.type == "F32"]
    if any(tensor.type == "F16" for tensor in matrices):
        return "float16"
    # The converter writes routers and convolutions in F32, whatever they were.
    if len(wide) < len(matrices) and all(map(_fits_bfloat16, wide)):
        return "bfloat16"
    return "float32"


def _storage(tensors: list[GgufTensor]) -> dict[str, Any]:
    """Return the config's keys that say how the weights are stored."""
    storage: dict[str, Any] = {"dtype": _dtype(tensors)}
    if any(tensor.type in QUANTIZED_TYPES for tensor in tensors):
        num_bytes = sum(tensor.num_bytes for tensor in tensors)
        storage["quantization_config"] = {"quant_method": "gguf", "weight_bytes": num_bytes}
    return storage


def small_files(paths: GgufPaths, has_own_tokenizer: bool) -> dict[str, Any]:
    """Return each file by its relative path: as text, or else as what is written as JSON."""
    model = GgufModel.open(paths)
    token_ids = special_token_ids(model.file)
    config = model.text_config | {key: token_ids.get(key) for key in ("bos_token_id", "eos_token_id")}
    config["pad_token_id"] = token_ids.get("pad_token_id")
    files = {"config.json": config, "generation_config.json": token_ids | _sampling_defaults(model.file)}
    if has_own_tokenizer:
        files |= tokenizer_files(model.file)
    config |= _storage(model.tensors) | {"transformers_version": version("transformers")}
    if model.mmproj:
        vision = vision_files(model.mmproj, model.file, config)
        media_tokens = vision.pop("tokenizer_config.json", {})
        files |= vision
        if has_own_tokenizer:
            files["tokenizer_config.json"] |= media_tokens
    return files
