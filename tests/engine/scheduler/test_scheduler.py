"""The scheduler against a runner whose "KV" is a record of everything that each token could see."""

import math
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from despina.engine.kv_cache.block_hashes import BlockHashes
from despina.engine.kv_cache.block_pool import BlockPool
from despina.engine.kv_cache.group import KVGroup
from despina.engine.kv_cache.kinds.attention import (
    CausalAttention,
    ChunkedAttention,
    FullAttention,
    SlidingWindow,
)
from despina.engine.kv_cache.kinds.cross_attention import CrossAttentionKV
from despina.engine.kv_cache.kinds.recurrent import RecurrentState
from despina.engine.request import CrossAttention, MediaItem, Prompt, Request, Span
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.scheduler.output import ModelRunnerOutput, SchedulerOutput
from despina.engine.scheduler.scheduler import Scheduler


def visible_content(prompt, token_ids, position):
    """Of integers alone: the hashes of bytes and of None differ between runs."""
    end = next((end for start, end in prompt.bidirectional_spans if start <= position < end), position + 1)
    media = tuple((*item.key, int(item.positions[0])) for item in prompt.media if item.positions[0] < end)
    spans = tuple(span for span in prompt.bidirectional_spans if span.start < end)
    cross = tuple(prompt.cross.media[0].key if prompt.cross else ())
    return hash((position, tuple(token_ids[:end]), media, spans, cross))


def next_token(prompt, token_ids):
    return visible_content(prompt, token_ids, len(token_ids) - 1) % 3


def solo_answer(request):
    token_ids = list(request.prompt.token_ids)
    for _ in range(request.max_tokens):
        token_ids.append(next_token(request.prompt, token_ids))
        if token_ids[-1] in request.stop_token_ids:
            break
    return token_ids[len(request.prompt.token_ids) :]


