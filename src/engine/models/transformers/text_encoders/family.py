"""The family of any text encoder that runs in transformers' code."""

import inspect
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

from despina.engine.config.recipe import Dense, Head, HeadStep, InnerActivation, Mode
from despina.engine.kv_cache.kinds.one_step import OneStepAttention
from despina.engine.kv_cache.spec import AttentionLayer
from despina.engine.models.native.encoder_family import EncoderFamily
from despina.engine.models.transformers.family import HfFamily
from despina.engine.models.transformers.spec import HfSpec, estimated_spec
from despina.errors import LoadError

# These began as remote code, which their published configs still name. transformers has taken that code in.
_TAKEN_IN = ("esm", "esmc", "eurobert", "gte", "jina_embeddings_v3", "nomic_bert")
_ROBERTAS = ("camembert", "data2vec-text", "roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl")
_EUROBERT_MODES: dict[str, Mode] = {"bos": "cls", "mean": "mean"}
_FURTHER_INPUTS = {"layoutlm": "each word's box on its page", "xmod": "each text's language"}  # by model type
_UNUSED_LAYERS = ("pooler.", "cls.", "lm_head.")  # PEFT's "all-linear" adapts these too


class _Classifier(NamedTuple):
    """A head that puts the pooled state through a square layer, and then gives a score to each label."""

    dense_name: str
    activation: InnerActivation = "tanh"
    name: str = "classifier"


_AS_IN_ROBERTA = _Classifier("classifier.dense", name="classifier.out_proj")
# By model type. The proof covers only the base model, so no other type's head is guessed.
_CLASSIFIERS = {
    "albert": _Classifier("albert.pooler"),
    "bert": _Classifier("bert.pooler.dense"),
    "distilbert": _Classifier("pre_classifier", "relu"),
    "electra": _AS_IN_ROBERTA._replace(activation="gelu"),
    "ernie": _Classifier("ernie.pooler.dense"),
    "eurobert": _Classifier("dense", "gelu"),
    "gte": _Classifier("gte.pooler.dense"),
    "jina_embeddings_v3": _AS_IN_ROBERTA,
    "nomic_bert": _Classifier("nomic_bert.pooler.dense"),
    **dict.fromkeys(_ROBERTAS, _AS_IN_ROBERTA),
}


def is_text_encoder(config: dict[str, Any], architecture: str | None) -> bool:
    """Say whether `config` is that of a model which transformers can train to fill in masked tokens."""
    if config.get("model_type") not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return False
    generates = hasattr(getattr(transformers, architecture or "", None), "generate")
    return not (generates or config.get("is_decoder") or config.get("is_encoder_decoder"))


class HfEncoderFamily(EncoderFamily, HfFamily):
    """An encoder that has no family of ours, or that the user wants in transformers' code."""

    backend_name = "text_encoders"
    optional_weights = ("pooler.",)
    weight_renames = ()  # `convert_weight` gives the names

    @property
    def model_class(self) -> Any:
        """The base model. A head's weights are loaded with the recipe."""
        names = modeling_auto.MODEL_MAPPING_NAMES[self.config.model_type]
        return getattr(transformers, names if isinstance(names, str) else names[0])

    @property
    def num_segments(self) -> int:
        return getattr(self.config, "type_vocab_size", None) or 1

    @property
    def padding_id(self) -> int | None:
        """The id after which its positions count, if they do so as RoBERTa's."""
        if self.config.model_type not in _ROBERTAS:
            return None
        if self.config.pad_token_id is None:
            raise self.refusal("its config has no `pad_token_id`, from which it counts its positions")
        return self.config.pad_token_id

    def load_config(self) -> Any:
        if self.checkpoint.read_config()["model_type"] in _TAKEN_IN:
            config = HfFamily.load_config(self)
        else:
            config = super().load_config()
        config.chunk_size_feed_forward = 0  # it changes no result, and would have to divide each step's rows
        return config

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        """Place a LoRA adapter's tensor in the base model. It may have been trained under a head."""
        path = name.removeprefix(f"{self.model_class.base_model_prefix}.")
        if path.startswith(_UNUSED_LAYERS):
            return []
        return [(f"decoder.model.{path}", weight)]

    def refusal(self, cause: object) -> LoadError:
        name = f"{self.checkpoint.name} ({self.model_class.__name__})"
        return LoadError(f"{name} cannot run on packed texts in transformers' code: {cause}")

    def decoder_spec(self) -> HfSpec:
        config = self.config
        sizes = ("hidden_size", "num_attention_heads", "num_hidden_layers", "vocab_size")
        has_parts = any(getattr(config, name, None) for name in config.sub_configs)
        if has_parts or not all(hasattr(config, name) for name in sizes):
            raise self.refusal("it is not one stack of attention layers over a text")
        if config.model_type in _FURTHER_INPUTS:
            raise self.refusal(f"it needs {_FURTHER_INPUTS[config.model_type]}")
        # A trace would show this too, but some such models fail in it first.
        if not hasattr(inspect.getmodule(self.model_class), "ALL_ATTENTION_FUNCTIONS"):
            raise self.refusal("it does not call transformers' attention interface")
        spec = estimated_spec(config)
        whole = spec.layers[0].spec._replace(kind=OneStepAttention())
        first_position = 0 if self.padding_id is None else self.padding_id + 1
        return replace(
            spec,
            layers=(AttentionLayer(whole),) * len(spec.layers),
            max_positions=spec.max_positions - first_position,
        )

    def sequence_head(self) -> Head:
        classifier = self._known_classifier()
        size = self.config.hidden_size
        dense = Dense(
            name=classifier.dense_name,
            in_size=size,
            out_size=size,
            has_bias=True,
            activation=classifier.activation,
        )
        steps = (dense, self.classifier(classifier.name))
        return Head(size=self.config.num_labels, modes=(self._mode(),), steps=steps, activation="softmax")

    def token_steps(self) -> tuple[HeadStep, ...]:
        self._known_classifier()
        return super().token_steps()

    def _known_classifier(self) -> _Classifier:
        if self.config.model_type not in _CLASSIFIERS:
            known = ", ".join(sorted(_CLASSIFIERS))
            raise self.refusal(f"its classifier is not supported there; those of these types are: {known}")
        return _CLASSIFIERS[self.config.model_type]

    def _mode(self) -> Mode:
        """Return how the classifier pools the tokens."""
        if self.config.model_type != "eurobert":
            return "cls"
        pooling = self.config.classifier_pooling
        if pooling not in _EUROBERT_MODES:
            raise self.refusal(f"its `classifier_pooling` is {pooling!r}; supported: bos, mean")
        return _EUROBERT_MODES[pooling]
