"""Continuous batching under one token budget. fairness.py says who goes first, and who gives way.

Admission stops at the first prompt that a step cannot finish. So only the newest running request is ever
part-way through its prompt, and all the others decode, one token each, ahead of it.

While requests decode, a step's other work is bounded, so that their tokens keep coming: prompts get smaller
chunks, and a large image is encoded over several steps before its chunk is scheduled.

A step may be scheduled while the one before still runs. A request that turns out to have stopped then takes
part in one more step, whose result is dropped.

A decode may be lengthened by proposals. The KV of rejected ones is overwritten before anything reads it. A
recurrent state cannot be rolled back, so it is not saved over proposals: the next step repeats the accepted.
While a request's proposals are in flight, its next chunk is scheduled as if all were rejected, but with the
blocks that it needs if all are accepted. The runner corrects it; see runner/shift.py.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import islice, takewhile

from despina.engine.request import EngineCoreOutputs, MediaItem, PromptResult, Request
from despina.engine.scheduler.displacement import Displacement
from despina.engine.scheduler.fairness import Fairness
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.scheduler.output import Admission, ModelRunnerOutput, SchedulerOutput
from despina.engine.scheduler.sequence import Sequence

_LOOK_AHEAD = 32  # waiting requests
_TOKENS_WORTH_A_WAIT = 512  # their prefill costs a GPU about as much as the two steps of a wait


@dataclass
class SchedulerCounts:
    num_preemptions: int = 0
    num_cached_tokens: int = 0
    num_drafts: int = 0  # a draft is one request's proposals in one step
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0


@dataclass(slots=True)
class _Budget:
    """The budget that is left for prefills in the step being scheduled."""

    tokens: int
    work: float  # of `prefill_budget`
    is_first: bool = True  # no prefill has been scheduled yet


class Scheduler:
    """The scheduler. Each request must fit the pool alone, so one of the running can always go on."""

    def __init__(
        self, limits: SchedulerLimits, encoder_cost: Callable[[MediaItem], float] = lambda _: 0
    ) -> None:
        """`encoder_cost` gives the work that an item's embeddings still need, in tokens."""
        self.limits = limits
        self._encoder_cost = encoder_cost
        self.kv = limits.new_kv_manager()
        self.pool = self.kv.pool
        self.counts = SchedulerCounts()
        self._sequences: dict[int, Sequence] = {}  # by request id
        self._is_recurrent = not limits.can_roll_back
        self._is_full = False  # in the last step, the next in line lacked blocks
        self._stalled: Sequence | None = None  # in the last step, it lacked blocks for its next chunk
        self._running: dict[int, Sequence] = {}  # by request index, oldest first
        self._fairness = Fairness(self._running, limits.max_num_reqs)
        self._waiting = self._fairness.waiting
        self._displacement = Displacement(self._running, self.kv, limits)
        self._free_indices = list(reversed(range(limits.max_num_reqs)))
        self._scheduled = SchedulerOutput()  # the next one; request indices are also freed between steps
        self._prompts: dict[Sequence, PromptResult] = {}  # of the admitted that have no token yet
        # By step number: the hashes of the prompt blocks that are being computed, and for which sequence.
        self._computing: dict[int, dict[bytes, Sequence]] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._sequences or self._scheduled.freed_indices)

    @property
    def running(self) -> Mapping[int, Sequence]:
        return self._running

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def add(self, request: Request) -> None:
        if (adapter := request.adapter) in self.limits.encoder_adapters:
            request = replace(request, prompt=request.prompt.with_media(lambda one: one.for_adapter(adapter)))
        sequence = self._sequences[request.id] = Sequence(request, self.limits.block_size)
        self._fairness.enter(sequence, self._scheduled.number)

    def remove(self, request_id: int) -> None:
        """Remove the request `request_id`, whether waiting or running. It may have finished already."""
        if (sequence := self._sequences.pop(request_id, None)) is None:
            return
        if sequence.req_index >= 0:
            self._free(sequence)
        else:
            self._waiting.remove(sequence)
        self._fairness.leave(sequence)

    def schedule(self) -> SchedulerOutput:
        """Schedule a step. At most one earlier step may still await its `update`."""
        limits = self.limits
        chunks = self._scheduled.chunks
        self._make_way()
        unfinished = self._schedule_decodes()
        if self._is_recurrent:
            num_rows = self._scheduled.num_rows(is_recurrent=True)
        else:  # each decode has one row
            num_rows = len(chunks) + self._scheduled.num_held_rows
        budget = _Budget(limits.token_budget - num_rows, limits.prefill_budget if chunks else math.inf)
        if unfinished:
            end = self._next_chunk(unfinished, unfinished.num_scheduled, budget)
            if end > unfinished.capacity and not self._allocate(unfinished, end):
                end = unfinished.num_scheduled  # it is the newest, so it waits for the others' blocks
                self._stalled = unfinished
            self._schedule_prefill(unfinished, end, budget)
        while self._waiting and self._free_indices and budget.tokens > 0 and budget.work >= 1:
            sequence = self._fairness.next_in_line()
            if not self._has_lora_slot(sequence.request.adapter):
                break
            if (start := self._cached_prefix(sequence, hashes := self._prompt_hashes(sequence))) is None:
                break
            end = self._next_chunk(sequence, start, budget)
            if end == start or not self._admit(sequence, hashes, start, end):
                break
            self._schedule_prefill(sequence, end, budget)
            budget.tokens -= sequence.request.prompt.num_cross_keys  # they cost a projection in each layer
        scheduled = self._scheduled
        self._scheduled = SchedulerOutput(self._scheduled.number + 1)
        return scheduled

    def add_proposals(self, scheduled: SchedulerOutput, proposals: dict[int, list[int]]) -> None:
        """Lengthen decodes of `scheduled` by `proposals`, as far as free blocks allow."""
        for at, (req_index, start, end) in enumerate(scheduled.chunks if proposals else ()):
            sequence = self._running[req_index]
            token_ids = proposals.get(req_index, [])
            furthest = end + sequence.num_unsettled
            if furthest + len(token_ids) > sequence.capacity:
                scheduled.new_blocks += self.kv.grow(sequence, furthest + len(token_ids)) or ()
            token_ids = token_ids[: sequence.capacity - furthest]
            if token_ids:
                scheduled.proposals[req_index] = token_ids
                scheduled.chunks[at] = (req_index, start, end + len(token_ids))
                sequence.num_unsettled += len(token_ids)

    def confirm_proposals(self, scheduled: SchedulerOutput, proposals: dict[int, list[int]]) -> None:
        """Replace the proposals of the step just launched by the real ones, which may be fewer."""
        for at, (req_index, start, end) in enumerate(scheduled.chunks):
            num_withdrawn = len(scheduled.proposals.get(req_index, ())) - len(proposals.get(req_index, ()))
            scheduled.chunks[at] = (req_index, start, end - num_withdrawn)
            if req_index in self._running:
                self._running[req_index].num_unsettled -= num_withdrawn
        scheduled.proposals = proposals

    def update(self, scheduled: SchedulerOutput, result: ModelRunnerOutput) -> EngineCoreOutputs:
        output = EngineCoreOutputs([], {})
        block_size = self.limits.block_size
        running = self._running
        token_ids = result.token_ids
        logprobs = result.logprobs
        embeddings = result.embeddings
        if scheduled.chunks:
            self._computing.pop(scheduled.number, None)
        for req_index, error in result.failures.items():
            if (sequence := running.get(req_index)) and sequence.first_step <= scheduled.number:
                output.failures[sequence.request_id] = error
                self.remove(sequence.request_id)
        for req_index, scores in result.prompt_logprobs.items():
            if (sequence := running.get(req_index)) and sequence.first_step <= scheduled.number:
                self._prompts[sequence].logprobs.extend(scores)
        for req_index, start, end in scheduled.chunks:
            sequence = running.get(req_index)
            if sequence is None or sequence.first_step > scheduled.number:  # removed or preempted since
                continue
            if req_index in scheduled.unsettled:  # the runner has moved its chunk on to its last token
                end = len(sequence.token_ids)
            if req_index in scheduled.proposals:
                self._update_checked(sequence, start, scheduled.proposals[req_index], result, output)
                continue
            if start // block_size < end // block_size:
                self.kv.commit(sequence, start, end)
            if (token_id := token_ids.get(req_index)) is not None:
                request_id = sequence.request_id
                reason = sequence.append(token_id)
                row = (request_id, token_id, logprobs.get(req_index), reason, embeddings.get(req_index))
                output.rows.append(row)
                if reason:
                    self.remove(request_id)
        if self._prompts:
            output = output._replace(prompts=self._take_prompts())
        if self.pool.events:
            output = output._replace(block_events=self.pool.take_events())
        return output

    def _take_prompts(self) -> tuple[PromptResult, ...]:
        """Return the results of the prompts that have their first token, and forget those that have left."""
        ended = [
            one for one in self._prompts if len(one.token_ids) > one.num_prompt_tokens or one.req_index < 0
        ]
        results = {one: self._prompts.pop(one) for one in ended}
        return tuple(result for one, result in results.items() if len(one.token_ids) > one.num_prompt_tokens)

    def _update_checked(
        self,
        sequence: Sequence,
        start: int,
        proposed: list[int],
        result: ModelRunnerOutput,
        output: EngineCoreOutputs,
    ) -> None:
        """Update `sequence` from a chunk that ended in proposals."""
        req_index = sequence.req_index
        length = len(sequence.token_ids)
        reason = None
        if req_index in result.token_ids:
            first = (result.token_ids[req_index], result.logprobs.get(req_index))
            for token_id, logprobs in (first, *result.further.get(req_index, ())):
                reason = sequence.append(token_id)
                output.rows.append((sequence.request_id, token_id, logprobs, reason, None))
                if reason:
                    break
        num_accepted = max(0, len(sequence.token_ids) - length - 1)
        self._count_draft(sequence, proposed, num_accepted)
        sequence.num_unsettled -= len(proposed)
        is_followed = sequence.num_scheduled > length  # by a chunk in flight, which the runner has moved on
        if self._is_recurrent and not is_followed:
            sequence.is_behind = num_accepted > 0
        else:
            sequence.num_scheduled += num_accepted
        end = length if self._is_recurrent else length + num_accepted
        if start // self.limits.block_size < end // self.limits.block_size:
            self.kv.commit(sequence, start, end)
        if reason:
            self.remove(sequence.request_id)

    def _count_draft(self, sequence: Sequence, proposed: list[int], num_accepted: int) -> None:
        """Count the proposals before any stop token. Only the device's drafts have not been cut there yet."""
        stop_token_ids = sequence.request.stop_token_ids
        usable = list(takewhile(lambda token_id: token_id not in stop_token_ids, proposed))
        if usable:
            self.counts.num_drafts += 1
            self.counts.num_draft_tokens += len(usable)
            self.counts.num_accepted_tokens += num_accepted

    def rewind(self, req_indices: list[int]) -> None:
        """Repeat these requests' last token in the next step. The one just launched could not sample them."""
        for req_index in req_indices:
            if sequence := self._running.get(req_index):
                sequence.num_scheduled -= 1
                self._scheduled.rewound.append(req_index)

    def _make_way(self) -> None:
        """Preempt the running requests that have to give way to a more urgent one, or to another parent."""
        fairness = self._fairness
        num_running = len(self._running)
        if fairness.is_mixed:
            fairness.promote_overdue(self._scheduled.number)
            if self._stalled and self._stalled.req_index >= 0:
                for victim in fairness.displaceable_by(self._stalled)[:1]:
                    self._preempt(victim)
            elif self._waiting and self._running:
                self._displace_for(fairness.next_in_line())
        has_displaced = len(self._running) < num_running
        is_blocked = self._waiting and (self._is_full or not self._free_indices) and not has_displaced
        if is_blocked and (child := fairness.surplus_child(fairness.next_in_line())):
            self._preempt(child)
        self._is_full = False
        self._stalled = None

    def _displace_for(self, sequence: Sequence) -> None:
        """Preempt less urgent requests, so that the waiting `sequence` can start in this step."""
        candidates = self._fairness.displaceable_by(sequence)
        if not candidates:
            return
        hashes = self._prompt_hashes(sequence)
        if self._cached_prefix(sequence, hashes) is None:
            return
        has_adapter_slot = self._has_lora_slot(sequence.request.adapter)
        for victim in self._displacement.victims_for(sequence, hashes, candidates, has_adapter_slot):
            self._preempt(victim)

    def _schedule_decodes(self) -> Sequence | None:
        """Schedule a token for each decoding request, and return the one that is still in prefill, if any."""
        chunks = self._scheduled.chunks
        for sequence in list(self._running.values()):
            if sequence.req_index < 0:  # preempted in this loop
                continue
            start = last = sequence.num_scheduled
            if start < len(sequence.token_ids) - 1:
                if not sequence.is_behind:
                    return sequence
                last = len(sequence.token_ids) - 1
                sequence.is_behind = False
            if sequence.num_unsettled:
                self._schedule_unsettled(sequence)
            elif last + 1 < sequence.max_length:  # else its last token is in flight
                if last == sequence.capacity and not self._grow(sequence):
                    continue
                sequence.num_scheduled = last + 1
                chunks.append((sequence.req_index, start, last + 1))
        return None

    def _schedule_unsettled(self, sequence: Sequence) -> None:
        """Schedule a decode after proposals in flight.

        If those may end the request, or there is no block for it past them, it sits this step out. So no
        request is preempted for tokens that may be rejected.
        """
        start = sequence.num_scheduled
        furthest = start + 1 + sequence.num_unsettled
        may_end = furthest >= sequence.max_length
        if may_end or (furthest > sequence.capacity and not self._allocate(sequence, furthest)):
            self._scheduled.num_held_rows += furthest - start if self._is_recurrent else 1
            return
        sequence.num_scheduled = start + 1
        self._scheduled.chunks.append((sequence.req_index, start, start + 1))
        self._scheduled.unsettled[sequence.req_index] = sequence.num_unsettled

    def _next_chunk(self, sequence: Sequence, start: int, budget: _Budget) -> int:
        """Return the next chunk's end, or `start` if it has to wait. Charge `budget` for its media."""
        affordable = max(1, budget.work / self.limits.token_cost(start))
        end = self._chunk_end(sequence, start, int(min(budget.tokens, affordable)), budget.is_first)
        prompt = sequence.request.prompt
        costs = {}
        needed = [item for item in prompt.media if item.overlaps(start, end)]
        needed += prompt.cross.media if prompt.cross and sequence.req_index < 0 else []
        for item in needed if budget.work < math.inf else ():
            if item.key not in sequence.encoded_keys and (cost := self._encoder_cost(item)):
                costs[item.key] = cost
            else:  # for good, or media that the encoder cache cannot hold together would never all be ready
                sequence.encoded_keys.add(item.key)
        if costs and sum(costs.values()) + end - start > budget.work:
            if budget.is_first:
                self._scheduled.encode_ahead = [item for item in needed if item.key in costs]
                self._scheduled.encoder_budget = budget.work
            return start
        budget.work -= sum(costs.values())
        return end

    def _chunk_end(self, sequence: Sequence, start: int, budget: int, may_stretch: bool) -> int:
        """Return the end of a chunk of up to `budget` tokens, never inside a span that cannot be split."""
        prompt = sequence.request.prompt
        num_tokens = len(sequence.token_ids)
        end = min(start + budget, num_tokens)
        spans = prompt.bidirectional_spans if self.limits.chunked_prefill else [(0, num_tokens)]
        for span_start, span_end in spans:
            if span_start < end < span_end:
                if span_start > start:
                    return span_start
                # A step's first prompt may exceed the budget. It would otherwise wait for ever.
                return span_end if may_stretch else start
        return end

    def _schedule_prefill(self, sequence: Sequence, end: int, budget: _Budget) -> None:
        start = sequence.num_scheduled
        sequence.num_scheduled = end
        budget.tokens = budget.tokens - (end - start) if end == len(sequence.token_ids) else 0
        budget.work = budget.work - (end - start) * self.limits.token_cost(start)
        budget.is_first = False
        if start == end:
            return
        self._scheduled.chunks.append((sequence.req_index, start, end))
        if hashes := self.kv.reusable_hashes(sequence, end):
            computing = self._computing.setdefault(self._scheduled.number, {})
            computing.update(dict.fromkeys(hashes[len(self.kv.reusable_hashes(sequence, start)) :], sequence))

    def _has_lora_slot(self, adapter: int) -> bool:
        if not adapter:
            return True
        in_use = {sequence.request.adapter for sequence in self._running.values()} - {0}
        return adapter in in_use or len(in_use) < self.limits.num_adapter_slots

    def _prompt_hashes(self, sequence: Sequence) -> list[bytes]:
        """Hash the blocks that `sequence` could reuse. Its last token is always computed, for the logits."""
        # The cache keeps no hidden states, so a prompt that is scored is computed whole.
        if sequence.scores_prompt or not sequence.request.reads_prefix_cache:
            return []
        return self.kv.reusable_hashes(sequence, len(sequence.token_ids) - 1)

    def _cached_prefix(self, sequence: Sequence, hashes: list[bytes]) -> int | None:
        """Return how many tokens `sequence` can reuse, or None to wait for a step that computes more."""
        cached = self.kv.find_prefix(sequence, hashes)
        if (at := cached // self.limits.block_size) == len(hashes) or not self._is_computing(hashes[at]):
            return cached
        # The requests behind it would wait too, so a short shared prefix is better computed twice.
        saved = held_up = 0
        for other in islice(self._waiting, _LOOK_AHEAD):
            num_shared = sum(map(self._is_computing, self._prompt_hashes(other)))
            saved += num_shared * self.limits.block_size
            held_up += 0 if num_shared else len(other.token_ids)
        return None if saved >= min(held_up, _TOKENS_WORTH_A_WAIT) else cached

    def _is_computing(self, block_hash: bytes) -> bool:
        return any(
            block_hash in step and step[block_hash].req_index >= 0 for step in self._computing.values()
        )

    def _admit(self, sequence: Sequence, hashes: list[bytes], num_cached: int, end: int) -> bool:
        if not self.kv.admit(sequence, hashes, num_cached, end):
            self._is_full = True
            return False
        self._waiting.start(sequence)
        sequence.req_index = req_index = self._free_indices.pop()
        sequence.first_step = self._scheduled.number
        sequence.num_scheduled = num_cached
        self.counts.num_cached_tokens += num_cached
        self._running[req_index] = sequence
        if len(sequence.token_ids) == sequence.num_prompt_tokens:
            self._prompts[sequence] = sequence.start_prompt(num_cached)
        tables = [table.copy() for table in sequence.block_ids]
        self._scheduled.admissions.append(Admission(req_index, sequence.request, sequence.output_ids, tables))
        return True

    def _grow(self, sequence: Sequence) -> bool:
        """Add a block to `sequence`, preempting requests if need be. Return False if it is one of them."""
        while not self._allocate(sequence, sequence.capacity + 1):
            victim = self._fairness.victim_for_blocks()
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def _allocate(self, sequence: Sequence, end: int) -> bool:
        new_blocks = self.kv.grow(sequence, end)
        self._scheduled.new_blocks += new_blocks or ()
        return new_blocks is not None

    def _preempt(self, sequence: Sequence) -> None:
        for entries in (self._scheduled.chunks, self._scheduled.new_blocks):  # it may have had its turn
            entries[:] = [entry for entry in entries if entry[0] != sequence.req_index]
        self._scheduled.unsettled.pop(sequence.req_index, None)
        self._free(sequence)
        self._fairness.requeue(sequence)
        self.counts.num_preemptions += 1

    def _free(self, sequence: Sequence) -> None:
        del self._running[sequence.req_index]
        self._waiting.stop(sequence)
        self._free_indices.append(sequence.req_index)
        self._scheduled.freed_indices.append(sequence.req_index)
        self.kv.free(sequence)
        sequence.req_index = -1
        sequence.is_behind = False
        sequence.num_unsettled = 0
