"""The decoder's steps as graphs: one launch in place of hundreds."""

from bisect import bisect_left
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from despina.engine.kv_cache.inputs import active_groups
from despina.engine.kv_cache.pool import KVPool
from despina.engine.kv_cache.step import StepBounds
from despina.engine.layers.model import Model
from despina.engine.layers.transformer import StepInputs
from despina.engine.ops.interface import AttentionPlan, AttentionPlanner, Recorder, Replay
from despina.engine.runner.adapters import Adapters
from despina.engine.runner.device_tokens import DeviceTokens
from despina.engine.runner.layout import StepLayout
from despina.engine.runner.shift import Shift
from despina.engine.runner.step_arrays import StepArrays, step_inputs
from despina.engine.runner.transfer import Transfer

# Past the largest, the kernels take far longer than their launches. A CPU's kernels skip the padding.
_SIZES = {"cuda": (1, 2, 4, *range(8, 128, 8), *range(128, 513, 32)), "cpu": (1, 4, 16, 32, 64)}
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
    inputs: StepInputs
    plans: dict[int, AttentionPlan]


class DecoderGraphs:
    """The decoder's graphs, captured at several numbers of tokens. A step is padded to the next size.

    Attention reads its work from a table on the device, so even a mixed step is one graph, not piecewise.
    """

    def __init__(
        self,
        model: Model,
        pool: KVPool,
        transfer: Transfer,
        planners: list[AttentionPlanner],
        device_tokens: DeviceTokens,
        context_length: int,
        adapters: Adapters | None,
        record: Recorder,
        max_decodes: int,
    ) -> None:
        self._model = model
        self._pool = pool
        self._context_length = context_length
        self._groups = pool.layout.groups
        self._is_on_host = model.ops.record is not None  # which then knows the last step's tokens
        self._transfer = transfer
        self._planners = planners
        self._adapters = adapters
        self._device_tokens = device_tokens
        decode_sizes = graph_sizes(max_decodes, model.device.type)
        spec = model.decoder.spec
        self._sizes = {False: decode_sizes, True: list(MIXED_SIZES) if planners else []}  # by `is_mixed`
        max_rows = max(decode_sizes + self._sizes[True])
        max_block_ids = pool.max_step_pages(min(max_rows, max_decodes), context_length)
        buffer_size = StepArrays.buffer_size(max_rows, pool, max_block_ids)
        self._buffer = torch.zeros(buffer_size, dtype=torch.int32, device=model.device)
        self._hidden = model.like.new_zeros(max_rows, spec.hidden_size)
        self._embeddings = model.like.new_zeros(max(self._sizes[True], default=0), spec.media_size)
        lora = {False, adapters is not None}
        cross = {getattr(spec, "cross_attention_in_each_layer", False), pool.max_cross_keys > 0}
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
        size = key.num_rows
        decoder = self._model.decoder
        max_queries = size if key.is_mixed else 1
        max_cross_keys = self._pool.max_cross_keys if key.has_cross_keys else 0
        bounds = StepBounds(size, max_queries, self._context_length, max_cross_keys)
        planned = active_groups(self._groups, bounds) if self._planners else []
        plans = {group: self._planners[group].reserve(size, max_queries) for group in planned}
        tensors = StepArrays.of_padding(size, self._pool).send(self._transfer, self._buffer)
        inputs = step_inputs(tensors, self._pool, bounds, plans)

        def step() -> None:
            hidden = self._hidden[:size]
            token_ids = inputs.token_ids
            if not self._is_on_host:
                token_ids = self._device_tokens.resolve(token_ids)
            lora = self._adapters if key.has_lora else None
            with lora.selected(inputs.adapters) if lora else nullcontext():
                embeddings = self._embeddings[:size] if key.is_mixed else decoder.embed(token_ids)
                hidden.copy_(decoder(embeddings, replace(inputs, token_ids=token_ids), self._pool.layers))

        return _Graph(record(step, size), inputs, plans)

    def covers(self, layout: StepLayout, is_mixed: bool) -> bool:
        return self._key(layout, is_mixed) in self._graphs

    def run(self, layout: StepLayout, shift: Shift | None, embeddings: Tensor | None = None) -> Tensor:
        """Replay `layout`'s graph. A mixed step needs `embeddings`. The next call overwrites the result."""
        arrays = layout.arrays
        key = self._key(layout, is_mixed=embeddings is not None)
        graph = self._graphs[key]
        num_rows = len(arrays.token_ids)
        if self._is_on_host and min(arrays.token_ids.tolist()) < 0:
            token_ids = self._device_tokens.resolve(torch.from_numpy(arrays.token_ids))
            arrays = replace(arrays, token_ids=token_ids.numpy())
        self._transfer.upload(arrays.padded(key.num_rows, self._pool).packed()[0], self._buffer)
        plans = {}
        for group, reserved in graph.plans.items():
            upload = partial(self._transfer.upload, into=reserved.work)
            plans[group] = self._planners[group].plan(arrays.key_ranges(group), upload)
        if shift:
            shift.apply(graph.inputs, self._planners, plans)
        if embeddings is not None:
            self._embeddings[:num_rows].copy_(embeddings)
        graph.replay(num_rows)
        return self._hidden[:num_rows]

    def _key(self, layout: StepLayout, is_mixed: bool) -> _Key:
        sizes = self._sizes[is_mixed]
        num_rows = len(layout.arrays.token_ids)
        size = sizes[bisect_left(sizes, num_rows)] if sizes and num_rows <= sizes[-1] else 0
        return _Key(size, is_mixed, bool(layout.arrays.adapters.any()), layout.bounds.max_cross_keys > 0)
