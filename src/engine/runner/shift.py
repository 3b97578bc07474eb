"""Corrects a step's rows for the proposals that the step before accepted, which only the device knows yet.

An outcome is a number of accepted proposals. The host lays a chunk out as if it were zero. It also uploads
what differs for every other outcome, and the device picks the inputs of the real one. Each kind of cache says
which of its own arrays differ.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.engine.kv_cache.kinds.base import Corrections
from despina.engine.kv_cache.step import MovedRows, UncertainRows
from despina.engine.layers.transformer import StepInputs
from despina.engine.ops.interface import AttentionPlan, AttentionPlanner, Upload
from despina.engine.runner.device_tokens import DeviceTokens
from despina.engine.runner.layout import StepLayout
from despina.engine.runner.request_table import RequestTable
from despina.engine.runner.samples import Samples
from despina.engine.scheduler.output import Chunk


class _Correction(NamedTuple):
    """The real values of the unsettled rows, in one of a KV group's arrays."""

    group: int
    name: str
    values: Tensor


class Shift(ABC):
    """The correction of one step's unsettled chunks: those that follow proposals in flight."""

    def __init__(
        self, layout: StepLayout, unsettled: Mapping[int, int], in_flight: Samples, upload: Upload
    ) -> None:
        """`unsettled` gives the number of proposals that the step `in_flight` checks, by request index."""
        self._upload = upload
        # By request index.
        self._num_accepted = in_flight.outcome(upload).num_accepted
        self._num_in_flight = np.zeros(len(self._num_accepted), np.int64)
        self._num_in_flight[list(unsettled)] = list(unsettled.values())
        # For each row of an unsettled chunk.
        self._host_rows = np.flatnonzero(self._num_in_flight[layout.row_requests])
        self._rows = upload(self._host_rows)
        self._req_indices = layout.row_requests[self._host_rows].astype(np.int64)
        outcomes = np.arange(self._num_in_flight.max() + 1)
        max_shifts = self._num_in_flight[self._req_indices]
        self._shifts = np.minimum(outcomes[:, None], max_shifts)  # [outcomes, rows]
        self._corrections: list[_Correction] = []

    def correct_tokens(self, token_ids: Tensor) -> None:
        """Correct the step's `token_ids`, before they are embedded."""
        return

    def correct_sampled_rows(self, rows: Tensor) -> Tensor:
        """Return where the layout's sampled `rows` really are."""
        return rows

    @abstractmethod
    def apply(
        self, inputs: StepInputs, planners: list[AttentionPlanner], plans: Mapping[int, AttentionPlan]
    ) -> None:
        """Correct the step's uploaded `inputs`, and the `plans` of its KV groups."""

    def _pick(self, own: np.ndarray, by_group: list[Corrections]) -> Tensor:
        """Upload the values for all outcomes at once, and pick each row's real ones on the device.

        Return those from the array `own`. Keep those from the groups' arrays for `_correct_groups`.
        """
        arrays = [own]
        for corrections in by_group:
            arrays += corrections.values()
        candidates = self._upload(np.stack(arrays, dtype=np.int32))  # [arrays, outcomes, rows]
        outcomes = self._num_accepted[self._upload(self._req_indices)]
        index = outcomes.expand(len(arrays), 1, -1)
        picked = iter(torch.gather(candidates, 1, index)[:, 0])
        own_values = next(picked)
        for group, corrections in enumerate(by_group):
            for name in corrections:
                self._corrections.append(_Correction(group, name, next(picked)))
        return own_values

    def _correct_groups(self, inputs: StepInputs) -> None:
        for group, name, values in self._corrections:
            target = getattr(inputs.group_arrays[group], name)
            target.index_copy_(0, self._rows, values)


class PositionShift(Shift):
    """For a cache that can roll back, where accepted proposals have their KV already.

    So a chunk keeps its tokens, and moves to later positions.
    """

    def __init__(
        self,
        layout: StepLayout,
        unsettled: Mapping[int, int],
        in_flight: Samples,
        upload: Upload,
        table: RequestTable,
    ) -> None:
        """Widen `layout`'s key ranges, so that its plans cover every outcome."""
        super().__init__(layout, unsettled, in_flight, upload)
        positions = layout.arrays.positions[self._host_rows] + self._shifts
        moved = MovedRows(self._host_rows, self._req_indices, positions)
        by_group = []
        for index, group in enumerate(layout.groups):
            arrays = layout.arrays.groups[index]
            by_group.append(group.kind.move_rows(arrays, moved, table.block_tables[index]))
        self._moved_groups = {index for index, corrections in enumerate(by_group) if corrections}
        furthest_end = int(positions.max(initial=0)) + 1
        max_keys = max(layout.bounds.max_keys, furthest_end)
        layout.bounds = layout.bounds._replace(max_keys=max_keys)
        self._positions = self._pick(positions, by_group)

    def apply(
        self, inputs: StepInputs, planners: list[AttentionPlanner], plans: Mapping[int, AttentionPlan]
    ) -> None:
        inputs.positions.index_copy_(0, self._rows, self._positions)
        self._correct_groups(inputs)
        for index in plans.keys() & self._moved_groups:
            batch = inputs.groups[index].batch
            planners[index].narrow(plans[index], batch.key_starts, batch.key_ends)


