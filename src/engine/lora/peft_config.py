"""Reads PEFT's `adapter_config.json`. Each of its keys is honoured or refused, or changes no answer."""

import math
import re
from pathlib import Path
from typing import Any

import msgspec
from packaging.version import InvalidVersion, Version

from despina.engine.config.checkpoint import read_json
from despina.errors import LoadError

_NEWEST_PEFT = (0, 22)  # the last release whose keys are all listed here
# Each of PEFT's variants of LoRA is off while its key is empty.
_VARIANTS = """
    use_dora use_qalora use_bdlora trainable_token_indices layer_replication target_parameters enable_lora
    alora_invocation_tokens arrow_config velora_config monteclora_config kasa_config
"""
# These say which tensors there are, and the tensors' names say that too.
_CHOICE_OF_LAYERS = "layers_pattern bias lora_bias modules_to_tie target_modules_to_tie"
# These describe the adapter or its training, or act only through a key that is checked.
_WITHOUT_EFFECT = """
    auto_mapping base_model_name_or_path revision task_type inference_mode lora_dropout
    fan_in_fan_out megatron_config megatron_core runtime_config qalora_group_size loftq_config eva_config
    corda_config astra_config lora_ga_config merge_weights lora_dtype lorap_lr_ratio lorap_emb_lr
    unsloth_training_method unsloth_load_in_4bit
"""
_IGNORED = frozenset(_CHOICE_OF_LAYERS.split() + _WITHOUT_EFFECT.split())
_PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def _for_module(patterns: dict[str, Any] | None, module: str, default: Any) -> Any:
    """Return the value of the first of `patterns` that matches the end of `module`'s name."""
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return default


def _last_name(path: str) -> str:
    return path.rpartition(".")[2]


class AdapterConfig(msgspec.Struct):
    """The keys that are honoured, with PEFT's defaults."""

    peft_type: str = "LORA"
    peft_version: str | None = None  # PEFT has written it since 0.18
    init_lora_weights: bool | str | None = True
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool | None = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    modules_to_save: list[str] | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    ensure_weight_tying: bool | None = False

    def key_against(self, module: str) -> str | None:
        """Return a key by which PEFT would leave out the matrices of `module`, if one clearly says so."""
        if self._excludes(module):
            return "exclude_modules"
        targets = self.target_modules or []
        # A pattern may be written for another class's names, and tying moves the head out of the list.
        if isinstance(targets, str) or self.ensure_weight_tying or module in targets:
            return None
        if targets and _last_name(module) not in map(_last_name, targets):
            return "target_modules"
        layers = self.layers_to_transform
        if isinstance(layers, int):
            layers = [layers]
        numbers = {int(part) for part in module.split(".") if part.isdigit()}
        if layers and numbers.isdisjoint(layers):
            return "layers_to_transform"
        return None

    def _excludes(self, module: str) -> bool:
        """PEFT reads a string as a regular expression, and a list as the endings of names."""
        excluded = self.exclude_modules
        if isinstance(excluded, str):
            return bool(re.fullmatch(excluded, module))
        return any(f".{module}".endswith(f".{ending}") for ending in excluded or ())

    def patterns(self) -> list[str]:
        """Return all the regular expressions that the config has."""
        patterns = list(self.rank_pattern or ())
        patterns += self.alpha_pattern or ()
        if isinstance(self.exclude_modules, str):
            patterns.append(self.exclude_modules)
        return patterns

    def rank(self, module: str) -> int:
        return int(_for_module(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        alpha = _for_module(self.alpha_pattern, module, self.lora_alpha)
        rank = self.rank(module)
        if self.use_rslora:
            return float(alpha / math.sqrt(rank))
        return float(alpha / rank)

    def has_copy_of(self, tensor_name: str) -> bool:
        """Return whether the tensor belongs to a module of which PEFT has trained a copy."""
        return any(f"{module}." in tensor_name for module in self.modules_to_save or ())


def _is_refused(key: str, is_from_later_peft: bool) -> bool:
    """An unknown key is a trainer's note, which PEFT ignores, unless it may be a later PEFT's variant."""
    if is_from_later_peft:
        return key not in _IGNORED and key not in AdapterConfig.__struct_fields__
    return key in _VARIANTS.split()


def read_config(folder: Path) -> AdapterConfig:
    """Read the config of the adapter in `folder`. Refuse one that asks for more than plain LoRA."""
    values = read_json(folder / "adapter_config.json")
    if values is None:
        raise LoadError(f"{folder} has no adapter_config.json")
    if values.get("peft_type", "LORA") != "LORA":
        raise LoadError(f"it is of the type {values['peft_type']}; only LORA is supported")
    try:
        config = msgspec.convert(values, AdapterConfig)
        for pattern in config.patterns():
            re.compile(pattern)
        version_text, _, _commit = (config.peft_version or "0").partition("@")
        version = Version(version_text)
    except (msgspec.ValidationError, re.error, InvalidVersion) as error:
        raise LoadError(f"its adapter_config.json is not valid: {error}") from error
    is_from_later_peft = version.release[:2] > _NEWEST_PEFT
    for key, value in values.items():
        if value and _is_refused(key, is_from_later_peft):
            raise LoadError(f"`{key}` is not supported")
    init = config.init_lora_weights
    if init not in _PLAIN_INITS:
        raise LoadError(
            f"`init_lora_weights` is {init}, which changes the base weights; save it as plain LoRA"
        )
    return config
