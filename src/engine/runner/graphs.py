"""Decode steps as graphs: one launch in place of hundreds."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor
from tqdm import tqdm

from despina.engine.ops.interface import Recorder, Replay
from despina.engine.runner.adapters import Adapters
from despina.engine.runner.kv_pool import KVPool
from despina.engine.runner.layout import StepArrays, StepBounds, step_inputs, with_sampled_tokens
from despina.engine.runner.transfer import Transfer
from despina.engine.runner.weights import Model

# Past the largest, the kernels take far longer than their launches. A CPU's kernels skip the padding.
_SIZES = {"cuda": (1, 2, 4, *range(8, 128, 8), *range(128, 513, 32)), "cpu": (1, 4, 16, 64)}


def cuda_recorder() -> Recorder:
    pool = torch.cuda.graph_pool_handle()  # shared, since only one graph runs at a time
    stream = torch.cuda.Stream()

    def record(step: Callable[[], None], max_rows: int) -> Replay:
        # A first run compiles kernels and sets up cuBLAS for this stream. Neither can be captured.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            step()
        return lambda num_rows: graph.replay()

    return record


def graph_sizes(num_seats: int, device_type: str = "cuda") -> list[int]:
    return sorted({min(size, num_seats) for size in _SIZES[device_type]})


class DecodeGraphs:
    """A graph for each of some batch sizes. A step is padded to the next one."""

    def __init__(
        self,
        model: Model,
        pool: KVPool,
        transfer: Transfer,
        sampled: Tensor,
        context_length: int,
        adapters: Adapters | None,
        record: Recorder,
    ) -> None:
        self._model, self._pool, self._context_length = model, pool, context_length
        self._scratch_slot = pool.scratch_block * pool.block_size
        self._sizes = graph_sizes(len(sampled), model.device.type)
        self._transfer, self._sampled, self._adapters = transfer, sampled, adapters
        self.max_rows = self._sizes[-1]
        max_block_ids = self.max_rows * -(-context_length // pool.block_size) + pool.max_cross_pages
        buffer_size = StepArrays.buffer_size(self.max_rows, max_block_ids)
        self._buffer = torch.zeros(buffer_size, dtype=torch.int32, device=model.device)
        hidden_size = model.decoder.spec.hidden_size
        self._hidden = torch.zeros(self.max_rows, hidden_size, dtype=model.dtype, device=model.device)
        # Largest first, so that the others fit in its memory.
        sizes = tqdm(self._sizes[::-1], desc="Capturing graphs", unit="graph", mininterval=1, delay=1)
        kinds = (True, False) if adapters else (False,)  # a step of the base model alone skips LoRA
        self._replays = {
            (size, kind): record(self._step(size, kind), size) for size in sizes for kind in kinds
        }
        transfer.download([])()  # the first step may reuse the buffers that these uploads went through

    def _step(self, size: int, is_adapted: bool) -> Callable[[], None]:
        tensors = StepArrays.of_padding(size, self._scratch_slot).send(self._transfer, self._buffer)
        max_cross_keys = self._pool.max_cross_pages * self._pool.block_size
        inputs = step_inputs(tensors, StepBounds(size, 1, self._context_length, max_cross_keys))
        decoder = self._model.decoder

        def step() -> None:
            if self._adapters:
                self._adapters.select(inputs.adapters if is_adapted else None)
            embeddings = decoder.embed(with_sampled_tokens(inputs.token_ids, self._sampled))
            self._hidden[:size].copy_(decoder(embeddings, inputs, self._pool.layers))

        return step

    def run(self, arrays: StepArrays) -> Tensor:
        """The hidden states [rows, hidden]. They hold until the next call."""
        num_rows = len(arrays.token_ids)
        size = self._sizes[bisect_left(self._sizes, num_rows)]
        arrays.padded(size, self._scratch_slot).send(self._transfer, self._buffer)
        self._replays[size, bool(arrays.adapters.any())](num_rows)
        return self._hidden[:num_rows]
