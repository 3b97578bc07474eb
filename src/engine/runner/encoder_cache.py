"""Keeps the media encoder's results by content, and encodes the items that it lacks."""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import replace

from cachetools import LRUCache
from torch import Tensor

from despina.engine.layers.model import Model
from despina.engine.request import MediaItem
from despina.engine.runner.adapters import EncoderVariant
from despina.engine.runner.encoder_runner import EncoderRunner, can_join
from despina.engine.runner.transfer import Transfer
from despina.errors import DespinaError, EngineError, describe

logger = logging.getLogger(__name__)

ENCODER_CACHE_BYTES = 256 << 20


class _Job:
    """One encoder call on a batch of items, which can be spread over several steps."""

    def __init__(self, runner: EncoderRunner, items: list[MediaItem], budget: float) -> None:
        self.items = items
        self.keys = {item.key for item in items}
        self.embeddings: dict[bytes, Tensor] = {}  # all of them once it is done, and none if it has failed
        self.is_finished = False
        cost = sum(map(runner.cost, items))
        self._layers_left = runner.encoder.num_layers
        self._layer_cost = cost / max(self._layers_left, 1)
        self._layers = runner.start(items, may_replay=cost <= budget)

    @property
    def cost_left(self) -> float:
        if self.is_finished:
            return 0
        return self._layers_left * self._layer_cost

    def advance(self, budget: float) -> None:
        """Run as many layers as `budget` pays for, and at least one."""
        try:
            while True:
                next(self._layers)
                self._layers_left -= 1
                budget -= self._layer_cost
                if self._layers_left and budget < self._layer_cost:
                    return
        except StopIteration as end:
            self.is_finished = True
            rows = end.value
        except Exception:
            self.is_finished = True
            raise
        self._divide(rows)

    def _divide(self, rows: Tensor) -> None:
        """Give each item its part of the encoder's output."""
        sizes = [len(item.positions) for item in self.items]
        if len(rows) != sum(sizes):
            raise ValueError(f"the encoder made {len(rows)} embeddings for {sum(sizes)} tokens")
        parts = [rows]
        if len(sizes) > 1:  # copies, since a view would keep its whole batch in memory
            parts = [part.clone() for part in rows.split(sizes)]
        for item, part in zip(self.items, parts, strict=True):
            self.embeddings[item.key] = part


def _cached_size(embeddings: Tensor) -> int:
    """Let an item larger than the cache take all of it. Otherwise each of its chunks would encode it."""
    return min(embeddings.nbytes, ENCODER_CACHE_BYTES)


