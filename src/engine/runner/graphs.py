"""The decoder's steps as graphs: one launch in place of hundreds."""

from bisect import bisect_left
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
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
_SIZES = {
    "cuda": (1, 2, 4, *range(8, 128, 8), *range(128, 513, 32)),
    "cpu": (1, 4, 16, 32, 64),
}
MIXED_SIZES = (16, 32, 48, *range(64, 513, 32))


def graph_sizes(max_num_reqs: int, device_type: str = "cuda") -> list[int]:
    """Return the numbers of rows at which decode steps are captured, in ascending order."""
    sizes = {min(size, max_num_reqs) for size in _SIZES[device_type]}
    return sorted(sizes)


class _Key(NamedTuple):
    """Says which steps a graph can run."""

    num_rows: int
    is_mixed: bool  # has prompt tokens. The runner then makes the embeddings, since media may replace some
    has_lora: bool  # a step of the base model alone skips LoRA
    has_cross_keys: bool  # a step without them skips the cross-attention layers


class _Graph(NamedTuple):
    """A captured step, with the tensors that it reads."""

    replay: Replay
    inputs: StepInputs
    plans: dict[int, AttentionPlan]


class DecoderGraphs:
    """The decoder's graphs, captured at several numbers of tokens. A step is padded to the next size.

    Attention reads its work from a table on the device, so even a mixed step is one graph, not piecewise.
    """

    def __init__(
        self,
        *,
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
        self._transfer = transfer
        self._planners = planners
        self._device_tokens = device_tokens
        self._context_length = context_length
        self._adapters = adapters
        # A CPU replays a step on the host, which then knows the last step's tokens.
        self._is_on_host = model.ops.record is not None
        self._decode_sizes = [] if pool.layout.is_scratch else graph_sizes(max_decodes, model.device.type)
        self._mixed_sizes = list(MIXED_SIZES) if planners else []

        # All graphs share these inputs and this output.
        spec = model.decoder.spec
        max_rows = max(self._decode_sizes + self._mixed_sizes)
        max_mixed_rows = max(self._mixed_sizes, default=0)
        max_sequences = min(max_rows, max_decodes)
        max_block_ids = pool.max_step_pages(max_sequences, max_rows, context_length)
        buffer_size = StepArrays.buffer_size(max_rows, pool, max_block_ids)
        self._buffer = torch.zeros(buffer_size, dtype=torch.int32, device=model.device)
        self._hidden = model.like.new_zeros(max_rows, spec.embedding_size or spec.hidden_size)
        self._embeddings = model.like.new_zeros(max_mixed_rows, spec.media_size)

        # Largest first, so that the others fit in its memory.
        keys = sorted(self._all_keys(), reverse=True)
        progress = tqdm(keys, desc="Capturing graphs", unit="graph", mininterval=1, delay=1)
        self._graphs = {key: self._capture(key, record) for key in progress}
        # The first step may reuse the buffers that these uploads went through.
        wait = transfer.download([])
        wait()

    def _all_keys(self) -> list[_Key]:
        lora_options = [False]
        if self._adapters is not None:
            lora_options.append(True)
        cross_options = [False]
        spec = self._model.decoder.spec
        if getattr(spec, "cross_attention_in_each_layer", False):  # each of its requests has cross keys
            cross_options = [True]
        elif self._pool.max_cross_keys:
            cross_options.append(True)
        keys = []
        for has_lora, has_cross_keys in product(lora_options, cross_options):
            for is_mixed in (False, True):
                for size in self._sizes(is_mixed):
                    keys.append(_Key(size, is_mixed, has_lora, has_cross_keys))
        return keys

    def _sizes(self, is_mixed: bool) -> list[int]:
        return self._mixed_sizes if is_mixed else self._decode_sizes

    def _capture(self, key: _Key, record: Recorder) -> _Graph:
        """Record a step that has nothing but padding, within the widest bounds that `key` allows."""
        size = key.num_rows
        pool = self._pool
        decoder = self._model.decoder
        adapters = self._adapters if key.has_lora else None
        bounds = StepBounds(
            num_decodes=size,
            max_queries=size if key.is_mixed else 1,
            max_keys=size if pool.layout.is_scratch else self._context_length,
            max_cross_keys=pool.max_cross_keys if key.has_cross_keys else 0,
        )
        plans = {}
        if self._planners:
            for group in active_groups(pool.layout.groups, bounds):
                planner = self._planners[group]
                plans[group] = planner.reserve(size, bounds.max_queries, are_whole=pool.layout.is_scratch)
        padding = StepArrays.of_padding(size, pool)
        tensors = padding.send(self._transfer, self._buffer)
        inputs = step_inputs(tensors, pool, bounds, plans)
        if self._is_on_host:  # attention takes each row as a sequence, even where recurrent layers do not
            for group_inputs in inputs.groups.values():
                group_inputs.batch.query_starts = torch.arange(size + 1, dtype=torch.int32)

        def step() -> None:
            hidden = self._hidden[:size]
            token_ids = inputs.token_ids
            if not self._is_on_host:
                token_ids = self._device_tokens.resolve(token_ids)
            with adapters.selected(inputs.adapters) if adapters else nullcontext():
                embeddings = self._embeddings[:size] if key.is_mixed else decoder.embed(token_ids)
                resolved = replace(inputs, token_ids=token_ids)
                hidden.copy_(decoder(embeddings, resolved, pool.layers))

        replay = record(step, size)
        return _Graph(replay, inputs, plans)

    def covers(self, layout: StepLayout, is_mixed: bool) -> bool:
        return self._key(layout, is_mixed) in self._graphs

    def run(self, layout: StepLayout, shift: Shift | None, embeddings: Tensor | None = None) -> Tensor:
        """Replay `layout`'s graph. A mixed step needs `embeddings`. The next call overwrites the result."""
        arrays = layout.arrays
        num_rows = len(arrays.token_ids)
        key = self._key(layout, is_mixed=embeddings is not None)
        graph = self._graphs[key]

        # Upload the arrays. A negative token id is a placeholder.
        if self._is_on_host and min(arrays.token_ids.tolist()) < 0:
            token_ids = torch.from_numpy(arrays.token_ids)
            token_ids = self._device_tokens.resolve(token_ids)
            arrays = replace(arrays, token_ids=token_ids.numpy())
        if self._is_on_host and layout.bounds.max_queries > 1:
            arrays = arrays.with_a_table_for_each_row()
        padded = arrays.padded(key.num_rows, self._pool)
        packed, _ = padded.packed()
        self._transfer.upload(packed, self._buffer)

        # Plan each group's attention, into the tensors that the graph reads.
        plans = {}
        for group, reserved in graph.plans.items():
            upload = partial(self._transfer.upload, into=reserved.work)
            ranges = arrays.key_ranges(group)
            plans[group] = self._planners[group].plan(ranges, upload)

        if shift:
            shift.apply(graph.inputs, self._planners, plans)
        if embeddings is not None:
            self._embeddings[:num_rows].copy_(embeddings)
        graph.replay(num_rows)
        return self._hidden[:num_rows]

    def _key(self, layout: StepLayout, is_mixed: bool) -> _Key:
        """Return the key of the smallest graph for `layout`. If there is none, it has 0 rows."""
        sizes = self._sizes(is_mixed)
        index = bisect_left(sizes, len(layout.arrays.token_ids))
        size = sizes[index] if index < len(sizes) else 0
        has_lora = np.count_nonzero(layout.arrays.adapters) > 0
        has_cross_keys = layout.bounds.max_cross_keys > 0
        return _Key(size, is_mixed, has_lora, has_cross_keys)
