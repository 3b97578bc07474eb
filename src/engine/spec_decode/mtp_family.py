"""A checkpoint's layer for multi-token prediction (MTP), as a model of one layer in transformers' code."""

from copy import deepcopy
from typing import Any

from despina.engine.models.family import Family
from despina.engine.models.transformers.family import HfFamily
from despina.errors import LoadError

_AFTER_THE_LAST_LAYER = ("deepseek_v3", "glm4_moe")
_UNDER_MTP = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")  # whose norms scale by 1 + weight
_VOCABULARY = (
    (r"model\.(language_model\.)?embed_tokens\.", "model.embed_tokens."),
    (r"lm_head\.", "lm_head."),
)


class MtpFamily(HfFamily):
    """Of several such layers, the first serves for every drafted token."""

    def __init__(self, target: Family) -> None:
        self._target = target
        text = target.config.get_text_config(decoder=True)
        if text.model_type in _UNDER_MTP:
            layer = r"mtp\.layers\.0\."
            norm = r"mtp\.norm\."
            self.norm_offset = 1.0
            stored = [rf"mtp\.{name}\." for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc")]
        elif text.model_type in _AFTER_THE_LAST_LAYER:
            start = rf"model\.layers\.{text.num_hidden_layers}\."
            self.norm_offset = 0.0
            layer = start + "(?=self_attn|mlp|input_|post_)"
            norm = start + r"shared_head\.norm\."
            stored = [rf"{start}{name}\." for name in ("enorm", "hnorm", "eh_proj")]
        else:
            raise LoadError(
                f"`speculative_config`: the method mtp is not supported for a model of the type "
                f"{text.model_type}, only for {', '.join(_AFTER_THE_LAST_LAYER + _UNDER_MTP)}"
            )
        self.weight_view = ((layer, "model.layers.0."), (norm, "model.norm."), *_VOCABULARY)
        self.input_view = tuple(zip(stored, ("enorm.", "hnorm.", "eh_proj."), strict=True))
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
        return self.prepared(config)