class TokenShift(Shift):
    """For a cache that cannot roll back, and so has yet to advance over the accepted proposals.

    A chunk keeps its positions, and gets a spare row for each proposal in flight. The accepted ones go first,
    and push its own tokens to later rows. The rows that are left over at its end are like rejected proposals:
    nothing reads them.
    """

    def __init__(
        self,
        layout: StepLayout,
        unsettled: Mapping[int, int],
        in_flight: Samples,
        upload: Upload,
        table: RequestTable,
        device_tokens: DeviceTokens,
    ) -> None:
        """`layout` must be that of `with_spare_rows`. It then no longer samples those rows."""
        super().__init__(layout, unsettled, in_flight, upload)
        token_ids, is_spare = self._place_tokens(layout, unsettled, in_flight)
        by_group = self._settle_groups(layout, table)
        placed_ids = self._pick(token_ids, by_group)
        self._token_ids = device_tokens.resolve(placed_ids)

        layout.sample_only(~is_spare[layout.sampled_rows])
        requests = layout.sampled_requests.astype(np.int64)
        # A request that is not unsettled may have the index of one that was, and has left.
        max_shifts = upload(self._num_in_flight[requests])
        num_accepted = self._num_accepted[upload(requests)]
        self._sampled_shifts = torch.minimum(num_accepted, max_shifts)

    def _place_tokens(
        self, layout: StepLayout, unsettled: Mapping[int, int], in_flight: Samples
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the unsettled rows' tokens as [outcomes, rows], and which of the step's rows are spare."""
        token_ids = np.zeros_like(self._shifts)
        is_spare = np.zeros(len(layout.row_requests), bool)
        for req_index, start, end, row_offset in layout.chunks.tolist():
            if req_index not in unsettled:
                continue
            first_row = start + row_offset
            end_row = end + row_offset
            first_spare = end_row - unsettled[req_index]
            is_spare[first_spare:end_row] = True
            own_ids = layout.arrays.token_ids[first_row:first_spare].tolist()
            proposed = in_flight.proposals[req_index]
            columns = np.flatnonzero(self._req_indices == req_index)
            for num_accepted, candidate in enumerate(token_ids):
                filled = proposed[:num_accepted] + own_ids
                candidate[columns[: len(filled)]] = filled
        return token_ids, is_spare

    def _settle_groups(self, layout: StepLayout, table: RequestTable) -> list[Corrections]:
        """Tell each KV group how far the tokens are certain in each outcome, and return its corrections."""
        query_ends = layout.arrays.query_starts[1:]
        sequences = query_ends.searchsorted(self._host_rows, side="right")
        _, starts, ends, _ = layout.chunks[sequences].T
        positions = layout.arrays.positions[self._host_rows]
        certain_ends = starts + self._shifts + 1  # the newest token follows the accepted proposals
        by_group = []
        for index, group in enumerate(layout.groups):
            table_starts = layout.table_starts[index][sequences]
            uncertain = UncertainRows(positions, self._req_indices, ends, table_starts, certain_ends)
            by_group.append(group.kind.settle_rows(uncertain, table.block_tables[index]))
        return by_group

    @staticmethod
    def with_spare_rows(chunks: list[Chunk], unsettled: Mapping[int, int]) -> list[Chunk]:
        lengthened = []
        for req_index, start, end in chunks:
            num_spare = unsettled.get(req_index, 0)
            lengthened.append((req_index, start, end + num_spare))
        return lengthened

    def correct_tokens(self, token_ids: Tensor) -> None:
        token_ids.index_copy_(0, self._rows, self._token_ids)

    def correct_sampled_rows(self, rows: Tensor) -> Tensor:
        return rows + self._sampled_shifts

    def apply(
        self, inputs: StepInputs, planners: list[AttentionPlanner], plans: Mapping[int, AttentionPlan]
    ) -> None:
        self.correct_tokens(inputs.token_ids)
        self._correct_groups(inputs)
