"""The scheduler against a runner whose "KV" is a record of everything that each token could see."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from despina.engine.kv_cache.group import KVGroup
from despina.engine.kv_cache.kinds.recurrent import RecurrentState
from despina.engine.request import MediaItem, Prompt, Request
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.scheduler.output import ModelRunnerOutput, SchedulerOutput
from despina.engine.scheduler.scheduler import Scheduler
from tests.support.recording_runner import RecordingRunner, solo_answer
from tests.support.simulation import random_limits, random_request, simulate


@pytest.mark.parametrize(("overlaps", "num_seeds"), [(False, 600), (True, 300)])
def test_no_block_leaks_no_request_starves_and_no_stale_kv_is_read(overlaps, num_seeds):
    """Overlapped steps preempt more often, so they need fewer runs."""
    totals = Counter()
    for seed in range(num_seeds):
        totals.update(simulate(seed, overlaps, bounds_prefill=seed % 2))
    assert totals["num_preemptions"] > 500 and totals["num_cached_tokens"] > 5000


@pytest.mark.parametrize("overlaps", [False, True])
def test_no_rejected_proposal_is_read_or_shared_and_no_block_leaks(overlaps):
    totals = Counter()
    for seed in range(100):
        totals.update(simulate(seed, overlaps, bounds_prefill=False, has_windows=seed % 2, proposes=True))
    assert 700 < totals["num_accepted_tokens"] < totals["num_draft_tokens"] - 700
    assert totals["num_preemptions"] > 30 and totals["num_cached_tokens"] > 700
    assert (totals["num_unsettled"] > 300) == overlaps


def test_a_request_that_sits_a_step_out_comes_back_within_the_budget():
    """Its proposals may end it. Three are accepted, which its recurrent state then has to advance over."""
    groups = (KVGroup(4), KVGroup(4, RecurrentState(1)))
    scheduler = Scheduler(SchedulerLimits(99, 4, 6, token_budget=6, kv_groups=groups))
    scheduler.add(Request(0, Prompt([1, 2]), 6))
    scheduler.update(scheduler.schedule(), ModelRunnerOutput({0: 3}))
    checking = scheduler.schedule()
    scheduler.add_proposals(checking, {0: [4, 5, 6, 7]})
    for request_id in range(1, 6):
        scheduler.add(Request(request_id, Prompt([request_id]), 9))

    assert 0 not in [req_index for req_index, _, _ in scheduler.schedule().chunks]
    scheduler.update(checking, ModelRunnerOutput({0: 4}, further={0: [(5, None), (6, None), (9, None)]}))
    chunks = scheduler.schedule().chunks

    assert chunks[0] == (0, 3, 7)
    assert sum(end - start for _, start, end in chunks) <= 6


@pytest.mark.parametrize("overlaps", [False, True])
def test_children_and_rewound_steps_change_no_token_and_leak_no_block(overlaps):
    for seed in range(100):
        rng = random.Random(seed)
        limits = random_limits(rng, bounds_prefill=False, has_windows=seed % 2)
        requests = [replace(random_request(rng, n, limits), parent_id=n // 12 or ~n) for n in range(40)]
        runner, scheduler, arriving = RecordingRunner(limits), Scheduler(limits), list(requests)
        outputs, under_way = (
            {request.id: [] for request in requests},
            (SchedulerOutput(), ModelRunnerOutput()),
        )
        for _ in range(5000):
            for _ in range(min(len(arriving), rng.choice([0, 1, 12]))):
                scheduler.add(arriving.pop())
            result = runner.execute(scheduled := scheduler.schedule())
            unsampled = [
                index
                for index in result.token_ids
                if rng.random() < 0.2
                and len(runner.request_table[index].token_ids)
                > len(runner.request_table[index].prompt.token_ids) + 1
            ]
            for index in unsampled:
                del result.token_ids[index]
            previous, under_way = under_way, (scheduled, result)
            for token in scheduler.update(*(previous if overlaps else under_way)).tokens:
                outputs[token.request_id].append(token.token_id)
            scheduler.rewind(unsampled)
            if not (arriving or scheduler.has_work):
                break
        assert outputs == {request.id: solo_answer(request) for request in requests}
        assert scheduler.pool.num_free == limits.num_blocks


@pytest.mark.parametrize(("max_num_reqs", "num_blocks"), [(8, 1000), (256, 16)], ids=["rows", "blocks"])
def test_a_request_does_not_wait_for_another_ones_many_children(max_num_reqs, num_blocks):
    limits = SchedulerLimits(num_blocks, 16, max_num_reqs, 1000, prefix_caching=False)
    runner, scheduler = RecordingRunner(limits), Scheduler(limits)

    def step():
        scheduled = scheduler.schedule()
        return [token.request_id for token in scheduler.update(scheduled, runner.execute(scheduled)).tokens]

    for choice in range(128):
        scheduler.add(Request(choice, Prompt([0] * 17), 14, parent_id=0))
    assert len(step()) == 8
    scheduler.add(Request(500, Prompt([1] * 17), 1, parent_id=1))
    assert 500 in step()
    for choice in range(600, 728):
        scheduler.add(Request(choice, Prompt([1] * 17), 14, parent_id=2))
    last = [step() for _ in range(6)][-1]
    assert sum(request_id < 128 for request_id in last) == sum(request_id >= 600 for request_id in last) == 4


def finishing_steps(limits, arrivals):
    """Run the requests in `arrivals`, by step. Return when each ends, and how often each is admitted."""
    runner, scheduler, ends, admissions = RecordingRunner(limits), Scheduler(limits), {}, Counter()
    for step in range(10_000):
        for request in arrivals.pop(step, ()):
            scheduler.add(request)
        scheduled = scheduler.schedule()
        admissions.update(admission.request.id for admission in scheduled.admissions)
        ends |= {
            token.request_id: step for token in scheduler.update(scheduled, runner.execute(scheduled)).tokens
        }
        if not (arrivals or scheduler.has_work):
            return ends, admissions


def test_growing_children_preempt_each_other_and_not_a_lone_request():
    children = [Request(n, Prompt([0] * 3), 30, parent_id=0) for n in range(40)]
    arrivals = {0: children, 3: [Request(99, Prompt([1] * 30), 20)]}
    assert finishing_steps(SchedulerLimits(50, 4, 64, 1000), arrivals)[1][99] == 1


def test_a_few_choices_go_through_a_backlog_once():
    singles = [Request(n, Prompt([0]), 10) for n in range(10, 210)]
    children = [Request(n, Prompt([1]), 10, parent_id=0) for n in range(8)]
    ends, _ = finishing_steps(SchedulerLimits(99, 16, 8, 99), {0: [*singles[:20], *children, *singles[20:]]})
    assert max(ends[n] for n in range(8)) < 70


def run_to_the_end(scheduler, runner, overlaps):
    steps, under_way = [], (SchedulerOutput(), ModelRunnerOutput())
    while scheduler.has_work:
        steps.append(scheduled := scheduler.schedule())
        previous, under_way = under_way, (scheduled, runner.execute(scheduled))
        scheduler.update(*(previous if overlaps else under_way))
    return steps


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("token_budget", [50, 512, 8192])
def test_eight_simultaneous_requests_compute_their_common_prefix_once(overlaps, token_budget):
    limits = SchedulerLimits(num_blocks=200, block_size=16, max_num_reqs=8, token_budget=token_budget)
    scheduler = Scheduler(limits)
    for request_id in range(8):
        scheduler.add(Request(request_id, Prompt([*range(160), *[request_id] * 5]), 3))
    steps = run_to_the_end(scheduler, RecordingRunner(limits), overlaps)
    in_prefix = [
        min(end, 160) - start for scheduled in steps for _, start, end in scheduled.chunks if start < 160
    ]
    assert sum(in_prefix) == 160 and scheduler.counts.num_cached_tokens == 7 * 160


@pytest.mark.parametrize(("num_shared", "num_admitted"), [(16, 39), (496, 39), (512, 1)])
def test_only_a_long_shared_prefix_holds_up_the_queue(num_shared, num_admitted):
    """The last request holds nobody up, so it always waits."""
    scheduler = Scheduler(
        SchedulerLimits(num_blocks=9999, block_size=16, max_num_reqs=40, token_budget=10**5)
    )
    for request_id in range(40):  # in pairs
        scheduler.add(Request(request_id, Prompt([request_id // 2] * num_shared + [request_id] * 9), 3))
    assert len(scheduler.schedule().admissions) == num_admitted


def test_beside_a_decode_chunks_shrink_as_attention_gets_costlier():
    limits = SchedulerLimits(99, 4, 4, token_budget=99, prefill_budget=12, keys_per_token=12)
    scheduler, runner = Scheduler(limits), RecordingRunner(limits)
    scheduler.add(Request(0, Prompt([0]), 9))
    scheduler.update(scheduled := scheduler.schedule(), runner.execute(scheduled))
    scheduler.add(Request(1, Prompt([1] * 26), 1))
    chunks = [step.chunks[1][1:] for step in run_to_the_end(scheduler, runner, False)[:4]]
    assert chunks == [(0, 12), (12, 18), (18, 22), (22, 26)]


def test_requests_with_nothing_in_common_do_not_wait_for_each_other():
    scheduler = Scheduler(SchedulerLimits(num_blocks=99, block_size=16, max_num_reqs=8, token_budget=8192))
    for request_id in range(8):
        scheduler.add(Request(request_id, Prompt([request_id] * 99), 3))
    assert len(scheduler.schedule().admissions) == 8


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_request_computes_the_prefix_itself_if_the_one_it_waited_for_fails(overlaps):
    limits = SchedulerLimits(num_blocks=99, block_size=4, max_num_reqs=8, token_budget=99)
    scheduler = Scheduler(limits)
    for request_id in range(3):
        scheduler.add(Request(request_id, Prompt(list(range(9))), 1))
    steps = run_to_the_end(scheduler, RecordingRunner(limits, doomed={0}), overlaps)
    assert [chunk[1:] for scheduled in steps for chunk in scheduled.chunks] == [(0, 9), (0, 9), (8, 9)]


def test_beside_a_decode_an_image_is_encoded_and_read_in_bounded_steps():
    limits = SchedulerLimits(num_blocks=99, block_size=4, max_num_reqs=4, token_budget=99, prefill_budget=10)
    runner = RecordingRunner(limits)
    scheduler, runner.media_cost = Scheduler(limits, runner.encoder_cost), 25
    images = [Prompt([1] * 22, [MediaItem(key, {}, np.arange(1, 21))]) for key in (b"cat", b"dog")]
    scheduler.add(Request(0, images[0], 9))
    scheduler.update(scheduled := scheduler.schedule(), runner.execute(scheduled))
    assert (scheduled.chunks, scheduled.encode_ahead) == (
        [(0, 0, 22)],
        [],
    )  # nobody waits, so nothing is bounded
    scheduler.add(Request(1, images[1], 1))
    steps = [
        (scheduled.chunks, scheduled.encoder_budget)
        for scheduled in run_to_the_end(scheduler, runner, False)[:6]
    ]
    assert [chunks[0] for chunks, _ in steps] == [(0, at, at + 1) for at in range(22, 28)]
    assert [(chunks[1:], work) for chunks, work in steps] == [
        *[([], 10)] * 3,
        *[([(1, 0, 10)], 0), ([(1, 10, 20)], 0), ([(1, 20, 22)], 0)],
    ]


def test_running_requests_decode_before_a_long_prompt_takes_the_rest_of_the_budget():
    limits = SchedulerLimits(num_blocks=100, block_size=4, max_num_reqs=4, token_budget=10)
    scheduler, runner = Scheduler(limits), RecordingRunner(limits)
    for request_id, length in enumerate([2, 20, 1]):
        scheduler.add(Request(request_id, Prompt([request_id] * length), 9))
    steps = []
    for _ in range(3):
        scheduled = scheduler.schedule()
        scheduler.update(scheduled, runner.execute(scheduled))
        steps.append(scheduled.chunks)
    assert steps == [[(0, 0, 2), (1, 0, 8)], [(0, 2, 3), (1, 8, 17)], [(0, 3, 4), (1, 17, 20), (2, 0, 1)]]
