"""Finds our names for an adapter's tensors, whichever of transformers' classes or versions trained it."""

import re
from collections.abc import Container, Iterator

from torch import Tensor

from despina.engine.layers.model import Model
from despina.engine.models.family import Family
from despina.engine.models.native.filling import rename_weight

_WRAPPERS = re.compile(r"^(model\.)?((language|text)_model\.)?(model\.)?")
# The language model's come first: a tower's layers may be named as its are.
_PREFIXES = ("model.language_model.", "model.text_model.", "language_model.model.", "language_model.")


class AdapterNames:
    """A class with a head, one without, and a language model alone differ in the start of their names."""

    def __init__(self, family: Family, model: Model, known: Container[str]) -> None:
        """`known` has our names of the tensors that an adapter may change."""
        self._family = family
        self._known = known
        self._model = model
        self._prefixes = [*_PREFIXES, "model.", "", *model.weight_prefixes]

    def convert(self, name: str, tensor: Tensor, kind: str = "") -> dict[str, Tensor] | None:
        """Convert `tensor` as the checkpoint's of that `name`, or return None if the model has no such.

        The result is empty for a layer that no answer depends on. With `kind`, only names that end in it
        are returned, and without that ending.
        """
        for spelling in self._spellings(name):
            renamed = rename_weight(self._family, spelling)
            parts = dict(self._family.convert_weight(renamed, tensor))
            parts = {own: part for own, part in parts.items() if own.endswith(kind)}
            if all(own in self._known for own in parts):
                return {own.removesuffix(kind): part for own, part in parts.items()}
        return None

    def _spellings(self, name: str) -> Iterator[str]:
        bare = _WRAPPERS.sub("", name)
        spellings = [prefix + bare for prefix in self._prefixes]
        spellings.append(name)
        yield from spellings
        yield from map(self._model.current_weight_name, spellings)
