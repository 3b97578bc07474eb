"""Runs a media encoder on a batch of items: whole, a few layers at a time, or as a graph."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.engine.layers.model import Model
from despina.engine.layers.pixels import PIXEL_TABLE, normalise
from despina.engine.layers.tower import BLOCK_SIZE, Encoder, Layers
from despina.engine.layers.transformer import AttentionInputs
from despina.engine.ops.interface import Recorder, Replay
from despina.engine.request import MediaItem
from despina.engine.runner.adapters import EncoderVariant
from despina.engine.runner.transfer import Transfer

# The most rows in one encoder call. One real image already keeps a CPU busy.
_MAX_BATCH_ROWS = {"cpu": 1 << 10, "cuda": 1 << 15}
# With more rows, a layer's kernels take longer than their launches.
_MAX_GRAPH_ROWS = 4096
_MAX_GRAPHS = 16


def run_to_end(layers: Layers) -> Tensor:
    try:
        while True:
            next(layers)
    except StopIteration as end:
        return end.value


def _adapted(layers: Layers, variant: EncoderVariant) -> Layers:
    """Run `layers` as `variant`. While they pause, the encoder is the base model's."""
    while True:
        with variant.applied():
            try:
                next(layers)
            except StopIteration as end:
                return end.value
        yield


def can_join(first: MediaItem, second: MediaItem) -> bool:
    """Return whether two items can share a batch. A video's frames may differ from images in form."""
    if first.adapter != second.adapter:
        return False
    return first.inputs.keys() == second.inputs.keys() and all(
        np.array_equal(array, second.inputs[name])
        if name == PIXEL_TABLE
        else array.ndim == second.inputs[name].ndim
        for name, array in first.inputs.items()
    )


class _Graph(NamedTuple):
    replay: Replay
    inputs: Tensor
    attention: AttentionInputs  # the graph reads this memory
    embeddings: Tensor


class EncoderRunner:
    def __init__(self, model: Model, transfer: Transfer, variants: Mapping[int, EncoderVariant]) -> None:
        self._model = model
        self._transfer = transfer
        self._variants = variants
        self.graphs: dict[int, _Graph] = {}  # by the number of images, tiles or clips
        self.max_batch_rows = _MAX_BATCH_ROWS[model.device.type]
        spec = model.encoder.spec if model.encoder else None
        shapes = spec.op_shapes(model.device, model.dtype, BLOCK_SIZE) if spec else None
        self._planner = model.ops.planner_for(shapes) if shapes else None

    @property
    def encoder(self) -> Encoder:
        assert self._model.encoder is not None
        return self._model.encoder

    def num_rows(self, item: MediaItem) -> int:
        return int(self.encoder.layout([item.inputs]).lengths.sum())

    def cost(self, item: MediaItem) -> float:
        """Estimate the tower's work on `item`, as the number of tokens that cost the decoder as much."""
        return self.encoder.flops(self.encoder.layout([item.inputs])) / self._model.flops_per_token

    def start(self, items: Sequence[MediaItem], may_replay: bool = True) -> Layers:
        """Encode `items` together, pausing after each layer. A graph runs them all at once."""
        batch = [item.inputs for item in items]
        inputs = self._upload(batch)
        encoder = self.encoder
        if adapter := items[0].adapter:  # the graphs are the base model's
            return (yield from _adapted(encoder(self._attention(batch), **inputs), self._variants[adapter]))
        if encoder.fixed_input and may_replay:
            name, shape = encoder.fixed_input
            if inputs[name].shape[1:] == shape and (graph := self.graphs.get(len(inputs[name]))):
                graph.inputs.copy_(inputs[name])
                graph.replay(len(graph.inputs))
                return graph.embeddings.clone()
        return (yield from encoder(self._attention(batch), **inputs))

    def capture_graphs(self, record: Recorder) -> None:
        """Capture a tower whose input has a fixed shape, for each small number of images, tiles or clips."""
        if not (self._model.encoder and self.encoder.fixed_input):
            return
        (name, shape), model = self.encoder.fixed_input, self._model
        one = {name: np.empty((1, *shape), np.uint8)}
        max_count = min(_MAX_GRAPHS, _MAX_GRAPH_ROWS // int(self.encoder.layout([one]).lengths.sum()))
        if not max_count:
            return
        inputs = torch.zeros(max_count, *shape, dtype=model.dtype, device=model.device)
        output = run_to_end(self.encoder(self._attention([one]), **{name: inputs[:1]}))
        outputs = output.new_empty(max_count * len(output), output.shape[1])

        def step(attention: AttentionInputs, count: int, embeddings: Tensor) -> None:
            embeddings.copy_(run_to_end(self.encoder(attention, **{name: inputs[:count]})))

        for count in range(max_count, 0, -1):  # largest first, so that the others fit in its memory
            attention = self._attention([one] * count)
            embeddings = outputs[: count * len(output)]
            assert attention is not None
            replay = record(partial(step, attention, count, embeddings), count)
            self.graphs[count] = _Graph(replay, inputs[:count], attention, embeddings)

    def _attention(self, inputs: list[dict[str, np.ndarray]]) -> AttentionInputs | None:
        if self.encoder.spec is None:
            return None
        return self.encoder.layout(inputs).attention_inputs(self._planner, self._transfer.upload)

    def _upload(self, batch: list[dict[str, np.ndarray]]) -> dict[str, Any]:
        """Concatenate `batch`'s inputs on the device, and normalise their pixels there."""
        inputs: dict[str, Any] = {}
        upload = self._transfer.upload
        dtype = self._model.dtype
        for name in batch[0].keys() - {PIXEL_TABLE}:
            if name in self.encoder.host_inputs:
                inputs[name] = [value for one in batch for value in one[name].tolist()]
                continue
            parts = [upload(one[name]) for one in batch]
            joined = parts[0] if len(parts) == 1 else torch.cat(parts)
            if joined.dtype == torch.uint8:
                joined = normalise(joined, upload(batch[0][PIXEL_TABLE]).to(dtype))
            inputs[name] = joined.to(dtype) if joined.is_floating_point() else joined
        return inputs
