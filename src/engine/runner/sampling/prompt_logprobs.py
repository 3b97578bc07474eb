"""Scores prompts: the logprob of each token, given those before it."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from despina.engine.request import RankedToken
from despina.engine.runner.layout import PromptChunk
from despina.engine.runner.request_table import RequestTable
from despina.engine.runner.sampling.logprobs import rank, ranked_tokens
from despina.engine.runner.transfer import Transfer

_ROWS_AT_ONCE = 64  # of logits; a whole chunk's would take gigabytes
Scores = list[list[RankedToken]]
Logits = Callable[[Tensor, np.ndarray], Tensor]  # takes hidden states, and the request index of each


def _read(wait: Callable[[], list[np.ndarray]], targets: np.ndarray, vocab_size: int, count: int) -> Scores:
    counts = np.full(len(targets), count)
    scores = ranked_tokens(counts, *wait())
    # The head may have no row for a media placeholder, which then ranks last.
    for row in np.flatnonzero(targets >= vocab_size):
        scores[row][0] = RankedToken(int(targets[row]), -np.inf, vocab_size + 1)
    return scores


class PromptScorer:
    """Scores the prompts of the requests that ask for it, chunk by chunk."""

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
            if count is None:
                continue
            # Each row predicts the token after it, so the prompt's last row scores nothing.
            last_position = table.num_prompt_tokens[chunk.req_index] - 1
            end = min(chunk.end, last_position)
            if end <= chunk.start:
                continue
            targets = table.token_ids[chunk.req_index, chunk.start + 1 : end + 1]
            rows = hidden[chunk.rows(chunk.start, end)]
            self._start(chunk.req_index, rows, targets.astype(np.int64), count)

    def _start(self, req_index: int, hidden: Tensor, targets: np.ndarray, count: int) -> None:
        """Rank each row's target and its `count` likeliest tokens, and start to download them."""
        token_ids = self._transfer.upload(targets)
        rankings = []
        for start in range(0, len(targets), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            req_indices = np.full_like(targets[rows], req_index)
            logprobs = self._logits(hidden[rows], req_indices).float().log_softmax(dim=-1)
            vocab_size = logprobs.shape[1]
            known_ids = token_ids[rows].clamp(max=vocab_size - 1)
            rankings.append(rank(logprobs, known_ids, np.full(len(logprobs), count)))
        ranking = [torch.cat(parts) for parts in zip(*rankings, strict=True)]
        wait = self._transfer.download(ranking)
        self._started[req_index] = partial(_read, wait, targets, vocab_size, count)

    def take(self) -> dict[int, Callable[[], Scores]]:
        """Return, by request index, a function that waits for the scores that were started."""
        started = self._started
        self._started = {}
        return started
