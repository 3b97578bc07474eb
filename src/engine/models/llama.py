"""Llama and its close kin: Mistral, Qwen2, Qwen3 and SmolLM2."""

from typing import Any

from despina.engine.models.family import Family
from despina.engine.models.rotary import Rotary
from despina.engine.models.spec import DecoderSpec, activation_named
from despina.engine.ops.interface import NormStyle
from despina.errors import LoadError

_MODEL_TYPES = ("llama", "mistral", "ministral", "qwen2", "qwen3")


def _windowed_layers(config: Any) -> frozenset[int]:
    if config.model_type == "llama" or getattr(config, "sliding_window", None) is None:
        return frozenset()
    if config.model_type == "mistral":
        return frozenset(range(config.num_hidden_layers))
    return frozenset(index for index, kind in enumerate(config.layer_types) if kind == "sliding_attention")


def llama_spec(config: Any) -> DecoderSpec:
    if config.model_type not in _MODEL_TYPES:
        raise LoadError(
            f"a {config.model_type!r} decoder is not supported here; supported: {', '.join(_MODEL_TYPES)}"
        )
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    attention_bias = config.model_type in ("llama", "qwen3") and config.attention_bias
    windowed_layers = _windowed_layers(config)
    return DecoderSpec(
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_size=head_size,
        rotary=Rotary.from_config(config, head_size),
        norm_style=NormStyle(config.rms_norm_eps),
        activation=activation_named(config.hidden_act),
        tied_head=config.tie_word_embeddings,
        qkv_bias=attention_bias or config.model_type == "qwen2",
        output_bias=attention_bias,
        mlp_bias=config.model_type == "llama" and config.mlp_bias,
        head_norms=config.model_type == "qwen3",
        window=config.sliding_window if windowed_layers else None,
        windowed_layers=windowed_layers,
    )


class Llama(Family):
    def decoder_spec(self) -> DecoderSpec:
        return llama_spec(self.config)
