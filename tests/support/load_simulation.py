"""Runs the scheduler with connectors whose copies end late, or fail, against the recording runner."""

import itertools
import random
from collections import Counter, deque
from dataclasses import dataclass, replace
from typing import NamedTuple

from despina.engine.request import BlockStored
from despina.engine.runner.connector import JobState, OpenJobs, RunnerConnector
from despina.engine.runner.host_memory import HostMemory
from despina.engine.scheduler.connector import SchedulerConnector
from despina.engine.scheduler.host_tier import HostTier
from despina.engine.scheduler.output import ModelRunnerOutput, SchedulerOutput
from despina.engine.scheduler.scheduler import Scheduler
from tests.support.recording_runner import RecordingRunner, solo_answer
from tests.support.simulation import random_limits, random_proposals, random_request

MAX_STEPS = 20_000


@dataclass
class Copy:
    """Work on a stream, and the mark that follows it."""

    work: object
    after: list
    is_done: bool = False

    def query(self):
        return self.is_done


class LateCopier:
    """A `Copier` for the recording runner. Its two streams move only when `run` is called."""

    blocks_per_part = 2
    max_open_parts = 2

    def __init__(self, runner):
        self.runner = runner
        self.host = {}
        self.urgent = deque()
        self.queue = deque()

    def store_before_step(self, pairs):
        staged = {slot: self.runner.read_block(block) for block, slot in pairs}
        self.urgent.append(Copy(lambda: self.host.update(staged), []))
        return [self.urgent[-1]]

    def store(self, pairs, after):
        def work():
            for block, slot in pairs:
                self.host[slot] = self.runner.read_block(block)

        self.queue.append(Copy(work, after))
        return self.queue[-1]

    def load(self, pairs, after):
        def work():
            for block, slot in pairs:
                self.runner.write_block(block, self.host[slot])

        self.queue.append(Copy(work, after))
        return self.queue[-1]

    def run(self, rng, speed):
        for stream in (self.queue, self.urgent):
            while stream and rng.random() < speed and all(mark.is_done for mark in stream[0].after):
                copy = stream.popleft()
                copy.work()
                copy.is_done = True


class PeerJob(NamedTuple):
    number: int
    contents: dict  # by block


class Peer(SchedulerConnector, RunnerConnector):
    """Both halves of a connector that has some of the blocks. A load that fails leaves garbage.

    Half of the peers first have to look a request's prefix up, as LMCache does.
    """

    job_types = (PeerJob,)

    def __init__(self, runner, rng, speed):
        self.runner = runner
        self.rng = rng
        self.speed = speed
        self.contents = {}  # by key
        self.new_jobs = []
        self.needs_lookups = rng.random() < 0.5
        self.looked_up = set()  # sequences

    def learn(self):
        for key, block in self.kv.pool._block_by_hash.items():
            self.contents[key] = self.runner.read_block(block)

    def look_up(self, sequence, hashes, on_end):
        if not self.needs_lookups or sequence in self.looked_up:
            return False
        self.looked_up.add(sequence)
        self.new_jobs.append(PeerJob(self.jobs.open(on_end), contents={}))
        return True

    def settle(self, sequence):
        self.looked_up.discard(sequence)

    def has(self, sequence, key):
        return key in self.contents

    def load(self, sequence, keys, blocks, on_end):
        contents = {block: self.contents[key] for key, block in zip(keys, blocks, strict=True)}
        self.new_jobs.append(PeerJob(self.jobs.open(on_end), contents))

    def take_jobs(self):
        jobs = self.new_jobs
        self.new_jobs = []
        return jobs

    def start(self, job):
        def write_garbage():
            for block, content in job.contents.items():
                self.runner.write_block(block, ["garbage"] * len(content))

        def poll():
            write_garbage()
            if self.rng.random() > self.speed:
                return JobState.RUNNING
            if self.rng.random() < 0.3:
                return JobState.FAILED
            for block, content in job.contents.items():
                self.runner.write_block(block, content)
            return JobState.SUCCEEDED

        write_garbage()
        return poll


