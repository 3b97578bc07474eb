"""Seeded inputs for the self-tests. Two implementations of an op that draw alike get the same numbers."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.engine.ops.interface import (
    AttentionBatch,
    KeyRanges,
    Ops,
    OpShapes,
    PagedKV,
    PagedState,
    StateBatch,
)

NUM_TOKENS = 5
_NUM_STATE_BLOCKS = 16

QueryRanges = list[tuple[int, int]]  # the first key and the end of the keys, for each query of a sequence


class _Segment(NamedTuple):
    length: int
    target: int  # the state that is saved after it, as StateBatch names states


class _RecurrentSequence(NamedTuple):
    source: int  # the state that it starts from, or 0 for none
    segments: list[_Segment]


_DECODES = [
    _RecurrentSequence(source=0, segments=[_Segment(length=1, target=1)]),  # starts anew
    _RecurrentSequence(source=3, segments=[_Segment(length=1, target=3)]),  # updates its state in place
    _RecurrentSequence(source=5, segments=[_Segment(length=1, target=7)]),  # keeps its old state
]
_PROMPTS = [
    _RecurrentSequence(source=0, segments=[_Segment(length=2, target=9)]),
    _RecurrentSequence(
        source=11,
        segments=[
            _Segment(length=1, target=11),  # overwrites the source, which the next segment still needs
            _Segment(length=37, target=13),
            _Segment(length=2, target=15),
        ],
    ),
]


class SeededInputs:
    """Draws tensors on the device and in the dtype of `shapes`."""

    def __init__(self, shapes: OpShapes) -> None:
        self.shapes = shapes
        self._precision = shapes.precision or shapes.dtype
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return self.rounded(torch.randn(shape, generator=self._generator))

    def rounded(self, x: Tensor) -> Tensor:
        """Round `x` to the precision of the ops, so that their own rounding of inputs changes nothing."""
        x = x.to(self._precision)
        return x.to(self.shapes.device, self.shapes.dtype)

    def integers(self, values: Sequence[int] | Sequence[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.shapes.device)

    def upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.shapes.device)

    def shuffled(self, count: int) -> list[int]:
        return torch.randperm(count, generator=self._generator).tolist()

    def cache(self, num_blocks: int) -> PagedKV:
        shapes = self.shapes
        shape = (num_blocks, shapes.block_size, shapes.num_kv_heads, shapes.head_size)
        dtype = shapes.kv_dtype or self._precision
        keys = self.normal(*shape).to(dtype)
        values = self.normal(*shape).to(dtype)
        return PagedKV(keys, values)

    def attention_batch(self, ops: Ops, sequences: list[QueryRanges]) -> AttentionBatch:
        """Give each sequence shuffled blocks for its keys, and plan their attention for `ops`."""
        shapes = self.shapes
        query_starts = [0]
        table_starts = []
        num_blocks = 0
        for ranges in sequences:
            query_starts.append(query_starts[-1] + len(ranges))
            table_starts.append(num_blocks)
            num_keys = max(end for _, end in ranges)
            num_blocks += num_keys // shapes.block_size + 1
        key_starts, key_ends = np.array(list(chain(*sequences))).T
        key_ranges = KeyRanges(
            query_starts=np.array(query_starts),
            key_starts=key_starts,
            key_ends=key_ends,
            table_starts=np.array(table_starts),
        )
        block_ids = np.array(self.shuffled(num_blocks))
        planner = ops.planner_for(shapes)
        return AttentionBatch.from_host(key_ranges, block_ids, planner, self.upload)

    def projections(self, num_tokens: int = NUM_TOKENS) -> tuple[Tensor, ...]:
        """Draw queries, keys and values as views of one tensor, as a fused projection gives them."""
        shapes = self.shapes
        head_counts = [shapes.num_heads, shapes.num_kv_heads, shapes.num_kv_heads]
        fused = self.normal(num_tokens, sum(head_counts), shapes.head_size)
        return fused.split(head_counts, dim=1)

    def recurrent_step(self, sizes: tuple[int, ...], has_prompts: bool) -> tuple[PagedState, StateBatch]:
        """Make sequences that start anew, update their state in place, or save several states."""
        sequences = _DECODES + _PROMPTS if has_prompts else _DECODES
        lengths = []
        sources = []
        targets = []
        rows_left: list[int] = []
        for source, segments in sequences:
            lengths.append(sum(segment.length for segment in segments))
            for length, target in segments:
                sources += [source] * length
                targets += [target] * length
                rows_left += reversed(range(length))
        batch = StateBatch(
            first_rows=self.integers([0, *accumulate(lengths)]),
            lengths=self.integers([*lengths, 0]),  # the last is padding
            sources=self.integers(sources),
            targets=self.integers(targets),
            rows_left=self.integers(rows_left),
            block_ids=self.integers(self.shuffled(_NUM_STATE_BLOCKS)),
            max_length=max(lengths),
        )
        # As in the pool, another op's states lie between this one's.
        pool = self.normal(_NUM_STATE_BLOCKS, 2, *sizes).float()
        return PagedState(pool[:, 1], part=1), batch
