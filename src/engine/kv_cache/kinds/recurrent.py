"""The cache of recurrent layers: their states, saved at intervals."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from despina.engine.kv_cache.block_tables import BlockTables
from despina.engine.kv_cache.kinds.base import CacheKind, Corrections
from despina.engine.kv_cache.step import StepBounds, StepRows, UncertainRows

_NO_STATE = 0  # as a source, a state of zeros; as a target, the state is not saved


class StateArrays(NamedTuple):
    """The arrays of the same names in a StateBatch, which says what they hold."""

    targets: np.ndarray  # [rows], as are the next two
    sources: np.ndarray
    rows_left: np.ndarray
    lengths: np.ndarray  # [seqs]


@dataclass(frozen=True)
class RecurrentState(CacheKind):
    """The states of all the model's recurrent ops, which together take `num_blocks` blocks.

    An entry of the block table stands for the group's `block_tokens` tokens, and has the state after the
    latest of them. A run of entries may share its blocks, so that only its last one is saved; see saves.py.
    A token reads the state of the token before it, so blocks are released and reused as with a sliding window
    of two.
    """

    num_blocks: int

    arrays_type = StateArrays
    can_roll_back = False

    @property
    def width(self) -> int:
        return self.num_blocks

    @property
    def reach(self) -> int:
        return 2

    def first_key(self, position: int) -> int:
        return max(0, position - 1)

    def step_tables(self, rows: StepRows, tables: BlockTables) -> tuple[np.ndarray, np.ndarray]:
        """Return only the entries that the chunks read and write, since a whole table is long."""
        previous = np.maximum(0, rows.chunk_ends - rows.chunk_lengths - 1)
        firsts = self._first_blocks(previous, tables)
        ends = self._first_blocks(rows.chunk_ends - 1, tables) + self.num_blocks
        return tables.joined_parts(rows.req_indices, firsts, ends)

    def lay_out(self, rows: StepRows, tables: BlockTables, table_starts: np.ndarray) -> StateArrays:
        positions = rows.positions
        lengths = rows.chunk_lengths
        num_certain = np.minimum(rows.num_tokens, rows.draft_starts)
        certain_ends = np.minimum(num_certain[rows.req_indices], rows.chunk_ends)
        uncertain = UncertainRows(
            positions=positions,
            req_indices=rows.row_requests,
            chunk_ends=rows.chunk_ends.repeat(lengths),
            table_starts=table_starts.repeat(lengths),
            certain_ends=certain_ends.repeat(lengths),
        )
        segments = self.settle_rows(uncertain, tables)
        previous = self._state_names(positions - 1, uncertain.table_starts, tables)
        sources = np.where(positions > 0, previous, _NO_STATE)
        return StateArrays(sources=sources, lengths=lengths, **segments)

    def padding(self, num_rows: int, scratch_slot: int) -> StateArrays:
        return StateArrays._make(np.zeros((4, num_rows), np.int32))

    def max_keys(self, bounds: StepBounds) -> int:
        return 0

    def settle_rows(self, uncertain: UncertainRows, tables: BlockTables) -> Corrections:
        """Cut the chunks into segments, after each of which a state is saved.

        A segment ends with a run of entries or with the certain tokens. The tokens after those may be
        rejected, so they form a last segment, which is not saved.
        """
        positions = uncertain.positions
        saved_ends = np.minimum(uncertain.certain_ends, self._run_ends(uncertain, tables))
        is_saved = positions < uncertain.certain_ends
        segment_ends = np.where(is_saved, saved_ends, uncertain.chunk_ends)
        names = self._state_names(positions, uncertain.table_starts, tables)
        targets = np.where(is_saved, names, _NO_STATE)
        rows_left = segment_ends - 1 - positions
        return {"targets": targets, "rows_left": rows_left}

    def _run_ends(self, uncertain: UncertainRows, tables: BlockTables) -> np.ndarray:
        """Return for each row the position at which its chunk ends or goes on in other blocks."""
        ends = uncertain.positions + 1
        is_last = ends == uncertain.chunk_ends
        blocks = tables.ids[uncertain.req_indices, self._first_blocks(uncertain.positions, tables)]
        is_last[:-1] |= blocks[:-1] != blocks[1:]
        num_earlier_runs = is_last.cumsum() - is_last
        return ends[is_last][num_earlier_runs]

    def _first_blocks(self, positions: np.ndarray, tables: BlockTables) -> np.ndarray:
        """Return where the entries that hold `positions` start in their block tables."""
        return positions // tables.block_tokens * self.num_blocks

    def _state_names(
        self, positions: np.ndarray, table_starts: np.ndarray, tables: BlockTables
    ) -> np.ndarray:
        """Name the states that hold `positions`: one more than their places in the step's `block_ids`."""
        return table_starts + 1 + self._first_blocks(positions, tables)
