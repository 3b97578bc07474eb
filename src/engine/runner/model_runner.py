"""Executes a scheduler output: prepares the inputs, then runs the encoder, the decoder and the sampler."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops.interface import Recorder
from despina.engine.runner.encoder_cache import EncoderCache
from despina.engine.runner.graphs import DecoderGraphs
from despina.engine.runner.kv_pool import KVLayout, KVPool
from despina.engine.runner.layout import StepLayout, active_groups, step_inputs, with_sampled_tokens
from despina.engine.runner.lora_manager import LoRAManager
from despina.engine.runner.request_table import RequestTable
from despina.engine.runner.sampling.prompt_logprobs import PromptScorer
from despina.engine.runner.sampling.sampler import Sampler, ranked_tokens
from despina.engine.runner.transfer import Transfer
from despina.engine.scheduler.output import ModelRunnerOutput, SchedulerOutput
from despina.engine.scheduler.request import MediaItem, RankedToken
from despina.engine.weights.loader import Model
from despina.errors import DespinaError

_CROSS_KEYS_AT_ONCE = 1 << 14


class HiddenStates(NamedTuple):
    """The final hidden states of all of a step's rows."""

    chunks: np.ndarray  # each row is a PromptChunk's four numbers, decodes included
    rows: Tensor


def _chosen(hidden: Tensor, rows: Tensor | None) -> Tensor:
    return hidden if rows is None else hidden[rows]


