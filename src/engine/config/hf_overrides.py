"""Applies the setting `hf_overrides` to a checkpoint's config.json."""

from typing import Any

from despina.errors import LoadError

Config = dict[str, Any]

_ROPE_KEYS = ("rope_parameters", "rope_scaling")  # the name in transformers 5, and in transformers 4
_NOT_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_POSITION_KEYS = (*_ROPE_KEYS, "max_position_embeddings", *_NOT_SCALING)


def _with_rope(old: Config, new: Config | None) -> Config:
    """Override `old`, a config's `rope_parameters`. Those that are not about scaling stay, unless given."""
    is_by_layer_type = any(isinstance(value, dict) for value in old.values())
    if not is_by_layer_type:
        kept = {key: old[key] for key in old if key in _NOT_SCALING}
        return kept | (new or {})
    if not new or not new.keys() <= old.keys():
        raise LoadError(f"`hf_overrides`: give `rope_parameters` for each of {', '.join(old)} by name")
    merged = dict(old)
    for layer_type, parameters in new.items():
        merged[layer_type] = _with_rope(old[layer_type] or {}, parameters)
    return merged


def _text_overrides(config: Config, overrides: Config) -> Config:
    """Return those of `overrides` that only the language model's part of `config` can honour."""
    only_in_text = config["text_config"].keys() - config.keys()
    text_keys = only_in_text.union(_POSITION_KEYS)
    return {key: overrides[key] for key in overrides if key in text_keys}


def _override(config: Config, key: str, value: Any) -> None:
    """Set `key` in `config`. RoPE's keys go where the version of transformers that wrote it has them."""
    rope = config.get("rope_parameters")
    is_part = key.endswith("_config") and isinstance(config.get(key), dict)
    if rope and key in _ROPE_KEYS:
        config["rope_parameters"] = _with_rope(rope, value)
    elif rope and key in _NOT_SCALING:
        config["rope_parameters"] = rope | _with_rope(rope, {key: value})
    elif config.get("rope_scaling") and key in _ROPE_KEYS:
        config["rope_scaling"] = _with_rope(config["rope_scaling"], value) or None
    elif is_part and isinstance(value, dict):
        config[key] = apply_overrides(config[key], value)
    elif key == "rope_parameters" and "rope_scaling" in config:
        config["rope_scaling"] = value
    else:
        config[key] = value


def apply_overrides(config: Config, overrides: Config) -> Config:
    """Return a copy of `config` with `overrides`.

    As in vLLM, the override of a part's config is merged into it, and any other value replaces the old one.
    """
    config = dict(config)
    has_text_part = isinstance(config.get("text_config"), dict)
    skipped: set[str] = set()
    if has_text_part:
        text_overrides = _text_overrides(config, overrides)
        config["text_config"] = apply_overrides(config["text_config"], text_overrides)
        # transformers fails on a scaled RoPE in a config without positions of its own.
        skipped = set(_POSITION_KEYS) - config.keys()
    for key, value in overrides.items():
        if key not in skipped:
            _override(config, key, value)
    return config
