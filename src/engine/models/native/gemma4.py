"""The language model of Gemma 4, in all its layouts. `transformers/gemma4.py` adds its towers."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from despina.engine.layers.gemma4 import Gemma4Decoder, Gemma4LayerSpec, Gemma4Spec, PerLayerSpec
from despina.engine.layers.rotary import Rotary
from despina.engine.layers.spec import (
    ExpertsSpec,
    activation_named,
    require_model_type,
    shared_fields,
    sliding_layers_of,
)
from despina.engine.models.family import Family
from despina.engine.models.native.moe import check_expert_sizes, split_experts
from despina.engine.ops.interface import NormStyle, Router
from despina.errors import LoadError

_KV_WEIGHT = re.compile(r"decoder\.layers\.(?P<index>\d+)\.self_attn\.[kv]_(proj|norm)\.\w+")
_TOWER_WEIGHT = re.compile(r"decoder\.((vision|audio)_(tower|embedder)|embed_(vision|audio))\.")


def _num_keeping_kv(config: Any) -> int:
    """Count the first layers, which have KV of their own."""
    return int(config.num_hidden_layers - config.num_kv_shared_layers)


def _layer_spec(config: Any, index: int) -> Gemma4LayerSpec:
    own = config.per_layer_config[index]
    layer_type = config.layer_types[index]
    keys_are_values = config.attention_k_eq_v and layer_type == "full_attention"
    layer = Gemma4LayerSpec(
        num_kv_heads=own.num_key_value_heads,
        head_size=own.head_dim,
        mlp_size=config.intermediate_size,
        projections="qk" if keys_are_values else "qkv",
        shares=None,
    )
    num_keeping = _num_keeping_kv(config)
    if index < num_keeping:
        return layer
    # It reads the KV of the latest layer of its type that keeps any.
    sources = [earlier for earlier in range(num_keeping) if config.layer_types[earlier] == layer_type]
    if not sources:
        raise LoadError(f"`num_kv_shared_layers` leaves no layer of the type {layer_type} that keeps KV")
    widening = 2 if config.use_double_wide_mlp else 1
    return layer._replace(mlp_size=widening * layer.mlp_size, projections="q", shares=sources[-1])


def _config_of_type(config: Any, layer_type: str) -> Any:
    """Return the config that all the layers of `layer_type` have."""
    try:
        return config.per_layer_config[layer_type]
    except ValueError as error:
        raise LoadError(f"`per_layer_config` must give all {layer_type} layers the same heads") from error


def _rotary(config: Any, layer_type: str) -> Rotary | None:
    if layer_type not in config.layer_types:
        return None
    own = _config_of_type(config, layer_type)
    rotary = Rotary.from_config(own, own.head_dim, layer_type)
    if 2 * len(rotary.frequencies) != own.head_dim:
        raise LoadError("`partial_rotary_factor` is supported only with the rope type proportional")
    return rotary


def _experts(config: Any) -> ExpertsSpec | None:
    if config.model_type != "gemma4_text" or not config.enable_moe_block:
        return None
    router = Router(config.num_experts, config.top_k_experts, scales_experts=True)
    layers = frozenset(range(config.num_hidden_layers))
    experts = ExpertsSpec(router, config.moe_intermediate_size, layers)
    check_expert_sizes(config, experts)
    return experts


def _per_layer(config: Any) -> PerLayerSpec | None:
    if config.model_type != "gemma4_text" or not config.hidden_size_per_layer_input:
        return None
    if config.vocab_size_per_layer_input < config.vocab_size:
        raise LoadError("a `vocab_size_per_layer_input` under `vocab_size` is not supported")
    return PerLayerSpec(config.vocab_size_per_layer_input, config.hidden_size_per_layer_input)


def gemma4_spec(config: Any, tied_head: bool) -> Gemma4Spec:
    """Build the spec of the language model that `config` describes."""
    require_model_type(config, "gemma4_text", "gemma4_unified_text")
    if not getattr(config, "per_layer_config", None):
        raise LoadError("this version of transformers gives Gemma 4's config no `per_layer_config`")
    fields = shared_fields(_config_of_type(config, "full_attention"), "full_attention")
    fields |= {"tied_head": tied_head, "rotary": _rotary(config, "full_attention")}
    return Gemma4Spec(
        **fields,
        norm_style=NormStyle(config.rms_norm_eps),
        activation=activation_named(config.hidden_activation),
        embedding_scale=config.hidden_size**0.5,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=True,
        value_norm=True,
        attention_scale=1.0,
        logit_soft_cap=config.final_logit_softcapping,
        sliding_window=config.sliding_window,
        sliding_layers=sliding_layers_of(config),
        sliding_rotary=_rotary(config, "sliding_attention"),
        overflows_float16=True,
        experts=_experts(config),
        layers=tuple(_layer_spec(config, index) for index in range(config.num_hidden_layers)),
        per_layer=_per_layer(config),
    )


def convert_gemma4_weight(name: str, weight: Tensor, config: Any) -> list[tuple[str, Tensor]]:
    """Convert a weight of the language model that `config` describes."""
    match = _KV_WEIGHT.fullmatch(name)
    if match and int(match["index"]) >= _num_keeping_kv(config):  # they are published, but never used
        return []
    if name.endswith(".router.scale"):  # it follows a norm that has no weight
        norm_name = name.removesuffix("scale") + "norm.weight"
        return [(norm_name, weight.float() * config.hidden_size**-0.5)]
    return split_experts(name, weight, config)


class Gemma4Text(Family):
    """Gemma 4's language model. Any towers in its checkpoint are left out."""

    decoder_class = Gemma4Decoder
    weight_renames = ((r"^model\.language_model\.", "model."), *Family.weight_renames)

    def decoder_spec(self) -> Gemma4Spec:
        config = self.config.get_text_config(decoder=True)
        return gemma4_spec(config, config.tie_word_embeddings)

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        if _TOWER_WEIGHT.match(name):
            return []
        return convert_gemma4_weight(name, weight, self.config.get_text_config(decoder=True))
