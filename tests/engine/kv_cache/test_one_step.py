"""Keys that last for one step: their ranges, their scratch buffer, and how their requests are scheduled."""

import numpy as np
import pytest
import torch

from despina.engine.kv_cache.kinds.one_step import OneStepAttention
from despina.engine.kv_cache.pool import KVLayout, KVPool
from despina.engine.kv_cache.spec import AttentionLayer, AttentionSpec
from despina.engine.request import Prompt, Request
from despina.engine.runner.dummy_steps import DummyBatch
from despina.engine.runner.layout import StepLayout
from despina.engine.runner.request_table import RequestTable
from despina.engine.scheduler.fairness import PATIENCE
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.scheduler.output import ModelRunnerOutput
from despina.engine.scheduler.scheduler import Scheduler
from despina.errors import LoadError

CPU = torch.device("cpu")
BLOCK_SIZE = 4


def layout_of(*kinds):
    layers = [AttentionLayer(AttentionSpec(2, 2, 8, kind)) for kind in kinds]
    return KVLayout(layers, BLOCK_SIZE, torch.float32)


@pytest.mark.parametrize(
    ("kind", "sees"),
    [
        (OneStepAttention(), lambda distance: True),
        (OneStepAttention(radius=2), lambda distance: abs(distance) <= 2),
        (OneStepAttention(is_causal=True), lambda distance: distance <= 0),
        (OneStepAttention(radius=1, is_causal=True), lambda distance: -1 <= distance <= 0),
    ],
)
def test_a_row_sees_the_slots_of_its_own_sequence_that_its_kind_allows(kind, sees):
    layout = layout_of(OneStepAttention(radius=9), kind)
    pool = KVPool(layout, layout.scratch_blocks(18), CPU)
    batch = DummyBatch(layout)
    for length in (6, 1, 9, 2):
        batch.add(Prompt([0] * length))
    scheduled = batch.prefill()
    table = RequestTable(4, 9, pool)
    table.apply(scheduled)
    step = StepLayout(scheduled.chunks, table, layout.groups)

    arrays = step.arrays.groups[1]
    table_starts = arrays.table_starts.repeat(np.diff(step.arrays.query_starts))
    assert sorted(arrays.slots) == list(range(18))
    assert arrays.key_ends.max() <= step.bounds.max_keys
    for row, request in enumerate(step.row_requests):
        keys = np.arange(arrays.key_starts[row], arrays.key_ends[row])
        pages = step.arrays.block_ids[table_starts[row] + keys // BLOCK_SIZE]
        seen_slots = pages * BLOCK_SIZE + keys % BLOCK_SIZE
        own_rows = np.flatnonzero(step.row_requests == request)
        assert seen_slots.tolist() == [arrays.slots[other] for other in own_rows if sees(other - row)]


def test_all_layers_share_the_keys_and_values_of_one():
    layout = layout_of(*[OneStepAttention(), OneStepAttention(radius=2)] * 3)
    pool = KVPool(layout, 5, CPU)
    assert layout.bytes_per_block == layout_of(OneStepAttention()).bytes_per_block
    assert len({cache.pages.keys.data_ptr() for cache in pool.layers}) == 1
    assert pool.max_cross_keys == 0


def test_a_model_cannot_keep_the_keys_of_only_some_layers():
    with pytest.raises(LoadError, match="only some layers"):
        layout_of(OneStepAttention(), AttentionSpec(2, 2, 8).kind)


def scheduler_without_cache():
    limits = SchedulerLimits(
        num_blocks=1,
        block_size=BLOCK_SIZE,
        max_num_reqs=2,
        token_budget=64,
        chunked_prefill=False,
        kv_groups=layout_of(OneStepAttention()).groups,
    )
    return Scheduler(limits)


def test_a_request_in_its_only_step_takes_no_blocks_and_never_gives_way():
    scheduler = scheduler_without_cache()
    for request_id in (0, 1):
        scheduler.add(Request(request_id, Prompt([7] * 20), max_tokens=1, priority=5))
    first = scheduler.schedule()
    assert first.chunks == [(0, 0, 20), (1, 0, 20)]
    assert scheduler.pool.usage == 0

    scheduler.add(Request(2, Prompt([7] * 20), max_tokens=1, priority=0))
    assert scheduler.schedule().chunks == []
    output = scheduler.update(first, ModelRunnerOutput(token_ids={0: 0, 1: 0}))
    assert [row[0] for row in output.rows] == [0, 1]
    assert [chunk[1:] for chunk in scheduler.schedule().chunks] == [(0, 20)]


def test_a_flood_of_urgent_requests_does_not_starve_another():
    scheduler = scheduler_without_cache()
    scheduler.add(Request(0, Prompt([7] * 20), max_tokens=1, priority=5))
    for request_id in range(1, 4 * PATIENCE):
        scheduler.add(Request(request_id, Prompt([7] * 20), max_tokens=1, priority=0))
    finished = []
    while scheduler.has_work:
        output = scheduler.update(scheduler.schedule(), ModelRunnerOutput(token_ids={0: 0, 1: 0}))
        finished += [row[0] for row in output.rows]
    assert finished.index(0) == 2 * PATIENCE
