import random
from dataclasses import replace

import pytest

from despina.engine.kv_cache.block_hashes import BlockHashes
from despina.engine.kv_cache.block_pool import BlockPool
from despina.engine.kv_cache.group import KVGroup
from despina.engine.kv_cache.kinds.attention import SlidingWindow
from despina.engine.kv_cache.kinds.cross_attention import CrossAttentionKV
from despina.engine.kv_cache.kinds.recurrent import RecurrentState
from despina.engine.request import BlockEvicted, BlockStored, Prompt, Request
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.scheduler.scheduler import Scheduler
from tests.support.recording_runner import RecordingRunner
from tests.support.simulation import random_request


@pytest.mark.parametrize("is_cached", [False, True])
def test_the_pool_reuses_touched_blocks_first_and_evicts_cached_ones_last(is_cached):
    pool = BlockPool(4)
    first = pool.acquire(2, [])
    if is_cached:
        pool.cache_full_block(0, b"head")
        pool.cache_full_block(1, b"tail")
    pool.release(first)
    assert pool.acquire(3, []) == ([2, 3, 1] if is_cached else [0, 1, 2])
    assert [pool.find(b"head"), pool.find(b"tail")] == [0 if is_cached else None, None]


def run_alone(scheduler, runner, request):
    """Run `request` to its end, and return the events of its steps."""
    scheduler.add(request)
    events = []
    while scheduler.has_work:
        scheduled = scheduler.schedule()
        events += scheduler.update(scheduled, runner.execute(scheduled)).block_events
    return events


def test_blocks_are_reported_as_they_are_stored_and_evicted():
    limits = SchedulerLimits(3, 2, 1, 99, num_adapter_slots=1, reports_block_events=True)
    scheduler, runner = Scheduler(limits), RecordingRunner(limits)
    request = Request(0, Prompt([5, 6, 7, 8, 9]), 1, adapter=4)
    first, second = BlockHashes(request, 2).of_full_blocks(request.prompt.token_ids, 4)

    assert run_alone(scheduler, runner, request) == [
        BlockStored(first, None, [5, 6], group=0, adapter=4),
        BlockStored(second, first, [7, 8], group=0, adapter=4),
    ]
    assert run_alone(scheduler, runner, replace(request, id=1)) == []  # it stores nothing new
    evicted, stored = run_alone(scheduler, runner, Request(2, Prompt([1, 2, 3]), 1))
    assert evicted == BlockEvicted(second)
    assert stored.token_ids == [1, 2]


@pytest.mark.parametrize("reports", [False, True])
def test_the_events_alone_tell_what_every_group_has_cached_and_are_off_by_default(reports):
    groups = (KVGroup(4), KVGroup(2, SlidingWindow(3)), KVGroup(4, RecurrentState(2)))
    limits = SchedulerLimits(40, 2, 1, 5, kv_groups=(*groups, KVGroup(1, CrossAttentionKV())))
    if reports:
        limits = replace(limits, reports_block_events=True)
    scheduler, runner, rng = Scheduler(limits), RecordingRunner(limits), random.Random(0)
    cached, ever_stored, num_evicted = set(), {None}, 0
    for request_id in range(20):
        for event in run_alone(scheduler, runner, random_request(rng, request_id, limits)):
            if isinstance(event, BlockEvicted):
                cached.remove(event.block_hash)
                num_evicted += 1
                continue
            assert event.block_hash not in cached and event.parent_hash in ever_stored
            assert len(event.token_ids) == groups[event.group].block_tokens
            cached.add(event.block_hash)
            ever_stored.add(event.block_hash)
    assert scheduler.pool._block_by_hash and not scheduler.pool.events
    assert cached == (scheduler.pool._block_by_hash.keys() if reports else set())
    assert (num_evicted > 0) == reports
