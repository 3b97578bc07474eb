"""Self-attention whose keys last for one step, as in an encoder."""

from dataclasses import dataclass

import numpy as np

from despina.engine.kv_cache.block_tables import BlockTables
from despina.engine.kv_cache.kinds.attention import AttentionArrays
from despina.engine.kv_cache.kinds.base import CacheKind
from despina.engine.kv_cache.step import StepBounds, StepRows


def _first_rows(rows: StepRows) -> np.ndarray:
    """Return the row at which each of the step's sequences starts."""
    return rows.chunk_lengths.cumsum() - rows.chunk_lengths


@dataclass(frozen=True)
class OneStepAttention(CacheKind):
    """A token sees its whole sequence, which is computed in one step and leaves nothing behind.

    A request takes no blocks. The pool is a scratch buffer that all layers share, and a row's slot in it is
    the row's number. So sequences lie end to end, and one may start in the middle of a page.
    """

    radius: int | None = None  # a token sees only this many tokens on each side of it
    is_causal: bool = False  # a token sees none of those after it

    arrays_type = AttentionArrays
    follows_text = False
    lasts_one_step = True

    @property
    def reach(self) -> None:
        return None

    def first_key(self, position: int) -> int:
        return 0

    def step_tables(self, rows: StepRows, tables: BlockTables) -> tuple[np.ndarray, np.ndarray]:
        """Return the pages in their order. A sequence's table starts with the page of its first row."""
        num_pages = -(-len(rows.positions) // tables.page_size)
        return np.arange(num_pages), _first_rows(rows) // tables.page_size

    def lay_out(self, rows: StepRows, tables: BlockTables, table_starts: np.ndarray) -> AttentionArrays:
        positions = rows.positions
        lengths = rows.chunk_lengths
        starts = np.zeros_like(positions)
        ends = positions + 1 if self.is_causal else lengths.repeat(lengths)
        if self.radius is not None:
            starts = np.maximum(starts, positions - self.radius)
            ends = np.minimum(ends, positions + self.radius + 1)
        # Keys are counted from the start of the sequence's first page.
        offsets = (_first_rows(rows) % tables.page_size).repeat(lengths)
        return AttentionArrays(
            slots=np.arange(len(positions)),
            key_starts=starts + offsets,
            key_ends=ends + offsets,
            table_starts=table_starts,
        )

    def padding(self, num_rows: int, scratch_slot: int) -> AttentionArrays:
        return AttentionArrays.of_padding(num_rows, scratch_slot)

    def max_keys(self, bounds: StepBounds) -> int:
        return bounds.max_keys

    def fit_bounds(self, arrays: AttentionArrays, bounds: StepBounds) -> StepBounds:
        return bounds._replace(max_keys=int(arrays.key_ends.max()))
