"""Chooses the next token of a whole batch. Each stage runs only on the rows that ask for it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.engine.ops.interface import SAMPLING_OPTIONS, Ops
from despina.engine.request import LogitsRule, RankedToken
from despina.engine.runner.device_tokens import DeviceTokens
from despina.engine.runner.request_table import RequestTable
from despina.engine.runner.sampling.token_mask import allowed_bits
from despina.engine.runner.transfer import Transfer
from despina.engine.structured_output.grammar import compute_bitmasks, start_bitmasks
from despina.errors import DespinaError, InvalidRequest

_BIT_VALUES = 1 << np.arange(8, dtype=np.uint8)


class SamplerOutput(NamedTuple):
    """What the sampler has queued for a batch. The tensors are on the device."""

    token_ids: Tensor
    ranking: list[Tensor]  # of the rows that want logprobs, for `ranked_tokens`. Empty if none does
    unsampled: tuple[int, ...] = ()  # the requests whose grammar was too slow. Their tokens are void


def rank(logprobs: Tensor, token_ids: Tensor, num_likeliest: int) -> list[Tensor]:
    """Return what `ranked_tokens` reads, for each row's token and its likeliest ones."""
    ranked_ids = torch.cat([token_ids[:, None], logprobs.topk(num_likeliest, dim=-1).indices], dim=1)
    ranked_logprobs = logprobs.gather(1, ranked_ids)
    return [ranked_ids, ranked_logprobs, (logprobs > ranked_logprobs[:, :1]).sum(dim=-1) + 1]


def ranked_tokens(
    num_asked: np.ndarray, token_ids: np.ndarray, logprobs: np.ndarray, chosen_ranks: np.ndarray
) -> list[list[RankedToken]]:
    """List each row's chosen token, then its `num_asked` likeliest. The chosen one is listed only once."""
    columns = (column.tolist() for column in (num_asked, token_ids, logprobs, chosen_ranks))
    return [
        [
            RankedToken(ids[0], values[0], own_rank),
            *(RankedToken(ids[n], values[n], n) for n in range(1, count + 1) if ids[n] != ids[0]),
        ]
        for count, ids, values, own_rank in zip(*columns, strict=True)
    ]


def sampling_options(
    table: RequestTable, req_indices: np.ndarray, vocab_size: int, depths: np.ndarray | int = 0
) -> np.ndarray:
    """Gather what the `sample` op needs to know of each of `req_indices`."""
    stored = table.sampling[req_indices]
    options = np.empty(len(req_indices), SAMPLING_OPTIONS)
    for name in ("seed", "temperature", "min_p", "top_p"):
        options[name] = stored[name]
    options["top_k"] = np.where(stored["top_k"] > 0, np.minimum(stored["top_k"], vocab_size), vocab_size)
    options["step"] = (table.num_tokens - table.num_prompt_tokens + table.num_earlier_outputs)[
        req_indices
    ] + depths
    return options


