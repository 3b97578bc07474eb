"""The contract between a kind of cache and the rest of the engine."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from despina.engine.kv_cache.block_tables import BlockTables
from despina.engine.kv_cache.step import MovedRows, RowsOf, StepBounds, StepRows, UncertainRows
from despina.engine.request import Prompt

# A KV group's arrays for one step: an instance of its kind's `arrays_type`.
GroupArrays = Any
# By the name of one of those arrays: its values for some rows in every outcome, as [outcomes, rows].
Corrections = dict[str, np.ndarray]


@dataclass(frozen=True)
class CacheKind(ABC):
    """What some layers keep of a request, and how a step reads and writes it.

    A kind is a value: layers of equal kinds and shapes form one KV group. It imports no torch, since the
    scheduler uses it too.
    """

    # A NamedTuple of flat integer arrays, each with an entry for every row or for every sequence.
    arrays_type: ClassVar[Any]
    # The tensors that each layer keeps: keys and values. With one, as in latent attention, it serves as both.
    num_tensors: ClassVar[int] = 2
    # It has an entry for each token of text, so it grows with the request and takes part in prefix caching.
    # If not, it has an entry for each of the prompt's cross keys, if there are any.
    follows_text: ClassVar[bool] = True
    # What a rejected proposal has written can be overwritten. If not, proposals must leave nothing behind.
    can_roll_back: ClassVar[bool] = True
    # Its keys are of no use after their step. A request then holds no blocks, and its prompt is never split.
    lasts_one_step: ClassVar[bool] = False

    # Blocks: how many a request holds, and which it releases and reuses.

    @property
    def width(self) -> int:
        """The number of blocks that each `KVGroup.block_tokens` entries take."""
        return 1

    @property
    @abstractmethod
    def reach(self) -> int | None:
        """The most entries that a token reads, its own included, or None if `first_key` is always 0.

        With a reach, a request gets its blocks chunk by chunk, and releases those that it has left behind.
        Without one, it gets the blocks for its whole prompt at its admission.
        """

    @abstractmethod
    def first_key(self, position: int) -> int:
        """Return the first entry that the token at `position` reads. It never falls as `position` rises.

        The blocks before that entry are released, and a prefix can be reused without them.
        """

    # A step's arrays.

    def step_tables(self, rows: StepRows, tables: BlockTables) -> tuple[np.ndarray, np.ndarray]:
        """Return the pages that a step uploads, and where each sequence's table starts in them."""
        return tables.joined(rows.req_indices)

    @abstractmethod
    def lay_out(self, rows: StepRows, tables: BlockTables, table_starts: np.ndarray) -> GroupArrays:
        """Make a step's arrays. `table_starts` says where each sequence's table is in its `block_ids`."""

    @abstractmethod
    def padding(self, num_rows: int, scratch_slot: int) -> GroupArrays:
        """Make the arrays for a graph's padding. Its rows may write to `scratch_slot` and nowhere else."""

    @abstractmethod
    def max_keys(self, bounds: StepBounds) -> int:
        """Return a bound on the keys that a query sees, or 0 if the step runs no attention in this group.

        Attention needs the arrays `key_starts`, `key_ends` and `table_starts`, as in an AttentionBatch.
        """

    def apply_prompt(self, arrays: GroupArrays, prompt: Prompt, rows_of: RowsOf) -> None:
        """Change the rows of one chunk in `arrays`, where its `prompt` has rules of its own."""
        return

    def fit_bounds(self, arrays: GroupArrays, bounds: StepBounds) -> StepBounds:
        """Return `bounds` with any size that only this kind knows."""
        return bounds

    @property
    def can_advance(self) -> bool:
        """Whether `advanced` may be called."""
        return False

    def advanced(
        self, arrays: GroupArrays, req_indices: np.ndarray, positions: np.ndarray, tables: BlockTables
    ) -> GroupArrays:
        """Derive a decode step's arrays from those of the step before, more cheaply than `lay_out` would.

        Each row has moved on by one, to `positions`, and no block table has changed.
        """
        raise NotImplementedError

    # Corrections for the proposals that the step in flight accepts; see runner/shift.py.

    def move_rows(self, arrays: GroupArrays, moved: MovedRows, tables: BlockTables) -> Corrections:
        """Return what differs between the outcomes, if all the model's kinds can roll back.

        Also widen the key ranges in `arrays` to cover every outcome, since attention is planned from them.
        """
        return {}

    def settle_rows(self, uncertain: UncertainRows, tables: BlockTables) -> Corrections:
        """Return what differs between the outcomes, if one of the model's kinds cannot roll back."""
        return {}
