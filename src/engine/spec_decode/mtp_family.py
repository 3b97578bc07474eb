"""A checkpoint's layer for multi-token prediction (MTP), as a model of one layer in transformers' code."""

from copy import deepcopy
from typing import Any, NamedTuple

from despina.engine.models.family import Family
from despina.engine.models.transformers.compat import prepare_config
from despina.engine.models.transformers.family import HfFamily
from despina.errors import LoadError

# The model types that have such a layer, by where their checkpoints keep it.
_AFTER_THE_LAST_LAYER = ("deepseek_v3", "glm4_moe")
_UNDER_MTP = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")  # whose norms scale by 1 + weight
_VOCABULARY = (
    (r"model\.(language_model\.)?embed_tokens\.", "model.embed_tokens."),
    (r"lm_head\.", "lm_head."),
)


class _StoredNames(NamedTuple):
    """Where a checkpoint keeps the parts of its MTP layer. Each is a pattern for the start of a name."""

    layer: str
    final_norm: str
    enorm: str
    hnorm: str
    eh_proj: str


def _stored_names(text_config: Any) -> _StoredNames:
    model_type = text_config.model_type
    if model_type in _UNDER_MTP:
        return _StoredNames(
            layer=r"mtp\.layers\.0\.",
            final_norm=r"mtp\.norm\.",
            enorm=r"mtp\.pre_fc_norm_embedding\.",
            hnorm=r"mtp\.pre_fc_norm_hidden\.",
            eh_proj=r"mtp\.fc\.",
        )
    if model_type in _AFTER_THE_LAST_LAYER:
        start = rf"model\.layers\.{text_config.num_hidden_layers}\."
        return _StoredNames(
            layer=start + "(?=self_attn|mlp|input_|post_)",
            final_norm=start + r"shared_head\.norm\.",
            enorm=start + r"enorm\.",
            hnorm=start + r"hnorm\.",
            eh_proj=start + r"eh_proj\.",
        )
    supported = ", ".join(_AFTER_THE_LAST_LAYER + _UNDER_MTP)
    raise LoadError(
        f"`speculative_config`: the method mtp is not supported for a model of the type "
        f"{model_type}, only for {supported}"
    )


class MtpFamily(HfFamily):
    """The MTP layer of a target's checkpoint. Of several such layers, the first drafts every token."""

    def __init__(self, target: Family) -> None:
        self._target = target
        text_config = target.config.get_text_config(decoder=True)
        stored = _stored_names(text_config)
        self.norm_offset = 1.0 if text_config.model_type in _UNDER_MTP else 0.0
        # A view picks tensors by their stored names, and renames them.
        self.weight_view = (
            (stored.layer, "model.layers.0."),
            (stored.final_norm, "model.norm."),
            *_VOCABULARY,
        )
        self.input_view = ((stored.enorm, "enorm."), (stored.hnorm, "hnorm."), (stored.eh_proj, "eh_proj."))
        super().__init__(target.checkpoint)

    def load_config(self) -> Any:
        config = deepcopy(self._target.config.get_text_config(decoder=True))
        config.architectures = None
        config.num_hidden_layers = 1
        config.tie_word_embeddings = self._target.config.tie_word_embeddings
        config.dtype = self._target.config.dtype
        if config.model_type in _UNDER_MTP:
            config.layer_types = ["full_attention"]
        else:
            config.first_k_dense_replace = 0
        if hasattr(config, "mlp_layer_types"):
            config.mlp_layer_types = ["sparse"]
        prepare_config(config)
        return config
