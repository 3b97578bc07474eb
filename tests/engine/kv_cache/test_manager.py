"""Windows and states release blocks as they go, and still share only what is right."""

from collections import Counter

import pytest

from despina.engine.kv_cache.group import KVGroup
from despina.engine.kv_cache.kinds.attention import SlidingWindow
from despina.engine.kv_cache.kinds.recurrent import RecurrentState
from despina.engine.request import Prompt, Request
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.scheduler.scheduler import Scheduler
from tests.support.recording_runner import RecordingRunner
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


def test_the_search_for_a_prefix_is_linear_when_its_states_are_evicted(monkeypatch):
    limits = SchedulerLimits(999, 1, 2, 999, kv_groups=(KVGroup(1), KVGroup(1, RecurrentState(1))))
    scheduler, lookups = Scheduler(limits), []
    monkeypatch.setattr(
        scheduler.kv, "_find", lambda group, *_: lookups.append(group) or (None if group else 0)
    )
    scheduler.add(Request(0, Prompt([0] * 300), 1))
    assert scheduler.schedule().chunks == [(0, 0, 300)] and len(lookups) <= 600
