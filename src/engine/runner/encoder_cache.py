"""Runs the media encoder, and keeps its results by content."""

import torch
from cachetools import LRUCache
from torch import Tensor

from despina.engine.core.request import MediaItem, Prompt
from despina.engine.runner.device import upload
from despina.engine.runner.layout import PromptChunk
from despina.engine.runner.weights import Model

ENCODER_CACHE_BYTES = 256 << 20


class EncoderCache:
    """Nothing is pinned, so nothing can leak or block a request.

    Rows are copied out as soon as they are fetched. An item that a chunk cuts belongs to the one unfinished
    prompt, so it is among the most recently used when the next chunk needs it.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._embeddings: LRUCache[bytes, Tensor] = LRUCache(ENCODER_CACHE_BYTES, lambda rows: rows.nbytes)
        self.num_encoded = 0

    def embeddings_of(self, item: MediaItem) -> Tensor:
        if (embeddings := self._embeddings.get(item.key)) is None:
            embeddings = self._encode(item)
            if embeddings.nbytes <= self._embeddings.maxsize:
                self._embeddings[item.key] = embeddings
        return embeddings

    def overlay(self, embeddings: Tensor, chunk: PromptChunk, prompt: Prompt) -> None:
        """Put the media's rows over those of the chunk's placeholder tokens."""
        for item in prompt.media:
            first, end = item.positions.searchsorted([chunk.start, chunk.end])
            if first < end:
                rows = upload(item.positions[first:end] + chunk.row_offset, embeddings.device)
                embeddings[rows] = self.embeddings_of(item)[first:end]

    def _encode(self, item: MediaItem) -> Tensor:
        model = self._model
        assert model.encoder is not None
        inputs = {name: upload(array, model.device) for name, array in item.inputs.items()}
        inputs = {name: x.to(model.dtype) if torch.is_floating_point(x) else x for name, x in inputs.items()}
        embeddings = model.encoder(**inputs)
        self.num_encoded += 1
        if len(embeddings) != len(item.positions):
            raise ValueError(
                f"the encoder made {len(embeddings)} embeddings for {len(item.positions)} tokens"
            )
        return embeddings