class ModelRunner:
    def __init__(
        self,
        model: Model,
        num_blocks: int,
        block_size: int,
        max_num_reqs: int,
        context_length: int,
        adapters: LoRAManager | None = None,
        max_speculative_rows: int = 0,
    ) -> None:
        self.model, self.adapters, self.context_length = model, adapters, context_length
        spec, device = model.decoder.spec, model.device
        self.transfer = Transfer(device)
        self.pool = KVPool(KVLayout.of(spec, block_size, model.kv_dtype), num_blocks, device)
        self.request_table = RequestTable(max_num_reqs, context_length, self.pool)
        self.sampler = Sampler(self.request_table, self.transfer, model.ops)
        self.encoder_cache = EncoderCache(model, self.transfer)
        self._scorer = PromptScorer(self.request_table, self.transfer, model.decoder.logits)
        self.graphs: DecoderGraphs | None = None
        shapes, planner = spec.op_shapes(device, model.dtype, block_size), model.ops.attention_planner
        self._planners = [planner(one.fit(shapes)) for one in self.pool.layout.specs] if planner else []
        self._sampled = torch.zeros(max_num_reqs, dtype=torch.int32, device=device)  # the last step's tokens
        self.sampled_from = np.zeros(0, np.int32), model.like  # the last step's requests and hidden states
        self.headroom = 0  # bytes
        self.keeps_hidden_states = False  # of each step, for a proposer
        self.hidden_states: HiddenStates | None = None
        # A CPU records only decodes, so there each row of a short chunk is replayed as one.
        self._max_split_rows = 0 if self._planners or self.pool.states else max_speculative_rows
        self._last_layout: StepLayout | None = None
        self._collect: Callable[[], ModelRunnerOutput] = ModelRunnerOutput

    @torch.inference_mode()
    def capture_graphs(self, record: Recorder) -> None:
        if self.model.ops.capturable:
            self.encoder_cache.runner.capture_graphs(record)
        self.graphs = DecoderGraphs(
            *(self.model, self.pool, self.transfer, self._planners, self._sampled, self.context_length),
            self.adapters,
            record,
            max(len(self._sampled), self._max_split_rows),
        )

    def execute(self, scheduled: SchedulerOutput) -> ModelRunnerOutput:
        self.launch(scheduled)
        return self.collect()

    def execute_overlapped(self, steps: list[SchedulerOutput]) -> None:
        for scheduled in steps:
            self.launch(scheduled)
        self.collect()

    def reserve_headroom(self) -> None:
        """Keep the activation peak in torch's allocator, so that later models do not count it as free."""
        torch.empty(self.headroom, dtype=torch.uint8, device=self.model.device)

    @torch.inference_mode()
    def launch(self, scheduled: SchedulerOutput) -> ModelRunnerOutput:
        """Start a step, and return the result of the one before.

        The decoder is queued before that result is awaited, so the device is never idle. The sampler is
        queued after it, so penalties and grammars know every token.
        """
        self.transfer.next_step()
        self.request_table.apply(scheduled)
        if self.adapters and scheduled.admissions:
            self.adapters.activate(set(self.request_table.adapters.tolist()))
        if not scheduled.chunks:
            self.encoder_cache.drop_job()
            return self.collect()
        result = ModelRunnerOutput()
        req_indices, depths, hidden = self._hidden_states(scheduled, result.failures)
        count = len(depths) - np.count_nonzero(depths)
        self.sampled_from = req_indices[:count], hidden[:count]
        logits = self.model.decoder.logits(hidden)
        if scheduled.encode_ahead:
            self.encoder_cache.advance(scheduled.encode_ahead, scheduled.encoder_budget)
        previous = self.collect()
        self._collect = self._sample(hidden, logits, req_indices, depths, result)
        return previous

    @torch.inference_mode()
    def score(self, scheduled: SchedulerOutput) -> Tensor:
        """Run a step without sampling, and return the logits of all its rows."""
        self.transfer.next_step()
        self.request_table.apply(scheduled)
        return self.model.decoder.logits(self._forward(scheduled, self._layout(scheduled), {})).cpu()

    def collect(self) -> ModelRunnerOutput:
        """Wait for the step that was launched last."""
        collect, self._collect = self._collect, ModelRunnerOutput
        return collect()

    def _hidden_states(
        self, scheduled: SchedulerOutput, failures: dict[int, DespinaError]
    ) -> tuple[np.ndarray, np.ndarray, Tensor]:
        """Return the requests, depths and hidden states of the rows to sample. All logits would take GBs."""
        # A rewound token is not computed again, which would advance a recurrent state twice.
        if rewound := set(scheduled.rewound).difference(scheduled.freed_indices):
            last_requests, last_hidden = self.sampled_from
            rows = np.flatnonzero(np.isin(last_requests, list(rewound)))
            kept = last_requests[rows], np.zeros_like(rows), last_hidden[self.transfer.upload(rows)]
            if not (chunks := [chunk for chunk in scheduled.chunks if chunk[0] not in rewound]):
                return kept
            new = self._hidden_states(replace(scheduled, rewound=[], chunks=chunks), failures)
            return np.append(new[0], kept[0]), np.append(new[1], kept[1]), torch.cat([new[2], kept[2]])
        layout = self._layout(scheduled)
        if self.request_table.logits_processors:
            self.sampler.start_grammars(layout.sampled_requests)
        is_some = len(layout.sampled_rows) < len(layout.arrays.token_ids) or scheduled.proposals
        own = self.transfer.upload(layout.sampled_rows) if is_some else None
        if not (self.request_table.num_prompt_logprobs or self.keeps_hidden_states):
            return layout.sampled_requests, layout.depths, self._forward(scheduled, layout, failures, own)
        hidden = self._forward(scheduled, layout, failures)
        if self.request_table.num_prompt_logprobs:
            self._scorer.score(layout.prompt_chunks, hidden)
        if self.keeps_hidden_states:
            self.hidden_states = HiddenStates(layout.chunks, hidden)
        return layout.sampled_requests, layout.depths, _chosen(hidden, own)

    def _layout(self, scheduled: SchedulerOutput) -> StepLayout:
        chunks, table = scheduled.chunks, self.request_table
        if (
            self.graphs
            and len(chunks) < self._max_split_rows
            and len(chunks) < sum(end - start for _, start, end in chunks) <= self._max_split_rows
            and all(
                start >= table.num_prompt_tokens[at] and not table.prompts[at].cross
                for at, start, _ in chunks
            )
        ):
            chunks = [(req_index, at, at + 1) for req_index, start, end in chunks for at in range(start, end)]
        advanced = self._last_layout and self._last_layout.advanced(chunks, table)
        self._last_layout = advanced or StepLayout(
            chunks, table, self.pool.layout.groups, self.pool.block_size
        )
        return self._last_layout

    def _forward(
        self,
        scheduled: SchedulerOutput,
        layout: StepLayout,
        failures: dict[int, DespinaError],
        rows: Tensor | None = None,
    ) -> Tensor:
        """Run the decoder, as a graph where there is one for the step. Return these `rows`, or all."""
        is_mixed = layout.bounds.max_queries > 1 or bool(scheduled.admissions or layout.prompt_chunks)
        graphs = self.graphs if self.graphs and self.graphs.covers(layout, is_mixed) else None
        if graphs and not is_mixed:
            return _chosen(graphs.run(layout), rows)
        self._store_cross_keys(scheduled, failures)
        token_ids = with_sampled_tokens(self.transfer.upload(layout.arrays.token_ids), self._sampled)
        embeddings = self._embed(token_ids, layout, failures)
        if graphs:
            return _chosen(graphs.run(layout, embeddings), rows)
        arrays, groups, upload = layout.arrays, self.pool.layout.groups, self.transfer.upload
        planned = active_groups(groups, layout.bounds) if self._planners else []
        plans = {group: self._planners[group].plan(arrays.key_ranges(group), upload) for group in planned}
        self._select_adapters(arrays.adapters)
        inputs = step_inputs(arrays.send(self.transfer), self.pool, layout.bounds, plans)
        inputs.token_ids = token_ids
        decoder = self.model.decoder
        # LoRA's masks have all rows, and other ranks do not know whether rank 0 needs all.
        is_plain = decoder.can_drop_rows and self.model.shard.num_ranks == 1 and not arrays.adapters.any()
        if rows is None or not is_plain:
            return _chosen(decoder(embeddings, inputs, self.pool.layers), rows)
        inputs.output_rows = rows if len(rows) else rows.new_zeros(1)  # not every kernel takes no rows
        return decoder(embeddings, inputs, self.pool.layers)[: len(rows)]

    def _embed(self, token_ids: Tensor, layout: StepLayout, failures: dict[int, DespinaError]) -> Tensor:
        """Embed the step's tokens, and write the media's embeddings over their placeholders."""
        upload, decoder = self.transfer.upload, self.model.decoder
        inline = [
            (chunk, item)
            for chunk in layout.prompt_chunks
            for item in self.request_table.prompts[chunk.req_index].media
            if item.overlaps(chunk.start, chunk.end)
        ]
        # A request whose media fail goes through the step with the others, and the scheduler then drops it.
        encoded = self._encode([(chunk.req_index, item) for chunk, item in inline], failures)
        embeddings, spec = decoder.embed(token_ids), decoder.spec
        if spec.num_deepstack:
            embeddings = F.pad(embeddings, (0, spec.media_size - spec.hidden_size))
        for chunk, item in inline:
            if chunk.req_index not in failures:
                first, end = item.positions.searchsorted([chunk.start, chunk.end])
                rows = upload(item.positions[first:end] + chunk.row_offset)
                embeddings[rows] = encoded[item.key][first:end]
        return embeddings

    def _store_cross_keys(self, scheduled: SchedulerOutput, failures: dict[int, DespinaError]) -> None:
        """Store new requests' cross-attention KV a few items at a time: 64 images' embeddings take GBs."""
        table, decoder, pool = self.request_table, self.model.decoder, self.pool
        wanted = [
            (req_index, item)
            for req_index, request, *_ in scheduled.admissions
            if request.prompt.cross
            for item in request.prompt.cross.media
        ]
        group = next((at for at, one in enumerate(pool.layout.groups) if one.is_cross), 0)
        while wanted:
            count = max(1, _CROSS_KEYS_AT_ONCE // len(wanted[0][1].positions))
            batch, wanted = wanted[:count], wanted[count:]
            encoded = self._encode(batch, failures)
            for req_index, item in batch:
                if req_index not in failures:
                    slots = table.block_tables[group].slots(req_index, item.positions, pool.block_size)
                    self._select_adapters(np.full(len(slots), table.adapters[req_index]))
                    decoder.store_cross_keys(encoded[item.key], self.transfer.upload(slots), pool.layers)

    def _select_adapters(self, row_adapters: np.ndarray) -> None:
        if self.adapters:
            self.adapters.select(self.transfer.upload(row_adapters) if row_adapters.any() else None)

    def _encode(
        self, wanted: list[tuple[int, MediaItem]], failures: dict[int, DespinaError]
    ) -> dict[bytes, Tensor]:
        return self.encoder_cache.fetch(wanted, failures)

    def _run_sampler(
        self, logits: Tensor, req_indices: np.ndarray, depths: np.ndarray, failures: dict[int, DespinaError]
    ) -> tuple[Tensor, list[Tensor]]:
        return self.sampler.sample(logits, req_indices, failures, depths)

    def _sample(
        self, hidden: Tensor, logits: Tensor, rows: np.ndarray, depths: np.ndarray, result: ModelRunnerOutput
    ) -> Callable[[], ModelRunnerOutput]:
        """Start sampling for the requests in `rows`. Return a function that waits, and fills `result`."""
        token_ids, ranking = self._run_sampler(logits, rows, depths, result.failures)
        count = len(req_indices := self.sampled_from[0])
        self._sampled[:count].copy_(token_ids[:count])
        unsampled = self.sampler.unsampled
        table, decoder = self.request_table, self.model.decoder
        positions = table.append_placeholders(req_indices)
        num_logprobs, sizes = table.sampling["num_logprobs"][rows], table.embedding_sizes[req_indices]
        pooled = sizes.nonzero()[0]
        vectors = [decoder.head_input(hidden[self.transfer.upload(pooled)]).float()] if len(pooled) else []
        wait, scores = self.transfer.download([token_ids, *ranking, *vectors]), self._scorer.take()

        def collect() -> ModelRunnerOutput:
            chosen, *others = wait()
            result.prompt_logprobs = {req_index: read() for req_index, read in scores.items()}
            table.fill_placeholders(req_indices, positions, chosen[:count])
            result.token_ids = dict(zip(req_indices.tolist(), chosen[:count].tolist(), strict=True))
            for req_index in unsampled:
                del result.token_ids[req_index]
            if vectors:
                for row, vector in zip(pooled, others.pop(), strict=True):
                    result.embeddings[int(req_indices[row])] = vector[: sizes[row]]
            ranked = {}  # by row
            if ranking:
                wanted = np.flatnonzero(num_logprobs >= 0)
                ranked = dict(zip(wanted.tolist(), ranked_tokens(num_logprobs[wanted], *others), strict=True))
                result.logprobs = {int(rows[row]): tokens for row, tokens in ranked.items() if row < count}
            if count < len(rows):
                checked = rows.tolist(), depths.tolist(), chosen.tolist(), map(ranked.get, range(len(rows)))
                self._accept(list(zip(*checked, strict=True))[count:], result)
            return result

        return collect

    def _accept(
        self, checked: list[tuple[int, int, int, list[RankedToken] | None]], result: ModelRunnerOutput
    ) -> None:
        """Keep a row's sample if every proposal before it is what the model sampled in its place."""
        table = self.request_table
        for req_index, depth, token_id, logprobs in checked:
            further = result.further.setdefault(req_index, [])
            last = further[-1][0] if further else result.token_ids.get(req_index)
            if len(further) == depth - 1 and last == table.proposals[req_index][depth - 1] and token_id >= 0:
                further.append((token_id, logprobs))
                table.extend(req_index, [token_id])
