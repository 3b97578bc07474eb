"""The decoder's inputs for one step: as host arrays, padded for a graph, and uploaded in one transfer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from torch import Tensor

from despina.engine.kv_cache.inputs import UploadedArrays, attention_inputs, state_batch
from despina.engine.kv_cache.kinds.base import GroupArrays
from despina.engine.kv_cache.pool import KVPool
from despina.engine.kv_cache.step import StepBounds
from despina.engine.layers.transformer import StepInputs
from despina.engine.ops.interface import AttentionPlan, KeyRanges
from despina.engine.runner.transfer import Transfer

_ALIGNMENT = 4  # of each array, in int32: Triton compiles a kernel anew for an unaligned pointer


@dataclass
class StepArrays:
    """A step's arrays on the host. Each KV group has its own, which its kind of cache makes and names."""

    token_ids: np.ndarray  # [tokens], as are the next two
    positions: np.ndarray
    adapters: np.ndarray
    position_shifts: np.ndarray  # [tokens, 3], flat
    query_starts: np.ndarray  # [seqs + 1]
    groups: list[GroupArrays]
    block_ids: np.ndarray

    @property
    def flat(self) -> list[np.ndarray]:
        """All the arrays. `block_ids` is last, so that the others' offsets depend only on the rows."""
        arrays = [self.token_ids, self.positions, self.adapters, self.position_shifts, self.query_starts]
        for group_arrays in self.groups:
            arrays += group_arrays
        arrays.append(self.block_ids)
        return arrays

    @classmethod
    def of_padding(cls, size: int, pool: KVPool) -> "StepArrays":
        """Make a step of `size` padding rows, which see no key and write only to the pool's spare block."""
        token_ids, positions, adapters, block_ids = np.zeros((4, size), np.int32)
        return cls(
            token_ids=token_ids,
            positions=positions,
            adapters=adapters,
            position_shifts=np.zeros(3 * size, np.int32),
            query_starts=np.arange(size + 1),
            groups=pool.padding(size),
            block_ids=block_ids,
        )

    def padded(self, size: int, pool: KVPool) -> "StepArrays":
        """Return this step, padded to `size` rows and as many sequences."""
        num_sequences = len(self.query_starts) - 1
        if num_sequences == size:
            return self
        padded = StepArrays.of_padding(size, pool)
        padded.block_ids = self.block_ids
        for target, array in zip(padded.flat[:-1], self.flat, strict=False):
            target[: len(array)] = array
        return padded

    def with_a_table_for_each_row(self) -> "StepArrays":
        """Return this step for attention that takes each row as a decode. A chunk's rows share its table."""
        lengths = self.query_starts[1:] - self.query_starts[:-1]
        groups = []
        for arrays in self.groups:
            if hasattr(arrays, "table_starts"):
                groups.append(arrays._replace(table_starts=arrays.table_starts.repeat(lengths)))
            else:
                groups.append(arrays)
        return replace(self, groups=groups)

    def key_ranges(self, group: int) -> KeyRanges:
        arrays = self.groups[group]
        return KeyRanges(self.query_starts, arrays.key_starts, arrays.key_ends, arrays.table_starts)

    def packed(self) -> tuple[np.ndarray, list[slice]]:
        """Return `flat` as one array, and the place of each part in it."""
        arrays = self.flat
        places = []
        offset = 0
        for array in arrays:
            end = offset + len(array)
            places.append(slice(offset, end))
            offset = end + -end % _ALIGNMENT
        packed = np.zeros(offset, np.int32)
        for place, array in zip(places, arrays, strict=True):
            packed[place] = array
        return packed, places

    def send(self, transfer: Transfer, into: Tensor | None = None) -> list[Tensor]:
        """Upload `flat` in one buffer, and return views of it.

        The view of `block_ids` runs to the buffer's end, so that a graph can be replayed with longer tables.
        """
        packed, places = self.packed()
        buffer = transfer.upload(packed, into)
        places[-1] = slice(places[-1].start, None)
        return [buffer[place] for place in places]

    @classmethod
    def buffer_size(cls, num_rows: int, pool: KVPool, max_block_ids: int) -> int:
        """Return the number of int32s that `send` needs for any step of `num_rows`."""
        size = max_block_ids
        for array in cls.of_padding(num_rows, pool).flat:
            size += len(array) + _ALIGNMENT
        return size


def step_inputs(
    tensors: list[Tensor], pool: KVPool, bounds: StepBounds, plans: Mapping[int, AttentionPlan]
) -> StepInputs:
    """Build the decoder's inputs from the `tensors` that `StepArrays.send` returned."""
    groups = pool.layout.groups
    token_ids, positions, adapters, position_shifts, query_starts, *rest, block_ids = tensors
    group_tensors = iter(rest)
    group_arrays = []
    for group in groups:
        arrays_type = group.kind.arrays_type
        own = islice(group_tensors, len(arrays_type._fields))
        group_arrays.append(arrays_type._make(own))
    uploaded = UploadedArrays(query_starts, group_arrays, block_ids)
    return StepInputs(
        groups=attention_inputs(groups, uploaded, bounds, plans),
        token_ids=token_ids,
        positions=positions,
        position_shifts=position_shifts.view(-1, 3).T,
        adapters=adapters,
        group_arrays=group_arrays,
        states=pool.states,
        state_batch=state_batch(uploaded, bounds),
    )
