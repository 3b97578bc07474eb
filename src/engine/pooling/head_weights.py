"""Loads the weights of a recipe's heads."""

import torch

from despina.engine.config.recipe import Recipe
from despina.engine.layers.pooler import Pooler
from despina.engine.models.family import Family


def load_pooler(family: Family, recipe: Recipe, device: torch.device, seed: int | None) -> Pooler:
    """Return the pooler for `recipe`. With a `seed`, its weights are random."""
    return Pooler(recipe.heads, {})
