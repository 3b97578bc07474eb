"""Describes a text model to its frontend, from a fork of the engine process.

transformers' configs and `AutoTokenizer` import torch, which would take most of the frontend's memory. The
engine process has imported it anyway. Its fork reads the tokenizer while the weights load, and then ends.
"""

import pickle
from typing import NamedTuple

from despina.engine.config.recipe import Recipe
from despina.engine.executor.messages import Description, Load
from despina.engine.executor.supervisor import as_load_error
from despina.engine.models.family_summary import FamilySummary, can_summarise


class TextModel(NamedTuple):
    """All that a frontend needs to know of a model that takes no media."""

    family: FamilySummary
    recipe: Recipe


def describe_model(load: Load) -> Description:
    """Describe the model, or say why it is refused. This is the part that imports torch."""
    from despina.engine.models.registry import load_family
    from despina.engine.pooling.checkpoint_recipe import read_recipe

    try:
        family = load_family(load.checkpoint)
        if not can_summarise(family):
            return Description()
        model = TextModel(FamilySummary(family), read_recipe(family, load.settings))
    except Exception as error:
        return Description(refusal=as_load_error(error, load.settings))
    return Description(pickle.dumps(model))


def read_description(description: Description) -> TextModel | None:
    """Return the model, or None if the frontend has to load its family. Raise if the model is refused."""
    if description.refusal:
        raise description.refusal
    return pickle.loads(description.pickled) if description.pickled else None
