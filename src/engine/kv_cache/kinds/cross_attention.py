"""The cache of cross-attention: the keys and values of a prompt's media."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from despina.engine.kv_cache.block_tables import BlockTables
from despina.engine.kv_cache.kinds.base import CacheKind
from despina.engine.kv_cache.step import RowsOf, StepBounds, StepRows
from despina.engine.request import Prompt


class CrossArrays(NamedTuple):
    """Each row's CrossView. A step writes no keys, so it has no slots."""

    key_starts: np.ndarray  # [rows], as are the next two
    key_ends: np.ndarray
    runs_mlp: np.ndarray
    table_starts: np.ndarray  # [seqs]


@dataclass(frozen=True)
class CrossAttentionKV(CacheKind):
    """The blocks are written once, at a request's admission. It holds them as long as it runs, unshared."""

    arrays_type = CrossArrays
    follows_text = False

    @property
    def reach(self) -> None:
        return None

    def first_key(self, position: int) -> int:
        return 0

    def lay_out(self, rows: StepRows, tables: BlockTables, table_starts: np.ndarray) -> CrossArrays:
        """Give each row its prompt's last view. `apply_prompt` gives the earlier ones to their rows."""
        key_starts, key_ends, runs_mlp = rows.last_cross_view[rows.row_requests].T
        return CrossArrays(key_starts, key_ends, runs_mlp, table_starts)

    def padding(self, num_rows: int, scratch_slot: int) -> CrossArrays:
        return CrossArrays._make(np.zeros((4, num_rows), np.int32))

    def max_keys(self, bounds: StepBounds) -> int:
        return bounds.max_cross_keys

    def apply_prompt(self, arrays: CrossArrays, prompt: Prompt, rows_of: RowsOf) -> None:
        if prompt.cross is None:
            return
        for view, following in pairwise(prompt.cross.views):
            rows = rows_of(view.position, following.position)
            arrays.key_starts[rows] = view.key_start
            arrays.key_ends[rows] = view.key_end
            arrays.runs_mlp[rows] = view.runs_mlp

    def fit_bounds(self, arrays: CrossArrays, bounds: StepBounds) -> StepBounds:
        return bounds._replace(max_cross_keys=int(arrays.key_ends.max()))

    @property
    def can_advance(self) -> bool:
        return True

    def advanced(
        self, arrays: CrossArrays, req_indices: np.ndarray, positions: np.ndarray, tables: BlockTables
    ) -> CrossArrays:
        return arrays
