"""Reads a LoRA adapter from a folder that PEFT wrote."""

import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from despina.engine.config.checkpoint import read_json
from despina.engine.models.family import Family
from despina.engine.weights.loader import listed, our_name
from despina.errors import LoadError

_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_A\.weight")
# With these, an adapter is more than a sum on the checkpoint's own weights.
_UNSUPPORTED_OPTIONS = (
    "use_dora",
    "alora_invocation_tokens",
    "layer_replication",
    "use_qalora",
    "arrow_config",
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class LoRAWeights(NamedTuple):
    down: Tensor  # [rank, in_size]
    up: Tensor  # [out_size, rank], scaled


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
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise LoadError(
            f"`init_lora_weights` is {start}, which changes the base weights; save it as plain LoRA"
        )
    return config


def read_adapter(folder: Path, family: Family, targets: Collection[str]) -> dict[str, LoRAWeights]:
    """By the name of the weight that each pair adds to. Raises unless every weight has its use."""
    config = _read_config(folder)
    try:
        stored = load_file(folder / "adapter_model.safetensors")
    except (OSError, SafetensorError) as error:
        raise LoadError(f"cannot read adapter_model.safetensors in {folder}: {error}") from error
    factors, left_over = {}, set(stored)
    for match in filter(None, map(_FACTOR.fullmatch, stored)):
        names = match[0], match[0].replace(".lora_A.", ".lora_B.")
        down, up = stored[names[0]].float(), stored.get(names[1])
        if up is None or down.dim() != 2 or up.shape[1:] != down.shape[:1] or not len(down):
            continue
        scaled = up.float() * _scale(config, match[1], len(down))
        converted = family.convert_weight(our_name(family, f"{match[1]}.weight"), scaled)
        parts = {name: LoRAWeights(down, part) for name, part in converted if name.endswith(".weight")}
        if all(name in targets for name in parts):
            factors.update(parts)
            left_over.difference_update(names)
    if left_over or not factors:
        raise LoadError(
            "only pairs of factors on the language model's attention and MLP can be applied, "
            f"but it holds {listed(sorted(left_over)) or 'no weights'}"
        )
    return factors
