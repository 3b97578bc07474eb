"""Windows and states release blocks as they go, and still share only what is right."""

from collections import Counter

import pytest

from despina.engine.kv_cache.group import KVGroup
from despina.engine.kv_cache.kinds.attention import SlidingWindow
from despina.engine.kv_cache.kinds.cross_attention import CrossAttentionKV
from despina.engine.kv_cache.kinds.recurrent import RecurrentState
from despina.engine.request import Prompt, Request
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.scheduler.scheduler import Scheduler
from tests.support.recording_runner import RecordingRunner, solo_answer
from tests.support.simulation import simulate


@pytest.mark.parametrize(("overlaps", "num_seeds"), [(False, 500), (True, 200)])
def test_no_block_leaks_and_none_is_stale_or_wrongly_shared_with_windows_or_states(overlaps, num_seeds):
    """Overlapped steps preempt more often, so they need fewer runs."""
    totals = Counter()
    for seed in range(num_seeds):
        totals.update(simulate(seed, overlaps, bounds_prefill=seed % 2, has_windows=True))
    assert totals["num_preemptions"] > 150 and totals["num_cached_tokens"] > 2000


def test_a_window_frees_its_blocks_and_a_next_turn_still_finds_its_prefix():
    limits = SchedulerLimits(120, 4, 4, 16, kv_groups=(KVGroup(4, SlidingWindow(8)), KVGroup(20)))
    runner, scheduler, prompt = RecordingRunner(limits), Scheduler(limits), list(range(3, 1003))
    for request in (Request(0, Prompt(prompt), 5), Request(1, Prompt([*prompt, 7, 7]), 5)):
        scheduler.add(request)
        while scheduler.has_work:
            scheduler.update(scheduled := scheduler.schedule(), runner.execute(scheduled))
            assert limits.num_blocks - scheduler.pool.num_free <= 51 + 4
    assert scheduler.counts.num_cached_tokens == 1000


def recurrent_limits(num_blocks=999, **options):
    """A state takes 3 blocks. It can be saved every 8 tokens, and regularly is every 400."""
    groups = (KVGroup(8), KVGroup(8, RecurrentState(3), save_stride=50), KVGroup(1, CrossAttentionKV()))
    return SchedulerLimits(num_blocks, 4, 4, 64, kv_groups=groups, **options)


class Chat:
    """Sends requests one after another."""

    def __init__(self, limits):
        self.scheduler = Scheduler(limits)
        self.runner = RecordingRunner(limits)
        self.most_blocks = 0

    def send(self, token_ids, max_tokens=1, **options):
        """Return the prompt with its answer, and how many of its tokens came from the cache."""
        scheduler = self.scheduler
        before = scheduler.counts.num_cached_tokens
        request = Request(0, Prompt(token_ids, **options), max_tokens)
        scheduler.add(request)
        answer = []
        while scheduler.has_work:
            scheduled = scheduler.schedule()
            self.most_blocks = max(self.most_blocks, scheduler.limits.num_blocks - scheduler.pool.num_free)
            output = scheduler.update(scheduled, self.runner.execute(scheduled))
            answer += [row[1] for row in output.rows]
        assert answer == solo_answer(request)
        return token_ids + answer, scheduler.counts.num_cached_tokens - before


def test_each_turn_starts_from_the_state_at_the_end_of_the_one_before():
    chat = Chat(recurrent_limits())
    history, _ = chat.send([5] * 100, 50)
    for _ in range(4):
        num_computed = len(history) - 1
        history, num_cached = chat.send(history + [6] * 37, 50)
        assert num_cached == num_computed - num_computed % 8


def test_a_turn_whose_reasoning_is_dropped_starts_from_the_end_of_the_prompt_before():
    chat = Chat(recurrent_limits())
    chat.send([5] * 94 + [9] * 4, 50)  # it ends by opening a thought
    assert chat.send([5] * 94 + [6] * 30)[1] == 80


