"""Builds the decoder's inputs from a step's chunks, as host arrays that are uploaded in one transfer."""

from dataclasses import dataclass, fields
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.engine.layers.spec import DecoderSpec
from despina.engine.layers.transformer import StepInputs
from despina.engine.ops.interface import AttentionBatch, AttentionPlan, KeyRanges
from despina.engine.runner.request_table import RequestTable
from despina.engine.runner.transfer import Transfer
from despina.engine.scheduler.output import Chunk
from despina.engine.scheduler.request import CrossView, Span

_ALIGNMENT = 4  # of each array, in int32: Triton compiles a kernel anew for an unaligned pointer
# The arrays that give each kind of attention its key starts, key ends and table starts.
_ATTENTION_ARRAYS = {
    "full": ("key_starts", "key_ends", "table_starts"),
    "sliding": ("window_starts", "key_ends", "table_starts"),
    "cross": ("cross_starts", "cross_ends", "cross_table_starts"),
}


def attention_kinds(spec: DecoderSpec, has_cross_keys: bool) -> list[str]:
    """List the kinds of attention that a step runs. Each needs an attention plan."""
    num_sliding = len(spec.sliding_layers)
    is_used = {"full": num_sliding < spec.num_self_layers, "sliding": num_sliding, "cross": has_cross_keys}
    return [kind for kind in _ATTENTION_ARRAYS if is_used[kind]]


class PromptChunk(NamedTuple):
    """A chunk that holds prompt tokens. Position p is row `p + row_offset` of the step."""

    req_index: int
    start: int
    end: int
    row_offset: int

    def rows(self, start: int, end: int) -> slice:
        """Return the step's rows for the positions from `start` to `end` that are in this chunk."""
        start, end = (min(max(position, self.start), self.end) for position in (start, end))
        return slice(start + self.row_offset, end + self.row_offset)


