"""Pulls the metrics of every model's instances, and adds them up for each served name."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, NamedTuple

import msgspec
from cachetools import LRUCache, TTLCache

from despina.backend.metric_names import COUNTERS, FINISH_REASONS, HISTOGRAMS
from despina.backend.metric_snapshot import Distribution, Snapshot, Totals
from despina.gateway.errors import ApiError
from despina.gateway.triton import Triton

_WAIT_SECONDS = 1.0  # after this, scrapes go on without a question's answer
_ANSWER_SECONDS = 5.0  # after this, a model is asked anew, and its last gauges no longer count
_LISTING_SECONDS = 1.0  # between two listings of the models
_PACE_SECONDS = 0.04  # between two questions to a model, however many scrape. A router polls every 0.05 s
_REST_SECONDS = 10  # for which a model that keeps no metrics is left alone
_MAX_INSTANCES = 1024  # that are remembered. Each load makes new ones


class _Answer(NamedTuple):
    time: float
    snapshots: list[Snapshot]  # one for each of the model's instances


class _SharedTask:
    """Work that callers share while it runs. They wait for it only until it is `_WAIT_SECONDS` old."""

    def __init__(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self.start_time = -math.inf
        self._work = work
        self._task: asyncio.Task[None] | None = None
        self._overdue_time = -math.inf  # when a caller last found the work too old to wait for
        self._is_worth_a_wait = True

    async def run(self) -> None:
        """Start the work unless it is running, at most once in `_PACE_SECONDS`, and wait for it."""
        now = time.monotonic()
        if self._task is None or self._task.done():
            self.start_time = max(now, self.start_time + _PACE_SECONDS)
            self._task = asyncio.create_task(self._work_after(self.start_time - now))
            # Do not wait for work that was overdue a moment ago. Otherwise each new try of a dead model
            # would stall a router's view of the other models.
            self._is_worth_a_wait = now - self._overdue_time > _WAIT_SECONDS
        seconds_left = self.start_time + _WAIT_SECONDS - now
        if seconds_left <= 0:
            self._overdue_time = now
        elif self._is_worth_a_wait:
            await asyncio.wait([self._task], timeout=seconds_left)

    async def _work_after(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        await self._work()


def _no_totals() -> Totals:
    histograms = {}
    for name, spec in HISTOGRAMS.items():
        num_buckets = len(spec.edges) + 1
        histograms[name] = Distribution(counts=[0] * num_buckets, sum=0.0)
    return Totals(
        counters=dict.fromkeys(COUNTERS, 0.0),
        finished=dict.fromkeys(FINISH_REASONS, 0),
        histograms=histograms,
    )


def _add_growth(totals: Totals, before: Totals, after: Totals) -> None:
    """Add to `totals` what an instance has counted between its snapshots `before` and `after`."""
    for name in totals.counters:
        growth = after.counters[name] - before.counters[name]
        totals.counters[name] += max(0, growth)
    for reason in totals.finished:
        totals.finished[reason] += after.finished[reason] - before.finished[reason]
    for name, histogram in totals.histograms.items():
        old = before.histograms[name]
        new = after.histograms[name]
        if new != old:
            histogram.sum += new.sum - old.sum
            count_pairs = zip(old.counts, new.counts, strict=True)
            for bucket, (old_count, new_count) in enumerate(count_pairs):
                histogram.counts[bucket] += new_count - old_count


class ServedModel:
    """What all the instances under one served name have counted, also those that have since been unloaded."""

    def __init__(self) -> None:
        self.totals = _no_totals()
        self.context_length = 0  # the longest so far, so that no bucket goes away


class MetricPuller:
    """Asks the models for their metrics when the gateway is scraped, and keeps the running totals."""

    def __init__(self, triton: Triton) -> None:
        self.served: defaultdict[str, ServedModel] = defaultdict(ServedModel)
        self._triton = triton
        self._listing = _SharedTask(self._list_models)
        self._counted: LRUCache[str, Totals] = LRUCache(_MAX_INSTANCES)  # by instance id
        # These go by Triton's name for a model.
        self._pulls: dict[str, _SharedTask] = {}
        self._answers: dict[str, _Answer] = {}  # the latest
        self._resting: TTLCache[str, bool] = TTLCache(_MAX_INSTANCES, _REST_SECONDS)

    async def pull(self) -> None:
        """Bring the figures up to date, as far as the models answer in time."""
        listing_age = time.monotonic() - self._listing.start_time
        if not self._pulls or listing_age > _LISTING_SECONDS:
            await self._listing.run()
        pulls = [pull.run() for pull in self._pulls.values()]
        await asyncio.gather(*pulls)

    def live_instances(self) -> dict[str, list[Snapshot]]:
        """Return the latest snapshot of each instance that still answers, by served name."""
        by_name = defaultdict(list)
        for answer in self._answers.values():
            if time.monotonic() - answer.time < _ANSWER_SECONDS:
                for snapshot in answer.snapshots:
                    by_name[snapshot.model_name].append(snapshot)
        return by_name

    async def _list_models(self) -> None:
        try:
            kinds = await self._triton.streaming_models()
        except ApiError:  # Triton is starting or stopping
            kinds = {}
        models = {model for model, kind in kinds.items() if kind.is_despinas}
        for model in self._pulls.keys() - models:
            del self._pulls[model]
            self._answers.pop(model, None)
        for model in models - self._pulls.keys():
            self._pulls[model] = _SharedTask(partial(self._pull_model, model))

    async def _pull_model(self, model: str) -> None:
        snapshots = await self._ask(model)
        self._answers[model] = _Answer(time.monotonic(), snapshots)
        for snapshot in snapshots:
            served = self.served[snapshot.model_name]
            served.context_length = max(served.context_length, snapshot.context_length)
            before = self._counted.get(snapshot.instance_id) or _no_totals()
            _add_growth(served.totals, before, snapshot.totals)
            self._counted[snapshot.instance_id] = snapshot.totals

    async def _ask(self, model: str) -> list[Snapshot]:
        """Return the snapshots of `model`'s instances, or none if it fails to give them."""
        if model in self._resting:
            return []
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                answers = await self._triton.control(model, "metrics")
        except TimeoutError:
            return []
        except ApiError as error:
            if error.status == 400:  # it took the message for a request
                self._resting[model] = True
            return []
        # With `disable_log_stats`, an instance answers null.
        snapshots = [msgspec.convert(answer, Snapshot) for answer in answers if answer is not None]
        if not snapshots:
            self._resting[model] = True
        return snapshots
