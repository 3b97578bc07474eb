"""Chooses the next token of a whole batch. Each stage runs only on the rows that ask for it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.engine.ops.interface import SAMPLING_OPTIONS, Ops
from despina.engine.runner.device_tokens import DeviceTokens
from despina.engine.runner.request_table import RequestTable
from despina.engine.runner.sampling.logprobs import rank
from despina.engine.runner.sampling.processors import Unprocessed, apply_processors
from despina.engine.runner.transfer import Transfer
from despina.errors import DespinaError


class SamplerOutput(NamedTuple):
    """What the sampler has queued for a batch. The tensors are on the device."""

    token_ids: Tensor
    ranking: list[Tensor]  # of the rows that want logprobs, for `ranked_tokens`. Empty if none does
    unsampled: tuple[int, ...] = ()  # the requests whose grammar was too slow. Their tokens are void


def sampling_options(
    table: RequestTable, req_indices: np.ndarray, vocab_size: int, depths: np.ndarray | int = 0
) -> np.ndarray:
    """Gather what the `sample` op needs to know of each of `req_indices`."""
    stored = table.sampling[req_indices]
    options = np.empty(len(req_indices), SAMPLING_OPTIONS)
    for name in ("seed", "temperature", "min_p", "top_p"):
        options[name] = stored[name]
    top_k = np.minimum(stored["top_k"], vocab_size)
    options["top_k"] = np.where(top_k > 0, top_k, vocab_size)
    # A row's noise depends on the number of output tokens before it.
    num_outputs = table.num_tokens - table.num_prompt_tokens + table.num_earlier_outputs
    options["step"] = num_outputs[req_indices] + depths
    return options


def _penalised_rows(options: np.ndarray) -> np.ndarray:
    has_penalty = options["presence_penalty"] != 0
    has_penalty |= options["frequency_penalty"] != 0
    has_penalty |= options["repetition_penalty"] != 1
    return np.flatnonzero(has_penalty)


class Sampler:
    """Samples the requests of a table. It never waits for the device."""

    def __init__(
        self, table: RequestTable, transfer: Transfer, ops: Ops, device_tokens: DeviceTokens
    ) -> None:
        self._table = table
        self._upload = transfer.upload
        self._ops = ops
        self._device_tokens = device_tokens

    def sample(
        self,
        logits: Tensor,
        req_indices: np.ndarray,
        failures: dict[int, DespinaError],
        depths: np.ndarray | None = None,
    ) -> SamplerOutput:
        """Sample a token for each row, and rank the tokens of the rows that want logprobs.

        `logits` is [rows, vocabulary], and may be overwritten. The stages are in vLLM's order. A row's
        depth counts the proposals before it. Past a proposal, a row that cannot be sampled gives -1.
        """
        table = self._table
        upload = self._upload
        requests = req_indices.tolist()
        if table.plain_greedy.issuperset(requests):
            greedy = np.zeros(len(logits), SAMPLING_OPTIONS)
            token_ids = self._ops.sample(logits, greedy, upload)
            return SamplerOutput(token_ids, ranking=[])
        if depths is None:
            depths = np.zeros_like(req_indices)
        options = table.sampling[req_indices]

        # Logprobs are those of the model's own logits.
        logprobs = None
        logprob_rows = np.flatnonzero(options["num_logprobs"] >= 0)
        if len(logprob_rows):
            logprobs = logits[upload(logprob_rows)].float().log_softmax(dim=-1)

        unprocessed = Unprocessed(void_rows=[], unsampled=[])
        with_processors = table.logits_processors.keys()
        if with_processors and not with_processors.isdisjoint(requests):
            logits = logits.float()
            unprocessed = apply_processors(logits, table, req_indices, depths, upload, failures)

        penalised = _penalised_rows(options)
        if len(penalised):
            logits = logits.float()
            rows = upload(penalised)
            logits[rows] = self._apply_penalties(logits[rows], req_indices[penalised], depths[penalised])

        op_options = sampling_options(table, req_indices, logits.shape[1], depths)
        token_ids = self._ops.sample(logits, op_options, upload)
        usable_ids = token_ids
        if unprocessed.void_rows:
            void_rows = upload(np.array(unprocessed.void_rows))
            usable_ids = token_ids.index_fill(0, void_rows, -1)

        ranking = []
        if logprobs is not None:
            num_asked = options["num_logprobs"][logprob_rows]
            ranking = rank(logprobs, token_ids[upload(logprob_rows)], num_asked)
        return SamplerOutput(usable_ids, ranking, tuple(unprocessed.unsampled))

    def _apply_penalties(self, logits: Tensor, req_indices: np.ndarray, depths: np.ndarray) -> Tensor:
        """Penalise `logits`: repetition over prompt and output, presence and frequency over the output."""
        is_seen, output_counts = self._count_tokens(logits, req_indices, depths)
        options = self._table.sampling[req_indices]
        repetition = self._column(options, "repetition_penalty")
        lowered = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(is_seen, lowered, logits)
        logits -= output_counts * self._column(options, "frequency_penalty")
        is_in_output = output_counts > 0
        return logits - is_in_output * self._column(options, "presence_penalty")

    def _count_tokens(
        self, logits: Tensor, req_indices: np.ndarray, depths: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Return which tokens each row has seen, and how often its output has each, shaped as `logits`."""
        table = self._table
        upload = self._upload
        num_rows, vocab_size = logits.shape

        # The rows' tokens lie end to end, so that one long request does not pad the others.
        lengths = table.num_tokens[req_indices] + depths
        ends = lengths.cumsum(dtype=np.int64)
        histories = []
        for req_index, length in zip(req_indices, lengths, strict=True):
            histories.append(table.token_ids[req_index, :length])
        joined = np.concatenate(histories)
        token_ids = upload(joined)
        if joined.min() < 0:  # placeholders, since a draft model runs ahead of the host
            token_ids = self._device_tokens.resolve(token_ids)

        offsets = torch.arange(len(token_ids), device=logits.device)
        rows = torch.searchsorted(upload(ends), offsets, right=True)
        output_starts = upload(ends - lengths + table.num_prompt_tokens[req_indices])
        is_output = offsets >= output_starts.index_select(0, rows)

        # One spare column takes the tokens that the head has no row for.
        width = vocab_size + 1
        cells = rows * width + token_ids.clamp(max=vocab_size)
        zeros = logits.new_zeros(num_rows * width)
        seen = zeros.scatter(0, cells, 1.0).view(num_rows, width)
        is_seen = seen[:, :vocab_size] > 0
        counts = zeros.scatter_add(0, cells, is_output.float()).view(num_rows, width)
        return is_seen, counts[:, :vocab_size]

    def _column(self, options: np.ndarray, name: str) -> Tensor:
        return self._upload(options[name].copy())[:, None]
