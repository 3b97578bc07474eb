"""Llama and its close relatives: Mistral, Qwen2, Qwen3 and SmolLM2."""

from typing import Any

from transformers import CONFIG_MAPPING

from despina.engine.config.recipe import Calibrate, Dense, Head, Mode, Recipe
from despina.engine.layers.spec import (
    DecoderSpec,
    activation_named,
    require_model_type,
    shared_fields,
    sliding_layers_of,
)
from despina.engine.models.classifiers import architecture_of
from despina.engine.models.native.two_way_family import TwoWayFamily
from despina.engine.ops.interface import NormStyle
from despina.errors import LoadError

_POOLING_MODES: dict[str, Mode] = {"avg": "mean", "cls": "cls", "last": "last"}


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


class Llama(TwoWayFamily):
    """Llama, Mistral, Qwen2 or Qwen3, as the `model_type` says."""

    def causal_spec(self) -> DecoderSpec:
        return llama_spec(self.config)


class BidirectionalLlama(Llama):
    """NVIDIA's `llama_bidirec`, which transformers lacks: a Llama whose config also says how it pools."""

    unpooled_pad_id = None  # its own code goes by the attention mask, and so pools pad tokens too

    def load_config(self) -> Any:
        values = self.checkpoint.read_config() | {"model_type": "llama", "is_causal": False}
        return CONFIG_MAPPING["llama"].from_dict(values)

    def own_recipe(self) -> Recipe:
        config = self.config
        pooling = getattr(config, "pooling", None)
        if pooling not in _POOLING_MODES:
            supported = ", ".join(_POOLING_MODES)
            raise LoadError(f"the config's `pooling` is {pooling!r}; supported: {supported}")
        modes = (_POOLING_MODES[pooling],)
        size = config.hidden_size
        if not architecture_of(config).endswith("ForSequenceClassification"):
            return Recipe(heads={"embed": Head(size=size, modes=modes), "token_embed": Head(size=size)})
        # transformers drops this key from a config, as one for generation.
        temperature = self.checkpoint.read_config().get("temperature", 1.0)
        if not isinstance(temperature, int | float) or not temperature > 0:
            raise LoadError(f"the config's `temperature` is {temperature!r}, but must be above 0")
        score = Dense(name="score", in_size=size, out_size=config.num_labels, has_bias=False)
        steps = (score, Calibrate(mean=0.0, sigma=temperature))
        head = Head(size=config.num_labels, modes=modes, steps=steps, activation="softmax")
        return Recipe(heads={"classify": head})
