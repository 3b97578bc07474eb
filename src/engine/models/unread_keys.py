"""Refuses the keys of a config that change what transformers computes, and that no spec of ours holds.

transformers looks for most of them in any config, whether or not its class lists them. The tests find such
keys by changing each one that transformers reads (tests/support/config_keys.py).
"""

from typing import Any

from despina.engine.layers.spec import DecoderSpec
from despina.errors import LoadError

_WEIGHT_FILES = (None, "model.safetensors", "model.safetensors.index.json")
_PARTLY_ROTATED = ("persimmon", "glm4_moe")  # in other models, transformers rotates the whole head
_TOWER_ROPE_TYPES = ("default", "axial")
_TOWERS = ("vision_config", "audio_config")


def _refusal(key: str, value: object, effect: str) -> LoadError:
    return LoadError(f"the config's `{key}` is {value!r:.100}, {effect}; that is not supported")


def _parts(config: Any) -> list[Any]:
    return [config, *(part for name in config.sub_configs if (part := getattr(config, name, None)))]


def check_any_model(config: Any, bidirectional_prompt: bool) -> None:
    """Refuse what we compute in neither way. PaliGemma's `bidirectional_prompt` sets one of these keys."""
    if (file := getattr(config, "transformers_weights", None)) not in _WEIGHT_FILES:
        raise _refusal("transformers_weights", file, "so the weights are in a file of another name")
    effect = "so a token attends to later ones, as in an encoder"
    for part in (config, config.get_text_config(decoder=True)):
        # Gemma 4's "vision" concerns only an image's tokens.
        scope = getattr(part, "use_bidirectional_attention", None)
        if scope and scope != "vision" and not bidirectional_prompt:
            raise _refusal("use_bidirectional_attention", scope, effect)
        if not (is_causal := getattr(part, "is_causal", True)):
            raise _refusal("is_causal", is_causal, effect)


def check_uniform_layers(config: Any) -> None:
    """Refuse layers with configs of their own, since a spec of ours describes all its layers."""
    for part in _parts(config):
        if getattr(part, "is_heterogeneous", False):
            raise _refusal("per_layer_config", part.to_dict()["per_layer_config"], "so its layers differ")


def check_own_towers(config: Any) -> None:
    for name in _TOWERS:
        tower = getattr(config, name, None)
        if getattr(tower, "is_causal", False):
            raise _refusal(f"{name}.is_causal", True, "so the tower attends only to earlier rows")
        rope = getattr(tower, "rope_parameters", None) or {}
        if (rope_type := rope.get("rope_type", "default")) not in _TOWER_ROPE_TYPES:
            raise _refusal(f"{name}.rope_type", rope_type, "so the tower's positions are scaled")


def _check_cache(config: Any, spec: DecoderSpec) -> None:
    """Refuse a window that only transformers' cache applies. It reads these keys for every model."""
    window = getattr(config, "sliding_window", None)
    chunk = getattr(config, "attention_chunk_size", None)
    kind = "sliding_attention" if window else "chunked_attention" if chunk else "full_attention"
    layer_types = getattr(config, "layer_types", None) or [kind] * spec.num_layers
    effect = "so transformers' cache drops keys that the model's attention would read"
    for index, layer_type in enumerate(layer_types):
        if layer_type == "sliding_attention":
            if index not in spec.sliding_layers and window and window < spec.max_positions:
                raise _refusal("sliding_window", window, effect)
        elif layer_type == "chunked_attention" and chunk:
            raise _refusal("attention_chunk_size", chunk, effect)
        elif layer_type != "full_attention":
            raise _refusal("layer_types", layer_type, "in a model that has no such layers")
    if modes := getattr(config, "kv_sharing_modes", None):
        raise _refusal("kv_sharing_modes", modes, effect)


def check_own_decoder(config: Any, spec: DecoderSpec) -> None:
    """Refuse what the language model's `config` asks for, and `spec` would compute otherwise."""
    _check_cache(config, spec)
    for rotary in filter(None, (spec.rotary, spec.sliding_rotary)):
        rotated_share = 2 * len(rotary.frequencies) / spec.head_size
        if 0 < rotated_share < 1 and config.model_type not in _PARTLY_ROTATED:
            raise _refusal("partial_rotary_factor", rotated_share, "which transformers does not apply here")
