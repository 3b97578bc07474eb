"""Corrects a step's rows for the proposals that the step before accepted, which only the device knows yet.

An outcome is a number of accepted proposals. The host lays a chunk out as if it were zero. It also uploads
what differs for every other outcome, and the device picks the inputs of the real one.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from despina.engine.kv_cache.pool import KVPool
from despina.engine.layers.transformer import StepInputs
from despina.engine.ops.interface import AttentionPlan, AttentionPlanner, Upload
from despina.engine.runner.device_tokens import DeviceTokens
from despina.engine.runner.layout import StepLayout, causal_ranges
from despina.engine.runner.request_table import RequestTable
from despina.engine.runner.samples import Samples
from despina.engine.scheduler.output import Chunk


class Shift(ABC):
    """The correction of one step's unsettled chunks: those that follow proposals in flight."""

    def __init__(
        self, layout: StepLayout, unsettled: Mapping[int, int], in_flight: Samples, upload: Upload
    ) -> None:
        """`unsettled` gives the number of proposals that the step `in_flight` checks, by request index."""
        self._upload = upload
        self._num_accepted = in_flight.outcome(upload).num_accepted
        self._num_in_flight = np.zeros(len(self._num_accepted), np.int64)
        self._num_in_flight[list(unsettled)] = list(unsettled.values())
        self._host_rows = np.flatnonzero(self._num_in_flight[layout.row_requests])
        self._rows = upload(self._host_rows)
        self._req_indices = layout.row_requests[self._host_rows].astype(np.int64)
        outcomes = np.arange(self._num_in_flight.max() + 1)[:, None]
        self._shifts = np.minimum(outcomes, self._num_in_flight[self._req_indices])  # [outcomes, rows]

    def correct_tokens(self, token_ids: Tensor) -> None:  # noqa: B027
        """Correct the step's `token_ids`, before they are embedded."""

    def correct_sampled_rows(self, rows: Tensor) -> Tensor:
        """Return where the layout's sampled `rows` really are."""
        return rows

    @abstractmethod
    def apply(
        self, inputs: StepInputs, planners: list[AttentionPlanner], plans: Mapping[int, AttentionPlan]
    ) -> None:
        """Correct the step's uploaded `inputs`, and the `plans` of its KV groups."""

    def _pick(self, arrays: list[np.ndarray]) -> Tensor:
        """Upload `arrays`, each [outcomes, rows]. Return each row's real outcome, as [arrays, rows]."""
        candidates = self._upload(np.stack(arrays, dtype=np.int32))
        outcomes = self._num_accepted[self._upload(self._req_indices)]
        return torch.gather(candidates, 1, outcomes.expand(len(arrays), 1, -1))[:, 0]


class PositionShift(Shift):
    """Accepted proposals have their KV already. So a chunk keeps its tokens, and moves to later positions."""

    def __init__(
        self,
        layout: StepLayout,
        unsettled: Mapping[int, int],
        in_flight: Samples,
        upload: Upload,
        table: RequestTable,
        pool: KVPool,
    ) -> None:
        """Widen `layout`'s key ranges, so that its plans cover every outcome."""
        super().__init__(layout, unsettled, in_flight, upload)
        positions = layout.arrays.positions[self._host_rows] + self._shifts
        self._groups = [index for index, group in enumerate(pool.layout.groups) if not group.is_cross]
        arrays = [positions]
        for index in self._groups:
            slots = table.block_tables[index].slots(self._req_indices, positions, pool.block_size)
            key_starts, key_ends = causal_ranges(pool.layout.groups[index], positions)
            arrays += [slots, key_starts, key_ends]
            layout.arrays.groups[index].key_ends[self._host_rows] = key_ends[-1]
        max_keys = max(layout.bounds.max_keys, int(positions.max(initial=0)) + 1)
        layout.bounds = layout.bounds._replace(max_keys=max_keys)
        self._picked = self._pick(arrays)

    def apply(
        self, inputs: StepInputs, planners: list[AttentionPlanner], plans: Mapping[int, AttentionPlan]
    ) -> None:
        targets = [inputs.positions]
        for index in self._groups:
            slots, batch = inputs.groups[index]
            targets += [slots, batch.key_starts, batch.key_ends]
        for target, picked in zip(targets, self._picked, strict=True):
            target.index_copy_(0, self._rows, picked)
        for index in plans.keys() & self._groups:
            batch = inputs.groups[index].batch
            planners[index].narrow(plans[index], batch.key_starts, batch.key_ends)


class TokenShift(Shift):
    """A recurrent state has yet to advance over accepted proposals. So a chunk keeps its positions.

    It gets a spare row for each proposal in flight. The accepted ones go first, and push its own tokens to
    later rows. The rows that are left over at its end are like rejected proposals: nothing reads them.
    """

    def __init__(
        self,
        layout: StepLayout,
        unsettled: Mapping[int, int],
        in_flight: Samples,
        upload: Upload,
        device_tokens: DeviceTokens,
    ) -> None:
        """`layout` must be that of `with_spare_rows`. It then no longer samples those rows."""
        super().__init__(layout, unsettled, in_flight, upload)
        token_ids = np.zeros_like(self._shifts)
        starts = np.zeros_like(self._host_rows)
        is_spare = np.zeros(len(layout.row_requests), bool)
        for req_index, start, end, row_offset in layout.chunks.tolist():
            if req_index not in unsettled:
                continue
            own_end = end - unsettled[req_index]
            own_ids = layout.arrays.token_ids[start + row_offset : own_end + row_offset].tolist()
            is_spare[own_end + row_offset : end + row_offset] = True
            columns = np.flatnonzero(self._req_indices == req_index)
            starts[columns] = start
            for outcome, candidate in enumerate(token_ids):
                filled = in_flight.proposals[req_index][:outcome] + own_ids
                candidate[columns[: len(filled)]] = filled
        # The state is saved up to the newest token, which follows the accepted proposals.
        assert layout.state_rows
        certain_ends = starts + self._shifts + 1
        targets, rows_left = layout.state_rows.only(self._host_rows).segments(certain_ends)
        placed_ids, self._targets, self._rows_left = self._pick([token_ids, targets, rows_left])
        self._token_ids = device_tokens.resolve(placed_ids)

        layout.sample_only(~is_spare[layout.sampled_rows])
        requests = layout.sampled_requests.astype(np.int64)
        # A request that is not unsettled may have the index of one that was, and has left.
        max_shifts = upload(self._num_in_flight[requests])
        self._sampled_shifts = torch.minimum(self._num_accepted[upload(requests)], max_shifts)

    @staticmethod
    def with_spare_rows(chunks: list[Chunk], unsettled: Mapping[int, int]) -> list[Chunk]:
        return [(req_index, start, end + unsettled.get(req_index, 0)) for req_index, start, end in chunks]

    def correct_tokens(self, token_ids: Tensor) -> None:
        token_ids.index_copy_(0, self._rows, self._token_ids)

    def correct_sampled_rows(self, rows: Tensor) -> Tensor:
        return rows + self._sampled_shifts

    def apply(
        self, inputs: StepInputs, planners: list[AttentionPlanner], plans: Mapping[int, AttentionPlan]
    ) -> None:
        assert inputs.state_batch
        self.correct_tokens(inputs.token_ids)
        inputs.state_batch.targets.index_copy_(0, self._rows, self._targets)
        inputs.state_batch.rows_left.index_copy_(0, self._rows, self._rows_left)