def test_a_second_chat_starts_from_the_end_of_the_system_prompt():
    chat = Chat(recurrent_limits())
    chat.send([5] * 70 + [6] * 99, num_shared_tokens=70)
    assert chat.send([5] * 70 + [7] * 99, num_shared_tokens=70)[1] == 64


def test_a_prefix_that_two_prompts_share_is_there_for_the_third():
    chat = Chat(recurrent_limits())
    assert [chat.send([5] * 70 + [own] * 99)[1] for own in (6, 7, 8)] == [0, 0, 64]


def test_a_long_answer_leaves_one_state_behind_beside_the_regular_ones():
    chat = Chat(recurrent_limits())
    chat.send([5] * 4, 500)
    kv_blocks = 503 // 8
    assert len(chat.scheduler.pool._block_by_hash) == kv_blocks + 3 + 3


def test_the_state_at_a_prompts_end_outlasts_what_was_cached_during_its_answer():
    scheduler = Scheduler(limits := recurrent_limits())
    runner = RecordingRunner(limits)
    scheduler.add(Request(0, Prompt([5] * 41), 60))
    scheduler.add(Request(1, Prompt([6] * 41), 30))
    while scheduler.has_work:
        scheduler.update(scheduled := scheduler.schedule(), runner.execute(scheduled))
    second_request_blocks = 8 + 3 * 3
    taken = scheduler.pool.acquire(len(scheduler.pool._uncached) + second_request_blocks, [])
    scheduler.pool.release(taken)
    scheduler.add(Request(2, Prompt([5] * 41), 1))
    assert scheduler.schedule().chunks[0][1:] == (40, 41)


def test_the_state_at_a_turns_end_is_the_last_of_its_states_to_be_evicted():
    chat = Chat(recurrent_limits())
    history, _ = chat.send([5] * 41, 30)
    pool = chat.scheduler.pool
    prompt_state_blocks = 2 * 3
    pool.release(pool.acquire(len(pool._uncached) + prompt_state_blocks, []))
    assert chat.send(history)[1] == 64


def test_the_state_that_a_chat_has_gone_past_is_evicted_before_another_chats():
    chat = Chat(recurrent_limits())
    history, _ = chat.send([5] * 41, 30)
    scheduler = chat.scheduler
    scheduler.add(Request(1, Prompt(history + [6] * 30), 20))
    scheduler.add(Request(2, Prompt([7] * 17), 1))
    while scheduler.has_work:
        scheduler.update(scheduled := scheduler.schedule(), chat.runner.execute(scheduled))
    first_turn_state_blocks = 3 * 3
    pool = scheduler.pool
    pool.release(pool.acquire(len(pool._uncached) + first_turn_state_blocks, []))
    assert chat.send([7] * 17)[1] == 16


def test_without_prefix_caching_a_request_holds_one_state():
    chat = Chat(recurrent_limits(prefix_caching=False))
    chat.send([5] * 799)
    assert chat.most_blocks == 100 + 3


def test_a_request_that_fills_the_pool_runs_with_the_regular_saves():
    chat = Chat(limits := recurrent_limits(num_blocks=70))
    history, _ = chat.send([5] * 430, 10, num_shared_tokens=30)
    assert chat.send(history, limits.max_tokens() - len(history))[1] == 400
    assert chat.scheduler.counts.num_preemptions == 0


def test_the_search_for_a_prefix_is_linear_when_its_states_are_evicted(monkeypatch):
    limits = SchedulerLimits(999, 1, 2, 999, kv_groups=(KVGroup(1), KVGroup(1, RecurrentState(1))))
    scheduler, lookups = Scheduler(limits), []
    monkeypatch.setattr(
        scheduler.kv, "_find", lambda group, *_: lookups.append(group) or (None if group else 0)
    )
    scheduler.add(Request(0, Prompt([0] * 300), 1))
    assert scheduler.schedule().chunks == [(0, 0, 300)] and len(lookups) <= 600
