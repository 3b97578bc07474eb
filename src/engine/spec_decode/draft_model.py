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
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.engine.request import Prompt
from despina.engine.runner.layout import in_layout_order
from despina.engine.runner.samples import Samples
from despina.engine.runner.step import StepResult
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.scheduler.output import Admission, Chunk
from despina.engine.scheduler.sequence import Sequence
from despina.engine.spec_decode.draft_runner import DraftRunner, Guesses
from despina.engine.spec_decode.proposer import Drafter, Drafts
from despina.engine.spec_decode.step_cost import StepCost

_MAX_READ_PER_TOKEN = 32  # to read a prompt does not pay if the answer will be this many times shorter


class Mirror(NamedTuple):
    """The draft's copy of a target's sequence, before it is admitted to the draft's pool."""

    sequence: Sequence
    hashes: list[bytes]  # of its blocks
    num_cached: int  # tokens, in the draft's prefix cache


class Reading(NamedTuple):
    """A step in which the draft reads tokens of the target."""

    result: StepResult
    num_tokens: int
    # By request index, the length of each request that was read to its end. The step drafts its first token.
    lengths: dict[int, int]


class DraftModel(Drafter):
    """Drafts with a model of its own.

    Here `sequence` is always the target's, and `own` is the draft's copy of it. They share a request index.
    """

    def __init__(self, runner: DraftRunner, limits: SchedulerLimits, cost: StepCost) -> None:
        self.runner = runner
        self.kv = limits.new_kv_manager()
        self.cost = cost
        self._limits = limits
        self._own: dict[int, Sequence] = {}
        self._skipped: dict[int, int] = {}  # how many of the target's first tokens each copy lacks
        self._last_id = runner.model.decoder.spec.vocab_size - 1

    def can_draft(self, sequence: Sequence, is_ahead: bool) -> bool:
        length = len(sequence.token_ids)
        if length >= self.runner.context_length:
            return False
        own = self._own.get(sequence.req_index)
        num_read = own.num_scheduled if own else 0
        max_answer_length = sequence.max_length - length
        return length - num_read <= _MAX_READ_PER_TOKEN * max_answer_length

    def free(self, req_index: int) -> None:
        own = self._own.pop(req_index, None)
        if own:
            self.kv.free(own)
            self.runner.free(req_index)

    # Drafting while the target waits

    def draft(self, wanted: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        counts = {}
        for sequence, count in wanted.items():
            room = self.runner.context_length - len(sequence.token_ids)
            counts[sequence] = min(count, room)
        reading = self._read(counts)
        lengths = reading.lengths
        ready = [sequence for sequence in wanted if sequence.req_index in lengths]

        # The reading has drafted each request's first token. Each further step drafts one more.
        results = [reading.result]
        max_count = max((counts[sequence] for sequence in ready), default=0)
        for depth in range(1, max_count):
            chunks = []
            for sequence in ready:
                if depth < counts[sequence]:
                    length = lengths[sequence.req_index]
                    end = length + depth
                    # A recurrent state stays at the last certain token.
                    start = end - 1 if self.runner.can_roll_back else length
                    chunks.append((sequence.req_index, start, end))
            self._prepare_next(chunks, results[-1])
            results.append(self.runner.launch_chunks(chunks))

        drafted: dict[Sequence, list[int]] = {sequence: [] for sequence in ready}
        for result in results:
            token_ids = result.collect().token_ids
            for sequence in ready:
                if sequence.req_index in token_ids:
                    drafted[sequence].append(token_ids[sequence.req_index])
        return drafted

    def _read(self, counts: Mapping[Sequence, int]) -> Reading:
        """Launch a step over the sequences' unread tokens, and make room for `counts` more in each."""
        num_tokens = 0
        chunks = []
        lengths = {}
        for sequence, count in counts.items():
            own = self._follow(sequence)
            if own is None:
                continue
            start = own.num_scheduled
            length = len(own.token_ids)
            # A draft begins with the last token's logits, so that token is read only when one is wanted.
            wanted_end = length if count else length - 1
            budget = self._limits.token_budget - num_tokens
            end = min(wanted_end, self._readable(own), start + budget)
            if end <= start:
                continue
            is_complete = end == length
            blocks = self.kv.grow(own, end + count if is_complete else end)
            if blocks is None:
                continue
            token_ids = own.token_ids[start : end + 1]
            self.runner.rewrite(own.req_index, start, token_ids, blocks)
            own.num_scheduled = end
            num_tokens += end - start
            chunks.append((own.req_index, start, end))
            if is_complete:
                lengths[own.req_index] = length
        if not chunks:
            return Reading(StepResult(), num_tokens, lengths)

        chunks = in_layout_order(chunks)
        self._prepare_reading(chunks)
        result = self.runner.launch_chunks(chunks)
        for req_index, start, end in chunks:
            self._commit(req_index, start, end)
        return Reading(result, num_tokens, lengths)

    # Drafting ahead of a step in flight

    @torch.inference_mode()
    def draft_ahead(self, wanted: Mapping[Sequence, int], in_flight: Samples) -> Drafts | None:
        counts, first_chunks = self._make_room_ahead(wanted, in_flight)
        if not first_chunks:
            return None
        upload = self.runner.transfer.upload
        ahead = self.runner.tokens_ahead
        max_count = max(counts.values())
        with self.runner.without_waiting():
            sampled, num_accepted = in_flight.outcome(upload)
            ahead[:, : sampled.shape[1]] = sampled.clamp(0, self._last_id)
            chunks = in_layout_order(first_chunks)
            self._prepare_reading(chunks)
            for depth in range(max_count):
                guesses = self.runner.guess(chunks)
                is_uncertain = self._keep_guesses(guesses, num_accepted, depth)
                chunks = self._chunks_ahead(counts, first_chunks, depth + 1)
                if chunks:
                    self._prepare_next_ahead(chunks, guesses, is_uncertain)
            # A request's drafts follow its accepted proposals, and the target's own token after them.
            offsets = upload(np.arange(1, max_count + 1))
            drafted = ahead.gather(1, num_accepted[:, None] + offsets)
        for req_index, start, _ in first_chunks:
            length = len(self._own[req_index].token_ids)
            self._commit(req_index, start, length)
        return Drafts(drafted, counts)

    def _make_room_ahead(
        self, wanted: Mapping[Sequence, int], in_flight: Samples
    ) -> tuple[dict[Sequence, int], list[Chunk]]:
        """Return how many tokens each sequence can get, and a chunk for each that drafts the first of them.

        A sequence with too much to read for one step gets none, and reads on.
        """
        budget = self._limits.token_budget
        counts = {}
        chunks = []
        behind = {}
        for sequence, wanted_count in wanted.items():
            req_index = sequence.req_index
            num_in_flight = len(in_flight.proposals.get(req_index, ())) + 1
            room = self.runner.context_length - len(sequence.token_ids) - num_in_flight
            count = min(wanted_count, room)
            if count <= 0:
                continue
            own = self._follow(sequence)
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
            self.runner.rewrite(req_index, start, own.token_ids[start:], blocks)
            self.runner.append_tokens_ahead(req_index, num_in_flight + count - 1)
            own.num_scheduled = length
            budget -= end - start
            counts[sequence] = count
            chunks.append((req_index, start, end))
        self._read(behind)
        return counts, chunks

    def _keep_guesses(self, guesses: Guesses, num_accepted: Tensor, depth: int) -> Tensor:
        """Store the guesses in `tokens_ahead`, except over certain tokens. Return which rows were stored."""
        upload = self.runner.transfer.upload
        ahead = self.runner.tokens_ahead
        req_indices = upload(guesses.req_indices)
        offsets = upload(guesses.depths)
        # The row that matters comes after the accepted proposals and the tokens drafted so far.
        is_uncertain = offsets >= num_accepted[req_indices] + depth
        cells = (req_indices, offsets + 1)
        guessed = guesses.token_ids.clamp(min=0).to(ahead.dtype)
        ahead[cells] = torch.where(is_uncertain, guessed, ahead[cells])
        return is_uncertain

    def _chunks_ahead(
        self, counts: Mapping[Sequence, int], first_chunks: list[Chunk], depth: int
    ) -> list[Chunk]:
        """Return the chunks of the step that follows `depth` drafted tokens."""
        chunks = []
        for count, (req_index, _, first_end) in zip(counts.values(), first_chunks, strict=True):
            if depth < count:
                start = len(self._own[req_index].token_ids)
                if self.runner.can_roll_back:
                    start += depth
                chunks.append((req_index, start, first_end + depth))
        return in_layout_order(chunks)

    # For a draft whose rows need more than their tokens, as MTP's do

    def _prepare_reading(self, chunks: list[Chunk]) -> None:
        """Get ready for a step that reads the target's tokens."""

    def _prepare_next(self, chunks: list[Chunk], last: StepResult) -> None:
        """Get ready for a step over the tokens that the `last` step has drafted."""

    def _prepare_next_ahead(self, chunks: list[Chunk], last: Guesses, is_uncertain: Tensor) -> None:
        """Get ready for a step whose rows follow those of the `last` step by one position.

        A row of that step `is_uncertain` if its guess has become the next token.
        """

    def _readable(self, own: Sequence) -> int:
        """Return the position up to which the draft has all that it needs beside the tokens."""
        return sys.maxsize

    def _first_mirror(self, sequence: Sequence) -> Mirror:
        """Return the copy with which the draft starts to follow `sequence`."""
        return self._mirror(sequence, num_skipped=0, salt=b"")

    # The draft's copies of the target's sequences

    def _follow(self, sequence: Sequence) -> Sequence | None:
        """Return the draft's copy of `sequence`, with its latest tokens, unless the pool has no room."""
        own = self._own.get(sequence.req_index)
        if own is None:
            own = self._admit(sequence)
        if own:
            num_copied = self._skipped[own.req_index] + len(own.token_ids)
            own.token_ids += self._tokens(sequence, num_copied)
        return own

    def _admit(self, sequence: Sequence) -> Sequence | None:
        own, hashes, num_cached = self._first_mirror(sequence)
        if not self.kv.admit(own, hashes, num_cached, num_cached):
            return None
        req_index = sequence.req_index
        own.req_index = req_index
        own.num_scheduled = num_cached
        self._own[req_index] = own
        admission = Admission(req_index, own.request, own.output_ids, own.block_ids)
        num_skipped_outputs = self._skipped[req_index] - sequence.num_prompt_tokens
        self.runner.admit(admission, max(0, num_skipped_outputs))
        return own

    def _mirror(self, sequence: Sequence, num_skipped: int, salt: bytes) -> Mirror:
        """Copy `sequence` without its first `num_skipped` tokens, its media, its grammar and its adapter."""
        request = sequence.request
        first_output = max(num_skipped, sequence.num_prompt_tokens)
        prompt_ids = self._tokens(sequence, num_skipped, first_output)
        num_shared = max(0, request.prompt.num_shared_tokens - num_skipped)
        processors = request.logits_processors
        if processors:
            processors = replace(processors, matcher=None, bias=None)
        own_request = replace(
            request,
            prompt=Prompt(prompt_ids, num_shared_tokens=num_shared),
            sampling=replace(request.sampling, num_logprobs=None),
            logits_processors=processors,
            adapter=0,
            adapter_identity=None,
            num_prompt_logprobs=None,
            earlier_output=(),
            cache_salt=request.cache_salt + salt,
        )
        own = Sequence(own_request, self._limits.block_size)
        own.token_ids += self._tokens(sequence, first_output)
        max_cached = max(0, len(own.token_ids) - 1)
        hashes = self.kv.reusable_hashes(own, max_cached)
        self._skipped[sequence.req_index] = num_skipped
        return Mirror(own, hashes, self.kv.find_prefix(own, hashes))

    def _tokens(self, sequence: Sequence, start: int, end: int | None = None) -> list[int]:
        """Return some of the target's tokens, clipped to the draft's vocabulary.

        The target's may have more padding, or media placeholders.
        """
        token_ids = sequence.token_ids[start:end]
        return [min(token_id, self._last_id) for token_id in token_ids]

    def _commit(self, req_index: int, start: int, end: int) -> None:
        """Put the blocks that the tokens from `start` to `end` have filled in the prefix cache."""
        block_size = self._limits.block_size
        if start // block_size < end // block_size:
            self.kv.commit(self._own[req_index], start, end)