class Sampler:
    def __init__(
        self, table: RequestTable, transfer: Transfer, ops: Ops, device_tokens: DeviceTokens
    ) -> None:
        self._table = table
        self._upload = transfer.upload
        self._ops = ops
        self._device_tokens = device_tokens

    def start_grammars(self, req_indices: np.ndarray) -> None:
        """Have the grammars compute their bitmasks beside the forward pass, where the last token is known."""
        table = self._table
        outputs = {}
        for req_index in table.logits_processors.keys() & req_indices.tolist():
            matcher = table.logits_processors[req_index].matcher
            output_ids = table.output_ids(req_index)
            if matcher:
                matcher.proposal = table.proposals.get(req_index, [])
            if matcher and len(output_ids) and output_ids[-1] >= 0:
                outputs[matcher] = output_ids
        start_bitmasks(outputs)

    def sample(
        self,
        logits: Tensor,
        req_indices: np.ndarray,
        failures: dict[int, DespinaError],
        depths: np.ndarray | None = None,
    ) -> SamplerOutput:
        """Return the sampled tokens, and the logprobs of the rows that want them. Never wait for the device.

        `logits` is [rows, vocabulary], and may be overwritten. The stages are in vLLM's order. A row's
        depth counts the proposals before it. Past a proposal, a row that cannot be sampled gives -1.
        """
        table = self._table
        upload = self._upload
        void_rows = []
        unsampled: list[int] = []
        if table.plain_greedy.issuperset(req_indices.tolist()):
            return SamplerOutput(
                self._ops.sample(logits, np.zeros(len(logits), SAMPLING_OPTIONS), upload), []
            )
        depths = np.zeros_like(req_indices) if depths is None else depths
        options = table.sampling[req_indices]
        logprob_rows = np.flatnonzero(options["num_logprobs"] >= 0)
        logprobs = logits[upload(logprob_rows)].float().log_softmax(dim=-1) if len(logprob_rows) else None

        if table.logits_processors and not table.logits_processors.keys().isdisjoint(req_indices.tolist()):
            logits = logits.float()
            void_rows = self._apply_processors(logits, req_indices, depths, failures, unsampled)
        has_penalty = (options["presence_penalty"] != 0) | (options["frequency_penalty"] != 0)
        if len(penalised := np.flatnonzero(has_penalty | (options["repetition_penalty"] != 1))):
            logits = logits.float()
            rows = upload(penalised)
            logits[rows] = self._apply_penalties(logits[rows], req_indices[penalised], depths[penalised])
        token_ids = self._ops.sample(
            logits, sampling_options(table, req_indices, logits.shape[1], depths), upload
        )
        chosen = token_ids.index_fill(0, upload(np.array(void_rows)), -1) if void_rows else token_ids

        if logprobs is None:
            return SamplerOutput(chosen, [], tuple(unsampled))
        ranking = rank(logprobs, token_ids[upload(logprob_rows)], int(options["num_logprobs"].max()))
        return SamplerOutput(chosen, ranking, tuple(unsampled))

    def _column(self, options: np.ndarray, name: str) -> Tensor:
        return self._upload(options[name].copy())[:, None]

    def _apply_processors(
        self,
        logits: Tensor,
        req_indices: np.ndarray,
        depths: np.ndarray,
        failures: dict[int, DespinaError],
        unsampled: list[int],
    ) -> list[int]:
        """Mask and bias `logits`. Return the rows past a proposal for which that cannot be done."""
        table = self._table
        upload = self._upload
        vocab_size = logits.shape[1]
        masks = {}
        cells = []
        biases = []
        void_rows = []
        wanted = [
            (row, req_index, depth, processors, table.output_ids(req_index, depth))
            for row, (req_index, depth) in enumerate(zip(req_indices.tolist(), depths.tolist(), strict=True))
            if (processors := table.logits_processors.get(req_index))
        ]
        outputs = {one.matcher: ids for *_, depth, one, ids in wanted if one.matcher and not depth}
        compute_bitmasks(outputs, has_other_work=len(outputs) < np.count_nonzero(depths == 0))
        for row, req_index, depth, processors, output_ids in wanted:
            result = processors.matcher and processors.matcher.result_after(output_ids, depth)
            if processors.matcher and result is None:
                if depth:
                    void_rows.append(row)
                else:
                    unsampled.append(req_index)
                continue
            if processors.bias:
                cells.append(processors.bias.token_ids + row * vocab_size)
                biases.append(processors.bias.values)
            try:
                if (bits := allowed_bits(processors, output_ids, vocab_size, result)) is not None:
                    masks[row] = bits
            except InvalidRequest as error:
                if depth:  # the request may never get there
                    void_rows.append(row)
                else:
                    failures[req_index] = error
        if cells:
            logits.view(-1).index_add_(0, upload(np.concatenate(cells)), upload(np.concatenate(biases)))
        if masks:
            rows = upload(np.array(list(masks)))
            packed = upload(np.stack(list(masks.values())))
            is_banned = (packed[:, :, None] & upload(_BIT_VALUES)).flatten(1)[:, :vocab_size] == 0
            logits[rows] = logits[rows].masked_fill_(is_banned, -torch.inf)
        outputs_by_rule: dict[LogitsRule, dict[int, np.ndarray]] = {}
        for row, _, _, processors, output_ids in wanted:
            if processors.rule:
                outputs_by_rule.setdefault(processors.rule, {})[row] = output_ids
        for rule, rule_outputs in outputs_by_rule.items():
            rule.apply(logits, rule_outputs, upload)
        return void_rows

    def _apply_penalties(self, logits: Tensor, req_indices: np.ndarray, depths: np.ndarray) -> Tensor:
        """Penalise `logits`: repetition over prompt and output, presence and frequency over the output."""
        table = self._table
        upload = self._upload
        vocab_size = logits.shape[1]
        options = table.sampling[req_indices]
        lengths = table.num_tokens[req_indices] + depths
        # The rows' tokens end to end, so that one long request does not pad the others.
        histories = [table.token_ids[row, :length] for row, length in zip(req_indices, lengths, strict=True)]
        joined = np.concatenate(histories)
        ends = lengths.cumsum(dtype=np.int64)
        token_ids = upload(joined)
        if joined.min() < 0:  # a draft model runs ahead of the host
            token_ids = self._device_tokens.resolve(token_ids)
        offsets = torch.arange(len(token_ids), device=logits.device)
        rows = torch.searchsorted(upload(ends), offsets, right=True)
        output_starts = upload(ends - lengths + table.num_prompt_tokens[req_indices])
        is_output = offsets >= output_starts.index_select(0, rows)
        # One spare column takes the tokens that the head has no row for.
        cells = rows * (vocab_size + 1) + token_ids.clamp(max=vocab_size)
        zeros = logits.new_zeros(len(req_indices) * (vocab_size + 1))
        seen = zeros.scatter(0, cells, 1.0).view(len(req_indices), -1)[:, :-1] > 0
        counts = zeros.scatter_add(0, cells, is_output.float()).view(len(req_indices), -1)[:, :-1]
        repetition = self._column(options, "repetition_penalty")
        logits = torch.where(seen, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
        logits -= counts * self._column(options, "frequency_penalty")
        return logits - (counts > 0) * self._column(options, "presence_penalty")
