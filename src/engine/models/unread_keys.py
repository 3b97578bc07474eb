"""Refuses the keys of a config that change what transformers computes, and that no spec of ours holds.

transformers looks for most of them in any config, whether or not its class lists them. The tests find such
keys by changing each one that transformers reads (tests/support/config_keys.py).
"""

from typing import Any, NamedTuple

from despina.engine.layers.spec import DecoderSpec
from despina.errors import LoadError

_WEIGHT_FILES = (None, "model.safetensors", "model.safetensors.index.json")
# In other models, transformers rotates the whole head.
_PARTLY_ROTATED = ("persimmon", "glm4_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
# Its family reads each layer's own heads, checks their rotation, and shares KV between layers.
_GEMMA4 = ("gemma4_text", "gemma4_unified_text")
_HEAD_KEYS = {"head_dim", "num_key_value_heads"}
_TOWER_ROPE_TYPES = ("default", "axial")
_TWO_WAY_FAMILIES = "Llama, Mistral, Qwen2, Qwen3 and Gemma 3 for text"
_TOWERS = ("vision_config", "audio_config")
_LIMIT_KEYS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}

# Keys that a model's remote code reads, with the only values that transformers' code for it computes.
_DEEPSEEK_ROUTER: dict[str, object] = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_FIXED_KEYS = {
    "deepseek_v2": {"scoring_func": "softmax", "norm_topk_prob": False},
    "deepseek_v3": _DEEPSEEK_ROUTER,
    "deepseek_v32": _DEEPSEEK_ROUTER | {"rope_interleave": True, "indexer_rope_interleave": False},
    "glm_moe_dsa": _DEEPSEEK_ROUTER | {"rope_interleave": True, "indexer_rope_interleave": True},
}
# Keys of an encoder's config, with the only value that our families compute, and the effect of another.
_ENCODER_KEYS = {
    "is_decoder": (False, "so a token attends only to earlier ones"),
    "is_causal": (False, "so a token attends only to earlier ones"),
    "add_cross_attention": (False, "so its layers attend to another model's states"),
    "position_embedding_type": ("absolute", "so its positions are not those of transformers' code"),
    "feed_forward_type": ("original", "so its MLPs are not those of transformers' code"),
}
# ModernBERT always rotates. Its published configs call that "absolute", "sans_pos" or "rope".
_IDLE_ENCODER_KEYS = {("modernbert", "position_embedding_type")}


class CacheLimit(NamedTuple):
    """A key of the config by which transformers' cache keeps only a layer's latest tokens."""

    key: str
    size: int


def cache_limits(config: Any) -> dict[str, CacheLimit]:
    """Return the limits that transformers' cache reads from `config`, by the type of layer that has each.

    The cache applies them in every model, even if the model's own attention would read all the keys.
    """
    layer_types = getattr(config, "layer_types", None)
    limits = {}
    for layer_type, key in _LIMIT_KEYS.items():
        if layer_types and layer_type not in layer_types:
            continue
        size = getattr(config, key, None)
        if size:
            limits[layer_type] = CacheLimit(key, size)
    return limits


def _refusal(key: str, value: object, effect: str) -> LoadError:
    return LoadError(f"the config's `{key}` is {value!r:.100}, {effect}; that is not supported")


def attends_both_ways(config: Any) -> bool:
    """Return whether a decoder's `config` lets a token see later ones. Only Gemma 3 has a key of its own."""
    if not getattr(config, "is_causal", True):
        return True
    if not getattr(config, "use_bidirectional_attention", False):
        return False
    if config.model_type != "gemma3_text":
        effect = "which transformers' code for this model ignores, as it reads only `is_causal`"
        raise _refusal("use_bidirectional_attention", value=True, effect=effect)
    return True