class RecordingRunner:
    def __init__(self, limits, doomed=()):
        self.limits, self.doomed = limits, doomed
        self.request_table, self.slots = {}, {}
        self.text_groups = [
            (index, group)
            for index, group in enumerate(limits.groups)
            if isinstance(group.kind, CausalAttention)
        ]
        self.media_cost = 0  # of each item, in tokens
        self.num_accepted = {}  # in the last step, by request index
        self.checked = set()  # the requests whose last chunk had proposals
        self.encoding = (None, 0)  # it keeps only its latest item: the key, and the work that is left

    def encoder_cost(self, item):
        return self.encoding[1] if item.key == self.encoding[0] else self.media_cost

    def execute(self, scheduled):
        for item in scheduled.encode_ahead[:1]:
            assert scheduled.chunks and 1 <= scheduled.encoder_budget <= self.limits.prefill_budget
            self.encoding = (item.key, max(0, self.encoder_cost(item) - scheduled.encoder_budget))
        for req_index in scheduled.rewound:
            self.request_table[req_index][1].pop()
        for req_index in scheduled.freed_indices:
            del self.request_table[req_index]
            self.checked.discard(req_index)
        for req_index, request, output_ids, tables in scheduled.admissions:
            assert req_index not in self.request_table and 0 <= req_index < self.limits.max_num_reqs
            self.request_table[req_index] = (request, request.prompt.token_ids + output_ids, tables)
            self.slots.update(dict.fromkeys(self.cross_slots(req_index), request.id))
        for req_index, group, block_id in scheduled.new_blocks:
            self.request_table[req_index][2][group].append(block_id)
        is_recurrent = not self.limits.can_roll_back
        self.check_budget(scheduled, is_recurrent)
        shifts = {req_index: self.num_accepted[req_index] for req_index in scheduled.unsettled}
        start_shifts = {} if is_recurrent else shifts  # a state has yet to advance over the accepted tokens
        chunks = [
            (req_index, start + start_shifts.get(req_index, 0), end + shifts.get(req_index, 0))
            for req_index, start, end in scheduled.chunks
        ]
        scheduled = replace(scheduled, chunks=chunks)
        for req_index, token_ids in scheduled.proposals.items():
            self.request_table[req_index][1].extend(token_ids)
        rewound = set(scheduled.rewound).difference(scheduled.freed_indices)
        assert rewound <= {req_index for req_index, start, end in scheduled.chunks if end == start + 1}
        if is_recurrent:
            for req_index, start, end in scheduled.chunks:
                if req_index not in rewound:
                    self.advance_state(req_index, start, end - len(scheduled.proposals.get(req_index, ())))
        for req_index, start, end in scheduled.chunks:
            request, token_ids, _ = self.request_table[req_index]
            assert start < end and not any(
                span.start < end < span.end for span in request.prompt.bidirectional_spans
            )
            for position in range(start, end):
                content = visible_content(request.prompt, token_ids, position)
                for index, _ in self.text_groups:
                    written = "garbage" if request.id in self.doomed else (index, content)
                    self.slots[self.slot(req_index, index, position)] = written
        result = ModelRunnerOutput()
        for req_index, start, end in scheduled.chunks:
            request, token_ids, _ = self.request_table[req_index]
            if request.id in self.doomed:
                result.failures[req_index] = "doomed"
                continue
            spans = [
                span.start for span in request.prompt.bidirectional_spans if span.start <= start < span.end
            ]
            for index, group in self.text_groups:
                first = int(group.kind.key_starts(np.array(start)))
                for position in range(min([first, *spans]), end):
                    expected = index, visible_content(request.prompt, token_ids, position)
                    assert self.slots[self.slot(req_index, index, position)] == expected
            assert all(self.slots[slot] == request.id for slot in self.cross_slots(req_index))
            if end == len(token_ids):
                self.sample(req_index, scheduled.proposals.get(req_index, []), result)
        self.checked -= {req_index for req_index, _, _ in scheduled.chunks}
        self.checked |= scheduled.proposals.keys()
        self.num_accepted = {index: len(result.further.get(index, ())) for index in scheduled.proposals}
        return result

    def sample(self, req_index, proposals, result):
        request, token_ids, _ = self.request_table[req_index]
        del token_ids[len(token_ids) - len(proposals) :]
        token_ids.append(next_token(request.prompt, token_ids))
        result.token_ids[req_index] = token_ids[-1]
        for proposed in proposals:
            if proposed != token_ids[-1]:
                break
            token_ids.append(next_token(request.prompt, token_ids))
            result.further.setdefault(req_index, []).append((token_ids[-1], None))

    def advance_state(self, req_index, start, end):
        """A state is a record of its last token, in each of its blocks. It overwrites any KV there."""
        request, token_ids, tables = self.request_table[req_index]
        group, table, is_doomed = self.limits.groups[-2], tables[-2], request.id in self.doomed

        def parts(position):
            first, content = (
                group.num_full_blocks(position),
                visible_content(request.prompt, token_ids, position),
            )
            return {(table[first + part], 0): (-1, part, content) for part in range(group.kind.num_blocks)}

        assert not start or is_doomed or parts(start - 1).items() <= self.slots.items()
        for position in range(start, end):
            self.slots.update(dict.fromkeys(parts(position), "garbage") if is_doomed else parts(position))

    def slot(self, req_index, group, position):
        """Groups divide a block in different ways, so a block of one overwrites another's."""
        index, offset = divmod(position, self.limits.groups[group].block_tokens)
        block = self.request_table[req_index][2][group][index]
        assert 0 <= block < self.limits.num_blocks
        return block, offset

    def cross_slots(self, req_index):
        num_keys = self.request_table[req_index][0].prompt.num_cross_keys
        crosses = [index for index, group in enumerate(self.limits.groups) if not group.kind.follows_text]
        return [self.slot(req_index, index, key) for index in crosses for key in range(num_keys)]

    def check_budget(self, scheduled, is_recurrent):
        """Only one span that cannot be split may go over."""
        if scheduled.num_rows(is_recurrent) - scheduled.num_held_rows > self.limits.token_budget:
            ((req_index, start, end),) = [
                (req_index, start, end)
                for req_index, start, end in scheduled.chunks
                if end - start > 1 and req_index not in self.checked  # whose accepted tokens are repeated
            ]
            spans = self.request_table[req_index][0].prompt.bidirectional_spans
            assert not self.limits.chunked_prefill or any(
                span.start <= start and span.end == end for span in spans
            )


