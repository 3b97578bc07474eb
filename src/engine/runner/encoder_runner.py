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
    """Run all the `layers` without a pause, and return the encoder's output."""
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


def _side_by_side(calls: list[Layers]) -> Layers:
    """Run several calls of an encoder, a layer of each in turn, and join their outputs."""
    outputs: dict[int, Tensor] = {}
    while True:
        for index, layers in enumerate(calls):
            try:
                next(layers)
            except StopIteration as end:
                outputs.setdefault(index, end.value)
        if len(outputs) == len(calls):
            return torch.cat([outputs[index] for index in range(len(calls))])
        yield


def can_join(first: MediaItem, second: MediaItem) -> bool:
    """Return whether two items can share a batch. A video's frames may differ from images in form."""
    if first.adapter != second.adapter:
        return False
    if first.inputs.keys() != second.inputs.keys():
        return False
    for name, array in first.inputs.items():
        other = second.inputs[name]
        if array.ndim != other.ndim:
            return False
        if name == PIXEL_TABLE and not np.array_equal(array, other):
            return False
    return True


class _Graph(NamedTuple):
    replay: Replay
    inputs: Tensor
    attention: AttentionInputs  # the graph reads this memory
    embeddings: Tensor


class EncoderRunner:
    """Uploads items' inputs, and runs the encoder on them with their adapter."""

    def __init__(self, model: Model, transfer: Transfer, variants: Mapping[int, EncoderVariant]) -> None:
        self._model = model
        self._transfer = transfer
        self._variants = variants
        self.graphs: dict[int, _Graph] = {}  # by the number of images, tiles or clips
        self.max_batch_rows = _MAX_BATCH_ROWS[model.device.type]
        # Whether an item gets a call of its own, where PyTorch's ops would round it otherwise in a batch.
        self.keeps_bits = model.ops.is_batch_invariant
        self._planner = None
        if model.encoder and model.encoder.spec:
            shapes = model.encoder.spec.op_shapes(model.device, model.dtype, BLOCK_SIZE)
            self._planner = model.ops.planner_for(shapes)

    @property
    def encoder(self) -> Encoder:
        assert self._model.encoder is not None
        return self._model.encoder

    def num_rows(self, item: MediaItem) -> int:
        return self._count_rows(item.inputs)

    def _count_rows(self, inputs: dict[str, np.ndarray]) -> int:
        layout = self.encoder.layout([inputs])
        return int(layout.lengths.sum())

    def cost(self, item: MediaItem) -> float:
        """Estimate the tower's work on `item`, as the number of tokens that cost the decoder as much."""
        layout = self.encoder.layout([item.inputs])
        return self.encoder.flops(layout) / self._model.flops_per_token

    def start(self, items: Sequence[MediaItem], may_replay: bool = True) -> Layers:
        """Encode `items` together, pausing after each layer. A graph runs them all at once."""
        if self._keeps_apart(items):
            calls = [self.start([item], may_replay) for item in items]
            return (yield from _side_by_side(calls))
        batch = [item.inputs for item in items]
        inputs = self._upload(batch)
        adapter = items[0].adapter
        if may_replay and not adapter:  # the graphs are the base model's
            embeddings = self._replay(inputs)
            if embeddings is not None:
                return embeddings
        layers = self.encoder(self._attention(batch), **inputs)
        if adapter:
            layers = _adapted(layers, self._variants[adapter])
        return (yield from layers)

    def _keeps_apart(self, items: Sequence[MediaItem]) -> bool:
        """Return whether each of `items` needs a call of its own, to get the bits that it gets alone."""
        if len(items) == 1 or not self.keeps_bits:
            return False
        return bool(items[0].adapter) or not self.encoder.is_batch_invariant

    def _replay(self, inputs: dict[str, Any]) -> Tensor | None:
        """Encode `inputs` by a graph, if there is one for their shape."""
        if not self.encoder.fixed_input:
            return None
        name, shape = self.encoder.fixed_input
        tensor = inputs[name]
        graph = self.graphs.get(len(tensor))
        if graph is None or tensor.shape[1:] != shape:
            return None
        graph.inputs.copy_(tensor)
        graph.replay(len(graph.inputs))
        return graph.embeddings.clone()

    def capture_graphs(self, record: Recorder) -> None:
        """Capture a tower whose input has a fixed shape, for each small number of images, tiles or clips."""
        model = self._model
        if not (model.encoder and model.encoder.fixed_input):
            return
        name, shape = model.encoder.fixed_input
        single = {name: np.empty((1, *shape), np.uint8)}
        max_count = min(_MAX_GRAPHS, _MAX_GRAPH_ROWS // self._count_rows(single))
        if not max_count:
            return
        # All the graphs share one buffer of inputs, and one of outputs.
        inputs = torch.zeros(max_count, *shape, dtype=model.dtype, device=model.device)

        def encode(attention: AttentionInputs | None, count: int) -> Tensor:
            layers = self.encoder(attention, **{name: inputs[:count]})
            return run_to_end(layers)

        def step(attention: AttentionInputs, count: int, embeddings: Tensor) -> None:
            embeddings.copy_(encode(attention, count))

        output = encode(self._attention([single]), count=1)
        rows_each, width = output.shape
        outputs = output.new_empty(max_count * rows_each, width)
        for count in range(max_count, 0, -1):  # largest first, so that the others fit in its memory
            attention = self._attention([single] * count)
            assert attention is not None
            embeddings = outputs[: count * rows_each]
            replay = record(partial(step, attention, count, embeddings), count)
            self.graphs[count] = _Graph(replay, inputs[:count], attention, embeddings)

    def _attention(self, inputs: list[dict[str, np.ndarray]]) -> AttentionInputs | None:
        if self.encoder.spec is None:
            return None
        layout = self.encoder.layout(inputs)
        return layout.attention_inputs(self._planner, self._transfer.upload)

    def _upload(self, batch: list[dict[str, np.ndarray]]) -> dict[str, Any]:
        """Concatenate `batch`'s inputs on the device, and normalise their pixels there."""
        inputs: dict[str, Any] = {}
        upload = self._transfer.upload
        dtype = self._model.dtype
        for name in batch[0].keys() - {PIXEL_TABLE}:
            arrays = [item_inputs[name] for item_inputs in batch]
            if name in self.encoder.host_inputs:
                inputs[name] = []
                for array in arrays:
                    inputs[name] += array.tolist()
                continue
            parts = [upload(array) for array in arrays]
            joined = parts[0] if len(parts) == 1 else torch.cat(parts)
            if joined.dtype == torch.uint8:
                pixel_table = upload(batch[0][PIXEL_TABLE]).to(dtype)
                joined = normalise(joined, pixel_table)
            if joined.is_floating_point():
                joined = joined.to(dtype)
            inputs[name] = joined
        return inputs
