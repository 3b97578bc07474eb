"""Gives a classifier its labels, and the function that turns its logits into scores."""

from dataclasses import replace
from typing import Any

from despina.engine.config.recipe import FinalActivation, Head, Recipe, Task, TokenLogits
from despina.engine.pooling.module_files import torch_class
from despina.errors import LoadError

SCORE_TASKS: tuple[Task, ...] = ("classify", "token_classify")
_NAMED: dict[str | None, FinalActivation] = {
    "Identity": "identity",
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
}
_BY_PROBLEM: dict[str | None, FinalActivation] = {
    "regression": "identity",
    "multi_label_classification": "sigmoid",
}


def _activation(config: Any, saved_name: str | None, num_labels: int) -> FinalActivation:
    """Choose as a CrossEncoder does if the checkpoint names a function, and else as vLLM does."""
    entries = getattr(config, "sentence_transformers", None) or {}
    former_entry = getattr(config, "sbert_ce_default_activation_function", None)
    name = saved_name or entries.get("activation_fn") or former_entry
    if name:
        activation = _NAMED.get(torch_class(str(name)))
        if activation is None:
            raise LoadError(
                f"the classifier's `activation_fn` is {name}, which is not supported; "
                "PyTorch's Identity, Sigmoid and Softmax are"
            )
        return activation
    problem = getattr(config, "problem_type", None)
    return _BY_PROBLEM.get(problem) or ("sigmoid" if num_labels == 1 else "softmax")


def _labels(config: Any, head: Head) -> tuple[str, ...]:
    for step in head.steps:
        if isinstance(step, TokenLogits) and len(step.tokens) == head.size > 1:
            return tuple(map(str, step.tokens))
    names = getattr(config, "id2label", None) or {}
    if len(names) != head.size:  # every config has two, even if nothing has set them
        names = {}
    return tuple(str(names.get(index, f"LABEL_{index}")) for index in range(head.size))


def with_labels(recipe: Recipe, config: Any, saved_activation: str | None) -> Recipe:
    """Finish the heads that give scores. `saved_activation` is from config_sentence_transformers.json."""
    heads = dict(recipe.heads)
    labels = recipe.labels
    for task in SCORE_TASKS:
        head = heads.get(task)
        if head:
            heads[task] = replace(head, activation=_activation(config, saved_activation, head.size))
            if len(labels) != head.size:
                labels = _labels(config, head)
    return replace(recipe, heads=heads, labels=labels)
