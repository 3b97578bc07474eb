"""The spec of a model in transformers' code. Its config gives an estimate, and its trace the rest."""

from dataclasses import dataclass
from typing import Any

import torch

from despina.engine.kv_cache.kinds.attention import ChunkedAttention, sliding_or_full
from despina.engine.kv_cache.spec import AttentionLayer, AttentionSpec
from despina.engine.layers.spec import ModelSpec, yarn_positions
from despina.engine.models.transformers.attention_forms import INDEXED_TYPES, listed_layers
from despina.engine.ops.interface import Gate, NormStyle, OpShapes, Router

# The values of a config's `layer_types` that we serve. The trace refuses the recurrent ops that we lack.
ATTENDING_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "attention", "hybrid"}
ATTENDING_TYPES |= INDEXED_TYPES
RECURRENT_TYPES = {"linear_attention", "mamba", "conv", "hybrid"}
LAYER_TYPES = {*ATTENDING_TYPES, *RECURRENT_TYPES, "mlp", "moe"}
_DEFAULT_POSITIONS = 2048
_UNUSED_SIZE = 16  # for the self-test of the ops that such a model does not call


@dataclass(frozen=True, kw_only=True)
class HfSpec(ModelSpec):
    """What the engine must know of a model whose layers it does not build."""

    layers: tuple[AttentionLayer, ...]  # estimated from the config, until the model has been traced
    soft_cap: float | None = None
    has_sinks: bool = False
    gate: Gate | None = None  # of its experts, if they run as our op
    router: Router | None = None  # if its routers run as our op
    rotary_size: int = 0  # if our kernel applies its RoPE
    has_mrope: bool = False  # it takes positions in time, height and width
    embedded_as: tuple[tuple[int, int], ...] = ()  # (token, the token whose embedding it gets)

    @property
    def attention_layers(self) -> list[AttentionLayer]:
        return list(self.layers)

    def op_shapes(self, device: torch.device, dtype: torch.dtype, block_size: int) -> OpShapes:
        """Describe the first layer's attention, the experts and the states."""
        attention = self.layers[0].spec
        return OpShapes(
            device=device,
            dtype=dtype,
            block_size=block_size,
            num_heads=attention.num_heads,
            num_kv_heads=attention.num_kv_heads,
            head_size=attention.head_size,
            rotary_size=self.rotary_size,
            soft_cap=self.soft_cap,
            has_sinks=self.has_sinks,
            router=self.router,
            gate=self.gate,
            states=tuple(dict.fromkeys(self.states)),
            # The model has norms and MLPs of its own, so any values will do for these.
            hidden_size=_UNUSED_SIZE,
            mlp_size=_UNUSED_SIZE,
            norm_style=NormStyle(1e-5),
            qk_norm=False,
            activation="silu",
            gated=False,
        )


def estimated_spec(config: Any) -> HfSpec:
    """Read a language model's `config`, by the names that most models use."""
    if getattr(config, "is_heterogeneous", False):  # each layer has a config of its own
        layer_configs = list(config.per_layer_config)
        typical = layer_configs[0]
        layers = [_estimated_layers(own)[index] for index, own in enumerate(layer_configs)]
    else:
        typical = config
        layers = _estimated_layers(config)
    mlp_size = getattr(typical, "intermediate_size", None)
    if not isinstance(mlp_size, int):
        mlp_size = 4 * config.hidden_size
    return HfSpec(
        vocab_size=config.vocab_size,
        max_positions=_fixed_positions(typical),
        hidden_size=config.hidden_size,
        embedding_size=getattr(config, "word_embed_proj_dim", None),  # OPT's
        mlp_size=mlp_size,
        layers=tuple(layers),
    )


def _fixed_positions(config: Any) -> int:
    """Return how far positions go before their encoding changes, which would outdate the cached keys."""
    limit = getattr(config, "max_position_embeddings", None)
    if not limit:
        limit = getattr(config, "max_seq_len", _DEFAULT_POSITIONS)
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    for rope in [parameters, *by_layer_type]:
        if rope.get("rope_type") == "longrope":
            limit = min(limit, rope["original_max_position_embeddings"])
    return max(limit, yarn_positions(config))


def _estimated_layers(config: Any) -> list[AttentionLayer]:
    listed = listed_layers(config)
    if listed:
        return listed
    full = _full_attention(config)
    window = getattr(config, "sliding_window", None)
    sliding = full._replace(kind=sliding_or_full(window))
    layer_types = getattr(config, "layer_types", None)
    if not layer_types:
        return [AttentionLayer(sliding)] * config.num_hidden_layers
    by_type = {"sliding_attention": sliding}
    chunk_size = getattr(config, "attention_chunk_size", None)
    if chunk_size:
        by_type["chunked_attention"] = full._replace(kind=ChunkedAttention(chunk_size))
    attending = [layer_type for layer_type in layer_types if layer_type in ATTENDING_TYPES]
    return [AttentionLayer(by_type.get(layer_type, full)) for layer_type in attending]


def _full_attention(config: Any) -> AttentionSpec:
    num_heads = config.num_attention_heads
    expanded_size = getattr(config, "qk_head_dim", None)
    if expanded_size:  # latent attention of another form, whose keys are cached as attention sees them
        return AttentionSpec(num_heads, num_heads, expanded_size)
    num_kv_heads = getattr(config, "num_key_value_heads", None) or num_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // num_heads
    return AttentionSpec(num_heads, num_kv_heads, head_size)
