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
    """Converts an adapter's tensors as the family converts a checkpoint's.

    A class with a head, one without, and a language model alone differ in the start of their names. So each
    possible start is tried.
    """

    def __init__(self, family: Family, model: Model, known: Container[str]) -> None:
        """`known` has our names of the tensors that an adapter may change."""
        self._family = family
        self._known = known
        self._model = model
        self._prefixes = [*_PREFIXES, "model.", "", *model.weight_prefixes]

    def convert_matrix(self, module: str, matrix: Tensor) -> dict[str, Tensor] | None:
        """Convert `matrix` as the weight of `module`, and return its parts by the paths of our modules."""
        return self.convert(f"{module}.weight", matrix, ending=".weight")

    def convert(self, name: str, tensor: Tensor, ending: str = "") -> dict[str, Tensor] | None:
        """Convert `tensor` as the checkpoint's of that `name`, or return None if the model has no such.

        The result is empty for a layer that no answer depends on. With an `ending`, only the names that
        have it are returned, and without it.
        """
        for spelling in self._spellings(name):
            renamed = rename_weight(self._family, spelling)
            parts = {}
            for own_name, part in self._family.convert_weight(renamed, tensor):
                if own_name.endswith(ending):
                    parts[own_name] = part
            if all(own_name in self._known for own_name in parts):
                return {own_name.removesuffix(ending): parts[own_name] for own_name in parts}
        return None

    def _spellings(self, name: str) -> Iterator[str]:
        """Yield what a checkpoint may call the tensor `name`, the likeliest first."""
        bare = _WRAPPERS.sub("", name)
        spellings = [prefix + bare for prefix in self._prefixes]
        spellings.append(name)
        yield from spellings
        yield from map(self._model.current_weight_name, spellings)
