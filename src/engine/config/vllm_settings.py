"""Turns vLLM's engine arguments, past and present, into our settings. vllm_settings.toml lists the rest."""

import json
import logging
import re
import tomllib
from collections.abc import Mapping
from importlib.resources import files
from typing import Any, NamedTuple

from despina.errors import LoadError

logger = logging.getLogger(__name__)

_TABLE = tomllib.loads(files(__package__).joinpath("vllm_settings.toml").read_text())


class Rule(NamedTuple):
    """What we can do with one of vLLM's keys that is no setting here."""

    neutral_values: list[Any]  # those that ask for what we do anyway
    instead: str  # the advice for any other value


def _rules(kind: str) -> dict[str, Rule]:
    rules = {}
    for group in _TABLE[kind]:
        for key, neutral_values in group["keys"].items():
            rules[key] = Rule(neutral_values, group["instead"])
    return rules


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
    "override_pooler_config": "pooler_config",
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
_SIZE = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)([kmgKMG])")
_EXPONENTS = {"k": 1, "m": 2, "g": 3}
_MAX_LOGPROBS = 20
_HARMLESS_ENTRIES = ("backend", "disable_fallback", "reasoning_parser")  # of `structured_outputs_config`


def from_json(value: Any) -> Any:
    """Read `value` as JSON if it is quoted, as in "false", "True" or "{}"."""
    if not isinstance(value, str):
        return value
    if value in ("True", "False"):
        return value == "True"
    try:
        return json.loads(value)
    except (RecursionError, ValueError):
        return value


def is_neutral(value: Any, neutral: list[Any]) -> bool:
    """Return whether `value` is empty, or one of the `neutral` values."""
    return from_json(value) in (None, [], {}, *neutral)


def _size(value: Any) -> Any:
    """Read a size such as 32k. As in vLLM, a capital letter counts in powers of 1,024."""
    if not isinstance(value, str):
        return value
    match = _SIZE.fullmatch(value)
    if not match:
        return value
    number, letter = match.groups()
    base = 1024 if letter.isupper() else 1000
    return round(float(number) * base ** _EXPONENTS[letter.lower()])


def _media_count(limit: Any) -> Any:
    """Read an entry of `limit_mm_per_prompt`. All in it but `count` is for vLLM's profile run."""
    if isinstance(limit, dict):
        return limit.get("count", limit)
    return limit


def _translate_values(ours: dict[str, Any]) -> None:
    """Rewrite the values that vLLM takes in more forms than `Settings` does."""
    if isinstance(ours.get("log_level"), str):
        ours["log_level"] = ours["log_level"].upper()
    for key, values in _AS_DEFAULT.items():
        if str(ours.get(key)) in values:
            ours[key] = None
    for key in ("pooler_config", "kv_transfer_config", "kv_events_config"):
        if is_neutral(ours.get(key), []):
            ours.pop(key, None)
    for key in ours.keys() & _SIZES:
        ours[key] = _size(ours[key])
    max_logprobs = from_json(ours.get("max_logprobs"))
    if isinstance(max_logprobs, int) and max_logprobs > _MAX_LOGPROBS:
        ours["max_logprobs"] = _MAX_LOGPROBS  # a request for more is refused, with the limit
    limits = from_json(ours.get("limit_mm_per_prompt"))
    if isinstance(limits, dict):
        ours["limit_mm_per_prompt"] = {modality: _media_count(limits[modality]) for modality in limits}


def _unmet(values: Mapping[str, Any], rules: Mapping[str, Rule]) -> dict[str, str]:
    """Return what to do instead, for each of `values` that has a rule and is not neutral."""
    advice = {}
    for key, value in values.items():
        rule = rules.get(key)
        if rule and not is_neutral(value, rule.neutral_values):
            advice[key] = rule.instead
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


def _complaint_about_fixed_key(key: str, given: Any) -> str | None:
    """Return a complaint if `given` asks for something else than what we always do for `key`."""
    value = from_json(given)
    if key == "structured_outputs_config" and isinstance(value, dict):
        value = {name: entry for name, entry in value.items() if entry and name not in _HARMLESS_ENTRIES}
    rule = FIXED_KEYS[key]
    if is_neutral(value, rule.neutral_values):
        return None
    shown = "given here" if key == "hf_token" else f"{given!r:.100}"  # a token is a secret
    return f"`{key}` cannot be {shown}: {rule.instead}"


def _translate_key(ours: dict[str, Any], key: str, value: Any) -> str | None:
    """Put one of TRANSLATED_KEYS into `ours`, under our name for it. Return a complaint if `value` is bad."""
    if key == "override_pooler_config" and not is_neutral(ours.get("pooler_config"), []):
        return None if is_neutral(value, []) else f"give only one of `pooler_config` and `{key}`"
    if key in _RENAMED:
        ours[_RENAMED[key]] = value
    elif key in _MOVED:
        setting, entry = _MOVED[key]
        entries = from_json(ours.get(setting)) or {}
        if setting == "hf_overrides":
            value = from_json(value)
        if isinstance(entries, dict):
            ours[setting] = entries | {entry: value}
    elif from_json(value) not in (True, False):
        return f"`{key}` cannot be {value!r:.100}: give true or false"
    elif from_json(value):
        ours |= _SWITCHES[key]
    return None


def translate_settings(values: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return `values` under our names, and a complaint for each of vLLM's keys that cannot be honoured."""
    ours = {key: values[key] for key in values if key not in TRANSLATED_KEYS}
    unused_keys = [key for key in ours if key in IGNORED_KEYS or key in FIXED_KEYS]
    unused = {key: ours.pop(key) for key in unused_keys}

    complaints = []
    for key, value in unused.items():
        if key in FIXED_KEYS:
            complaints.append(_complaint_about_fixed_key(key, value))
    for key in TRANSLATED_KEYS:
        if values.get(key) is not None:
            complaints.append(_translate_key(ours, key, values[key]))
    for key in ("quantization", "load_format"):
        if ours.get(key) == "bitsandbytes":
            instead = "use the 16-bit checkpoint, with `quantization` int4"
            complaints.append(f"`{key}` cannot be {ours.pop(key)!r}: {instead}")
    _translate_values(ours)

    problems = [complaint for complaint in complaints if complaint]
    if not problems:
        _log_unused(unused)
    return ours, problems
