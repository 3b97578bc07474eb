"""Says how a weight of a transformers checkpoint is made from a GGUF file's tensors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from despina.engine.gguf.header import GgufTensor


class Weight(NamedTuple):
    """One weight. A matrix without `restore` keeps its type, and any other tensor becomes float32."""

    name: str  # in transformers
    tensors: tuple[GgufTensor, ...]  # without `restore`, these are matrices whose rows are joined
    # Where the converter has reordered a matrix: the file's row or column for each of the weight's.
    rows: np.ndarray | None = None
    columns: np.ndarray | None = None
    # This takes the values of each of `tensors`, as float32 arrays, and returns the weight's.
    restore: Callable[..., np.ndarray] | None = None
