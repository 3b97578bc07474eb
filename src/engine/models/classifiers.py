"""Describes the heads of decoders that give scores in place of text: classifiers and reward models."""

from typing import Any

import torch
import transformers
from torch import nn

from despina.engine.config.recipe import Dense, Head, Recipe, TokenLogits
from despina.errors import LoadError

_SEQUENCES = "ForSequenceClassification"
_TOKENS = "ForTokenClassification"
PROCESS_REWARD_MODEL = "Qwen2ForProcessRewardModel"
# These are remote code, so their heads are written out here. Each has this many scores for a token.
_REWARD_MODELS = {"Qwen2ForRewardModel": 1, PROCESS_REWARD_MODEL: 2}
CLASSIFIER_ENDINGS = (_SEQUENCES, _TOKENS, "ForRewardModel", "ForProcessRewardModel")
_METHODS = ("from_2_way_softmax", "no_post_processing")


def architecture_of(config: Any) -> str:
    """Return the class that the config names, or an empty name."""
    architectures = getattr(config, "architectures", None) or [""]
    return architectures[0]


def is_classifier(config: Any) -> bool:
    """Return whether the architecture has a head for scores, in place of that for text."""
    return architecture_of(config).endswith(CLASSIFIER_ENDINGS)


def _entry(config: Any, key: str) -> Any:
    """Return the config's `key`, which a model with a tower may have in its language model's part."""
    text_config = config.get_text_config(decoder=True)
    return getattr(config, key, None) or getattr(text_config, key, None)


def head_from_tokens(config: Any) -> Head | None:
    """Return the classifier that vLLM's keys in `config` make of rows of the language model's head."""
    tokens = _entry(config, "classifier_from_token")
    method = _entry(config, "method")
    if _entry(config, "is_original_qwen3_reranker"):
        method = "from_2_way_softmax"
    elif not tokens and method not in _METHODS:
        return None
    if method is None and is_classifier(config):  # it was converted, and stores those rows as `score`
        return None
    if method not in _METHODS:
        raise LoadError(f"`classifier_from_token` needs a `method`, {' or '.join(_METHODS)}, not {method!r}")
    if not tokens or not isinstance(tokens, list) or not all(isinstance(token, str) for token in tokens):
        raise LoadError(f'`classifier_from_token` must list tokens, such as ["no", "yes"], not {tokens!r}')
    if method == "no_post_processing":
        return Head(size=len(tokens), modes=("last",), steps=(TokenLogits(tokens=tuple(tokens)),))
    if len(tokens) != 2:
        raise LoadError(f"`classifier_from_token` must have two tokens for {method}: the false one first")
    false_token, true_token = tokens
    difference = TokenLogits(tokens=(true_token, false_token), is_difference=True)
    return Head(size=1, modes=("last",), steps=(difference,))


def _reward_head(size: int, num_scores: int) -> Head:
    steps = (
        Dense(name="score.0", in_size=size, out_size=size, has_bias=True, activation="relu"),
        Dense(name="score.2", in_size=size, out_size=num_scores, has_bias=True),
    )
    return Head(size=num_scores, steps=steps, is_activated=num_scores > 1)


def _linear_head(config: Any) -> Dense:
    """Find the head in transformers' class for `config`, and refuse any but one linear layer."""
    architecture = architecture_of(config)
    model_class = getattr(transformers, architecture, None)
    if model_class is None:
        raise LoadError(
            f"transformers has no {architecture}, so its head is unknown. For one that is made of tokens' "
            "logits, give `classifier_from_token` and `method` in `hf_overrides`"
        )
    with torch.device("meta"):
        model = model_class(config)
    layers = {}
    for name, module in model.named_children():
        if module is not model.base_model and not isinstance(module, nn.Dropout):
            layers[name] = module
    # Only the classes that pool the last token call their layer `score`.
    known_names = ["score"] if architecture.endswith(_SEQUENCES) else ["score", "classifier"]
    for name in known_names:
        layer = layers.get(name)
        if len(layers) == 1 and isinstance(layer, nn.Linear):
            has_bias = layer.bias is not None
            return Dense(name=name, in_size=layer.in_features, out_size=layer.out_features, has_bias=has_bias)
    raise LoadError(f"the head of {architecture} ({', '.join(layers)}) is not supported on a decoder")


def classifier_recipe(config: Any, size: int) -> Recipe:
    """Return the recipe of a decoder whose architecture is a classifier's. Its states have this `size`."""
    from_tokens = head_from_tokens(config)
    if from_tokens:
        return Recipe(heads={"classify": from_tokens})
    architecture = architecture_of(config)
    if architecture in _REWARD_MODELS:
        return Recipe(heads={"token_classify": _reward_head(size, _REWARD_MODELS[architecture])})
    layer = _linear_head(config)
    if architecture.endswith(_TOKENS):
        return Recipe(heads={"token_classify": Head(size=layer.out_size, steps=(layer,))})
    return Recipe(heads={"classify": Head(size=layer.out_size, modes=("last",), steps=(layer,))})


def unpooled_pad_id(config: Any, recipe: Recipe) -> int | None:
    """Return the token that is dropped from an input's end: transformers pools the last that is no pad.

    The pad token is often the one that ends a text too.
    """
    head = recipe.heads.get("classify")
    if not head or head.modes != ("last",) or not recipe.weight_prefixes():
        return None
    return getattr(config.get_text_config(decoder=True), "pad_token_id", None)
