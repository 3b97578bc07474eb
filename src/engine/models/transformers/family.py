"""The family of any model that runs in transformers' code: what its config says, and what it rules out."""

from typing import Any, ClassVar

import transformers
from transformers.models.auto import modeling_auto

from despina.engine.models.classifiers import CLASSIFIER_ENDINGS
from despina.engine.models.family import Family, Renames
from despina.engine.models.transformers.attention_forms import INDEXED_TYPES, is_indexed, is_pooled
from despina.engine.models.transformers.compat import prepare_config
from despina.engine.models.transformers.spec import (
    ATTENDING_TYPES,
    LAYER_TYPES,
    RECURRENT_TYPES,
    HfSpec,
    estimated_spec,
)
from despina.errors import LoadError

# The tasks of transformers' Auto classes that generate text, with those that take media first.
_GENERATING_TASKS = ("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM")
# Published configs that name a class which transformers has renamed since.
_FORMER_NAMES = {"Qwen2_5OmniModel": "Qwen2_5OmniForConditionalGeneration"}


def class_with_head(model_type: str | None, architecture: str | None) -> str | None:
    """Return the name of transformers' class that generates for a checkpoint, if it has one."""
    if architecture:
        named_class = getattr(transformers, architecture, None)
        if named_class is None:  # remote code may spell the built-in class's name otherwise
            built_in = class_with_head(model_type, None)
            is_same = built_in and _letters(built_in) == _letters(
                _FORMER_NAMES.get(architecture, architecture)
            )
            return built_in if is_same else None
        if issubclass(named_class, transformers.GenerationMixin):
            is_for_type = architecture == class_with_head(model_type, None)
            return architecture if is_for_type or _takes_config(named_class, model_type) else None
        # A classifier's own head is loaded apart, with its recipe.
        is_saved_without_head = architecture.endswith(("Model", *CLASSIFIER_ENDINGS))
        if not is_saved_without_head:
            return None
    for task in _GENERATING_TASKS:
        class_names = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES", {})
        if model_type in class_names:
            return class_names[model_type]
    return None


def _letters(class_name: str) -> str:
    return class_name.replace("_", "").lower()


def _takes_config(model_class: Any, model_type: str | None) -> bool:
    """Say whether `model_class` is built from a config of `model_type`, or from one of its parts."""
    if model_type not in transformers.CONFIG_MAPPING:
        return False
    config_class = transformers.CONFIG_MAPPING[model_type]
    return model_class.config_class in (config_class, *config_class.sub_configs.values())


class HfFamily(Family):
    """A language model that has no family of ours, or that the user wants in transformers' code."""

    backend_name = "transformers"
    weight_renames: ClassVar[Renames] = (("^", "decoder.model."),)  # for LoRA adapters
    replaced_tower: ClassVar[str | None] = None  # the path of a tower that the family builds itself
    optional_weights: ClassVar[tuple[str, ...]] = ()  # how the names of those that never run start

    @property
    def is_recurrent(self) -> bool:
        config = self.config.get_text_config(decoder=True)
        layer_types = getattr(config, "layer_types", None) or ()
        return is_pooled(config) or not RECURRENT_TYPES.isdisjoint(layer_types)

    @property
    def model_class(self) -> Any:
        architectures = self.config.architectures or [None]
        name = class_with_head(self.config.model_type, architectures[0])
        return getattr(transformers, name or "")

    def load_config(self) -> Any:
        config = super().load_config()
        prepare_config(config)
        return config

    def refusal(self, cause: object) -> LoadError:
        name = f"{self.checkpoint.name} ({self.model_class.__name__})"
        return LoadError(f"{name} cannot run on a paged KV cache in transformers' code: {cause}")

    def decoder_spec(self) -> HfSpec:
        config = self.config.get_text_config(decoder=True)
        is_encoder_decoder = getattr(self.config, "is_encoder_decoder", False)
        cross_layers = getattr(
            config, "cross_attention_layers", getattr(config, "cross_layer_interval", None)
        )
        if is_encoder_decoder or cross_layers:
            raise self.refusal("it has cross-attention")
        layer_types = set(getattr(config, "layer_types", None) or ["attention"])
        unknown_types = sorted(layer_types - LAYER_TYPES)
        if unknown_types:
            raise self.refusal(f"it has layers of the type {', '.join(unknown_types)}")
        if not hasattr(config, "num_attention_heads") or layer_types.isdisjoint(ATTENDING_TYPES):
            raise self.refusal("it has no attention")
        has_indexer = getattr(config, "index_topk", None) or not layer_types.isdisjoint(INDEXED_TYPES)
        if has_indexer and not is_indexed(config):
            raise self.refusal(
                "its indexed attention has another form than DeepSeek-V3.2's, GLM-5's or Qwen4's"
            )
        return estimated_spec(config)
