"""Chooses the next token of a whole batch. Each stage runs only on the rows that ask for it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.engine.core.request import RankedToken
from despina.engine.runner.device import upload
from despina.engine.runner.noise import draw
from despina.engine.runner.seats import Seats


class Sampled(NamedTuple):
    """On the device, so that nothing has waited for it yet."""

    token_ids: Tensor  # [rows]
    logprob_rows: np.ndarray  # [asking]
    ranked_ids: Tensor | None = None  # [asking, 1 + most asked for]: the chosen token, then the likeliest
    logprobs: Tensor | None = None  # the same shape
    chosen_ranks: Tensor | None = None  # [asking]

    def ranked_tokens(self, num_asked: np.ndarray) -> dict[int, list[RankedToken]]:
        """By row, on the host. The chosen token is listed once."""
        if self.ranked_ids is None or self.logprobs is None or self.chosen_ranks is None:
            return {}
        columns = (self.logprob_rows, self.ranked_ids, self.logprobs, self.chosen_ranks)
        result = {}
        for row, ids, logprobs, rank in zip(*(column.tolist() for column in columns), strict=True):
            top = [
                RankedToken(ids[n], logprobs[n], n) for n in range(1, num_asked[row] + 1) if ids[n] != ids[0]
            ]
            result[row] = [RankedToken(ids[0], logprobs[0], rank), *top]
        return result


def _column(options: np.ndarray, name: str, device: torch.device) -> Tensor:
    return upload(options[name].copy(), device)[:, None]


def _penalised(logits: Tensor, table: Seats, seats: np.ndarray) -> Tensor:
    """Repetition counts the prompt and the output; presence and frequency count the output alone."""
    device, vocab_size, options = logits.device, logits.shape[1], table.sampling[seats]
    positions = np.arange(table.num_tokens[seats].max())
    token_ids = table.token_ids[seats, : len(positions)].astype(np.int64)
    # One spare column takes the padding, and tokens that the head has no row for.
    token_ids[(positions >= table.num_tokens[seats, None]) | (token_ids > vocab_size)] = vocab_size
    is_output = (positions >= table.num_prompt_tokens[seats, None]).astype(np.float32)
    indices, zeros = upload(token_ids, device), logits.new_zeros(len(seats), vocab_size + 1)
    seen = zeros.scatter(1, indices, 1.0)[:, :-1] > 0
    counts = zeros.scatter_add(1, indices, upload(is_output, device))[:, :-1]
    repetition = _column(options, "repetition_penalty", device)
    logits = torch.where(seen, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    logits -= counts * _column(options, "frequency_penalty", device)
    return logits - (counts > 0) * _column(options, "presence_penalty", device)


def _filter(logits: Tensor, table: Seats, seats: np.ndarray) -> None:
    has_output = table.num_tokens[seats] > table.num_prompt_tokens[seats]
    numbers = table.filter_numbers[seats, has_output.astype(int)]
    for token_filter, number in table.filters.items():
        if token_filter and (is_filtered := numbers == number).any():
            is_banned = np.full(logits.shape[1], token_filter.keep)
            is_banned[[id_ for id_ in token_filter.token_ids if id_ < len(is_banned)]] = not token_filter.keep
            rows, columns = upload(is_filtered, logits.device), upload(is_banned, logits.device)
            logits.masked_fill_(rows[:, None] & columns, -torch.inf)


def _truncated(logits: Tensor, options: np.ndarray) -> Tensor:
    """Top-k, then top-p. Ties with the last token kept are kept too."""
    device, vocab_size = logits.device, logits.shape[1]
    top_k = np.where(options["top_k"] > 0, options["top_k"].clip(max=vocab_size), vocab_size)
    best = logits.topk(int(top_k.max()), dim=-1).values
    within_k = torch.arange(best.shape[1], device=device) < upload(top_k, device)[:, None]
    probabilities = best.masked_fill(~within_k, -torch.inf).softmax(dim=-1)
    top_p = _column(options, "top_p", device)
    within_p = (probabilities.cumsum(dim=-1) - probabilities < top_p) | (top_p >= 1)
    num_kept = (within_k & within_p).sum(dim=-1, keepdim=True).clamp(min=1)
    return logits.masked_fill(logits < best.gather(1, num_kept - 1), -torch.inf)


def shaped_logits(logits: Tensor, options: np.ndarray) -> Tensor:
    """Temperature, min-p, top-k and top-p, in vLLM's order."""
    device = logits.device
    logits = (logits - logits.amax(dim=-1, keepdim=True)) / _column(options, "temperature", device)
    if options["min_p"].any():
        logits.masked_fill_(logits < _column(options, "min_p", device).log(), -torch.inf)
    if len(cut := np.flatnonzero((options["top_k"] > 0) | (options["top_p"] < 1))):
        rows = upload(cut, device)
        logits[rows] = _truncated(logits[rows], options[cut])
    return logits


def sample(logits: Tensor, table: Seats, seats: np.ndarray) -> Sampled:
    """`logits` is float32 [seats, vocabulary], and is overwritten."""
    device, options = logits.device, table.sampling[seats]
    asking = np.flatnonzero(options["num_logprobs"] >= 0)
    logprobs = logits[upload(asking, device)].log_softmax(dim=-1) if len(asking) else None

    has_penalty = (options["presence_penalty"] != 0) | (options["frequency_penalty"] != 0)
    if len(penalised := np.flatnonzero(has_penalty | (options["repetition_penalty"] != 1))):
        rows = upload(penalised, device)
        logits[rows] = _penalised(logits[rows], table, seats[penalised])

    _filter(logits, table, seats)

    token_ids = logits.argmax(dim=-1)
    if len(drawing := np.flatnonzero(options["temperature"] > 0)):
        rows = upload(drawing, device)
        steps = (table.num_tokens - table.num_prompt_tokens)[seats[drawing]].astype(np.int64)
        seeds = upload(options["seed"][drawing], device)
        token_ids[rows] = draw(shaped_logits(logits[rows], options[drawing]), seeds, upload(steps, device))

    if logprobs is None:
        return Sampled(token_ids, asking)
    chosen = token_ids[upload(asking, device), None]
    likeliest = logprobs.topk(int(options["num_logprobs"].max()), dim=-1).indices
    ranked_ids = torch.cat([chosen, likeliest], dim=1)
    ranked_logprobs = logprobs.gather(1, ranked_ids)
    chosen_ranks = (logprobs > ranked_logprobs[:, :1]).sum(dim=-1) + 1
    return Sampled(token_ids, asking, ranked_ids, ranked_logprobs, chosen_ranks)
