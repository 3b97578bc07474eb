"""Turns final hidden states into vectors and scores, in float32."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.config.recipe import FinalActivation, Head, Mode, Task
from despina.engine.ops.interface import Upload
from despina.engine.request import Pooling

HeadFunction = Callable[[Tensor], Tensor]  # a head's steps, on float32 rows

_ACTIVATIONS: dict[FinalActivation, HeadFunction] = {
    "normalize": lambda rows: F.normalize(rows, dim=1),
    "softmax": lambda rows: rows.softmax(dim=1),
    "sigmoid": torch.sigmoid,
    "identity": lambda rows: rows,
}


class Pooler:
    """The heads of a model's recipe, with their weights."""

    def __init__(self, heads: Mapping[Task, Head], steps: Mapping[Task, Sequence[HeadFunction]]) -> None:
        self.heads = heads
        self._steps = steps

    def pool(self, task: Task, hidden: Tensor, spans: np.ndarray, upload: Upload) -> Tensor:
        """Pool each input's rows of `hidden`. `spans` has a row for each input: start, first pooled, end.

        A task without modes returns the rows from the first pooled to the end, of one input after another.
        """
        starts, firsts, ends = spans.T
        modes = self.heads[task].modes
        if not modes:
            return hidden[upload(_rows_between(firsts, ends))].float()
        parts = [_pool(mode, hidden, starts, firsts, ends, upload) for mode in modes]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def finish(self, pooling: Pooling, rows: Tensor, row_counts: np.ndarray) -> Tensor:
        """Take the head's steps on pooled `rows`, cut them to size, and activate them.

        `row_counts` has each input's number of rows. On a CPU, an input gets the same bits in any batch.
        """
        # PyTorch's products and its sigmoid round by the number of rows, and by where they lie in memory.
        has_sigmoid = pooling.is_activated and self.heads[pooling.task].activation == "sigmoid"
        depends_on_batch = has_sigmoid or bool(self._steps.get(pooling.task))
        if not (rows.is_cpu and depends_on_batch):
            return self._finish(pooling, rows)
        inputs = rows.split(row_counts.tolist())
        return torch.cat([self._finish(pooling, own.clone()) for own in inputs])

    def _finish(self, pooling: Pooling, rows: Tensor) -> Tensor:
        for step in self._steps.get(pooling.task, ()):
            rows = step(rows)
        if pooling.size:
            rows = rows[:, : pooling.size]
        if pooling.is_activated:
            rows = _ACTIVATIONS[self.heads[pooling.task].activation](rows)
        return rows


def _rows_between(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    return np.concatenate([np.arange(start, end) for start, end in zip(starts, ends, strict=True)])


def _pool(
    mode: Mode, hidden: Tensor, starts: np.ndarray, firsts: np.ndarray, ends: np.ndarray, upload: Upload
) -> Tensor:
    if mode == "cls":
        return hidden[upload(firsts)].float()
    if mode == "last":
        return hidden[upload(ends - 1)].float()

    # The others reduce a bag of rows for each input, which is one op for the whole batch.
    counts = ends - firsts
    rows = _rows_between(firsts, ends)
    offsets = upload(counts.cumsum() - counts)
    if mode == "max":
        return F.embedding_bag(upload(rows), hidden.float(), offsets, mode="max")
    if mode == "weighted_mean":  # a token's weight is its position, from 1
        weights = rows - starts.repeat(counts) + 1
        totals = np.add.reduceat(weights, counts.cumsum() - counts)
    else:
        weights = np.ones(len(rows))
        totals = counts if mode == "mean" else np.sqrt(counts)
    shares = upload((weights / totals.repeat(counts)).astype(np.float32))
    return F.embedding_bag(upload(rows), hidden.float(), offsets, mode="sum", per_sample_weights=shares)
