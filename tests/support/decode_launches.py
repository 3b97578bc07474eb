"""Counts what one decode step makes a GPU do, at a model's real sizes. Its tensors hold no data.

launches = DecodeLaunches(family, lambda path: "fp8_block" if ".experts." in path else None)
assert launches.per_layer(num_streams=64) <= 20, launches.count(num_streams=64)
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import groupby
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from despina.engine.layers.linear import Linear
from despina.engine.models.native.building import build_model
from despina.engine.ops import quantized_check
from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.quantization.method import QuantizedMethod
from despina.engine.request import Pooling, Prompt, Sampling
from despina.engine.runner import encoder_runner, graphs
from despina.engine.runner.dummy_steps import DummyBatch
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.runner.step import Step
from despina.engine.runner.transfer import Transfer
from tests.support.launches import recorded_launches
from tests.support.quantized_forms import unfilled_weight
from tests.support.replays import run_again

_META = torch.device("meta")
_CONTEXT_LENGTH = 8192
_PROMPT_LENGTH = 40
_unfilled_weight = cache(unfilled_weight)


class _TorchLaunches(TorchDispatchMode):
    """Counts PyTorch's ops that write to the device. A composite one, as `linear` is, counts as its parts."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:
            result = op.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        result = op(*args, **kwargs)
        results = result if isinstance(result, tuple | list) else [result]
        writes_to_device = any(torch.is_tensor(one) and one.is_meta for one in results)
        is_free = op.is_view or "empty" in op.name() or "_unsafe_view" in op.name()
        if writes_to_device and not is_free:
            self.counts[op.name()] += 1
        return result


def _quantize(model, form_of):
    """Give each linear layer of the decoder the parts that a load would hand it."""
    for path, layer in model.decoder.named_modules(prefix="model"):
        if not isinstance(layer, Linear):
            continue
        matrices = [(form_of(name), matrix.num_rows) for name, matrix in layer.matrices(path).items()]
        if not any(form for form, _ in matrices):
            continue
        method = QuantizedMethod(model.like)
        method.install(layer)
        first_row = 0
        for form, run in groupby(matrices, key=lambda matrix: matrix[0]):
            height = sum(num_rows for _, num_rows in run)
            if form:
                method.add(first_row, _unfilled_weight(form, height, layer.in_size))
            else:
                method.add(first_row, model.like.new_empty(height, layer.in_size))
            first_row += height


def _download(transfer, tensors):
    return lambda: [np.ones(tensor.shape, int) for tensor in tensors]


@contextmanager
def _only_a_graph_of(num_rows, mixed_sizes=()):
    with (
        patch.object(graphs, "graph_sizes", lambda *_: [num_rows]),
        patch.object(graphs, "MIXED_SIZES", mixed_sizes),
        patch.dict(encoder_runner._MAX_BATCH_ROWS, meta=1),
        patch.object(Transfer, "download", _download),
    ):
        yield


class DecodeLaunches:
    """A family of ours on an H100, in bfloat16. Only its config is read."""

    def __init__(self, family, form_of=lambda path: None):
        """`form_of` gives each matrix's form, from `quantized_forms.py`, or None to leave it in 16 bits.

        It takes a path such as `model.layers.3.mlp.experts.0.up_proj` or `model.layers.3.self_attn.q_proj`.
        """
        ops = replace(KERNEL_OPS, outside_products=(), outside_experts=())  # which serve only prompts
        self._model = build_model(family, ops, _META, torch.bfloat16, stores_head=False)
        self._model.encoder = None
        _quantize(self._model, form_of)
        with recorded_launches(), patch.object(quantized_check, "_passes", lambda *_: True):
            self._model.process_weights_after_loading()

    def count(self, num_streams):
        """Count a step's launches by name: its uploads, its graph, the head and the sampler."""
        with recorded_launches() as kernels, _only_a_graph_of(num_streams), torch.inference_mode():
            runner = ModelRunner(self._model, 4096, 16, num_streams, _CONTEXT_LENGTH)
            runner.capture_graphs(run_again)
            batch = DummyBatch(runner.pool.layout, num_blocks=4096)
            for _ in range(num_streams):
                batch.add(Prompt([5] * _PROMPT_LENGTH), Sampling(0.7, top_p=0.9), output_ids=[5])
            runner.request_table.apply(batch.step())
            chunks = [(index, _PROMPT_LENGTH, _PROMPT_LENGTH + 1) for index in range(num_streams)]
            kernels.clear()
            with _TorchLaunches() as others:
                runner.launch(Step(batch.step(chunks)))
        return Counter(launch.name for launch in kernels) + others.counts

    def count_for_texts(self, lengths):
        """Count the launches of an encoder's step, which is a graph if it has at most 512 tokens."""
        pooling = Pooling("embed", reads_all_tokens=True)
        mixed_sizes = (min(sum(lengths), 512),)
        with recorded_launches() as kernels, _only_a_graph_of(1, mixed_sizes), torch.inference_mode():
            runner = ModelRunner(self._model, 4096, 16, len(lengths), _CONTEXT_LENGTH)
            runner.capture_graphs(run_again)
            batch = DummyBatch(runner.pool.layout)
            for length in lengths:
                batch.add(Prompt([5] * length), pooling=pooling)
            kernels.clear()
            with _TorchLaunches() as others:
                runner.launch(Step(batch.prefill()))
        return Counter(launch.name for launch in kernels) + others.counts

    def per_layer(self, num_streams):
        return self.count(num_streams).total() / len(self._model.decoder.layers)
