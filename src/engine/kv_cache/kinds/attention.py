"""The kinds of causal self-attention. They differ in the first key that a token sees."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from despina.engine.kv_cache.block_tables import BlockTables
from despina.engine.kv_cache.kinds.base import CacheKind, Corrections
from despina.engine.kv_cache.step import MovedRows, RowsOf, StepBounds, StepRows
from despina.engine.request import Prompt


class AttentionArrays(NamedTuple):
    """Where each row writes its key and value, and which keys it sees."""

    slots: np.ndarray  # [rows], as are the next two
    key_starts: np.ndarray
    key_ends: np.ndarray
    table_starts: np.ndarray  # [seqs]

    @classmethod
    def of_padding(cls, num_rows: int, scratch_slot: int) -> "AttentionArrays":
        """Make rows that see no key, and that all write to `scratch_slot`."""
        slots = np.full(num_rows, scratch_slot)
        key_starts, key_ends, table_starts = np.zeros((3, num_rows), np.int32)
        return cls(slots, key_starts, key_ends, table_starts)


@dataclass(frozen=True)
class CausalAttention(CacheKind):
    """Each token stores a key and a value, and sees a range of keys that ends with its own."""

    arrays_type = AttentionArrays

    @abstractmethod
    def key_starts(self, positions: np.ndarray) -> np.ndarray:
        """Return `first_key` for each of `positions`, as a new array."""

    def key_ranges(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the starts and the ends of the keys that the tokens at `positions` see."""
        return self.key_starts(positions), positions + 1

    def lay_out(self, rows: StepRows, tables: BlockTables, table_starts: np.ndarray) -> AttentionArrays:
        slots = tables.slots(rows.row_requests, rows.positions)
        key_starts, key_ends = self.key_ranges(rows.positions)
        return AttentionArrays(slots, key_starts, key_ends, table_starts)

    def padding(self, num_rows: int, scratch_slot: int) -> AttentionArrays:
        return AttentionArrays.of_padding(num_rows, scratch_slot)

    def max_keys(self, bounds: StepBounds) -> int:
        return bounds.max_keys

    def apply_prompt(self, arrays: AttentionArrays, prompt: Prompt, rows_of: RowsOf) -> None:
        """Let each token in a bidirectional span see the whole span."""
        if prompt.spans_need_window:
            return
        for start, end in prompt.bidirectional_spans:
            rows = rows_of(start, end)
            arrays.key_starts[rows] = arrays.key_starts[rows].clip(max=start)
            arrays.key_ends[rows] = end

    def move_rows(self, arrays: AttentionArrays, moved: MovedRows, tables: BlockTables) -> Corrections:
        slots = tables.slots(moved.req_indices, moved.positions)
        key_starts, key_ends = self.key_ranges(moved.positions)
        arrays.key_ends[moved.rows] = key_ends[-1]
        return {"slots": slots, "key_starts": key_starts, "key_ends": key_ends}


@dataclass(frozen=True)
class FullAttention(CausalAttention):
    """A token sees all the keys up to its own."""

    @property
    def reach(self) -> int | None:
        return None

    def first_key(self, position: int) -> int:
        return 0

    def key_starts(self, positions: np.ndarray) -> np.ndarray:
        return np.zeros_like(positions)

    @property
    def can_advance(self) -> bool:
        """`advanced` would be wrong for a subclass with other key ranges or other arrays."""
        return self.reach is None and self.arrays_type is AttentionArrays

    def advanced(
        self, arrays: AttentionArrays, req_indices: np.ndarray, positions: np.ndarray, tables: BlockTables
    ) -> AttentionArrays:
        return AttentionArrays(
            slots=tables.slots(req_indices, positions),
            key_starts=arrays.key_starts,
            key_ends=positions + 1,
            table_starts=arrays.table_starts,
        )


@dataclass(frozen=True)
class SlidingWindow(CausalAttention):
    """A token sees the last `size` keys, its own included."""

    size: int

    @property
    def reach(self) -> int:
        return self.size

    def first_key(self, position: int) -> int:
        return max(0, position + 1 - self.size)

    def key_starts(self, positions: np.ndarray) -> np.ndarray:
        return np.maximum(0, positions + (1 - self.size))

    def apply_prompt(self, arrays: AttentionArrays, prompt: Prompt, rows_of: RowsOf) -> None:
        """Where spans need a window, a token sees ahead to its span's end, but no further back than usual."""
        if not prompt.spans_need_window:
            super().apply_prompt(arrays, prompt, rows_of)
            return
        for start, end in prompt.bidirectional_spans:
            rows = rows_of(start, end)
            arrays.key_ends[rows] = end


@dataclass(frozen=True)
class ChunkedAttention(CausalAttention):
    """A token sees the keys since the last multiple of `size`, as in Llama 4."""

    size: int

    @property
    def reach(self) -> int:
        return self.size

    def first_key(self, position: int) -> int:
        return position - position % self.size

    def key_starts(self, positions: np.ndarray) -> np.ndarray:
        return positions - positions % self.size


def sliding_or_full(window: int | None) -> CausalAttention:
    """Return the kind for a config's `sliding_window`, which may be unset."""
    if window:
        return SlidingWindow(window)
    return FullAttention()
