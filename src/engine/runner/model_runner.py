"""Executes a step: prepares the inputs, then runs the encoder, the decoder and the sampler."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.engine.kv_cache.inputs import active_groups
from despina.engine.kv_cache.pool import KVLayout, KVPool
from despina.engine.layers.model import Model
from despina.engine.ops.interface import AttentionPlanner, Recorder
from despina.engine.request import MediaItem
from despina.engine.runner.adapters import Adapters
from despina.engine.runner.connector import OpenJobs
from despina.engine.runner.device_tokens import DeviceTokens
from despina.engine.runner.encoder_cache import EncoderCache
from despina.engine.runner.graphs import DecoderGraphs
from despina.engine.runner.layout import StepLayout
from despina.engine.runner.media_inputs import Failures, insert_media, store_cross_keys
from despina.engine.runner.pending_output import PendingOutput
from despina.engine.runner.pooling import RequestPooler
from despina.engine.runner.request_table import RequestTable
from despina.engine.runner.row_adapters import RowAdapters
from despina.engine.runner.samples import Samples
from despina.engine.runner.sampling.processors import start_grammars
from despina.engine.runner.sampling.prompt_logprobs import PromptScorer
from despina.engine.runner.sampling.sampler import Sampler, SamplerOutput
from despina.engine.runner.shift import PositionShift, Shift, TokenShift
from despina.engine.runner.step import HiddenStates, SampledFrom, Step, StepResult
from despina.engine.runner.step_arrays import step_inputs
from despina.engine.runner.tentative_proposals import TentativeProposals
from despina.engine.runner.transfer import Transfer
from despina.engine.scheduler.output import ModelRunnerOutput, SchedulerOutput


class DecodedRows(NamedTuple):
    """The decoder's output for the rows to sample. The logits of all a step's rows would take gigabytes."""

    req_indices: np.ndarray
    depths: np.ndarray  # how many of its request's proposals each row follows. Rows of depth 0 come first
    hidden: Tensor
    hidden_states: HiddenStates | None = None  # of all the rows, if the step wants them


def _select_rows(hidden: Tensor, rows: Tensor | None) -> Tensor:
    return hidden if rows is None else hidden[rows]


class ModelRunner:
    """Runs one model's steps on one device, and owns its KV pool and the state of its requests.

    `launch` is the one way in and out: it takes a `Step`, and returns a `StepResult`. Between steps, only
    commands change a runner (see commands.py).
    """

    def __init__(
        self,
        model: Model,
        num_blocks: int,
        block_size: int,
        max_num_reqs: int,
        context_length: int,
        adapters: Adapters | None = None,
        *,
        max_speculative_rows: int = 0,
        headroom: int = 0,
    ) -> None:
        """Allocate the KV pool.

        A step with proposals has up to `max_speculative_rows`. `headroom` is the bytes that steps need
        beside the weights and the pool, for `reserve_headroom`.
        """
        self.model = model
        self.adapters = adapters
        self.context_length = context_length
        self.max_num_reqs = max_num_reqs
        self._headroom = headroom

        device = model.device
        kv_layout = KVLayout.of(model.decoder.spec, block_size, model.kv_dtype)
        self.transfer = Transfer(device)
        self.pool = KVPool(kv_layout, num_blocks, device)
        self.copy_jobs = OpenJobs(model.shard.num_ranks)
        self.can_roll_back = kv_layout.can_roll_back  # a recurrent state cannot forget rejected proposals
        self.request_table = RequestTable(max_num_reqs, context_length, self.pool)
        variants = adapters.variants if adapters else None
        self.encoder_cache = EncoderCache(model, self.transfer, variants)
        self.graphs: DecoderGraphs | None = None

        table = self.request_table
        self._device_tokens = DeviceTokens(max_num_reqs, device)
        self._sampler = Sampler(table, self.transfer, model.ops, self._device_tokens)
        self._row_adapters = RowAdapters(model.decoder, adapters, table, self.transfer.upload)
        self._scorer = PromptScorer(table, self.transfer, self._row_adapters.logits)
        self._pooler = RequestPooler(model.pooler, table, self.transfer.upload)
        self._planners = self._make_planners(block_size)
        # A CPU records only decodes, and replays a step with proposals as one that has a decode for each row.
        self._max_rows_as_decodes = 0 if self._planners else max_speculative_rows

        # What a step needs from the one before.
        self._last_layout: StepLayout | None = None
        self._last_samples: Samples | None = None
        self._last_sampled_from = SampledFrom(np.zeros(0, np.int32), model.like)
        self._collect_last: Callable[[], ModelRunnerOutput] = ModelRunnerOutput

    def _make_planners(self, block_size: int) -> list[AttentionPlanner]:
        """Return a planner for each attention group, or none if the ops need no plans."""
        model = self.model
        make_planner = model.ops.attention_planner
        if not make_planner:
            return []
        shapes = model.decoder.spec.op_shapes(model.device, model.dtype, block_size)
        return [make_planner(spec.fit(shapes)) for spec in self.pool.layout.specs]

    # Start-up

    @torch.inference_mode()
    def capture_graphs(self, record: Recorder) -> None:
        """Record the encoder's and the decoder's graphs. If this raises, call `drop_graphs`."""
        if self.model.ops.capturable:
            self.encoder_cache.runner.capture_graphs(record)
        self.graphs = DecoderGraphs(
            model=self.model,
            pool=self.pool,
            transfer=self.transfer,
            planners=self._planners,
            device_tokens=self._device_tokens,
            context_length=self.context_length,
            adapters=self.adapters,
            record=record,
            max_decodes=max(self.max_num_reqs, self._max_rows_as_decodes),
        )

    def drop_graphs(self) -> None:
        """Go on without graphs. The encoder's go too, since they share a cuBLAS workspace with the rest."""
        self.graphs = None
        self.encoder_cache.runner.graphs.clear()

    def reserve_headroom(self) -> None:
        """Keep the activation peak in torch's allocator, so that later models do not count it as free."""
        torch.empty(self._headroom, dtype=torch.uint8, device=self.model.device)

    # A step

    @torch.inference_mode()
    def launch(self, step: Step) -> StepResult:
        """Queue `step` on the device, and return without waiting for it.

        The step before is awaited in the middle. The decoder is queued before that, so the device is never
        idle. The sampler is queued after it, so penalties and grammars know every token.
        """
        scheduled = step.scheduled
        self.copy_jobs.start(scheduled.copy_jobs)
        result = self._launch(step)
        if self.copy_jobs:
            return result._replace(ended_jobs=self.copy_jobs.take_ended(is_idle=not scheduled.chunks))
        return result

    def _launch(self, step: Step) -> StepResult:
        scheduled = step.scheduled
        table = self.request_table
        self.transfer.next_step()
        table.apply(scheduled)
        self._pooler.free(scheduled.freed_indices)
        if self.adapters and scheduled.admissions:
            self.adapters.activate(set(table.adapters.tolist()))
        if not scheduled.chunks:
            self.encoder_cache.drop_job()
            self._await_last_step()
            return StepResult()

        # Queue the decoder, and any encoder work for a later step.
        failures: Failures = {}
        proposals = TentativeProposals(scheduled, table)
        proposals.receive_drafts(step.drafts, self._share_drafts, self._device_tokens, self.transfer)
        decoded = self._decode(step, failures)
        num_sampled = len(decoded.depths) - np.count_nonzero(decoded.depths)
        self._last_sampled_from = SampledFrom(decoded.req_indices[:num_sampled], decoded.hidden[:num_sampled])
        logits = self._logits(decoded)
        if scheduled.encode_ahead:
            self.encoder_cache.advance(scheduled.encode_ahead, scheduled.encoder_budget)

        # Learn the tokens of the step before, and so which of this step's proposals hold.
        previous = self._await_last_step()
        if logits is not None and (scheduled.proposals or scheduled.unsettled):
            proposals.confirm()
            if table.logits_processors:
                start_grammars(table, decoded.req_indices)
            decoded = self._shift_hidden_states(decoded, scheduled, previous)
            if table.proposals != scheduled.proposals:
                decoded, logits = self._drop_withdrawn_rows(decoded, logits)

        return self._sample(decoded, logits, failures)

    def _logits(self, decoded: DecodedRows) -> Tensor | None:
        """Queue the head, unless all the rows are pooled."""
        poolings = self.request_table.poolings
        if poolings and all(req_index in poolings for req_index in decoded.req_indices.tolist()):
            return None
        return self._row_adapters.logits(decoded.hidden, decoded.req_indices)

    def _await_last_step(self) -> ModelRunnerOutput:
        collect = self._collect_last
        self._collect_last = ModelRunnerOutput
        return collect()

    def _shift_hidden_states(
        self, decoded: DecodedRows, scheduled: SchedulerOutput, previous: ModelRunnerOutput
    ) -> DecodedRows:
        """Give the hidden states the positions to which a `PositionShift` has moved them on the device."""
        if not (decoded.hidden_states and scheduled.unsettled and self.can_roll_back):
            return decoded
        shifts = {}
        for req_index in scheduled.unsettled:
            shifts[req_index] = len(previous.further[req_index])
        return decoded._replace(hidden_states=decoded.hidden_states.shifted(shifts))

    def _drop_withdrawn_rows(self, decoded: DecodedRows, logits: Tensor) -> tuple[DecodedRows, Tensor]:
        """Drop the rows that were set aside for proposals, and have turned out to hold none.

        `hidden` stays whole. Only its rows of depth 0 are read from here on, and those keep their places.
        """
        is_kept = self.request_table.has_proposals(decoded.req_indices, decoded.depths)
        rows = np.flatnonzero(is_kept)
        if len(rows) == len(is_kept):
            return decoded, logits
        kept = decoded._replace(req_indices=decoded.req_indices[rows], depths=decoded.depths[rows])
        return kept, logits[self.transfer.upload(rows)]

    # The decoder

    def _decode(self, step: Step, failures: Failures) -> DecodedRows:
        """Queue the decoder for all chunks but the rewound ones, which keep the last step's hidden states.

        Computing a rewound token again would advance a recurrent state twice.
        """
        scheduled = step.scheduled
        rewound = set(scheduled.rewound).difference(scheduled.freed_indices)
        if not rewound:
            return self._decode_chunks(step, failures)

        last = self._last_sampled_from
        rows = np.flatnonzero(np.isin(last.req_indices, list(rewound)))
        kept = DecodedRows(
            req_indices=last.req_indices[rows],
            depths=np.zeros_like(rows),
            hidden=last.hidden[self.transfer.upload(rows)],
        )
        chunks = []
        for req_index, start, end in scheduled.chunks:
            if req_index not in rewound:
                chunks.append((req_index, start, end))
        if not chunks:
            return kept
        others = replace(scheduled, chunks=chunks)
        new = self._decode_chunks(step._replace(scheduled=others), failures)
        return DecodedRows(
            req_indices=np.append(new.req_indices, kept.req_indices),
            depths=np.append(new.depths, kept.depths),
            hidden=torch.cat([new.hidden, kept.hidden]),
            hidden_states=new.hidden_states,
        )

    def _decode_chunks(self, step: Step, failures: Failures) -> DecodedRows:
        scheduled = step.scheduled
        table = self.request_table
        layout = self._layout(scheduled)
        shift = self._shift(scheduled, layout)
        if table.logits_processors:
            start_grammars(table, layout.sampled_requests)

        sampled_rows = None  # stands for all the rows, in order
        num_rows = len(layout.arrays.token_ids)
        is_reordered = scheduled.proposals and (shift or len(layout.chunks) > 1)
        if is_reordered or len(layout.sampled_rows) < num_rows:
            sampled_rows = self.transfer.upload(layout.sampled_rows)
            if shift:
                sampled_rows = shift.correct_sampled_rows(sampled_rows)

        hidden_states = None
        pools_all_rows = table.poolings and self._pooler.needs_all_rows(layout.prompt_chunks)
        if table.num_prompt_logprobs or step.wants_hidden_states or pools_all_rows:
            all_hidden = self._forward(scheduled, layout, failures, None, shift)
            if table.num_prompt_logprobs:
                self._scorer.score(layout.prompt_chunks, all_hidden)
            if pools_all_rows:
                self._pooler.pool_all_tokens(layout.prompt_chunks, all_hidden)
            if step.wants_hidden_states:
                hidden_states = HiddenStates(layout.chunks, all_hidden)
            hidden = _select_rows(all_hidden, sampled_rows)
        else:
            hidden = self._forward(scheduled, layout, failures, sampled_rows, shift)
        if table.poolings:
            self._pooler.pool_last_tokens(layout.sampled_requests, hidden)
        return DecodedRows(layout.sampled_requests, layout.depths, hidden, hidden_states)

    def _layout(self, scheduled: SchedulerOutput) -> StepLayout:
        chunks = scheduled.chunks
        table = self.request_table
        if scheduled.unsettled and not self.can_roll_back:
            chunks = TokenShift.with_spare_rows(chunks, scheduled.unsettled)
        layout = self._last_layout
        if not (layout and layout.advance(chunks, table)):
            layout = StepLayout(chunks, table, self.pool.layout.groups)
        self._last_layout = layout
        return layout

    def _shift(self, scheduled: SchedulerOutput, layout: StepLayout) -> Shift | None:
        """Return the correction for the chunks that follow proposals in flight, if there are any."""
        unsettled = scheduled.unsettled
        if not unsettled:
            return None
        in_flight = self._last_samples
        assert in_flight
        upload = self.transfer.upload
        table = self.request_table
        if self.can_roll_back:
            return PositionShift(layout, unsettled, in_flight, upload, table)
        return TokenShift(layout, unsettled, in_flight, upload, table, self._device_tokens)

    def _forward(
        self,
        scheduled: SchedulerOutput,
        layout: StepLayout,
        failures: Failures,
        rows: Tensor | None = None,
        shift: Shift | None = None,
    ) -> Tensor:
        """Queue the decoder, as a graph if there is one for the step. Return these `rows`, or all."""
        has_prompts = bool(scheduled.admissions or layout.prompt_chunks)
        are_decodes = layout.bounds.max_queries == 1 or len(layout.row_requests) <= self._max_rows_as_decodes
        is_mixed = has_prompts or not are_decodes
        graphs = self.graphs
        if graphs and not graphs.covers(layout, is_mixed):
            graphs = None
        if graphs and not is_mixed:  # a graph of decodes embeds its tokens by itself
            return _select_rows(graphs.run(layout, shift), rows)

        store_cross_keys(
            decoder=self.model.decoder,
            admissions=scheduled.admissions,
            table=self.request_table,
            pool=self.pool,
            encode=self._encode,
            with_adapters=self._row_adapters.given,
            upload=self.transfer.upload,
            failures=failures,
        )
        token_ids = self.transfer.upload(layout.arrays.token_ids)
        token_ids = self._device_tokens.resolve(token_ids)
        if shift:
            shift.correct_tokens(token_ids)
        embeddings = insert_media(
            decoder=self.model.decoder,
            embeddings=self._row_adapters.embed(token_ids, layout.arrays.adapters),
            prompt_chunks=layout.prompt_chunks,
            table=self.request_table,
            encode=self._encode,
            upload=self.transfer.upload,
            failures=failures,
        )
        if graphs:
            return _select_rows(graphs.run(layout, shift, embeddings), rows)
        return self._forward_eagerly(layout, token_ids, embeddings, rows, shift)

    def _forward_eagerly(
        self,
        layout: StepLayout,
        token_ids: Tensor,
        embeddings: Tensor,
        rows: Tensor | None,
        shift: Shift | None,
    ) -> Tensor:
        decoder = self.model.decoder
        arrays = layout.arrays
        plans = {}
        if self._planners:
            for group in active_groups(self.pool.layout.groups, layout.bounds):
                planner = self._planners[group]
                plans[group] = planner.plan(arrays.key_ranges(group), self.transfer.upload)
        inputs = step_inputs(arrays.send(self.transfer), self.pool, layout.bounds, plans)
        inputs.token_ids = token_ids
        if shift:
            shift.apply(inputs, self._planners, plans)

        # The last layer may skip the rows that are not wanted. But LoRA's masks have all rows, and other
        # ranks do not know whether rank 0 needs all.
        is_alone = self.model.shard.num_ranks == 1
        can_drop_rows = decoder.can_drop_rows and is_alone and not arrays.adapters.any()
        if rows is None or not can_drop_rows:
            with self._row_adapters.given(arrays.adapters):
                hidden = decoder(embeddings, inputs, self.pool.layers)
            return _select_rows(hidden, rows)
        inputs.output_rows = rows
        if len(rows) == 0:  # not every kernel takes no rows
            inputs.output_rows = rows.new_zeros(1)
        hidden = decoder(embeddings, inputs, self.pool.layers)
        return hidden[: len(rows)]

    # The sampler

    def _sample(self, decoded: DecodedRows, logits: Tensor | None, failures: Failures) -> StepResult:
        """Queue the sampler, leave the newest tokens for the next step, and start to download the results."""
        table = self.request_table
        if logits is None:
            no_tokens = decoded.hidden.new_zeros(len(decoded.req_indices), dtype=torch.int64)
            sampler_output = SamplerOutput(no_tokens, ranking=[])
        else:
            sampler_output = self._run_sampler(logits, decoded, failures)
        samples = Samples(
            token_ids=sampler_output.token_ids,
            req_indices=decoded.req_indices,
            depths=decoded.depths,
            proposals=table.proposals,
            max_num_reqs=self.max_num_reqs,
        )
        self._device_tokens.set_newest(partial(samples.newest, self.transfer.upload))
        pending = PendingOutput(
            table,
            self.transfer,
            samples=samples,
            sampler_output=sampler_output,
            pooled=self._pooler.take(),
            prompt_scores=self._scorer.take(),
            failures=failures,
        )
        self._last_samples = samples
        self._collect_last = pending.collect
        return StepResult(
            collect=pending.collect,
            samples=samples,
            sampled_from=self._last_sampled_from,
            unsampled=sampler_output.unsampled,
            hidden_states=decoded.hidden_states,
        )

    # What only rank 0 computes. With tensor parallelism, `RankRunner` broadcasts each of these.

    def _share_drafts(self, drafts: Tensor) -> None:
        """Send `drafts` from rank 0 to any other ranks."""

    def _encode(self, wanted: list[tuple[int, MediaItem]], failures: Failures) -> dict[bytes, Tensor]:
        return self.encoder_cache.fetch(wanted, failures)

    def _run_sampler(self, logits: Tensor, decoded: DecodedRows, failures: Failures) -> SamplerOutput:
        return self._sampler.sample(logits, decoded.req_indices, failures, decoded.depths)
