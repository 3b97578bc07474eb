"""The family of any model that runs in transformers' code: what its config says, and what it rules out."""

from typing import Any, ClassVar

import transformers
from transformers.models.auto import modeling_auto

from despina.engine.kv_cache.kinds.attention import ChunkedAttention, sliding_or_full
from despina.engine.kv_cache.spec import AttentionLayer, AttentionSpec
from despina.engine.layers.spec import yarn_positions
from despina.engine.models.family import Family
from despina.engine.models.transformers.decoder import HfSpec
from despina.errors import LoadError

_WITH_HEADS = ("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM")
_ATTENDING = {"full_attention", "sliding_attention", "chunked_attention", "attention", "hybrid"}
_RECURRENT = {"linear_attention", "mamba", "conv", "hybrid"}  # the trace refuses the kinds that we lack
_LAYER_TYPES = {*_ATTENDING, *_RECURRENT, "mlp", "moe"}
_DEFAULT_POSITIONS = 2048


def class_with_head(model_type: str | None, architecture: str | None) -> str | None:
    """Return the name of transformers' class that generates for a checkpoint, if it has one."""
    own = getattr(transformers, architecture, None) if architecture else None
    if own and issubclass(own, transformers.GenerationMixin):
        if model_type not in transformers.CONFIG_MAPPING:
            return None
        config = transformers.CONFIG_MAPPING[model_type]
        return architecture if own.config_class in (config, *config.sub_configs.values()) else None
    if architecture and not (own and architecture.endswith("Model")):  # else it was saved without a head
        return None
    names = (
        getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES", {}).get(model_type) for kind in _WITH_HEADS
    )
    return next(filter(None, names), None)


def _fixed_positions(config: Any) -> int:
    """Return how far positions go before their encoding changes, which would outdate the cached keys."""
    limit = getattr(config, "max_position_embeddings", None) or getattr(
        config, "max_seq_len", _DEFAULT_POSITIONS
    )
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in [ropes, *(one for one in ropes.values() if isinstance(one, dict))]:
        if rope.get("rope_type") == "longrope":
            limit = min(limit, rope["original_max_position_embeddings"])
    return max(limit, yarn_positions(config))


def _estimated_layers(config: Any) -> tuple[AttentionLayer, ...]:
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    full = AttentionSpec(heads, getattr(config, "num_key_value_heads", None) or heads, size)
    if latent := getattr(config, "qk_head_dim", None):  # its keys are cached as attention sees them, expanded
        full = AttentionSpec(heads, heads, latent)
    sliding = full._replace(kind=sliding_or_full(getattr(config, "sliding_window", None)))
    kinds = {"sliding_attention": sliding, None: sliding}
    chunk_size = getattr(config, "attention_chunk_size", None)
    if chunk_size:
        kinds["chunked_attention"] = full._replace(kind=ChunkedAttention(chunk_size))
    types = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
    return tuple(AttentionLayer(kinds.get(kind, full)) for kind in types if kind in {*_ATTENDING, None})


class HfFamily(Family):
    backend_name = "transformers"
    weight_renames: ClassVar[tuple[tuple[str, str], ...]] = (("^", "decoder.model."),)  # for LoRA adapters
    replaced_tower: ClassVar[str | None] = None  # the path of a tower that the family builds itself

    @property
    def is_recurrent(self) -> bool:
        return not _RECURRENT.isdisjoint(
            getattr(self.config.get_text_config(decoder=True), "layer_types", None) or ()
        )

    @property
    def model_class(self) -> Any:
        architecture = (self.config.architectures or [None])[0]
        return getattr(transformers, class_with_head(self.config.model_type, architecture) or "")

    def load_config(self) -> Any:
        return self.prepared(super().load_config())

    @staticmethod
    def prepared(config: Any) -> Any:
        # A config may name kernels that transformers would download and run. These two reach its parts too.
        config._attn_implementation = config._experts_implementation = None
        for owner in (config, config.get_text_config(decoder=True)):  # we read the codes ourselves
            vars(owner).pop("quantization_config", None)
        config.return_dict = config.get_text_config(decoder=True).return_dict = True
        return config

    def refusal(self, cause: object) -> LoadError:
        name = f"{self.checkpoint.name} ({self.model_class.__name__})"
        return LoadError(f"{name} cannot run on a paged KV cache in transformers' code: {cause}")

    def decoder_spec(self) -> HfSpec:
        config = self.config.get_text_config(decoder=True)
        if getattr(self.config, "is_encoder_decoder", False) or getattr(
            config, "cross_attention_layers", None
        ):
            raise self.refusal("it has cross-attention")
        types = set(getattr(config, "layer_types", None) or ["attention"])
        if others := types - _LAYER_TYPES:
            raise self.refusal(f"it has layers of the type {', '.join(sorted(others))}")
        if not (hasattr(config, "num_attention_heads") and types & _ATTENDING):
            raise self.refusal("it has no attention")
        if getattr(config, "index_topk", None):
            raise self.refusal("an indexer chooses the keys that it attends to")
        by_layer = list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else []
        shared = by_layer[0] if by_layer else config
        mlp_size = getattr(shared, "intermediate_size", None)
        return HfSpec(
            vocab_size=config.vocab_size,
            max_positions=_fixed_positions(shared),
            hidden_size=config.hidden_size,
            embedding_size=getattr(config, "word_embed_proj_dim", None),  # OPT's
            mlp_size=mlp_size if isinstance(mlp_size, int) else 4 * config.hidden_size,
            layers=tuple(_estimated_layers(one)[at] for at, one in enumerate(by_layer))
            or _estimated_layers(config),
        )
