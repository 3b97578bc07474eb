"""Reads a LoRA adapter from a folder that PEFT wrote."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from despina.engine.config.checkpoint import read_json
from despina.engine.layers.lora import LoRAWeights
from despina.engine.models.family import Family
from despina.engine.weights.loader import format_names, rename_weight
from despina.errors import LoadError

_LORA_A = re.compile(r"base_model\.model\.(.+)\.lora_A\.weight")
# With these, an adapter is more than a delta added to the checkpoint's own weights.
_UNSUPPORTED_OPTIONS = (
    "use_dora",
    "alora_invocation_tokens",
    "layer_replication",
    "use_qalora",
    "arrow_config",
)
_SUPPORTED_INITS = (True, False, "gaussian", "eva", "orthogonal")


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    patterns = config.get("alpha_pattern") or {}
    own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(own, config.get("lora_alpha", 8)) / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _read_config(folder: Path) -> dict[str, Any]:
    if (config := read_json(folder / "adapter_config.json")) is None:
        raise LoadError(f"{folder} has no adapter_config.json")
    if config.get("peft_type", "LORA") != "LORA":
        raise LoadError(f"it is of the type {config['peft_type']}; only LORA is supported")
    if options := [name for name in _UNSUPPORTED_OPTIONS if config.get(name)]:
        raise LoadError(f"`{options[0]}` is not supported")
    if (init := config.get("init_lora_weights", True)) not in _SUPPORTED_INITS:
        raise LoadError(
            f"`init_lora_weights` is {init}, which changes the base weights; save it as plain LoRA"
        )
    return config


def read_adapter(
    folder: Path, family: Family, shapes: Mapping[str, tuple[int, int]], max_rank: int | None
) -> dict[str, LoRAWeights]:
    """Read the weights for each of the matrices in `shapes` that has some. Raise if any are left over."""
    config = _read_config(folder)
    try:
        stored = load_file(folder / "adapter_model.safetensors")
    except (OSError, SafetensorError) as error:
        raise LoadError(f"cannot read adapter_model.safetensors in {folder}: {error}") from error
    weights: dict[str, LoRAWeights] = {}
    left_over = set(stored)
    for match in filter(None, map(_LORA_A.fullmatch, stored)):
        names = match[0], match[0].replace(".lora_A.", ".lora_B.")
        a, b = stored[names[0]].float(), stored.get(names[1])
        if b is None or a.dim() != 2 or b.shape[1:] != a.shape[:1] or not len(a):
            continue
        scaled = b.float() * _scale(config, match[1], len(a))
        converted = family.convert_weight(rename_weight(family, f"{match[1]}.weight"), scaled)
        parts = {name.removesuffix(".weight"): b for name, b in converted if name.endswith(".weight")}
        if parts.keys() <= shapes.keys():
            weights |= {name: LoRAWeights(a, b) for name, b in parts.items()}
            left_over.difference_update(names)
    if left_over or not weights:
        raise LoadError(
            "only pairs of LoRA matrices on the language model's attention and MLP can be applied, "
            f"but it holds {format_names(sorted(left_over)) or 'no weights'}"
        )
    for name, (a, b) in weights.items():
        if len(a) > (max_rank or len(a)):
            raise LoadError(f"its rank is {len(a)}, over `max_lora_rank` of {max_rank}")
        if (len(b), a.shape[1]) != shapes[name]:
            raise LoadError(f"its matrices for {name}.weight do not have this model's shape")
    return weights
