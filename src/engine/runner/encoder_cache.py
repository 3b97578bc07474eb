"""Runs the media encoder, and keeps its results by content."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator

import torch
from cachetools import LRUCache
from torch import Tensor

from despina.engine.core.request import MediaItem
from despina.engine.runner.transfer import Transfer
from despina.engine.runner.weights import Model
from despina.errors import DespinaError, EngineError, describe

logger = logging.getLogger(__name__)

ENCODER_CACHE_BYTES = 256 << 20
# Of the inputs of one call. One real image already keeps a CPU busy.
_MAX_BATCH_BYTES = {"cpu": 1 << 20, "cuda": 32 << 20}


class EncoderCache:
    """Nothing is pinned, so nothing can leak or block a request.

    Rows are copied out in the step that fetches them. An item that a chunk cuts belongs to the one
    unfinished prompt, so it is among the most recently used when the next chunk needs it.
    """

    def __init__(self, model: Model, transfer: Transfer) -> None:
        self._model, self._transfer = model, transfer
        self._embeddings: LRUCache[bytes, Tensor] = LRUCache(ENCODER_CACHE_BYTES, lambda rows: rows.nbytes)
        self.num_encoded = self.num_hits = 0
        self.seconds = 0.0

    def batch_size(self, item: MediaItem) -> int:
        """An encoder that `stacks` takes items of one shape joined along their first dimension."""
        if not getattr(self._model.encoder, "stacks", False):
            return 1
        return max(1, _MAX_BATCH_BYTES[self._model.device.type] // item.num_bytes)

    def fetch(
        self, wanted: list[tuple[int, MediaItem]], failures: dict[int, DespinaError]
    ) -> dict[bytes, Tensor]:
        """The embeddings of (seat, item) pairs, by key. An item that cannot be encoded fails its seats."""
        found = {item.key: self._embeddings[item.key] for _, item in wanted if item.key in self._embeddings}
        missing = {item.key: item for _, item in wanted if item.key not in found}
        self.num_hits += len(wanted) - len(missing)
        batches = list(self._batches(list(missing.values())))
        while batches:
            batch = batches.pop(0)
            try:
                found.update(zip((item.key for item in batch), self._encode(batch), strict=True))
            except Exception as error:
                if len(batch) > 1:  # find the one at fault
                    batches += [[item] for item in batch]
                    continue
                logger.exception("The media encoder failed")
                seats = (seat for seat, item in wanted if item.key == batch[0].key)
                failures.update(
                    dict.fromkeys(seats, EngineError(f"the media encoder failed: {describe(error)}"))
                )
        for _, item in wanted:
            if item.key in found and found[item.key].nbytes <= self._embeddings.maxsize:
                self._embeddings[item.key] = found[item.key]
        return found

    def _batches(self, items: list[MediaItem]) -> Iterator[list[MediaItem]]:
        by_shape = defaultdict(list)
        for item in items:
            by_shape[len(item.positions), *(array.shape for array in item.inputs.values())].append(item)
        for alike in by_shape.values():
            size = self.batch_size(alike[0])
            yield from (alike[first : first + size] for first in range(0, len(alike), size))

    def _encode(self, batch: list[MediaItem]) -> list[Tensor]:
        model, start, inputs = self._model, time.perf_counter(), {}
        assert model.encoder is not None
        for name in batch[0].inputs:
            parts = [self._transfer.upload(item.inputs[name]) for item in batch]
            joined = parts[0] if len(parts) == 1 else torch.cat(parts)
            inputs[name] = joined.to(model.dtype) if joined.is_floating_point() else joined
        embeddings = model.encoder(**inputs)
        if len(embeddings) != (num_tokens := sum(len(item.positions) for item in batch)):
            raise ValueError(f"the encoder made {len(embeddings)} embeddings for {num_tokens} tokens")
        self.num_encoded += len(batch)
        self.seconds += time.perf_counter() - start
        # Copies, since a view would keep its whole batch in memory.
        return [embeddings] if len(batch) == 1 else [rows.clone() for rows in embeddings.chunk(len(batch))]
