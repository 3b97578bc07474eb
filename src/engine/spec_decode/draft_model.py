"""Proposes with a smaller model, which samples with the target's parameters and noise.

The draft has a KV pool and a prefix cache of its own, and reads a request's tokens only when it is asked to
propose. So under full load it costs nothing. It keeps the KV of certain tokens only.

It can also draft ahead, after a step of the target that is still in flight. If that step checks k proposals,
the draft begins at one of k + 1 positions. So each of its steps then has a row for every one of them, and the
device keeps the token of the row that matters. The rows before that one repeat certain tokens, and the KV of
those after it is overwritten before it is read. A recurrent state stays at the last token that the host
knows, so each step of such a draft computes all the tokens from there.
"""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from despina.engine.request import Prompt
from despina.engine.runner.model_runner import Guesses, ModelRunner
from despina.engine.runner.samples import Samples
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.scheduler.output import Admission, Chunk, SchedulerOutput
from despina.engine.scheduler.sequence import Sequence
from despina.engine.spec_decode.proposer import Drafter, Drafts
from despina.engine.spec_decode.step_cost import StepCost

_MAX_READ_PER_TOKEN = 32  # to read a prompt does not pay if the answer will be this many times shorter


def _in_layout_order(chunks: Iterable[Chunk]) -> list[Chunk]:
    """Put the chunks of a single token first, as a step's layout does."""
    return sorted(chunks, key=lambda chunk: chunk[2] - chunk[1] > 1)


