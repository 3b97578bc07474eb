"""The scheduler's events about the blocks that it caches and evicts."""

from dataclasses import replace

import numpy as np
import pytest

from despina.engine.kv_cache import block_log, manager
from despina.engine.kv_cache.block_hashes import BlockHashes
from despina.engine.kv_cache.group import KVGroup
from despina.engine.kv_cache.kinds.attention import FullAttention, SlidingWindow
from despina.engine.kv_cache.kinds.recurrent import RecurrentState
from despina.engine.request import (
    AdapterIdentity,
    BlockEvicted,
    BlockStored,
    CacheScope,
    GroupSummary,
    MediaItem,
    MediaPlace,
    Prompt,
    Request,
)
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.scheduler.scheduler import Scheduler
from tests.support import simulation
from tests.support.kv_events import Mirror
from tests.support.recording_runner import RecordingRunner

FULL = GroupSummary(0, "full_attention", 2)
PET = AdapterIdentity("pet", b"a digest")


class Run:
    def __init__(self, num_blocks=20, **options):
        limits = SchedulerLimits(num_blocks, 2, 1, 99, num_adapter_slots=1, reports_block_events=True)
        limits = replace(limits, **options)
        self.scheduler, self.runner = Scheduler(limits), RecordingRunner(limits)

    def __call__(self, *requests):
        """Run until there is no work, and return the events of the steps."""
        for request in requests:
            self.scheduler.add(request)
        events = []
        while self.scheduler.has_work:
            scheduled = self.scheduler.schedule()
            events += self.scheduler.update(scheduled, self.runner.execute(scheduled)).block_events
        return events


def test_blocks_are_reported_as_they_are_stored_and_evicted():
    run = Run(num_blocks=3)
    request = Request(0, Prompt([5, 6, 7, 8, 9]), 1)
    first, second = BlockHashes(request, 2).of_full_blocks(request.prompt.token_ids, 4)

    assert run(request) == [
        BlockStored(first, None, FULL, token_ids=[5, 6]),
        BlockStored(second, first, FULL, token_ids=[7, 8]),
    ]
    assert run(replace(request, id=1)) == []  # it stores nothing new
    evicted, stored = run(Request(2, Prompt([1, 2, 3]), 1))
    assert evicted == BlockEvicted(second, FULL)
    assert stored.token_ids == [1, 2]


def test_each_group_says_its_kind_window_and_block_size():
    groups = (KVGroup(4), KVGroup(2, SlidingWindow(3)), KVGroup(4, RecurrentState(2)))
    events = Run(kv_groups=groups)(Request(0, Prompt([5, 6, 7, 8, 9]), 1))
    assert [(*event.group, event.part, event.token_ids) for event in events] == [
        (0, "full_attention", 4, None, 0, [5, 6, 7, 8]),
        (1, "sliding_window", 2, 3, 0, [5, 6]),
        (1, "sliding_window", 2, 3, 0, [7, 8]),
        (2, "mamba", 4, None, 0, [5, 6, 7, 8]),
        (2, "mamba", 4, None, 1, [5, 6, 7, 8]),
    ]


def test_a_block_names_the_media_that_reach_into_it():
    media = [MediaItem(b"cat", {}, np.arange(3, 5)), MediaItem(b"dog", {}, np.arange(5, 6))]
    events = Run()(Request(0, Prompt([1] * 9, media), 1))
    assert [event.media for event in events] == [
        (),
        (MediaPlace(b"cat", 1),),
        (MediaPlace(b"cat", -1), MediaPlace(b"dog", 1)),
        (),
    ]


def test_keys_follow_an_adapters_identity_and_not_its_number():
    def events_of(number, identity):
        run = Run(adapter_identities={number: identity}, encoder_adapters=frozenset([number]))
        prompt = Prompt([5, 6, 7], [MediaItem(b"cat", {}, np.arange(1))])
        return run(Request(0, prompt, 1, adapter=number))

    (event,) = events_of(1, PET)
    assert event.lora_name == "pet"
    assert events_of(2, PET) == [event]
    (other,) = events_of(1, PET._replace(digest=b"another"))
    assert other.key != event.key and other.media != event.media


@pytest.mark.parametrize(
    ("fields", "num_public"),
    [({"scope": CacheScope(user=b"alice")}, 1), ({"cache_salt": b"of one request's choices"}, 0)],
)
def test_a_private_block_shows_nothing_of_its_prompt(fields, num_public):
    prompt = Prompt([5, 6, 7, 8, 9, 10, 11], [MediaItem(b"cat", {}, np.arange(4, 5))], num_shared_tokens=3)
    events = Run()(Request(0, prompt, 1, **fields))
    assert [event.is_private for event in events] == [False] * num_public + [True] * (3 - num_public)
    assert not any(event.token_ids or event.media for event in events[num_public:])
    assert events[:num_public] == Run()(Request(0, prompt, 1))[:num_public]


def test_an_event_between_steps_gets_a_step_and_the_host_needs_only_keys():
    run = Run()
    (stored,) = run(Request(0, Prompt([5, 6, 7]), 1))
    pool = run.scheduler.pool
    pool.log.copied_to_host(stored.key)
    pool.evict(stored.key)
    pool.log.evicted(stored.key, "host")
    assert run() == [
        stored._replace(medium="host"),
        BlockEvicted(stored.key, FULL),
        BlockEvicted(stored.key, FULL, medium="host"),
    ]


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("kind", [FullAttention(), SlidingWindow(3), RecurrentState(2), None])
def test_after_every_step_the_events_alone_tell_what_is_cached(monkeypatch, kind, overlaps):
    """The work has aborts, failures, preemptions and proposals. Without a `kind`, the groups are random."""
    mirrors = []

    class Mirrored(Scheduler):
        def __init__(self, limits, *arguments):
            super().__init__(replace(limits, reports_block_events=True), *arguments)
            mirrors.append(Mirror())

        def update(self, scheduled, result):
            output = super().update(scheduled, result)
            mirrors[-1](output.block_events)
            assert mirrors[-1].blocks["device"].keys() == self.pool._block_by_hash.keys()
            return output

    monkeypatch.setattr(simulation, "Scheduler", Mirrored)
    if kind:
        stride = 3 if isinstance(kind, RecurrentState) else 1
        monkeypatch.setattr(
            simulation, "random_groups", lambda _, size: [KVGroup(2 * size), KVGroup(size, kind, stride)]
        )
    for seed in range(20):
        simulation.simulate(seed, overlaps, seed % 2, has_windows=True, proposes=seed % 3 == 0)
    evicted = [event for mirror in mirrors for event in mirror.events if isinstance(event, BlockEvicted)]
    assert len(evicted) > 50


def test_with_nobody_listening_no_event_is_made(monkeypatch):
    for module, name in [(manager, "BlockStored"), (block_log, "BlockEvicted"), (block_log, "MediaPlace")]:
        monkeypatch.setattr(module, name, None)  # calling it would raise
    run = Run(num_blocks=3, reports_block_events=False)
    assert run(Request(0, Prompt([5, 6, 7, 8, 9]), 1), Request(1, Prompt([1, 2, 3, 4, 5]), 1)) == []
    assert len(run.scheduler.pool._block_by_hash) == 2  # the second has evicted the first
