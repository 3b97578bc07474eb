"""Completes a family's recipe from the checkpoint's sentence-transformers files and from `pooler_config`."""

from despina.engine.config.recipe import Recipe
from despina.engine.config.settings import Settings
from despina.engine.models.family import Family


def read_recipe(family: Family, settings: Settings) -> Recipe:
    """Return how `family`'s model pools. It reads no weights, so the frontend calls it too."""
    return family.own_recipe()
