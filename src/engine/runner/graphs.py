"""The decoder's steps as graphs: one launch in place of hundreds."""

from bisect import bisect_left
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from despina.engine.ops.interface import AttentionPlan, AttentionPlanner, Recorder, Replay
from despina.engine.runner.kv_pool import KVPool
from despina.engine.runner.layout import (
    StepArrays,
    StepBounds,
    StepLayout,
    attention_kinds,
    step_inputs,
    with_sampled_tokens,
)
from despina.engine.runner.lora_manager import LoRAManager
from despina.engine.runner.transfer import Transfer
from despina.engine.weights.loader import Model

# Past the largest, the kernels take far longer than their launches. A CPU's kernels skip the padding.
_SIZES = {"cuda": (1, 2, 4, *range(8, 128, 8), *range(128, 513, 32)), "cpu": (1, 4, 16, 64)}
MIXED_SIZES = (16, 32, 48, *range(64, 513, 32))


def graph_sizes(max_num_reqs: int, device_type: str = "cuda") -> list[int]:
    return sorted({min(size, max_num_reqs) for size in _SIZES[device_type]})


class _Key(NamedTuple):
    num_rows: int
    is_mixed: bool  # has prompt tokens. The runner then makes the embeddings, since media may replace some
    has_lora: bool  # a step of the base model alone skips LoRA
    has_cross_keys: bool  # a step without them skips the cross-attention layers


class _Graph(NamedTuple):
    replay: Replay
    plans: dict[str, AttentionPlan]


class DecoderGraphs:
    """The decoder's graphs, captured at several numbers of tokens. A step is padded to the next size.

    Attention reads its work from a table on the device, so even a mixed step is one graph, not piecewise.
    """

    def __init__(
        self,
        model: Model,
        pool: KVPool,
        transfer: Transfer,
        planner: AttentionPlanner | None,
        sampled: Tensor,
        context_length: int,
        adapters: LoRAManager | None,
        record: Recorder,
    ) -> None:
        self._model, self._pool, self._context_length = model, pool, context_length
        self._scratch_slot = pool.scratch_block * pool.block_size
        self._transfer, self._planner, self._sampled, self._adapters = transfer, planner, sampled, adapters
        decode_sizes, spec = graph_sizes(len(sampled), model.device.type), model.decoder.spec
        self._sizes = {False: decode_sizes, True: list(MIXED_SIZES) if planner else []}  # by `is_mixed`
        max_rows = max(decode_sizes + self._sizes[True])
        max_block_ids = min(max_rows, len(sampled)) * -(-context_length // pool.block_size)
        buffer_size = StepArrays.buffer_size(max_rows, max_block_ids + pool.max_cross_pages)
        self._buffer = torch.zeros(buffer_size, dtype=torch.int32, device=model.device)
        # A mixed step's embeddings on the way in, and any step's hidden states on the way out.
        self._hidden = torch.zeros(max_rows, spec.hidden_size, dtype=model.dtype, device=model.device)
        lora = {False, adapters is not None}
        cross = {spec.cross_attention_in_each_layer, spec.num_cross_layers > 0}
        keys = [
            _Key(size, is_mixed, *flags)
            for is_mixed, sizes in self._sizes.items()
            for size, *flags in product(sizes, lora, cross)
        ]
        # Largest first, so that the others fit in its memory.
        keys.sort(reverse=True)
        progress = tqdm(keys, desc="Capturing graphs", unit="graph", mininterval=1, delay=1)
        self._graphs = {key: self._capture(key, record) for key in progress}
        transfer.download([])()  # the first step may reuse the buffers that these uploads went through

    def _capture(self, key: _Key, record: Recorder) -> _Graph:
        size, decoder = key.num_rows, self._model.decoder
        max_queries = size if key.is_mixed else 1
        kinds = attention_kinds(decoder.spec, key.has_cross_keys)
        plans = {kind: self._planner.reserve(size, max_queries) for kind in kinds} if self._planner else {}
        tensors = StepArrays.of_padding(size, self._scratch_slot).send(self._transfer, self._buffer)
        max_cross_keys = self._pool.max_cross_pages * self._pool.block_size if key.has_cross_keys else 0
        bounds = StepBounds(size, max_queries, self._context_length, max_cross_keys)
        inputs = step_inputs(tensors, bounds, plans)

        def step() -> None:
            if self._adapters:
                self._adapters.select(inputs.adapters if key.has_lora else None)
            embeddings = hidden = self._hidden[:size]
            if not key.is_mixed:
                embeddings = decoder.embed(with_sampled_tokens(inputs.token_ids, self._sampled))
            hidden.copy_(decoder(embeddings, inputs, self._pool.layers))

        return _Graph(record(step, size), plans)

    def covers(self, layout: StepLayout, is_mixed: bool) -> bool:
        return self._key(layout, is_mixed) in self._graphs

    def run(self, layout: StepLayout, embeddings: Tensor | None = None) -> Tensor:
        """Replay `layout`'s graph. A mixed step needs `embeddings`. The next call overwrites the result."""
        arrays, key = layout.arrays, self._key(layout, is_mixed=embeddings is not None)
        graph, num_rows = self._graphs[key], len(arrays.token_ids)
        arrays.padded(key.num_rows, self._scratch_slot).send(self._transfer, self._buffer)
        for kind, plan in graph.plans.items():
            assert self._planner is not None
            self._planner.plan(arrays.key_ranges(kind), partial(self._transfer.upload, into=plan.work))
        hidden = self._hidden[:num_rows]
        if embeddings is not None:
            hidden.copy_(embeddings)
        graph.replay(num_rows)
        return hidden

    def _key(self, layout: StepLayout, is_mixed: bool) -> _Key:
        sizes, num_rows = self._sizes[is_mixed], len(layout.arrays.token_ids)
        size = sizes[bisect_left(sizes, num_rows)] if sizes and num_rows <= sizes[-1] else 0
        return _Key(size, is_mixed, bool(layout.arrays.adapters.any()), layout.bounds.max_cross_keys > 0)
