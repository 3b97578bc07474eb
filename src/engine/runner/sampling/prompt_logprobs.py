"""Scores prompts: the logprob of each token, given those before it."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from despina.engine.request import RankedToken
from despina.engine.runner.layout import PromptChunk
from despina.engine.runner.request_table import RequestTable
from despina.engine.runner.sampling.sampler import rank, ranked_tokens
from despina.engine.runner.transfer import Transfer

_ROWS_AT_ONCE = 64  # of logits; a whole chunk's would take gigabytes
Scores = list[list[RankedToken]]
Logits = Callable[[Tensor, np.ndarray], Tensor]  # takes hidden states, and the request index of each


def _read(wait: Callable[[], list[np.ndarray]], targets: np.ndarray, vocab_size: int, count: int) -> Scores:
    scores = ranked_tokens(np.full(len(targets), count), *wait())
    for at in np.flatnonzero(targets >= vocab_size):  # a media placeholder that the head has no row for
        scores[at][0] = RankedToken(int(targets[at]), -np.inf, vocab_size + 1)
    return scores


class PromptScorer:
    def __init__(self, table: RequestTable, transfer: Transfer, logits: Logits) -> None:
        self._table = table
        self._transfer = transfer
        self._logits = logits
        self._started: dict[int, Callable[[], Scores]] = {}

    def score(self, chunks: list[PromptChunk], hidden: Tensor) -> None:
        """Start scoring those of a step's `chunks` whose requests ask for it. Never wait for the device."""
        table = self._table
        for chunk in chunks:
            count = table.num_prompt_logprobs.get(chunk.req_index)
            end = min(chunk.end, table.num_prompt_tokens[chunk.req_index] - 1)
            if count is None or end <= chunk.start:
                continue
            targets = table.token_ids[chunk.req_index, chunk.start + 1 : end + 1].astype(np.int64)
            rows = hidden[chunk.rows(chunk.start, end)]
            token_ids = self._transfer.upload(targets)
            parts = []
            for at in range(0, len(targets), _ROWS_AT_ONCE):
                some = rows[at : at + _ROWS_AT_ONCE]
                logprobs = self._logits(some, np.full(len(some), chunk.req_index)).float().log_softmax(dim=-1)
                vocab_size = logprobs.shape[1]
                parts.append(
                    rank(logprobs, token_ids[at : at + _ROWS_AT_ONCE].clamp(max=vocab_size - 1), count)
                )
            wait = self._transfer.download([torch.cat(column) for column in zip(*parts, strict=True)])
            self._started[chunk.req_index] = partial(_read, wait, targets, vocab_size, count)

    def take(self) -> dict[int, Callable[[], Scores]]:
        """Return, by request index, a function that waits for the scores that were started."""
        started = self._started
        self._started = {}
        return started
