"""Priorities: who goes first, who gives way, and that nobody starves or gets other tokens."""

import itertools
import random
from collections import Counter, defaultdict
from dataclasses import replace

import pytest

from despina.engine.kv_cache.group import KVGroup
from despina.engine.kv_cache.kinds.attention import SlidingWindow
from despina.engine.request import Prompt, Request
from despina.engine.scheduler import fairness
from despina.engine.scheduler.fairness import MAX_YIELDS, PATIENCE
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.scheduler.output import ModelRunnerOutput, SchedulerOutput
from despina.engine.scheduler.scheduler import Scheduler
from tests.support.recording_runner import RecordingRunner, solo_answer
from tests.support.simulation import random_limits, random_proposals, random_request

ROOMY = SchedulerLimits(num_blocks=999, block_size=4, max_num_reqs=2, token_budget=99)
both_ways = pytest.mark.parametrize("overlaps", [False, True])


class Run:
    """Steps a scheduler, and checks each finished request's tokens against those that it gets alone."""

    def __init__(self, limits, overlaps=False, proposer=None):
        self.runner = RecordingRunner(limits)
        self.scheduler = Scheduler(limits, self.runner.encoder_cost)
        self.requests = {}
        self.outputs = defaultdict(list)
        self.admitted = []
        self.finished = []
        self._overlaps = overlaps
        self._proposer = proposer
        self._in_flight = (SchedulerOutput(), ModelRunnerOutput())

    @property
    def running(self):
        return {sequence.request_id for sequence in self.scheduler.running.values()}

    def submit(self, request):
        self.requests[request.id] = request
        self.scheduler.add(request)

    def add(self, request_id, priority, prompt_length=3, max_tokens=30, **fields):
        prompt = Prompt([request_id] * prompt_length)
        self.submit(Request(request_id, prompt, max_tokens, priority=priority, **fields))

    def step(self, count=1):
        for _ in range(count):
            scheduled = self.scheduler.schedule()
            if self._proposer:
                proposals = random_proposals(self._proposer, self.scheduler, scheduled, self.runner)
                self.scheduler.add_proposals(scheduled, proposals)
            self.admitted += [admission.request.id for admission in scheduled.admissions]
            done = launched = (scheduled, self.runner.execute(scheduled))
            if self._overlaps:
                done = self._in_flight
                self._in_flight = launched
            for token in self.scheduler.update(*done).tokens:
                self.outputs[token.request_id].append(token.token_id)
                if token.finish_reason:
                    assert self.outputs[token.request_id] == solo_answer(self.requests[token.request_id])
                    self.finished.append(token.request_id)

    def finish(self):
        for _ in range(20_000):
            if not self.scheduler.has_work:
                break
            self.step()
        assert sorted(self.finished) == sorted(self.requests)
        assert self.scheduler.pool.num_free == self.scheduler.limits.num_blocks


def test_the_lowest_number_goes_first_and_equals_go_as_they_came():
    run = Run(replace(ROOMY, max_num_reqs=1))
    for request_id, priority in enumerate([5, 0, -(2**63), 0, 2**63 - 1, -1]):
        run.add(request_id, priority, max_tokens=2)
    run.finish()
    assert run.admitted == [2, 5, 1, 3, 0, 4]


@both_ways
def test_an_urgent_request_takes_the_slot_of_the_least_urgent_and_never_of_an_equal(overlaps):
    run = Run(ROOMY, overlaps)
    run.add(0, priority=9)
    run.step()
    run.add(1, priority=5)
    run.step(10)
    run.add(2, priority=5)
    run.step()
    assert run.running == {1, 2}
    run.add(3, priority=5)
    run.step(3)
    assert run.running == {1, 2}
    run.finish()
    assert run.admitted == [0, 1, 2, 3, 0]
    assert run.scheduler.counts.num_cached_tokens >= 8  # the displaced request found its blocks again


@pytest.mark.parametrize(("prompt_length", "running"), [(20, {0, 1, 9}), (36, {0, 9}), (52, {0, 1, 2, 3})])
def test_an_urgent_request_takes_only_the_blocks_that_it_needs_and_none_in_vain(prompt_length, running):
    run = Run(replace(ROOMY, num_blocks=16, max_num_reqs=8))
    for request_id in range(4):
        run.add(request_id, priority=request_id, prompt_length=13, max_tokens=4)
    run.step()
    run.add(9, priority=0, prompt_length=prompt_length, max_tokens=2)
    run.step()
    assert run.running == running
    run.finish()


def test_when_the_pool_runs_out_the_least_urgent_gives_way_though_it_is_the_oldest():
    run = Run(replace(ROOMY, num_blocks=10))
    run.add(0, priority=1)
    run.step()
    run.add(1, priority=0)
    run.finish()
    assert run.admitted == [0, 1, 0]


def test_an_urgent_prompt_does_not_wait_for_the_rest_of_a_long_one():
    run = Run(replace(ROOMY, token_budget=8))
    run.add(0, priority=1, prompt_length=200)
    run.step(5)
    run.add(1, priority=0, max_tokens=1)
    run.step()
    assert run.finished == [1]
    run.finish()
    assert run.scheduler.counts.num_cached_tokens == 40


def test_an_urgent_prompt_that_gets_its_blocks_chunk_by_chunk_takes_them_too():
    run = Run(replace(ROOMY, num_blocks=24, token_budget=16, kv_groups=(KVGroup(4, SlidingWindow(64)),)))
    run.add(0, priority=1, prompt_length=40, max_tokens=20)
    run.step(4)
    run.add(1, priority=0, prompt_length=70, max_tokens=1)
    run.finish()
    assert run.finished == [1, 0]