@dataclass
class StepArrays:
    token_ids: np.ndarray  # [tokens], as are all before position_shifts
    positions: np.ndarray
    slots: np.ndarray
    key_starts: np.ndarray
    window_starts: np.ndarray
    key_ends: np.ndarray
    cross_starts: np.ndarray
    cross_ends: np.ndarray
    runs_cross_mlp: np.ndarray
    adapters: np.ndarray
    position_shifts: np.ndarray  # [tokens, 3], flat
    query_starts: np.ndarray  # [seqs + 1]
    table_starts: np.ndarray  # [seqs]
    cross_table_starts: np.ndarray  # [seqs]
    block_ids: np.ndarray  # last, so that the others' offsets depend only on the batch's size

    @classmethod
    def of_padding(cls, size: int, scratch_slot: int) -> "StepArrays":
        """Make a step of `size` padding rows, which see no key and write to `scratch_slot`."""
        arrays = cls(**{field.name: np.zeros(size, np.int32) for field in fields(cls)})
        arrays.slots += scratch_slot
        arrays.position_shifts = np.zeros(3 * size, np.int32)
        arrays.query_starts = np.arange(size + 1)
        return arrays

    def padded(self, size: int, scratch_slot: int) -> "StepArrays":
        """Return this step, padded to `size` rows."""
        padded = StepArrays.of_padding(size, scratch_slot)
        padded.block_ids = self.block_ids
        for name, array in vars(self).items():
            getattr(padded, name)[: len(array)] = array
        return padded

    def key_ranges(self, kind: str) -> KeyRanges:
        return KeyRanges(self.query_starts, *(getattr(self, name) for name in _ATTENTION_ARRAYS[kind]))

    def send(self, transfer: Transfer, into: Tensor | None = None) -> dict[str, Tensor]:
        """Upload the arrays in one buffer, and return views of it. `block_ids` runs to the buffer's end."""
        arrays = vars(self)
        offsets = [0, *accumulate(-(-len(array) // _ALIGNMENT) * _ALIGNMENT for array in arrays.values())]
        packed = np.zeros(offsets[-1], np.int32)
        for array, offset in zip(arrays.values(), offsets, strict=False):
            packed[offset : offset + len(array)] = array
        buffer = transfer.upload(packed, into)
        return {
            name: buffer[offset:] if name == "block_ids" else buffer[offset : offset + len(array)]
            for (name, array), offset in zip(arrays.items(), offsets, strict=False)
        }

    @staticmethod
    def buffer_size(num_rows: int, max_block_ids: int) -> int:
        """Return the number of int32s that `send` needs for any step of `num_rows`."""
        return (len(fields(StepArrays)) + 2) * (num_rows + _ALIGNMENT) + max_block_ids


class StepBounds(NamedTuple):
    """A step's sizes, as known on the host. A CUDA graph is fixed to one set of these."""

    num_decodes: int
    max_queries: int
    max_keys: int
    max_cross_keys: int


def step_inputs(
    tensors: dict[str, Tensor], bounds: StepBounds, plans: dict[str, AttentionPlan]
) -> StepInputs:
    def attention(kind: str, max_keys: int) -> AttentionBatch:
        starts, ends, tables = (tensors[name] for name in _ATTENTION_ARRAYS[kind])
        arrays = tensors["query_starts"], starts, ends, tensors["block_ids"], tables
        return AttentionBatch(*arrays, bounds.num_decodes, bounds.max_queries, max_keys, plans.get(kind))

    return StepInputs(
        tensors["slots"],
        attention("full", bounds.max_keys),
        attention("sliding", bounds.max_keys),
        tensors["token_ids"],
        tensors["positions"],
        tensors["position_shifts"].view(-1, 3).T,
        attention("cross", bounds.max_cross_keys) if bounds.max_cross_keys else None,
        tensors["runs_cross_mlp"],
        tensors["adapters"],
    )


def with_sampled_tokens(token_ids: Tensor, sampled: Tensor) -> Tensor:
    """Replace each `~row` placeholder in `token_ids` with the last step's `sampled[row]`, on the device."""
    return torch.where(token_ids < 0, sampled.index_select(0, (~token_ids).clamp(min=0)), token_ids)


class StepLayout:
    """One step's rows: first the sequences with a single token, then the longer chunks."""

    def __init__(self, chunks: list[Chunk], table: RequestTable, block_size: int, window: int | None) -> None:
        req_indices, starts, ends = np.fromiter(chain.from_iterable(chunks), np.int32).reshape(-1, 3).T
        order = np.argsort(ends - starts > 1, kind="stable")
        req_indices, starts, ends = req_indices[order], starts[order], ends[order]
        counts = ends - starts
        query_starts = np.concatenate([[0], counts.cumsum()])
        row_offsets = query_starts[:-1] - starts
        positions = np.arange(query_starts[-1]) - row_offsets.repeat(counts)
        row_requests = req_indices.repeat(counts)
        block_ids, table_starts = table.blocks.joined(req_indices)
        cross_pages, cross_table_starts = table.cross_pages.joined(req_indices)
        cross_starts, cross_ends, runs_cross_mlp = table.last_cross_view[row_requests].T

        self.arrays = StepArrays(
            token_ids=table.token_ids[row_requests, positions],
            positions=positions,
            slots=table.blocks.slots(row_requests, positions, block_size),
            key_starts=np.zeros_like(positions),
            window_starts=(positions + 1 - window).clip(min=0) if window else np.zeros_like(positions),
            key_ends=positions + 1,
            cross_starts=cross_starts,
            cross_ends=cross_ends,
            runs_cross_mlp=runs_cross_mlp,
            adapters=table.adapters[row_requests],
            position_shifts=table.last_position_shifts[row_requests].ravel(),
            query_starts=query_starts,
            table_starts=table_starts,
            cross_table_starts=cross_table_starts + len(block_ids),
            block_ids=np.concatenate([block_ids, cross_pages]),
        )
        is_sampled = ends == table.num_tokens[req_indices]
        self.sampled_requests = req_indices[is_sampled]
        self.sampled_rows = query_starts[1:][is_sampled] - 1
        in_prompt = starts < table.num_prompt_tokens[req_indices]
        columns = np.stack([req_indices, starts, ends, row_offsets], axis=1)
        self.prompt_chunks = [PromptChunk(*row) for row in columns[in_prompt].tolist()]
        for chunk in self.prompt_chunks:
            prompt = table.prompts[chunk.req_index]
            self._apply_bidirectional_spans(chunk, prompt.bidirectional_spans)
            self._apply_cross_views(chunk, prompt.cross.views if prompt.cross else [])
            if prompt.position_shifts is not None:
                shifts = prompt.position_shifts[:, :-1].T[chunk.start : chunk.end]
                self.arrays.position_shifts.reshape(-1, 3)[chunk.rows(0, len(prompt.token_ids))] = shifts
        self.bounds = StepBounds(
            int((counts == 1).sum()), int(counts.max()), int(ends.max()), int(cross_ends.max())
        )

    def _apply_bidirectional_spans(self, chunk: PromptChunk, spans: list[Span]) -> None:
        """Let each token in one of `spans` see the whole span, whatever the sliding window."""
        for start, end in spans:
            rows = chunk.rows(start, end)
            self.arrays.key_ends[rows] = end
            self.arrays.window_starts[rows] = self.arrays.window_starts[rows].clip(max=start)

    def _apply_cross_views(self, chunk: PromptChunk, views: list[CrossView]) -> None:
        for view, following in pairwise(views):
            rows, arrays = chunk.rows(view.position, following.position), self.arrays
            arrays.cross_starts[rows], arrays.cross_ends[rows], arrays.runs_cross_mlp[rows] = view[1:]
