"""Keeps the media encoder's results by content, and encodes the items that it lacks."""

import logging
import math
import time
from collections.abc import Iterable, Mapping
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
        return 0 if self.is_finished else self._layers_left * self._layer_cost

    def advance(self, budget: float) -> None:
        """Run as many layers as `budget` pays for, and at least one."""
        try:
            while True:
                next(self._layers)
                self._layers_left, budget = self._layers_left - 1, budget - self._layer_cost
                if self._layers_left and budget < self._layer_cost:
                    return
        except StopIteration as end:
            self.is_finished, rows, sizes = True, end.value, [len(item.positions) for item in self.items]
        except Exception:
            self.is_finished = True
            raise
        if len(rows) != sum(sizes):
            raise ValueError(f"the encoder made {len(rows)} embeddings for {sum(sizes)} tokens")
        # Copies, since a view would keep its whole batch in memory.
        parts = [rows] if len(sizes) == 1 else [part.clone() for part in rows.split(sizes)]
        self.embeddings = {item.key: part for item, part in zip(self.items, parts, strict=True)}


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
        # An item larger than the cache takes all of it. Otherwise each of its chunks would encode it anew.
        self._embeddings: LRUCache[bytes, Tensor] = LRUCache(
            ENCODER_CACHE_BYTES, lambda rows: min(rows.nbytes, ENCODER_CACHE_BYTES)
        )
        self._job: _Job | None = None  # the latest that was started ahead of its chunk
        self._unused: set[bytes] = set()  # encoded ahead, so their first use is no cache hit
        self.num_encoded = self.num_hits = 0
        self.seconds = 0.0

    def stage(self, item: MediaItem) -> MediaItem:
        """Return `item` with its inputs in pinned memory, unless it is cached. Any thread may call this."""
        if item.key in self._embeddings:
            return item
        return replace(item, inputs={name: self._transfer.pin(array) for name, array in item.inputs.items()})

    def cost(self, item: MediaItem) -> float:
        """Estimate the work that `item`'s embeddings still need, in decoder tokens."""
        if item.key in self._embeddings:
            return 0
        if self._job and item.key in self._job.keys:
            return self._job.cost_left / len(self._job.keys)
        return self.runner.cost(item)

    def advance(self, items: list[MediaItem], budget: float) -> None:
        """Spend `budget` on the first of `items`. A failure is left for `fetch` to find and report."""
        if not (items := [item for item in items if self.cost(item)]):
            return
        if not (self._job and items[0].key in self._job.keys):
            self._job = _Job(self.runner, self._batches(items)[0], budget)
        if self._run(self._job, budget) is None and self._job.is_finished:
            self._unused = self._job.keys | (self._unused & self._embeddings.keys())
            self._embeddings.update(self._job.embeddings)

    def drop_job(self) -> None:
        """Free a paused job's activations. Call this only when no request may be waiting for it."""
        self._job = None

    def fetch(
        self, wanted: list[tuple[int, MediaItem]], failures: dict[int, DespinaError]
    ) -> dict[bytes, Tensor]:
        """Return `wanted`'s embeddings by key. An item that cannot be encoded fails its request indices."""
        items = {item.key: item for _, item in wanted}
        found = {key: self._embeddings[key] for key in items if key in self._embeddings}
        self.num_hits += len(wanted) - len(items) + len(found.keys() - self._unused)
        self._unused -= items.keys()
        if (job := self._job) and not job.keys.isdisjoint(items):
            self._job = None
            self._run(job, math.inf)
            found |= job.embeddings
        batches = self._batches(item for key, item in items.items() if key not in found)
        while batches:
            job = _Job(self.runner, batches.pop(0), math.inf)
            if (error := self._run(job, math.inf)) is None:
                found |= job.embeddings
            elif len(job.items) > 1:  # find the one at fault
                batches += [[item] for item in job.items]
            else:
                logger.error("The media encoder failed", exc_info=error)
                failure = EngineError(f"the media encoder failed: {describe(error)}")
                failures.update({req_index: failure for req_index, item in wanted if item.key in job.keys})
        # In the prompts' order, so that an item which the step's last chunk splits is evicted last.
        self._embeddings.update({key: found[key] for key in [*found.keys() - items, *items] if key in found})
        return found

    def _batches(self, items: Iterable[MediaItem]) -> list[list[MediaItem]]:
        batches: list[list[MediaItem]] = []
        room = 0
        for item in {item.key: item for item in items}.values():
            if (num_rows := self.runner.num_rows(item)) > room or not (
                batches and can_join(batches[-1][0], item)
            ):
                batches.append([])
                room = self.runner.max_batch_rows
            batches[-1].append(item)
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
