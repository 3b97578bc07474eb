"""Executes a scheduler output: prepares the inputs, then runs the encoder, the decoder and the sampler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops.interface import Recorder
from despina.engine.runner.device_tokens import DeviceTokens
from despina.engine.runner.encoder_cache import EncoderCache
from despina.engine.runner.graphs import DecoderGraphs
from despina.engine.runner.kv_pool import KVLayout, KVPool
from despina.engine.runner.layout import StepLayout, active_groups, step_inputs
from despina.engine.runner.lora_manager import LoRAManager
from despina.engine.runner.request_table import RequestTable
from despina.engine.runner.samples import Samples
from despina.engine.runner.sampling.prompt_logprobs import PromptScorer
from despina.engine.runner.sampling.sampler import Sampler, ranked_tokens
from despina.engine.runner.shift import PositionShift, Shift, TokenShift
from despina.engine.runner.tentative_proposals import TentativeProposals
from despina.engine.runner.transfer import Transfer
from despina.engine.scheduler.output import Chunk, ModelRunnerOutput, SchedulerOutput
from despina.engine.scheduler.request import MediaItem
from despina.engine.weights.loader import Model
from despina.errors import DespinaError

_CROSS_KEYS_AT_ONCE = 1 << 14


class HiddenStates(NamedTuple):
    """The final hidden states of all of a step's rows."""

    chunks: np.ndarray  # each row is a PromptChunk's four numbers, decodes included
    rows: Tensor

    def shifted(self, shifts: dict[int, int]) -> "HiddenStates":
        """Move each chunk on by the number of positions that `shifts` gives for its request index."""
        chunks = []
        for req_index, start, end, row_offset in self.chunks.tolist():
            shift = shifts.get(req_index, 0)
            chunks.append((req_index, start + shift, end + shift, row_offset - shift))
        return HiddenStates(np.array(chunks), self.rows)


