"""Gemma 1 and 2."""

from dataclasses import replace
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


def gemma_spec(config: Any) -> DecoderSpec:
    """Build the spec of a Gemma 1 or 2, alone or as PaliGemma's decoder."""
    require_model_type(config, "gemma", "gemma2")
    spec = DecoderSpec(
        **shared_fields(config),
        norm_style=NormStyle(config.rms_norm_eps, weight_offset=1.0),
        activation="gelu_tanh",  # the first configs say "gelu", and mean this
        embedding_scale=config.hidden_size**0.5,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
    )
    if config.model_type == "gemma":
        if config.hidden_act == "gelu":
            return spec
        return replace(spec, activation=activation_named(config.hidden_act))
    return replace(
        spec,
        activation=activation_named(config.hidden_activation),
        sandwich_norms=True,
        overflows_float16=True,
        attention_scale=config.query_pre_attn_scalar**-0.5,
        attention_soft_cap=config.attn_logit_softcapping,
        logit_soft_cap=config.final_logit_softcapping,
        sliding_window=config.sliding_window,
        sliding_layers=sliding_layers_of(config),
    )


class Gemma(Family):
    """Gemma 1 or 2, as the `model_type` says."""

    def decoder_spec(self) -> DecoderSpec:
        return gemma_spec(self.config)
