"""Runs the scheduler on random limits and requests, against the recording runner."""

import math
import random

import numpy as np

from despina.engine.kv_cache.group import KVGroup
from despina.engine.kv_cache.kinds.attention import ChunkedAttention, FullAttention, SlidingWindow
from despina.engine.kv_cache.kinds.cross_attention import CrossAttentionKV
from despina.engine.kv_cache.kinds.recurrent import RecurrentState
from despina.engine.request import CrossAttention, MediaItem, Prompt, Request, Span
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.scheduler.output import ModelRunnerOutput, SchedulerOutput
from despina.engine.scheduler.scheduler import Scheduler
from tests.support.recording_runner import RecordingRunner, next_token, solo_answer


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
        Prompt(token_ids, media, spans, cross if num_cross_keys else None, num_shared_tokens=length // 3),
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
    groups = [KVGroup(block_size * rng.choice([1, 1, 2, 3]), kind) for kind in kinds]
    if rng.random() < 0.5:
        states = RecurrentState(rng.choice([1, 3]))
        groups.append(KVGroup(block_size * rng.choice([1, 1, 2, 3]), states, rng.choice([1, 2, 5])))
    return groups


def random_limits(rng, bounds_prefill, has_windows=False, kind=None):
    """With `has_windows`, the groups are of random kinds, or of full attention and `kind` if it is given."""
    num_blocks, block_size = rng.choice([1, 3, 8, 20, 100]), rng.choice([1, 2, 4, 7])
    groups = random_groups(rng, block_size) if has_windows else [KVGroup(block_size)]
    if kind:
        groups = [KVGroup(block_size, kind), KVGroup(2 * block_size)]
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
    num_rows = scheduled.num_rows(can_roll_back=scheduler.limits.can_roll_back)
    room = scheduler.limits.token_budget - num_rows
    if scheduled.admissions or any(end - start > 1 for _, start, end in scheduled.chunks):
        return {}
    proposals = {}
    for req_index, _, end in scheduled.chunks:
        sequence = scheduler.running[req_index]
        if end < len(sequence.token_ids) or sequence.request_id in runner.doomed:
            continue
        token_ids = list(runner.request_table[req_index].token_ids)
        count = min(room, rng.randint(0, 4), sequence.max_length - end - sequence.num_unsettled - 1)
        for _ in range(count):
            token_ids.append(next_token(sequence.request.prompt, token_ids) + (rng.random() < 0.3))
        proposals[req_index] = token_ids[len(token_ids) - count :]
        room -= count
    return proposals


def simulate(seed, overlaps, bounds_prefill, has_windows=False, proposes=False, kind=None):
    rng = random.Random(seed)
    limits = random_limits(rng, bounds_prefill, has_windows, kind)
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
        advancing = {runner.request_table[req_index].request.id for req_index, _, _ in scheduled.chunks}
        advancing |= output.failures.keys() | {row[0] for row in output.rows}
        # With windows, it may wait one step for the blocks that the step in flight will release.
        num_stalls = 0 if not unfinished or unfinished[0] in advancing else num_stalls + 1
        assert num_stalls <= (has_windows and overlaps)
        for request_id, token_id, _, finish_reason, _ in output.rows:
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