def check_any_model(config: Any, bidirectional_prompt: bool, can_attend_both_ways: bool = False) -> None:
    """Refuse what neither back end computes. PaliGemma's `bidirectional_prompt` sets one of these keys.

    A family that `can_attend_both_ways` reads the keys for that by itself.
    """
    file = getattr(config, "transformers_weights", None)
    if file not in _WEIGHT_FILES:
        raise _refusal("transformers_weights", file, "so the weights are in a file of another name")
    text_config = config.get_text_config(decoder=True)
    for key, fixed in _FIXED_KEYS.get(text_config.model_type, {}).items():
        value = getattr(text_config, key, fixed)
        if value != fixed:
            raise _refusal(key, value, f"but transformers' code for this model always has {fixed!r}")
    if getattr(config, "use_bidirectional_attention", False) and getattr(config, "is_causal", False):
        raise _refusal("is_causal", value=True, effect="which contradicts `use_bidirectional_attention`")
    if can_attend_both_ways:
        return
    effect = f"so a token attends to later ones, which only our own {_TWO_WAY_FAMILIES} can do"
    for part in (config, text_config):
        # Gemma 4's "vision" concerns only an image's tokens.
        scope = getattr(part, "use_bidirectional_attention", None)
        if scope and scope != "vision" and not bidirectional_prompt:
            raise _refusal("use_bidirectional_attention", scope, effect)
        is_causal = getattr(part, "is_causal", True)
        if not is_causal:
            raise _refusal("is_causal", is_causal, effect)


def check_own_encoder(config: Any) -> None:
    """Refuse what a text encoder's `config` asks for, and our families lack."""
    for key, (fixed, effect) in _ENCODER_KEYS.items():
        value = getattr(config, key, None)
        if value not in (None, fixed) and (config.model_type, key) not in _IDLE_ENCODER_KEYS:
            raise _refusal(key, value, effect)
    # Jina's and Nomic's models name one of transformers' types, but compute something else.
    for key, target in (getattr(config, "auto_map", None) or {}).items():
        if key.startswith("AutoModel"):
            raise _refusal(f"auto_map.{key}", target, "so the model is in remote code, which is never run")
    check_uniform_layers(config)


def check_uniform_layers(config: Any) -> None:
    """Refuse layers with configs of their own, since a spec of ours describes all its layers."""
    sub_configs: list[Any] = [getattr(config, name, None) for name in config.sub_configs]
    for part in [config, *sub_configs]:
        if getattr(part, "is_heterogeneous", False):
            by_layer = part.to_dict()["per_layer_config"]
            differing = set().union(*by_layer.values())
            if part.model_type not in _GEMMA4 or differing - _HEAD_KEYS:
                raise _refusal("per_layer_config", by_layer, "so its layers differ")


def check_own_towers(config: Any) -> None:
    """Refuse what a tower's config asks for, and our towers lack."""
    for name in _TOWERS:
        tower = getattr(config, name, None)
        if getattr(tower, "is_causal", False):
            raise _refusal(
                f"{name}.is_causal", value=True, effect="so the tower attends only to earlier rows"
            )
        rope = getattr(tower, "rope_parameters", None) or {}
        rope_type = rope.get("rope_type", "default")
        if rope_type not in _TOWER_ROPE_TYPES:
            raise _refusal(f"{name}.rope_type", rope_type, "so the tower's positions are scaled")


def check_own_decoder(config: Any, spec: DecoderSpec) -> None:
    """Refuse what the language model's `config` asks for, and `spec` would compute otherwise."""
    if spec.keeps_keys:
        _check_cache(config, spec)
    if config.model_type in _PARTLY_ROTATED + _GEMMA4:
        return
    for rotary in filter(None, (spec.rotary, spec.sliding_rotary)):
        rotated_share = 2 * len(rotary.frequencies) / spec.head_size
        if 0 < rotated_share < 1:
            raise _refusal("partial_rotary_factor", rotated_share, "which transformers does not apply here")


def _check_cache(config: Any, spec: DecoderSpec) -> None:
    """Refuse a window or chunks that `spec` lacks, and only transformers' cache would apply."""
    limits = cache_limits(config)
    layer_types = getattr(config, "layer_types", None)
    if not layer_types:  # then all layers have the first limit
        layer_types = [next(iter(limits), "full_attention")] * spec.num_layers
    effect = "so transformers' cache drops keys that the model's attention would read"
    for index, layer_type in enumerate(layer_types):
        limit = limits.get(layer_type)
        if layer_type == "sliding_attention":
            if limit and limit.size < spec.max_positions and index not in spec.sliding_layers:
                raise _refusal(limit.key, limit.size, effect)
        elif limit:
            raise _refusal(limit.key, limit.size, effect)
        elif layer_type != ("full_attention" if any(spec.attention_of(index)) else "linear_attention"):
            raise _refusal("layer_types", layer_type, "in a model that has no such layers")
    modes = getattr(config, "kv_sharing_modes", None)
    if modes and config.model_type not in _GEMMA4:
        raise _refusal("kv_sharing_modes", modes, effect)
