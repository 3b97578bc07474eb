"""From a plan's chunks to the decoder's inputs: arrays built on the host, sent in one transfer."""

from dataclasses import dataclass, fields
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.engine.core.plan import Chunk
from despina.engine.models.layers import StepInputs
from despina.engine.ops.interface import AttentionBatch
from despina.engine.runner.device import upload
from despina.engine.runner.seats import Seats

_ALIGNMENT = 4  # of each array, in int32: Triton compiles a kernel anew for an unaligned pointer


class PromptChunk(NamedTuple):
    """A chunk that holds prompt tokens. Position p is row `p + row_offset` of the step."""

    seat: int
    start: int
    end: int
    row_offset: int


@dataclass
class StepArrays:
    token_ids: np.ndarray  # [tokens], as are the next five
    positions: np.ndarray
    slots: np.ndarray
    window_starts: np.ndarray
    key_ends: np.ndarray
    key_starts: np.ndarray
    query_starts: np.ndarray  # [seqs + 1]
    table_starts: np.ndarray  # [seqs]
    block_ids: np.ndarray  # last: the places of the others then depend only on the batch's size

    @classmethod
    def of_padding(cls, size: int, scratch_slot: int) -> "StepArrays":
        """A decode step whose rows see no key and write to the scratch block."""
        arrays = cls(**{field.name: np.zeros(size, np.int32) for field in fields(cls)})
        arrays.slots += scratch_slot
        arrays.query_starts = np.arange(size + 1)
        return arrays

    def padded(self, size: int, scratch_slot: int) -> "StepArrays":
        """This decode step, grown to `size` rows."""
        padded = StepArrays.of_padding(size, scratch_slot)
        padded.block_ids = self.block_ids
        for name, array in vars(self).items():
            getattr(padded, name)[: len(array)] = array
        return padded

    def send(self, device: torch.device, into: Tensor | None = None) -> dict[str, Tensor]:
        """Views of one device buffer. `block_ids` runs on to the buffer's end."""
        arrays = vars(self)
        offsets = [0, *accumulate(-(-len(array) // _ALIGNMENT) * _ALIGNMENT for array in arrays.values())]
        packed = np.zeros(offsets[-1], np.int32)
        for array, offset in zip(arrays.values(), offsets, strict=False):
            packed[offset : offset + len(array)] = array
        buffer = upload(packed, device, into)
        return {
            name: buffer[offset:] if name == "block_ids" else buffer[offset : offset + len(array)]
            for (name, array), offset in zip(arrays.items(), offsets, strict=False)
        }

    @staticmethod
    def buffer_size(num_rows: int, max_block_ids: int) -> int:
        """Room for any decode step of `num_rows`."""
        return len(fields(StepArrays)) * (num_rows + _ALIGNMENT) + max_block_ids


def step_inputs(tensors: dict[str, Tensor], num_decodes: int, max_queries: int, max_keys: int) -> StepInputs:
    def attention(key_starts: Tensor) -> AttentionBatch:
        return AttentionBatch(
            tensors["query_starts"],
            key_starts,
            tensors["key_ends"],
            tensors["block_ids"],
            tensors["table_starts"],
            num_decodes,
            max_queries,
            max_keys,
        )

    full, windowed = attention(tensors["key_starts"]), attention(tensors["window_starts"])
    return StepInputs(tensors["token_ids"], tensors["positions"], tensors["slots"], full, windowed)


class StepLayout:
    """One step's rows: first the sequences with a single token, then the longer chunks."""

    def __init__(self, chunks: list[Chunk], table: Seats, block_size: int, window: int | None) -> None:
        seats, starts, ends = np.array(chunks, np.int32).T
        order = np.argsort(ends - starts > 1, kind="stable")
        seats, starts, ends = seats[order], starts[order], ends[order]
        counts = ends - starts
        query_starts = np.concatenate([[0], counts.cumsum()])
        row_offsets = query_starts[:-1] - starts
        positions = np.arange(query_starts[-1]) - row_offsets.repeat(counts)
        row_seats = seats.repeat(counts)
        num_blocks = table.num_blocks[seats]
        width = num_blocks.max()

        self.arrays = StepArrays(
            token_ids=table.token_ids[row_seats, positions],
            positions=positions,
            slots=table.block_ids[row_seats, positions // block_size] * block_size + positions % block_size,
            window_starts=(positions + 1 - window).clip(min=0) if window else np.zeros_like(positions),
            key_ends=positions + 1,
            key_starts=np.zeros_like(positions),
            query_starts=query_starts,
            table_starts=num_blocks.cumsum() - num_blocks,
            block_ids=table.block_ids[seats, :width][np.arange(width) < num_blocks[:, None]],
        )
        self.num_decodes = int((counts == 1).sum())
        self.max_queries = int(counts.max())
        self.max_keys = int(ends.max())
        is_sampled = ends == table.num_tokens[seats]
        self.sampled_seats = seats[is_sampled]
        self.sampled_rows = query_starts[1:][is_sampled] - 1
        in_prompt = starts < table.num_prompt_tokens[seats]
        columns = np.stack([seats, starts, ends, row_offsets], axis=1)
        self.prompt_chunks = [PromptChunk(*row) for row in columns[in_prompt].tolist()]
        for chunk in self.prompt_chunks:
            self._open_two_way_spans(chunk, table)

    @property
    def is_plain_decode(self) -> bool:
        return self.max_queries == 1 and not self.prompt_chunks

    def _open_two_way_spans(self, chunk: PromptChunk, table: Seats) -> None:
        """A token in such a span sees all of it, whatever the window."""
        for start, end in table.prompts[chunk.seat].two_way_spans:
            if start < chunk.end and chunk.start < end:
                rows = slice(max(start, chunk.start) + chunk.row_offset, end + chunk.row_offset)
                self.arrays.key_ends[rows] = end
                self.arrays.window_starts[rows] = self.arrays.window_starts[rows].clip(max=start)

    def inputs(self, device: torch.device) -> StepInputs:
        return step_inputs(self.arrays.send(device), self.num_decodes, self.max_queries, self.max_keys)
