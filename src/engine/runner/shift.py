"""Moves a step's rows past the proposals that the step before accepted, which only the device knows yet.

The host lays such a chunk out as if no proposal were accepted. It also uploads the rows' positions, slots and
key ranges for every other outcome, and the device picks those of the real one.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from despina.engine.layers.transformer import StepInputs
from despina.engine.ops.interface import AttentionPlan, AttentionPlanner, Upload
from despina.engine.runner.kv_pool import KVPool
from despina.engine.runner.layout import StepLayout, causal_ranges
from despina.engine.runner.request_table import RequestTable


class RowShift:
    def __init__(
        self,
        layout: StepLayout,
        unsettled: Mapping[int, int],
        num_accepted: Tensor,
        table: RequestTable,
        pool: KVPool,
        upload: Upload,
    ) -> None:
        """Pick the rows' inputs. Widen `layout`'s key ranges, so that its plans cover every outcome.

        `unsettled` gives the number of proposals in flight, and `num_accepted` how many of them hold. Both
        are by request index.
        """
        max_shifts = np.zeros(len(num_accepted), np.int64)
        max_shifts[list(unsettled)] = list(unsettled.values())
        rows = np.flatnonzero(max_shifts[layout.row_requests])
        req_indices = layout.row_requests[rows].astype(np.int64)
        shifts = np.minimum(np.arange(max_shifts.max() + 1)[:, None], max_shifts[req_indices])
        positions = layout.arrays.positions[rows] + shifts  # [outcomes, rows]

        self._groups = [index for index, group in enumerate(pool.layout.groups) if not group.is_cross]
        arrays = [positions]
        for index in self._groups:
            slots = table.block_tables[index].slots(req_indices, positions, pool.block_size)
            key_starts, key_ends = causal_ranges(pool.layout.groups[index], positions)
            arrays += [slots, key_starts, key_ends]
            layout.arrays.groups[index].key_ends[rows] = key_ends[-1]
        max_keys = max(layout.bounds.max_keys, int(positions.max(initial=0)) + 1)
        layout.bounds = layout.bounds._replace(max_keys=max_keys)

        candidates = upload(np.stack(arrays, dtype=np.int32))
        outcomes = num_accepted[upload(req_indices)].expand(len(arrays), 1, -1)
        self._picked = torch.gather(candidates, 1, outcomes)[:, 0]
        self._rows = upload(rows)

    def apply(
        self, inputs: StepInputs, planners: list[AttentionPlanner], plans: Mapping[int, AttentionPlan]
    ) -> None:
        """Correct the step's uploaded `inputs`, and the `plans` of its KV groups."""
        targets = [inputs.positions]
        for index in self._groups:
            slots, batch = inputs.groups[index]
            targets += [slots, batch.key_starts, batch.key_ends]
        for target, picked in zip(targets, self._picked, strict=True):
            target.index_copy_(0, self._rows, picked)
        for index in plans.keys() & self._groups:
            batch = inputs.groups[index].batch
            planners[index].narrow(plans[index], batch.key_starts, batch.key_ends)