class DraftModel(Drafter):
    def __init__(self, runner: ModelRunner, limits: SchedulerLimits, cost: StepCost) -> None:
        self.runner = runner
        self.kv = limits.new_kv_manager()
        self.cost = cost
        self._limits = limits
        self._own: dict[int, Sequence] = {}  # by the target's request index, which they share
        self._skipped: dict[int, int] = {}  # how many of the target's first tokens each lacks
        self._last_id = runner.model.decoder.spec.vocab_size - 1

    def can_draft(self, sequence: Sequence, is_ahead: bool) -> bool:
        length = len(sequence.token_ids)
        own = self._own.get(sequence.req_index)
        unread = length - (own.num_scheduled if own else 0)
        return length < self.runner.context_length and unread <= _MAX_READ_PER_TOKEN * (
            sequence.max_length - length
        )

    def free(self, req_index: int) -> None:
        if own := self._own.pop(req_index, None):
            self.kv.free(own)
            self.runner.request_table.apply(SchedulerOutput(freed_indices=[req_index]))

    def draft(self, wanted: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        runner = self.runner
        has_states = not runner.pool.layout.can_roll_back
        counts = {
            one: min(count, runner.context_length - len(one.token_ids)) for one, count in wanted.items()
        }
        lengths = self._read(counts)
        drafted: dict[int, list[int]] = {req_index: [] for req_index in lengths}
        count_of = {one.req_index: count for one, count in counts.items()}
        results = []
        for depth in range(1, max(map(count_of.__getitem__, lengths), default=0)):
            # A recurrent state stays at the last certain token.
            chunks = [
                (req_index, length if has_states else length + depth - 1, length + depth)
                for req_index, length in lengths.items()
                if depth < count_of[req_index]
            ]
            self._prepare(chunks, depth)
            results.append(runner.launch(SchedulerOutput(chunks=chunks)))
        for result in (*results, runner.collect()):
            for req_index in drafted.keys() & result.token_ids.keys():
                drafted[req_index].append(result.token_ids[req_index])
        return {one: drafted[one.req_index] for one in wanted if one.req_index in drafted}

    @torch.inference_mode()
    def draft_ahead(self, wanted: Mapping[Sequence, int], in_flight: Samples) -> Drafts | None:
        counts, chunks = self._make_room_ahead(wanted, in_flight)
        if not chunks:
            return None
        runner = self.runner
        upload = self.runner.transfer.upload
        ahead = runner.device_tokens.ahead  # a request's tokens past those that the host knows
        count_of = {sequence.req_index: count for sequence, count in counts.items()}
        max_count = max(counts.values())
        with runner.without_waiting():
            sampled, num_accepted = in_flight.outcome(upload)
            ahead[:, : sampled.shape[1]] = sampled.clamp(0, self._last_id)
            step = _in_layout_order(chunks)
            self._prepare(step, 0)
            for depth in range(max_count):
                guesses = runner.guess(step)
                req_indices = upload(guesses.req_indices)
                offsets = upload(guesses.depths)
                # The row that matters comes after the accepted proposals and the tokens drafted so far.
                is_uncertain = offsets >= num_accepted[req_indices] + depth
                cells = (req_indices, offsets + 1)
                guessed = guesses.token_ids.clamp(min=0).to(ahead.dtype)
                ahead[cells] = torch.where(is_uncertain, guessed, ahead[cells])
                num_skipped = depth + 1 if runner.pool.layout.can_roll_back else 0
                step = _in_layout_order(
                    (req_index, len(self._own[req_index].token_ids) + num_skipped, end + depth + 1)
                    for req_index, _, end in chunks
                    if depth + 1 < count_of[req_index]
                )
                if step:
                    self._prepare_ahead(step, guesses, is_uncertain)
            drafted = ahead.gather(1, num_accepted[:, None] + upload(np.arange(1, max_count + 1)))
        for req_index, start, _ in chunks:
            self._commit(req_index, start, len(self._own[req_index].token_ids))
        return Drafts(drafted, counts)

    def _make_room_ahead(
        self, wanted: Mapping[Sequence, int], in_flight: Samples
    ) -> tuple[dict[Sequence, int], list[Chunk]]:
        """Return how many tokens each sequence can get, and the chunks that draft the first of them.

        A sequence with too much to read for one step gets none, and reads on.
        """
        runner = self.runner
        table = self.runner.request_table
        budget = self._limits.token_budget
        counts = {}
        chunks = []
        behind = {}
        for sequence, count in wanted.items():
            req_index = sequence.req_index
            num_in_flight = len(in_flight.proposals.get(req_index, ())) + 1
            count = min(count, runner.context_length - len(sequence.token_ids) - num_in_flight)
            own = self._follow(sequence) if count > 0 else None
            if own is None:
                continue
            start = own.num_scheduled
            length = len(own.token_ids)
            end = length + num_in_flight
            if end > min(self._readable(own), start + budget):
                behind[sequence] = 0
                continue
            blocks = self.kv.grow(own, end + count - 1)
            if blocks is None:
                continue
            first, *others = runner.device_tokens.placeholders_ahead(req_index, num_in_flight + count - 1)
            table.begin_draft(req_index, start, own.token_ids[start:])
            table.append_uncertain(req_index, first)
            table.apply(SchedulerOutput(new_blocks=blocks, proposals={req_index: others}))
            own.num_scheduled = length
            budget -= end - start
            counts[sequence] = count
            chunks.append((req_index, start, end))
        self._read(behind)
        return counts, chunks

    def _prepare(self, chunks: list[Chunk], depth: int) -> None:
        """Get ready for a step of `chunks`, after `depth` drafted tokens."""

    def _prepare_ahead(self, chunks: list[Chunk], last: Guesses, is_uncertain: Tensor) -> None:
        """Get ready for a step of `chunks`, whose rows follow the `last` step's by one position.

        A row of that step `is_uncertain` if its guess has become the next token.
        """

    def _readable(self, own: Sequence) -> int:
        """Return the position up to which the draft has all that it needs beside the tokens."""
        return sys.maxsize

    def _follow(self, sequence: Sequence) -> Sequence | None:
        """Return the draft's copy of `sequence`, with its latest tokens, unless the pool has no room."""
        own = self._own.get(sequence.req_index) or self._admit(sequence)
        if own:
            own.token_ids += self._tokens(sequence, self._skipped[own.req_index] + len(own.token_ids))
        return own

    def _commit(self, req_index: int, start: int, end: int) -> None:
        if start // self._limits.block_size < end // self._limits.block_size:
            self.kv.commit(self._own[req_index], start, end)

    def _read(self, counts: Mapping[Sequence, int]) -> dict[int, int]:
        """Launch a step over the unread tokens, with room for `counts` more.

        Return the length of each request that is then read to its end, and so has its first token drafted.
        """
        table = self.runner.request_table
        budget = self._limits.token_budget
        chunks = []
        lengths = {}
        for sequence, count in counts.items():
            req_index = sequence.req_index
            own = self._follow(sequence)
            if own is None:
                continue
            start = own.num_scheduled
            length = len(own.token_ids)
            # A draft begins with the last token's logits, so that token waits for one.
            end = min(self._readable(own), length - (count == 0), start + budget)
            if end <= start or (blocks := self.kv.grow(own, end + count * (end == length))) is None:
                continue
            table.apply(SchedulerOutput(new_blocks=blocks))
            table.begin_draft(req_index, start, own.token_ids[start : end + 1])
            own.num_scheduled = end
            budget = budget - (end - start)
            chunks.append((req_index, start, end))
            if end == length:
                lengths[req_index] = length
        if chunks:
            chunks = _in_layout_order(chunks)
            self._prepare(chunks, 0)
            self.runner.launch(SchedulerOutput(chunks=chunks))
        for chunk in chunks:
            self._commit(*chunk)
        return lengths

    def _tokens(self, sequence: Sequence, start: int, end: int | None = None) -> list[int]:
        """Return some of the target's tokens. Its vocabulary may have more padding, or media placeholders."""
        return [min(token_id, self._last_id) for token_id in sequence.token_ids[start:end]]

    def _mirror(self, sequence: Sequence, skipped: int, salt: bytes) -> tuple[Sequence, list[bytes], int]:
        """Copy `sequence` for the draft. Return the copy, its block hashes and its cached length."""
        request = sequence.request
        first_output = max(skipped, sequence.num_prompt_tokens)
        processors = request.logits_processors
        num_shared = max(0, request.prompt.num_shared_tokens - skipped)
        request = replace(
            request,
            prompt=Prompt(self._tokens(sequence, skipped, first_output), num_shared_tokens=num_shared),
            sampling=replace(request.sampling, num_logprobs=None),
            logits_processors=processors and replace(processors, matcher=None, bias=None),
            adapter=0,
            num_prompt_logprobs=None,
            cache_salt=request.cache_salt + salt,
        )
        own = Sequence(request, self._limits.block_size)
        own.token_ids += self._tokens(sequence, first_output)
        hashes = self.kv.reusable_hashes(own, max(0, len(own.token_ids) - 1))
        self._skipped[sequence.req_index] = skipped
        return own, hashes, self.kv.find_prefix(own, hashes)

    def _begin(self, sequence: Sequence) -> tuple[Sequence, list[bytes], int]:
        return self._mirror(sequence, 0, b"")

    def _admit(self, sequence: Sequence) -> Sequence | None:
        own, hashes, num_cached = self._begin(sequence)
        if not self.kv.admit(own, hashes, num_cached, num_cached):
            return None
        own.req_index, own.num_scheduled, self._own[sequence.req_index] = sequence.req_index, num_cached, own
        admission = Admission(own.req_index, own.request, own.output_ids, own.block_ids)
        self.runner.request_table.apply(SchedulerOutput(admissions=[admission]))
        lacking = self._skipped[own.req_index] - sequence.num_prompt_tokens
        self.runner.request_table.num_earlier_outputs[own.req_index] = max(0, lacking)
        return own
