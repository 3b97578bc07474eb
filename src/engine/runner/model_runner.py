"""Executes a scheduler output: prepares the inputs, then runs the encoder, the decoder and the sampler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.engine.kv_cache.inputs import active_groups
from despina.engine.kv_cache.pool import KVLayout, KVPool
from despina.engine.layers.model import Model
from despina.engine.lora.manager import LoRAManager
from despina.engine.ops.interface import Recorder
from despina.engine.request import MediaItem
from despina.engine.runner.device_tokens import DeviceTokens
from despina.engine.runner.encoder_cache import EncoderCache
from despina.engine.runner.graphs import DecoderGraphs
from despina.engine.runner.layout import StepLayout
from despina.engine.runner.media_inputs import insert_media, store_cross_keys
from despina.engine.runner.request_table import RequestTable
from despina.engine.runner.row_adapters import RowAdapters
from despina.engine.runner.samples import Samples
from despina.engine.runner.sampling.prompt_logprobs import PromptScorer
from despina.engine.runner.sampling.sampler import Sampler
from despina.engine.runner.shift import PositionShift, Shift, TokenShift
from despina.engine.runner.step_arrays import step_inputs
from despina.engine.runner.step_result import StepResult
from despina.engine.runner.tentative_proposals import TentativeProposals
from despina.engine.runner.transfer import Transfer
from despina.engine.scheduler.output import Chunk, ModelRunnerOutput, SchedulerOutput
from despina.errors import DespinaError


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
        self.model = model
        self.adapters = adapters
        self.context_length = context_length
        spec = model.decoder.spec
        device = model.device
        self.transfer = Transfer(device)
        self.pool = KVPool(KVLayout.of(spec, block_size, model.kv_dtype), num_blocks, device)
        self._can_roll_back = self.pool.layout.can_roll_back
        self.request_table = RequestTable(max_num_reqs, context_length, self.pool)
        self.device_tokens = DeviceTokens(max_num_reqs, device)
        self.sampler = Sampler(self.request_table, self.transfer, model.ops, self.device_tokens)
        self.encoder_cache = EncoderCache(model, self.transfer, adapters.variants if adapters else None)
        self._row_adapters = RowAdapters(model.decoder, adapters, self.request_table, self.transfer.upload)
        self._scorer = PromptScorer(self.request_table, self.transfer, self._row_adapters.logits)
        self.graphs: DecoderGraphs | None = None
        shapes = spec.op_shapes(device, model.dtype, block_size)
        planner = model.ops.attention_planner
        self._planners = [planner(one.fit(shapes)) for one in self.pool.layout.specs] if planner else []
        self._max_num_reqs = max_num_reqs
        self.samples: Samples | None = None  # of the last step
        self.sampled_from = np.zeros(0, np.int32), model.like  # the last step's requests and hidden states
        self.headroom = 0  # bytes
        self.keeps_hidden_states = False  # of each step, for a proposer
        self.hidden_states: HiddenStates | None = None
        # A CPU records only decodes, so there each row of a short chunk is replayed as one.
        self._max_split_rows = max_speculative_rows if self._can_roll_back and not self._planners else 0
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
        failures: dict[int, DespinaError] = {}
        proposals = TentativeProposals(scheduled, self.request_table)
        proposals.receive_drafts(drafts, self._share_drafts, self.device_tokens, self.transfer)
        req_indices, depths, hidden = self._hidden_states(scheduled, failures)
        count = len(depths) - np.count_nonzero(depths)
        self.sampled_from = req_indices[:count], hidden[:count]
        logits = self._row_adapters.logits(hidden, req_indices)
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
        self._collect = self._sample(hidden, logits, req_indices, depths, failures).collect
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
        collect = self._collect
        self._collect = ModelRunnerOutput
        return collect()

    def _share_drafts(self, drafts: Tensor) -> None:
        """Send `drafts` from rank 0 to any other ranks."""

    def _catch_up(
        self, scheduled: SchedulerOutput, previous: ModelRunnerOutput, req_indices: np.ndarray
    ) -> None:
        """Use the tokens of the `previous` step, which only the device knew when the decoder was queued."""
        if self.request_table.logits_processors:
            self.sampler.start_grammars(req_indices)
        if self.hidden_states and scheduled.unsettled and self._can_roll_back:  # see PositionShift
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
        sampled_rows = None  # if they are all the rows, in order
        if scheduled.proposals or len(layout.sampled_rows) < len(layout.arrays.token_ids):
            sampled_rows = self.transfer.upload(layout.sampled_rows)
            if shift:
                sampled_rows = shift.correct_sampled_rows(sampled_rows)
        if not (self.request_table.num_prompt_logprobs or self.keeps_hidden_states):
            hidden = self._forward(scheduled, layout, failures, sampled_rows, shift)
            return layout.sampled_requests, layout.depths, hidden
        hidden = self._forward(scheduled, layout, failures, None, shift)
        if self.request_table.num_prompt_logprobs:
            self._scorer.score(layout.prompt_chunks, hidden)
        if self.keeps_hidden_states:
            self.hidden_states = HiddenStates(layout.chunks, hidden)
        return layout.sampled_requests, layout.depths, _chosen(hidden, sampled_rows)

    def _layout(self, scheduled: SchedulerOutput) -> StepLayout:
        chunks = scheduled.chunks
        table = self.request_table
        if scheduled.unsettled and not self._can_roll_back:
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
        self._last_layout = advanced or StepLayout(chunks, table, self.pool.layout.groups)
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
        decoder = self.model.decoder
        table = self.request_table
        upload = self.transfer.upload
        store_cross_keys(
            decoder=decoder,
            admissions=scheduled.admissions,
            table=table,
            pool=self.pool,
            encode=self._encode,
            with_adapters=self._row_adapters.given,
            upload=upload,
            failures=failures,
        )
        token_ids = self.device_tokens.resolve(upload(layout.arrays.token_ids))
        if shift:
            shift.correct_tokens(token_ids)
        arrays = layout.arrays
        embeddings = self._row_adapters.embed(token_ids, arrays.adapters)
        embeddings = insert_media(
            decoder, embeddings, layout.prompt_chunks, table, self._encode, upload, failures
        )
        if graphs:
            return _chosen(graphs.run(layout, shift, embeddings), rows)
        planned = active_groups(self.pool.layout.groups, layout.bounds) if self._planners else []
        plans = {group: self._planners[group].plan(arrays.key_ranges(group), upload) for group in planned}
        inputs = step_inputs(arrays.send(self.transfer), self.pool, layout.bounds, plans)
        inputs.token_ids = token_ids
        if shift:
            shift.apply(inputs, self._planners, plans)
        # LoRA's masks have all rows, and other ranks do not know whether rank 0 needs all.
        is_plain = decoder.can_drop_rows and self.model.shard.num_ranks == 1 and not arrays.adapters.any()
        if rows is None or not is_plain:
            with self._row_adapters.given(arrays.adapters):
                return _chosen(decoder(embeddings, inputs, self.pool.layers), rows)
        inputs.output_rows = rows if len(rows) else rows.new_zeros(1)  # not every kernel takes no rows
        return decoder(embeddings, inputs, self.pool.layers)[: len(rows)]

    def _shift(self, scheduled: SchedulerOutput, layout: StepLayout) -> Shift | None:
        unsettled = scheduled.unsettled
        if not unsettled:
            return None
        assert self.samples
        upload = self.transfer.upload
        if not self._can_roll_back:
            return TokenShift(layout, unsettled, self.samples, upload, self.request_table, self.device_tokens)
        return PositionShift(layout, unsettled, self.samples, upload, self.request_table)

    def _encode(
        self, wanted: list[tuple[int, MediaItem]], failures: dict[int, DespinaError]
    ) -> dict[bytes, Tensor]:
        return self.encoder_cache.fetch(wanted, failures)

    def _run_sampler(
        self, logits: Tensor, req_indices: np.ndarray, depths: np.ndarray, failures: dict[int, DespinaError]
    ) -> tuple[Tensor, list[Tensor]]:
        return self.sampler.sample(logits, req_indices, failures, depths)

    def _sample(
        self,
        hidden: Tensor,
        logits: Tensor,
        req_indices: np.ndarray,
        depths: np.ndarray,
        failures: dict[int, DespinaError],
    ) -> StepResult:
        """Queue the sampler, leave the newest tokens for the next step, and start to download the results."""
        table = self.request_table
        upload = self.transfer.upload
        token_ids, ranking = self._run_sampler(logits, req_indices, depths, failures)
        samples = Samples(token_ids, req_indices, depths, table.proposals, self._max_num_reqs)
        self.samples = samples
        self.device_tokens.newest[: len(samples.requests)].copy_(samples.newest(upload))
        pooled = table.embedding_sizes[samples.requests].nonzero()[0]
        vectors = None
        if len(pooled):
            vectors = self._row_adapters.head_input(hidden[upload(pooled)], samples.requests[pooled]).float()
        return StepResult(
            table=table,
            transfer=self.transfer,
            samples=samples,
            ranking=ranking,
            vectors=vectors,
            prompt_scores=self._scorer.take(),
            unsampled=self.sampler.unsampled,
            failures=failures,
        )
