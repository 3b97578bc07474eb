"""Computes a step's vectors and scores, for the requests that want those in place of text."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.engine.layers.pooler import Pooler
from despina.engine.ops.interface import Upload
from despina.engine.request import Pooling
from despina.engine.runner.layout import PromptChunk
from despina.engine.runner.request_table import RequestTable


class PooledBatch(NamedTuple):
    """The results of requests that pool alike, on the device."""

    req_indices: list[int]
    row_counts: np.ndarray
    rows: Tensor

    def by_request(self, downloaded: np.ndarray) -> dict[int, np.ndarray]:
        """Deal the `downloaded` rows out to the requests."""
        parts = np.split(downloaded, self.row_counts.cumsum()[:-1])
        return dict(zip(self.req_indices, parts, strict=True))


class _Span(NamedTuple):
    """A request's rows, among some hidden states."""

    req_index: int
    start: int
    end: int


class RequestPooler:
    """Pools each prompt in the step that ends it, and keeps the results until they are taken."""

    def __init__(self, pooler: Pooler, table: RequestTable, upload: Upload) -> None:
        self._pooler = pooler
        self._table = table
        self._upload = upload
        self._batches: list[PooledBatch] = []
        self._unfinished: dict[int, list[Tensor]] = {}  # the hidden states of a prompt's earlier chunks

    def needs_all_rows(self, chunks: Sequence[PromptChunk]) -> bool:
        return any(self._reads_all_tokens(chunk.req_index) for chunk in chunks)

    def pool_last_tokens(self, req_indices: np.ndarray, hidden: Tensor) -> None:
        """Pool the requests that read only their last token. `hidden` has one row for each request."""
        spans = []
        for row, req_index in enumerate(req_indices.tolist()):
            if req_index in self._table.poolings and not self._reads_all_tokens(req_index):
                spans.append(_Span(req_index, row, row + 1))
        self._pool(spans, hidden)

    def pool_all_tokens(self, chunks: Sequence[PromptChunk], hidden: Tensor) -> None:
        """Pool the requests that read all their tokens. `hidden` has all the step's rows."""
        whole_prompts = []
        for chunk in chunks:
            if not self._reads_all_tokens(chunk.req_index):
                continue
            rows = chunk.rows(chunk.start, chunk.end)
            is_last = chunk.end == self._table.num_prompt_tokens[chunk.req_index]
            if chunk.start == 0 and is_last:
                whole_prompts.append(_Span(chunk.req_index, rows.start, rows.stop))
                continue
            parts = self._unfinished.setdefault(chunk.req_index, [])
            parts.append(hidden[rows].clone())  # a graph's next replay overwrites `hidden`
            if is_last:
                joined = torch.cat(self._unfinished.pop(chunk.req_index))
                self._pool([_Span(chunk.req_index, 0, len(joined))], joined)
        self._pool(whole_prompts, hidden)

    def free(self, req_indices: Sequence[int]) -> None:
        """Forget the chunks of requests that have left or were preempted."""
        for req_index in req_indices:
            self._unfinished.pop(req_index, None)

    def take(self) -> list[PooledBatch]:
        batches = self._batches
        self._batches = []
        return batches

    def _reads_all_tokens(self, req_index: int) -> bool:
        pooling = self._table.poolings.get(req_index)
        return pooling is not None and pooling.reads_all_tokens

    def _pool(self, spans: list[_Span], hidden: Tensor) -> None:
        alike: defaultdict[Pooling, list[_Span]] = defaultdict(list)
        for span in spans:
            alike[self._table.poolings[span.req_index]].append(span)
        for pooling, group in alike.items():
            req_indices, starts, ends = np.array(group).T
            firsts = starts + pooling.first_position if pooling.reads_all_tokens else starts
            rows = self._pooler.pool(pooling.task, hidden, np.stack([starts, firsts, ends], 1), self._upload)
            has_one_row = bool(self._pooler.heads[pooling.task].modes)
            row_counts = np.ones_like(starts) if has_one_row else ends - firsts
            results = self._pooler.finish(pooling, rows, row_counts).contiguous()
            self._batches.append(PooledBatch(req_indices.tolist(), row_counts, results))