def random_request(rng, request_id, limits):
    """From few ingredients, so that many requests nearly share a prefix."""
    num_cross_keys = min(
        rng.choice([0, 0, 0, 2]), limits.num_blocks - sum(group.kind.width for group in limits.groups) + 1
    )
    cross = CrossAttention([MediaItem(rng.choice([b"cat", b"dog"]), {}, np.arange(num_cross_keys))], [])
    capacity = limits.max_tokens(Prompt([], [], [Span(0, 24)], cross)) - 1
    length = rng.randint(1, min(capacity, 24))
    token_ids = [int(rng.random() < 0.05) for _ in range(length)]
    start = rng.randrange(min(length, 6))
    end = min(length, start + rng.choice([3, 9]))
    media = [MediaItem(rng.choice([b"cat", b"dog"]), {}, np.arange(start, end))] if rng.random() < 0.4 else []
    spans = rng.choice([[], [], [Span(start, end)], [Span(0, length)]])
    max_tokens = rng.randint(1, min(capacity + 1 - length, 20))
    return Request(
        request_id,
        Prompt(token_ids, media, spans, cross if num_cross_keys else None),
        max_tokens,
        stop_token_ids=frozenset(rng.choice([[], [2]])),
    )


def random_groups(rng, block_size):
    full = FullAttention()
    kinds = rng.choice(
        [
            [SlidingWindow(1)],
            [SlidingWindow(5), full],
            [full, SlidingWindow(3), ChunkedAttention(6)],
            [ChunkedAttention(4)],
        ]
    )
    kinds += [RecurrentState(rng.choice([1, 3]))] * rng.choice([0, 1])
    return [KVGroup(block_size * rng.choice([1, 1, 2, 3]), kind) for kind in kinds]


def random_limits(rng, bounds_prefill, has_windows=False):
    num_blocks, block_size = rng.choice([1, 3, 8, 20, 100]), rng.choice([1, 2, 4, 7])
    groups = random_groups(rng, block_size) if has_windows else [KVGroup(block_size)]
    return SchedulerLimits(
        num_blocks=max(num_blocks, sum(group.kind.width for group in groups)),
        block_size=block_size,
        kv_groups=(*groups, KVGroup(1, CrossAttentionKV())),
        max_num_reqs=rng.choice([1, 3, 16]),
        token_budget=rng.choice([1, 2, 5, 16, 200]),
        prefix_caching=rng.random() < 0.8,
        chunked_prefill=rng.random() < 0.8,
        prefill_budget=rng.choice([1, 3, 12]) if bounds_prefill else math.inf,
    )


def random_proposals(rng, scheduler, scheduled, runner):
    """Propose the right tokens, or nearly, for the decodes of a step that has nothing else."""
    is_recurrent = not scheduler.limits.can_roll_back
    room = scheduler.limits.token_budget - scheduled.num_rows(is_recurrent)
    if scheduled.admissions or any(end - start > 1 for _, start, end in scheduled.chunks):
        return {}
    proposals = {}
    for req_index, _, end in scheduled.chunks:
        sequence = scheduler.running[req_index]
        if end < len(sequence.token_ids) or sequence.request_id in runner.doomed:
            continue
        token_ids = list(runner.request_table[req_index][1])
        count = min(room, rng.randint(0, 4), sequence.max_length - end - sequence.num_unsettled - 1)
        for _ in range(count):
            token_ids.append(next_token(sequence.request.prompt, token_ids) + (rng.random() < 0.3))
        proposals[req_index] = token_ids[len(token_ids) - count :]
        room -= count
    return proposals