class EncoderCache:
    """An LRU cache of media embeddings. Requests hold no references, so nothing can leak or block one.

    Rows are copied out in the step that fetches them. An item split between chunks belongs to the one
    unfinished prompt, so it is among the most recently used when the next chunk needs it.
    """

    def __init__(
        self, model: Model, transfer: Transfer, variants: Mapping[int, EncoderVariant] | None = None
    ) -> None:
        """`variants` has the adapters that change the encoder, by their numbers. It may change later."""
        if variants is None:
            variants = {}
        self.runner = EncoderRunner(model, transfer, variants)
        self._transfer = transfer
        self._embeddings: LRUCache[bytes, Tensor] = LRUCache(ENCODER_CACHE_BYTES, _cached_size)
        self._job: _Job | None = None  # the latest that was started ahead of its chunk
        self._unused: set[bytes] = set()  # encoded ahead, so their first use is no cache hit
        self.num_encoded = 0
        self.num_hits = 0
        self.seconds = 0.0

    def stage(self, item: MediaItem) -> MediaItem:
        """Return `item` with its inputs in pinned memory, unless it is cached. Any thread may call this."""
        if item.key in self._embeddings:
            return item
        pin = self._transfer.pin
        pinned = {name: pin(array) for name, array in item.inputs.items()}
        return replace(item, inputs=pinned)

    def cost(self, item: MediaItem) -> float:
        """Estimate the work that `item`'s embeddings still need, in decoder tokens."""
        if item.key in self._embeddings:
            return 0
        if self._job and item.key in self._job.keys:
            return self._job.cost_left / len(self._job.keys)
        return self.runner.cost(item)

    def advance(self, items: list[MediaItem], budget: float) -> None:
        """Spend `budget` on the first of `items`. A failure is left for `fetch` to find and report."""
        missing = [item for item in items if self.cost(item)]
        if not missing:
            return
        if not (self._job and missing[0].key in self._job.keys):
            first_batch = self._batches(missing)[0]
            self._job = _Job(self.runner, first_batch, budget)
        job = self._job
        error = self._run(job, budget)
        if error is None and job.is_finished:
            still_cached = self._unused & self._embeddings.keys()
            self._unused = job.keys | still_cached
            self._embeddings.update(job.embeddings)

    def drop_job(self) -> None:
        """Free a paused job's activations. Call this only when no request may be waiting for it."""
        self._job = None

    def fetch(
        self, wanted: list[tuple[int, MediaItem]], failures: dict[int, DespinaError]
    ) -> dict[bytes, Tensor]:
        """Return `wanted`'s embeddings by key. An item that cannot be encoded fails its request indices."""
        items = {item.key: item for _, item in wanted}
        found = {}
        for key in items:
            if key in self._embeddings:
                found[key] = self._embeddings[key]
        num_repeated = len(wanted) - len(items)
        num_reused = len(found.keys() - self._unused)
        self.num_hits += num_repeated + num_reused
        self._unused -= items.keys()

        paused = self._job
        if paused and not paused.keys.isdisjoint(items):
            self._job = None
            self._run(paused, math.inf)
            found |= paused.embeddings

        missing = [item for key, item in items.items() if key not in found]
        errors = self._encode_now(missing, found)
        for key, failure in errors.items():
            for req_index, item in wanted:
                if item.key == key:
                    failures[req_index] = failure

        # The wanted items go last and in the prompts' order. So one that the step's last chunk splits is
        # evicted last.
        unwanted = found.keys() - items
        for key in [*unwanted, *items]:
            if key in found:
                self._embeddings[key] = found[key]
        return found

    def _encode_now(self, items: list[MediaItem], found: dict[bytes, Tensor]) -> dict[bytes, EngineError]:
        """Add the embeddings of `items` to `found`. Return the errors of those that fail, by key."""
        errors = {}
        batches = self._batches(items)
        while batches:
            batch = batches.pop(0)
            job = _Job(self.runner, batch, math.inf)
            error = self._run(job, math.inf)
            if error is None:
                found.update(job.embeddings)
            elif len(batch) > 1:  # find the item at fault
                batches += [[item] for item in batch]
            else:
                logger.error("The media encoder failed", exc_info=error)
                errors[batch[0].key] = EngineError(f"the media encoder failed: {describe(error)}")
        return errors

    def _batches(self, items: list[MediaItem]) -> list[list[MediaItem]]:
        """Divide the distinct `items` among calls to the encoder, in their order."""
        distinct = {item.key: item for item in items}
        batches = []
        batch: list[MediaItem] = []
        room = 0
        for item in distinct.values():
            num_rows = self.runner.num_rows(item)
            fits = batch and num_rows <= room and can_join(batch[0], item)
            if not fits:
                batch = []
                batches.append(batch)
                room = self.runner.max_batch_rows
            batch.append(item)
            room -= num_rows
        return batches

    def _run(self, job: _Job, budget: float) -> Exception | None:
        """Advance `job` by `budget`, and return the exception that it raised, if any."""
        if job.is_finished:
            return None
        start = time.perf_counter()
        try:
            job.advance(budget)
        except Exception as error:
            return error
        self.num_encoded += len(job.embeddings)
        self.seconds += time.perf_counter() - start
        return None