def test_an_urgent_request_frees_an_adapters_slot_only_if_all_its_users_are_less_urgent():
    run = Run(replace(ROOMY, max_num_reqs=8, num_adapter_slots=2))
    for request_id, (priority, adapter) in enumerate([(0, 1), (9, 1), (5, 2), (5, 2), (9, 0)]):
        run.add(request_id, priority, adapter=adapter)
    run.step()
    run.add(9, priority=1, adapter=3)
    run.step()
    assert run.running == {0, 1, 4, 9}
    run.finish()


@pytest.mark.parametrize(("priority", "gets_a_turn"), [(0, True), (1, False)])
def test_a_parents_many_children_give_way_only_to_requests_that_are_as_urgent(priority, gets_a_turn):
    run = Run(replace(ROOMY, max_num_reqs=4))
    for request_id in range(4):
        run.add(request_id, priority=0, parent_id=0)
    run.step()
    run.add(9, priority)
    run.step(3)
    assert (9 in run.running) == gets_a_turn
    run.finish()


@both_ways
def test_a_request_gives_way_only_a_few_times(overlaps):
    run = Run(replace(ROOMY, max_num_reqs=1), overlaps)
    run.add(0, priority=1, max_tokens=100)
    for request_id in range(1, 12):
        run.step(6)
        run.add(request_id, priority=0, max_tokens=1)
    run.finish()
    assert run.admitted.count(0) == 1 + MAX_YIELDS


@pytest.mark.parametrize("num_slots", [1, 16])
def test_a_flood_starves_no_backlog_and_the_backlog_does_not_take_over(num_slots):
    run = Run(replace(ROOMY, max_num_reqs=num_slots))
    backlog = range(4)
    for request_id in backlog:
        run.add(request_id, priority=2**63 - 1, max_tokens=10)
    flood_ids = itertools.count(100)
    for _ in range(len(backlog) * (PATIENCE + 20)):
        while run.scheduler.num_waiting < len(backlog) + 2 * num_slots:
            run.add(next(flood_ids), priority=-(2**63), max_tokens=4)
        run.step()
        assert len(run.running.intersection(backlog)) <= 1
    assert [request_id for request_id in run.finished if request_id in backlog] == list(backlog)
    assert len(run.finished) > 50 * num_slots


def flooded_run(seed, overlaps):
    """Send mixed requests into a flood of urgent ones, which goes on until they have all finished."""
    rng = random.Random(seed)
    proposes = seed % 3 == 0
    limits = random_limits(rng, bounds_prefill=seed % 3 == 1, has_windows=seed % 2)
    run = Run(replace(limits, num_adapter_slots=2), overlaps, rng if proposes else None)
    run.runner.media_cost = 7
    arriving = [
        replace(
            random_request(rng, request_id, limits),
            priority=request_id // 3 * 7 % 4,
            parent_id=request_id // 3,
            adapter=rng.randrange(4),
        )
        for request_id in range(12)
    ]
    mixed_ids = {request.id for request in arriving}
    flood_ids = itertools.count(100)
    flood_rate = rng.choice([0.05, 0.3, 1])
    for _ in range(5000):
        if arriving and rng.random() < 0.5:
            run.submit(arriving.pop())
        num_flooding = sum(request_id not in mixed_ids for request_id in run.requests.keys() - run.finished)
        if rng.random() < flood_rate and num_flooding < limits.max_num_reqs + 2:
            urgent = random_request(rng, next(flood_ids), limits)
            run.submit(replace(urgent, priority=-1, adapter=rng.randrange(4)))
        run.step()
        adapters = {sequence.request.adapter for sequence in run.scheduler.running.values()}
        assert len(adapters - {0}) <= 2
        if mixed_ids.issubset(run.finished):
            break
    assert mixed_ids.issubset(run.finished)
    run.finish()
    return run


@both_ways
def test_under_any_flood_every_request_ends_with_its_own_tokens_and_no_block_leaks(overlaps, monkeypatch):
    monkeypatch.setattr(fairness, "PATIENCE", 6)
    totals = Counter()
    for seed in range(130):
        totals.update(vars(flooded_run(seed, overlaps).scheduler.counts))
    assert totals["num_preemptions"] > 200 and totals["num_accepted_tokens"] > 200


def test_requests_whose_blocks_are_mostly_shared_are_not_displaced_in_vain():
    run = Run(replace(ROOMY, num_blocks=20, max_num_reqs=8))
    system_text = [7] * 40
    for request_id, priority in enumerate([0, 1, 1, 1]):
        run.submit(Request(request_id, Prompt([*system_text, request_id]), 4, priority=priority))
    run.step(2)
    assert run.running == {0, 1, 2, 3}
    run.add(9, priority=0, prompt_length=40, max_tokens=1)
    run.step()
    assert run.running == {0, 1, 2, 3}
    run.finish()


def test_a_displaced_prompt_does_not_report_its_own_work_as_cached():
    scheduler = Scheduler(replace(ROOMY, token_budget=8))
    runner = RecordingRunner(scheduler.limits)
    scheduler.add(Request(0, Prompt([0] * 100), 1, priority=1))
    num_cached = {}
    for step in range(30):
        if step == 5:
            scheduler.add(Request(1, Prompt([1]), 1))
        scheduled = scheduler.schedule()
        for prompt in scheduler.update(scheduled, runner.execute(scheduled)).prompts:
            num_cached[prompt.request_id] = prompt.num_cached_tokens
    assert scheduler.counts.num_preemptions == 1
    assert num_cached == {0: 0, 1: 0}
