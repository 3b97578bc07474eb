"""Loads of a prefix from host memory and from a peer, against the recording runner."""

from collections import Counter
from dataclasses import replace

import pytest

from despina.engine.kv_cache.group import KVGroup
from despina.engine.kv_cache.kinds.attention import SlidingWindow
from despina.engine.kv_cache.kinds.cross_attention import CrossAttentionKV
from despina.engine.kv_cache.kinds.recurrent import RecurrentState
from despina.engine.request import Prompt, Request
from despina.engine.scheduler import fairness
from despina.engine.scheduler.limits import SchedulerLimits
from tests.support.load_simulation import LoadingRun, simulate_loads

both_ways = pytest.mark.parametrize("overlaps", [False, True])
# A prompt below fills 10 blocks, and its last token takes one more.
FOR_TWO = SchedulerLimits(num_blocks=22, block_size=2, max_num_reqs=8, token_budget=64)


def request_of(conversation, request_id=0, max_tokens=1):
    return Request(request_id, Prompt([conversation] * 21), max_tokens)


def ask(run, conversation):
    """Return how many tokens were reused."""
    counts = run.scheduler.counts
    before = counts.num_cached_tokens
    run.add(request_of(conversation))
    run.finish()
    return counts.num_cached_tokens - before


def with_first_on_the_host(limits=FOR_TWO, **options):
    run = LoadingRun(limits, num_slots=100, **options)
    for conversation in range(4):
        ask(run, conversation)
    return run


@both_ways
def test_with_late_and_failed_copies_every_request_ends_with_its_own_tokens(overlaps, monkeypatch):
    monkeypatch.setattr(fairness, "PATIENCE", 6)
    totals = Counter()
    for seed in range(250):
        totals.update(simulate_loads(seed, overlaps))
    for name in ("external_hits", "failed_loads", "aborted_loads", "steps_beside_loads", "preemptions"):
        assert totals[f"num_{name}"] > 20, totals
    assert totals["num_accepted_tokens"] > 20


@both_ways
def test_others_start_decode_and_end_while_one_loads(overlaps):
    run = with_first_on_the_host(overlaps=overlaps)
    run.speed = 0
    run.add(request_of(0, request_id=1))
    run.add(Request(2, Prompt([9, 9]), max_tokens=8))
    for _ in range(8 + overlaps):
        run.step()
    assert list(run.unfinished) == [1] and run.scheduler.num_waiting == 1
    run.speed = 1
    run.finish()
    assert run.scheduler.counts.num_external_hits == 20


def test_a_request_keeps_its_place_in_line_while_it_loads():
    run = with_first_on_the_host(replace(FOR_TWO, max_num_reqs=1), speed=0.3)
    run.add(request_of(0, request_id=1))
    run.add(request_of(9, request_id=2))
    while len(run.unfinished) == 2:
        run.step()
    assert list(run.unfinished) == [2]


def test_a_slot_is_not_handed_out_again_while_it_is_being_written():
    run = LoadingRun(replace(FOR_TWO, num_blocks=11), num_slots=10, speed=0)
    for conversation in range(3):
        run.add(request_of(conversation))
        run.step()
    assert not run.unfinished and run.scheduler.counts.num_offloaded_bytes == 10
    run.speed = 1
    run.finish()
    assert ask(run, 0) == 20


def test_requests_with_one_prefix_share_one_load():
    run = with_first_on_the_host()
    for request_id in range(3):
        run.add(request_of(0, request_id))
    run.finish()
    counts = run.scheduler.counts
    assert (counts.num_reloaded_bytes, counts.num_external_hits) == (10, 60)


def test_the_load_of_an_aborted_request_serves_the_next():
    run = with_first_on_the_host()
    run.add(request_of(0))
    run.step()
    run.abort(0)
    run.finish()
    assert ask(run, 0) == 20
    assert run.scheduler.counts.num_reloaded_bytes == 10


def test_a_block_goes_to_the_host_when_it_is_reused_and_only_once():
    run = LoadingRun(FOR_TWO, num_slots=100)
    ask(run, 0)
    ask(run, 1)
    assert run.scheduler.counts.num_offloaded_bytes == 0
    for conversation in [2, 3, *range(4), *range(4)]:
        ask(run, conversation)
    assert run.scheduler.counts.num_offloaded_bytes == 40


@pytest.mark.parametrize("num_slots", [3, 7])
def test_a_small_host_keeps_the_head_of_a_prefix(num_slots):
    run = LoadingRun(replace(FOR_TWO, num_blocks=11), num_slots)
    ask(run, 0)
    ask(run, 1)
    assert ask(run, 0) == 2 * num_slots


def test_the_host_evicts_a_tail_before_its_head():
    run = LoadingRun(replace(FOR_TWO, num_blocks=11), num_slots=14)
    for conversation in range(3):
        ask(run, conversation)
    assert ask(run, 0) == 8


def test_a_full_host_first_drops_what_the_pool_has_again():
    run = LoadingRun(replace(FOR_TWO, num_blocks=11), num_slots=30)
    for conversation in range(3):
        ask(run, conversation)
    assert [ask(run, conversation) for conversation in (1, 2, 0)] == [20] * 3
    run.tier.slots.acquire(10, [])
    assert sum(run.tier.slots.find(key) is not None for key in run.scheduler.pool._block_by_hash) == 0


def test_a_prefix_that_is_evicted_in_the_same_step_is_loaded():
    run = LoadingRun(FOR_TWO, num_slots=100, speed=0.3)
    ask(run, 0)
    ask(run, 1)
    run.add(request_of(2, request_id=1))
    run.add(request_of(0, request_id=2))
    run.finish()
    assert run.scheduler.counts.num_cached_tokens == 20
    assert run.scheduler.counts.num_external_hits > 0


@both_ways
@pytest.mark.parametrize("other", [KVGroup(2, SlidingWindow(5)), KVGroup(2, RecurrentState(3), 2)])
def test_windows_and_saved_states_come_back(other, overlaps):
    groups = (KVGroup(2), other, KVGroup(1, CrossAttentionKV()))
    run = LoadingRun(replace(FOR_TWO, num_blocks=60, kv_groups=groups), 500, overlaps, speed=0.5)
    assert [ask(run, conversation) for conversation in range(8)] == [0] * 8
    assert [ask(run, conversation) for conversation in range(8)] == [20] * 8
    assert run.scheduler.counts.num_external_hits >= 6 * 20