def simulate(seed, overlaps, bounds_prefill, has_windows=False, proposes=False):
    rng = random.Random(seed)
    limits = random_limits(rng, bounds_prefill, has_windows)
    requests = [random_request(rng, index, limits) for index in range(40)]
    doomed = {request.id for request in requests if rng.random() < 0.05}
    runner = RecordingRunner(limits, doomed)
    scheduler, runner.media_cost = Scheduler(limits, runner.encoder_cost), 7
    arriving, unfinished, answers = list(requests), [], {request.id: [] for request in requests}
    under_way = (SchedulerOutput(), ModelRunnerOutput())
    num_stalls = num_unsettled = 0
    while arriving or scheduler.has_work:
        for _ in range(min(len(arriving), rng.choice([0, 0, 1, 5]))):
            scheduler.add(request := arriving.pop(0))
            unfinished.append(request.id)
        if unfinished and rng.random() < 0.03:
            scheduler.remove(unfinished.pop(rng.randrange(len(unfinished))))
        scheduled = scheduler.schedule()
        if proposes:
            scheduler.add_proposals(scheduled, random_proposals(rng, scheduler, scheduled, runner))
        num_unsettled += len(scheduled.unsettled.keys() & scheduled.proposals.keys())
        previous, under_way = under_way, (scheduled, runner.execute(scheduled))
        output = scheduler.update(*(previous if overlaps else under_way))
        # No starving: the oldest request advances in every step, whatever else arrives.
        advancing = {runner.request_table[req_index][0].id for req_index, _, _ in scheduled.chunks}
        advancing |= output.failures.keys() | {token[0] for token in output.tokens}
        # With windows, it may wait one step for the blocks that the step in flight will release.
        num_stalls = 0 if not unfinished or unfinished[0] in advancing else num_stalls + 1
        assert num_stalls <= (has_windows and overlaps)
        for request_id, token_id, _, finish_reason, _ in output.tokens:
            answers[request_id].append(token_id)
            if finish_reason:
                assert answers[request_id] == solo_answer(requests[request_id])
                unfinished.remove(request_id)
        for request_id in output.failures:
            assert request_id in doomed
            unfinished.remove(request_id)
    assert not unfinished and not runner.request_table
    assert sorted(scheduler.pool.acquire(limits.num_blocks, [])) == list(range(limits.num_blocks))
    return vars(scheduler.counts) | {"num_unsettled": num_unsettled}


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("bounds_prefill", [False, True])
def test_no_block_leaks_no_request_starves_and_no_stale_kv_is_read(overlaps, bounds_prefill):
    totals = Counter()
    for seed in range(600):
        totals.update(simulate(seed, overlaps, bounds_prefill))
    assert totals["num_preemptions"] > 500 and totals["num_cached_tokens"] > 5000


@pytest.mark.parametrize("overlaps", [False, True])
def test_no_block_leaks_and_none_is_stale_or_wrongly_shared_with_windows_or_states(overlaps):
    totals = Counter()
    for seed in range(500):
        totals.update(simulate(seed, overlaps, bounds_prefill=seed % 2, has_windows=True))
    assert totals["num_preemptions"] > 150 and totals["num_cached_tokens"] > 2000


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


def test_a_window_frees_its_blocks_and_a_next_turn_still_finds_its_prefix():
    limits = SchedulerLimits(120, 4, 4, 16, kv_groups=(KVGroup(4, SlidingWindow(8)), KVGroup(20)))
    runner, scheduler, prompt = RecordingRunner(limits), Scheduler(limits), list(range(3, 1003))
    for request in (Request(0, Prompt(prompt), 5), Request(1, Prompt([*prompt, 7, 7]), 5)):
        scheduler.add(request)
        while scheduler.has_work:
            scheduler.update(scheduled := scheduler.schedule(), runner.execute(scheduled))
            assert limits.num_blocks - scheduler.pool.num_free <= 51 + 4
    assert scheduler.counts.num_cached_tokens == 1000


@pytest.mark.parametrize("overlaps", [False, True])
def test_children_and_rewound_steps_change_no_token_and_leak_no_block(overlaps):
    for seed in range(150):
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
                and len(runner.request_table[index][1])
                > len(runner.request_table[index][0].prompt.token_ids) + 1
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
        admissions.update(one.request.id for one in scheduled.admissions)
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


def test_the_first_block_of_a_bidirectional_span_depends_on_where_its_media_stand():
    def first_key(position):
        prompt = Prompt([0] * 9, [MediaItem(b"dog", {}, np.array([position]))], [Span(0, 9)])
        return BlockHashes(Request(0, prompt, 1), block_size=2).of_full_blocks(prompt.token_ids, 2)

    assert first_key(4) == first_key(4) != first_key(5)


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


def test_the_search_for_a_prefix_is_linear_when_its_states_are_evicted(monkeypatch):
    limits = SchedulerLimits(999, 1, 2, 999, kv_groups=(KVGroup(1), KVGroup(1, RecurrentState(1))))
    scheduler, lookups = Scheduler(limits), []
    monkeypatch.setattr(
        scheduler.kv, "_find", lambda group, *_: lookups.append(group) or (None if group else 0)
    )
    scheduler.add(Request(0, Prompt([0] * 300), 1))
    assert scheduler.schedule().chunks == [(0, 0, 300)] and len(lookups) <= 600