class LoadingRun:
    """A scheduler with a host tier, and perhaps a peer. Each answer is checked as it ends."""

    def __init__(self, limits, num_slots, overlaps=False, rng=None, speed=1.0, has_peer=False):
        """`speed` is the chance that a copy goes on in a step."""
        self.rng = rng or random.Random(0)
        self.overlaps = overlaps
        self.speed = speed
        self.runner = RecordingRunner(limits)
        self.tier = HostTier(num_slots, bytes_per_block=1)
        self.copier = LateCopier(self.runner)
        self.peers = [Peer(self.runner, self.rng, speed)] if has_peer else []
        self.jobs = OpenJobs(num_ranks=1)
        self.jobs.connectors = [HostMemory(self.copier), *self.peers]
        limits = replace(limits, reports_block_events=True)
        self.scheduler = Scheduler(limits, self.runner.encoder_cost, [self.tier, *self.peers])
        self.unfinished = {}  # the requests, by id
        self.answers = {}
        self.reported = set()  # the keys and media that the events say are cached
        self.num_steps_beside_loads = 0
        self._under_way = (SchedulerOutput(), ModelRunnerOutput())

    def add(self, request):
        self.scheduler.add(request)
        self.unfinished[request.id] = request
        self.answers[request.id] = []

    def abort(self, request_id):
        self.scheduler.remove(request_id)
        del self.unfinished[request_id]

    def step(self, proposes=False):
        scheduler = self.scheduler
        scheduled = scheduler.schedule()
        if proposes:
            scheduler.add_proposals(scheduled, random_proposals(self.rng, scheduler, scheduled, self.runner))
        self.num_steps_beside_loads += bool(scheduled.chunks and scheduler.loads)
        self.jobs.start(scheduler.loads.take_jobs())
        previous = self._under_way
        self._under_way = (scheduled, self.runner.execute(scheduled))
        self.copier.run(self.rng, self.speed)
        scheduler.end_jobs(self.jobs.take_ended(is_idle=False))
        output = scheduler.update(*(previous if self.overlaps else self._under_way))
        for request_id, token_id, _, finish_reason, _ in output.rows:
            self.answers[request_id].append(token_id)
            if finish_reason:
                assert self.answers[request_id] == solo_answer(self.unfinished.pop(request_id))
        for event in output.block_events:
            place = (event.key, event.medium)
            assert (place in self.reported) != isinstance(event, BlockStored)
            self.reported ^= {place}

    def finish(self):
        """Run until there is no work. No block or slot may be held then, and the events must add up."""
        for _ in range(MAX_STEPS):
            if not self.scheduler.has_work:
                break
            self.step()
        assert not (self.scheduler.has_work or self.unfinished or self.runner.request_table or self.jobs)
        assert not any(peer.looked_up for peer in self.peers)
        for medium, pool in (("device", self.scheduler.pool), ("host", self.tier.slots)):
            assert pool.num_free == pool.num_blocks and not any(pool._ref_counts)
            assert {key for key, where in self.reported if where == medium} == pool._block_by_hash.keys()


def simulate_loads(seed, overlaps):
    """Send requests that recur, with aborts. A flood of others goes on until all of them have finished."""
    rng = random.Random(seed)
    proposes = seed % 3 == 0
    limits = random_limits(rng, bounds_prefill=seed % 3 == 1, has_windows=seed % 2)
    limits = replace(limits, prefix_caching=True, num_blocks=max(limits.num_blocks % 70, 8))
    num_slots = rng.choice([1, 6, 30, 500])
    run = LoadingRun(limits, num_slots, overlaps, rng, rng.choice([0.2, 0.6, 1]), has_peer=seed % 5 < 2)
    run.runner.media_cost = 7
    recurring = [random_request(rng, 0, limits) for _ in range(8)]
    priorities = rng.choice([[0], [0, 1, 2]])
    flood_priority = rng.choice([0, 0, -1])
    request_ids = itertools.count()

    def send(priority):
        request_id = next(request_ids)
        run.add(replace(rng.choice(recurring), id=request_id, priority=priority, parent_id=request_id // 2))
        return request_id

    watched = []
    num_aborted_loads = 0
    for _ in range(MAX_STEPS):
        if len(watched) < 12 and rng.random() < 0.3:
            watched.append(send(rng.choice(priorities)))
        if len(run.unfinished.keys() - watched) < 3 and rng.random() < 0.2:
            send(flood_priority)
        may_abort = run.unfinished and len(watched) < 12  # later, an abort could hide that a request starves
        if may_abort and rng.random() < (0.2 if run.scheduler.loads else 0.01):
            num_loading = len(run.scheduler.loads)
            run.abort(rng.choice(list(run.unfinished)))
            num_aborted_loads += num_loading - len(run.scheduler.loads)
        if run.peers and rng.random() < 0.1:
            run.peers[0].learn()
        run.step(proposes)
        if len(watched) == 12 and run.unfinished.keys().isdisjoint(watched):
            break
    else:
        raise AssertionError("a request starves")
    run.finish()
    counts = Counter(vars(run.scheduler.counts))
    counts.update(num_aborted_loads=num_aborted_loads, num_steps_beside_loads=run.num_steps_beside_loads)
    return counts
