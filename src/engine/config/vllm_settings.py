"""Turns vLLM's engine arguments, past and present, into our settings. vllm_settings.toml lists the rest."""

import json
import logging
import re
import tomllib
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from despina.errors import LoadError

logger = logging.getLogger(__name__)

_TABLE = tomllib.loads(files(__package__).joinpath("vllm_settings.toml").read_text())


def _rules(kind: str) -> dict[str, tuple[list[Any], str]]:
    """Return each key's neutral values, and what to do instead of another."""
    return {
        key: (values, group["instead"]) for group in _TABLE[kind] for key, values in group["keys"].items()
    }


FIXED_KEYS = _rules("neutral")
UNMET_KEYS = _rules("unmet")
IGNORED_KEYS = frozenset([*_TABLE["ignored"], *UNMET_KEYS])  # a model.json opens with any value of these
_FLAG_RULES = _rules("flags")
FLAG_KEYS = frozenset([*_TABLE["ignored_flags"], *_FLAG_RULES])  # only `despina serve MODEL` takes these
# Keys that are another name for a setting, or a limit in its place.
_RENAMED = {
    "device_memory_utilization": "gpu_memory_utilization",
    "max_num_active_seqs": "max_num_seqs",
    "max_num_scheduled_tokens": "max_num_batched_tokens",
}
# Keys that are now an entry of a setting.
_MOVED = {
    "rope_scaling": ("hf_overrides", "rope_scaling"),
    "rope_theta": ("hf_overrides", "rope_theta"),
    "ngram_prompt_lookup_max": ("speculative_config", "prompt_lookup_max"),
    "ngram_prompt_lookup_min": ("speculative_config", "prompt_lookup_min"),
    "num_speculative_tokens": ("speculative_config", "num_speculative_tokens"),
    "spec_method": ("speculative_config", "method"),
    "spec_model": ("speculative_config", "model"),
    "spec_tokens": ("speculative_config", "num_speculative_tokens"),
    "speculative_max_model_len": ("speculative_config", "max_model_len"),
    "speculative_model": ("speculative_config", "model"),
    "speculative_model_quantization": ("speculative_config", "quantization"),
}
# Switches, and the setting that each stands for.
_SWITCHES: dict[str, dict[str, Any]] = {
    "language_model_only": {"limit_mm_per_prompt": {"image": 0, "audio": 0}},
    "disable_mm_preprocessor_cache": {"mm_processor_cache_gb": 0},
}
TRANSLATED_KEYS = (*_RENAMED, *_MOVED, *_SWITCHES)
# Values that mean our default.
_AS_DEFAULT = {
    "max_model_len": ("-1", "auto"),
    "max_logprobs": ("-1",),
    "log_level": ("NOTSET",),
    "tokenizer_mode": ("slow",),
    "load_format": ("hf", "npcache", "fastsafetensors", "runai_streamer"),
}
_SIZES = ("max_model_len", "max_num_batched_tokens", "max_num_queued_tokens", "kv_cache_memory_bytes")
_HARMLESS_ENTRIES = ("backend", "disable_fallback", "reasoning_parser")  # of `structured_outputs_config`


def from_json(value: Any) -> Any:
    """Read `value` as JSON if it is quoted, as in "false", "True" or "{}"."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except (RecursionError, ValueError):
        return value


def is_neutral(value: Any, neutral: list[Any]) -> bool:
    return from_json(value) in (None, [], {}, *neutral)


def _size(value: Any) -> Any:
    """Read a size such as 32k. As in vLLM, a capital letter counts in powers of 1,024."""
    if not isinstance(value, str) or not (match := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([kmgKMG])", value)):
        return value
    return round(
        float(match[1]) * (1024 if match[2].isupper() else 1000) ** ("kmg".index(match[2].lower()) + 1)
    )


def _translate_values(ours: dict[str, Any]) -> None:
    if isinstance(ours.get("log_level"), str):
        ours["log_level"] = ours["log_level"].upper()
    ours |= {key: None for key, values in _AS_DEFAULT.items() if str(ours.get(key)) in values}
    ours |= {key: _size(ours[key]) for key in _SIZES if key in ours}
    if isinstance(limit := from_json(ours.get("max_logprobs")), int) and limit > 20:
        ours["max_logprobs"] = 20  # a request for more is refused, with the limit
    if isinstance(limits := from_json(ours.get("limit_mm_per_prompt")), dict):
        # The other entries of such an object size vLLM's profile run.
        ours["limit_mm_per_prompt"] = {
            name: one["count"] if isinstance(one, dict) and "count" in one else one
            for name, one in limits.items()
        }


def _unmet(values: Mapping[str, Any], rules: Mapping[str, tuple[list[Any], str]]) -> dict[str, str]:
    """Return what to do instead, for each of `values` that has a rule and is not neutral."""
    advice = {}
    for key, value in values.items():
        if key in rules:
            neutral, instead = rules[key]
            if not is_neutral(value, neutral):
                advice[key] = instead
    return advice


def _log_unused(unused: Mapping[str, Any]) -> None:
    unmet = _unmet(unused, UNMET_KEYS)
    for key, instead in unmet.items():
        logger.warning("The setting `%s` has no effect: %s", key, instead)
    harmless = [key for key in unused if key not in unmet]
    if harmless:
        logger.info("These vLLM settings change nothing here: %s", ", ".join(harmless))


def settings_of_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of vLLM's `flags` that go into model.json. Refuse those that would do nothing."""
    problems = [
        f"--{key.replace('_', '-')} is not supported as given: {instead}"
        for key, instead in _unmet(flags, UNMET_KEYS | _FLAG_RULES).items()
    ]
    if problems:
        raise LoadError("\n".join(problems))
    return {key: value for key, value in flags.items() if key not in FLAG_KEYS}


def translate_settings(values: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return `values` under our names, and a complaint for each of vLLM's keys that cannot be honoured."""
    ours = {key: value for key, value in values.items() if key not in TRANSLATED_KEYS}
    unused = [key for key in ours if key in IGNORED_KEYS or key in FIXED_KEYS]
    problems = []
    for key in unused:
        value = from_json(ours.pop(key))
        if key == "structured_outputs_config" and isinstance(value, dict):
            value = {name: one for name, one in value.items() if one and name not in _HARMLESS_ENTRIES}
        if key in FIXED_KEYS and not is_neutral(value, FIXED_KEYS[key][0]):
            shown = "given here" if key == "hf_token" else f"{values[key]!r:.100}"  # a token is a secret
            problems.append(f"`{key}` cannot be {shown}: {FIXED_KEYS[key][1]}")
    for key, value in ((key, values[key]) for key in TRANSLATED_KEYS if values.get(key) is not None):
        if key in _RENAMED:
            ours[_RENAMED[key]] = value
        elif key in _MOVED:
            setting, entry = _MOVED[key]
            if isinstance(entries := from_json(ours.get(setting)) or {}, dict):
                ours[setting] = entries | {entry: from_json(value) if setting == "hf_overrides" else value}
        elif from_json(value) not in (True, False):
            problems.append(f"`{key}` cannot be {value!r:.100}: give true or false")
        elif from_json(value):
            ours |= _SWITCHES[key]
    for key in ("quantization", "load_format"):
        if ours.get(key) in ("bitsandbytes", "gguf"):
            problems.append(
                f"`{key}` cannot be {ours.pop(key)!r}: use the 16-bit checkpoint, with `quantization` int4"
            )
    _translate_values(ours)
    if not problems:
        _log_unused({key: values[key] for key in unused})
    return ours, problems
