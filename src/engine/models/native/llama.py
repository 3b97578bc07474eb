"""Llama and its close relatives: Mistral, Qwen2, Qwen3 and SmolLM2."""

from typing import Any

from despina.engine.layers.spec import (
    DecoderSpec,
    activation_named,
    require_model_type,
    shared_fields,
    sliding_layers_of,
)
from despina.engine.models.family import Family
from despina.engine.ops.interface import NormStyle


def _sliding_layers(config: Any) -> frozenset[int]:
    window = getattr(config, "sliding_window", None)
    if config.model_type == "llama" or window is None:
        return frozenset()
    if config.model_type == "mistral":
        return frozenset(range(config.num_hidden_layers))
    return sliding_layers_of(config)


def llama_spec(config: Any) -> DecoderSpec:
    """Build the spec of a Llama or a relative, alone or as a vision or audio model's decoder."""
    require_model_type(config, "llama", "mistral", "ministral", "qwen2", "qwen3")
    attention_bias = config.model_type in ("llama", "qwen3") and config.attention_bias
    sliding_layers = _sliding_layers(config)
    return DecoderSpec(
        **shared_fields(config),
        norm_style=NormStyle(config.rms_norm_eps),
        activation=activation_named(config.hidden_act),
        qkv_bias=attention_bias or config.model_type == "qwen2",
        output_bias=attention_bias,
        mlp_bias=config.model_type == "llama" and config.mlp_bias,
        qk_norm=config.model_type == "qwen3",
        sliding_window=config.sliding_window if sliding_layers else None,
        sliding_layers=sliding_layers,
    )


class Llama(Family):
    """Llama, Mistral, Qwen2 or Qwen3, as the `model_type` says."""

    def decoder_spec(self) -> DecoderSpec:
        return llama_spec(self.config)