class Guesses(NamedTuple):
    """The sampled rows of a step that the host does not wait for."""

    rows: np.ndarray  # their numbers among all of the step's rows
    req_indices: np.ndarray
    depths: np.ndarray
    hidden: Tensor
    token_ids: Tensor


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
        self.device_tokens = DeviceTokens(max_num_reqs, device)
        self.sampler = Sampler(self.request_table, self.transfer, model.ops, self.device_tokens)
        self.encoder_cache = EncoderCache(model, self.transfer)
        self._scorer = PromptScorer(self.request_table, self.transfer, model.decoder.logits)
        self.graphs: DecoderGraphs | None = None
        shapes, planner = spec.op_shapes(device, model.dtype, block_size), model.ops.attention_planner
        self._planners = [planner(one.fit(shapes)) for one in self.pool.layout.specs] if planner else []
        self._max_num_reqs = max_num_reqs
        self.samples: Samples | None = None  # of the last step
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
            model=self.model,
            pool=self.pool,
            transfer=self.transfer,
            planners=self._planners,
            device_tokens=self.device_tokens,
            context_length=self.context_length,
            adapters=self.adapters,
            record=record,
            max_decodes=max(self._max_num_reqs, self._max_split_rows),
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
    def launch(self, scheduled: SchedulerOutput, drafts: Tensor | None = None) -> ModelRunnerOutput:
        """Start a step, and return the result of the one before.

        The decoder is queued before that result is awaited, so the device is never idle. The sampler is
        queued after it, so penalties and grammars know every token. `drafts` has the tokens of the proposals
        that are DRAFTED, by request index.
        """
        self.transfer.next_step()
        self.request_table.apply(scheduled)
        if self.adapters and scheduled.admissions:
            self.adapters.activate(set(self.request_table.adapters.tolist()))
        if not scheduled.chunks:
            self.encoder_cache.drop_job()
            return self.collect()
        result = ModelRunnerOutput()
        proposals = TentativeProposals(scheduled, self.request_table)
        proposals.receive_drafts(drafts, self._share_drafts, self.device_tokens, self.transfer)
        req_indices, depths, hidden = self._hidden_states(scheduled, result.failures)
        count = len(depths) - np.count_nonzero(depths)
        self.sampled_from = req_indices[:count], hidden[:count]
        logits = self.model.decoder.logits(hidden)
        if scheduled.encode_ahead:
            self.encoder_cache.advance(scheduled.encode_ahead, scheduled.encoder_budget)
        previous = self.collect()
        if scheduled.proposals or scheduled.unsettled:
            proposals.confirm()
            self._catch_up(scheduled, previous, req_indices)
            rows = np.flatnonzero(self.request_table.has_proposals(req_indices, depths))
            if len(rows) < len(depths):  # the others were set aside in vain
                logits = logits[self.transfer.upload(rows)]
                req_indices = req_indices[rows]
                depths = depths[rows]
        self._collect = self._sample(hidden, logits, req_indices, depths, result)
        return previous

    @torch.inference_mode()
    def guess(self, chunks: list[Chunk]) -> Guesses:
        """Queue a step of a draft model, and leave its tokens on the device. See `without_waiting`."""
        scheduled = SchedulerOutput(chunks=chunks)
        layout = self._layout(scheduled)
        hidden = self._forward(scheduled, layout, {}, self.transfer.upload(layout.sampled_rows))
        logits = self.model.decoder.logits(hidden)
        token_ids, _ = self.sampler.sample(logits, layout.sampled_requests, {}, layout.depths)
        return Guesses(layout.sampled_rows, layout.sampled_requests, layout.depths, hidden, token_ids)

    @contextmanager
    def without_waiting(self) -> Iterator[None]:
        """Queue any number of guesses as one step, which has one pinned buffer and no result."""
        self.transfer.next_step()
        yield
        self.collect()  # the step before, so that the next may have its buffer
        wait = self.transfer.download([])

        def collect() -> ModelRunnerOutput:
            wait()
            return ModelRunnerOutput()

        self._collect = collect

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

    def _share_drafts(self, drafts: Tensor) -> None:
        """Send `drafts` from rank 0 to any other ranks."""

    def _catch_up(
        self, scheduled: SchedulerOutput, previous: ModelRunnerOutput, req_indices: np.ndarray
    ) -> None:
        """Use the tokens of the `previous` step, which only the device knew when the decoder was queued."""
        if self.request_table.logits_processors:
            self.sampler.start_grammars(req_indices)
        if self.hidden_states and scheduled.unsettled and not self.pool.states:  # see PositionShift
            shifts = {req_index: len(previous.further[req_index]) for req_index in scheduled.unsettled}
            self.hidden_states = self.hidden_states.shifted(shifts)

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
        shift = self._shift(scheduled, layout)
        if self.request_table.logits_processors:
            self.sampler.start_grammars(layout.sampled_requests)
        is_some = len(layout.sampled_rows) < len(layout.arrays.token_ids) or scheduled.proposals
        own = self.transfer.upload(layout.sampled_rows) if is_some else None
        if shift and own is not None:
            own = shift.correct_sampled_rows(own)
        if not (self.request_table.num_prompt_logprobs or self.keeps_hidden_states):
            hidden = self._forward(scheduled, layout, failures, own, shift)
            return layout.sampled_requests, layout.depths, hidden
        hidden = self._forward(scheduled, layout, failures, None, shift)
        if self.request_table.num_prompt_logprobs:
            self._scorer.score(layout.prompt_chunks, hidden)
        if self.keeps_hidden_states:
            self.hidden_states = HiddenStates(layout.chunks, hidden)
        return layout.sampled_requests, layout.depths, _chosen(hidden, own)

    def _layout(self, scheduled: SchedulerOutput) -> StepLayout:
        chunks, table = scheduled.chunks, self.request_table
        if scheduled.unsettled and self.pool.states:
            chunks = TokenShift.with_spare_rows(chunks, scheduled.unsettled)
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
        shift: Shift | None = None,
    ) -> Tensor:
        """Run the decoder, as a graph where there is one for the step. Return these `rows`, or all."""
        is_mixed = layout.bounds.max_queries > 1 or bool(scheduled.admissions or layout.prompt_chunks)
        graphs = self.graphs if self.graphs and self.graphs.covers(layout, is_mixed) else None
        if graphs and not is_mixed:
            return _chosen(graphs.run(layout, shift), rows)
        self._store_cross_keys(scheduled, failures)
        token_ids = self.device_tokens.resolve(self.transfer.upload(layout.arrays.token_ids))
        if shift:
            shift.correct_tokens(token_ids)
        embeddings = self._embed(token_ids, layout, failures)
        if graphs:
            return _chosen(graphs.run(layout, shift, embeddings), rows)
        arrays, groups, upload = layout.arrays, self.pool.layout.groups, self.transfer.upload
        planned = active_groups(groups, layout.bounds) if self._planners else []
        plans = {group: self._planners[group].plan(arrays.key_ranges(group), upload) for group in planned}
        self._select_adapters(arrays.adapters)
        inputs = step_inputs(arrays.send(self.transfer), self.pool, layout.bounds, plans)
        inputs.token_ids = token_ids
        if shift:
            shift.apply(inputs, self._planners, plans)
        decoder = self.model.decoder
        # LoRA's masks have all rows, and other ranks do not know whether rank 0 needs all.
        is_plain = decoder.can_drop_rows and self.model.shard.num_ranks == 1 and not arrays.adapters.any()
        if rows is None or not is_plain:
            return _chosen(decoder(embeddings, inputs, self.pool.layers), rows)
        inputs.output_rows = rows if len(rows) else rows.new_zeros(1)  # not every kernel takes no rows
        return decoder(embeddings, inputs, self.pool.layers)[: len(rows)]

    def _shift(self, scheduled: SchedulerOutput, layout: StepLayout) -> Shift | None:
        unsettled = scheduled.unsettled
        if not unsettled:
            return None
        assert self.samples
        upload = self.transfer.upload
        if self.pool.states:
            return TokenShift(layout, unsettled, self.samples, upload, self.device_tokens)
        return PositionShift(layout, unsettled, self.samples, upload, self.request_table, self.pool)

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
        unsampled = self.sampler.unsampled
        table, decoder, upload = self.request_table, self.model.decoder, self.transfer.upload
        self.samples = samples = Samples(token_ids, rows, depths, table.proposals, self._max_num_reqs)
        newest, accepted = token_ids[:count], []
        if samples.proposals:
            outcome = samples.outcome(upload)
            newest = outcome.token_ids[upload(req_indices), outcome.num_accepted[upload(req_indices)]]
            accepted = [outcome.num_accepted]
            table.unsettled = set(samples.proposals)
        self.device_tokens.newest[:count].copy_(newest)
        positions = table.append_placeholders(req_indices)
        num_logprobs, sizes = table.sampling["num_logprobs"][rows], table.embedding_sizes[req_indices]
        pooled = sizes.nonzero()[0]
        vectors = [decoder.head_input(hidden[upload(pooled)]).float()] if len(pooled) else []
        wait = self.transfer.download([token_ids, *ranking, *vectors, *accepted])
        scores = self._scorer.take()

        def collect() -> ModelRunnerOutput:
            chosen, *others = wait()
            num_accepted = others.pop().tolist() if accepted else []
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
            for req_index in samples.proposals:
                further_rows = samples.rows[req_index, 1 : 1 + num_accepted[req_index]].tolist()
                result.further[req_index] = [(int(chosen[row]), ranked.get(row)) for row in further_rows]
                table.settle(req_index, chosen[further_rows].tolist())
            return result

        return collect
