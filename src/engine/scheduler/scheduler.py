"""Continuous batching under one token budget.

Admission stops at the first prompt that a step cannot finish. So only the newest running request is ever
part-way through its prompt, and all the others decode, one token each, ahead of it.

A step may be scheduled while the one before still runs. A request that turns out to have stopped then takes
part in one more step, whose result is dropped.

A decode may be lengthened by proposals. The KV of rejected ones is overwritten before anything reads it. A
cache that cannot roll back in this way keeps nothing of proposals, so the next step repeats the accepted.
While a request's proposals are in flight, its next chunk is scheduled as if all were rejected, but with the
blocks that it needs if all are accepted. The runner corrects it; see runner/shift.py.

The policies have files of their own:

- fairness.py: who goes first, and who gives way.
- displacement.py: what an urgent request takes from the others.
- prefill_budget.py and encoder_budget.py: how much prompt and media work a step may have.
- shared_prefixes.py: when a request waits for a prefix that another is computing.
- prefix_loads.py: when it waits for one that a connector brings from outside the pool.
- adapter_slots.py: whether a request's LoRA adapter has room.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from despina.engine.request import EngineCoreOutputs, PromptResult, Request
from despina.engine.scheduler.adapter_slots import has_adapter_slot
from despina.engine.scheduler.connector import SchedulerConnector
from despina.engine.scheduler.counts import SchedulerCounts
from despina.engine.scheduler.displacement import Displacement
from despina.engine.scheduler.encoder_budget import EncoderBudget, EncoderCost
from despina.engine.scheduler.fairness import Fairness
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.scheduler.output import Admission, ModelRunnerOutput, SchedulerOutput
from despina.engine.scheduler.prefill_budget import PrefillBudget
from despina.engine.scheduler.prefix_loads import PrefixLoads
from despina.engine.scheduler.sequence import Sequence
from despina.engine.scheduler.shared_prefixes import SharedPrefixes


class Scheduler:
    """Chooses each step's tokens and blocks, and takes in its results.

    Each request must fit the pool alone, so one of the running can always go on.
    """

    def __init__(
        self,
        limits: SchedulerLimits,
        encoder_cost: EncoderCost = lambda _: 0,
        connectors: Iterable[SchedulerConnector] = (),
    ) -> None:
        self.limits = limits
        self.kv = limits.new_kv_manager()
        self.pool = self.kv.pool
        self.counts = SchedulerCounts()
        self._can_roll_back = limits.can_roll_back
        self._has_kv_cache = limits.has_kv_cache

        self._sequences: dict[int, Sequence] = {}  # by request id
        self._running: dict[int, Sequence] = {}  # by request index, oldest first
        self._free_indices = list(reversed(range(limits.max_num_reqs)))
        self._prompts: dict[Sequence, PromptResult] = {}  # of the admitted that have no token yet
        self._scheduled = SchedulerOutput()  # the next one; request indices are also freed between steps
        self._is_full = False  # in the last step, the next in line lacked blocks
        self._stalled: Sequence | None = None  # in the last step, it lacked blocks for its next chunk

        self._fairness = Fairness(self._running, limits.max_num_reqs)
        self._waiting = self._fairness.waiting
        self._displacement = Displacement(self._running, self.kv, limits)
        self._prefixes = SharedPrefixes(self.kv, self._waiting, limits.block_size)
        self._encoder_budget = EncoderBudget(encoder_cost)
        self.loads = PrefixLoads(self.kv, self._waiting, connectors, self.counts)

    @property
    def has_work(self) -> bool:
        if self._sequences or self._scheduled.freed_indices or self.loads.jobs:
            return True
        log = self.pool.log
        return bool(log and log.events)  # only a step's outputs carry them

    @property
    def running(self) -> Mapping[int, Sequence]:
        return self._running

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting) + len(self.loads)

    def add(self, request: Request) -> None:
        adapter = request.adapter
        if adapter:
            request = replace(request, adapter_identity=self.limits.adapter_identities.get(adapter))
        if adapter in self.limits.encoder_adapters:
            digest = request.adapter_digest
            prompt = request.prompt.with_media(lambda item: item.for_adapter(adapter, digest))
            request = replace(request, prompt=prompt)
        sequence = Sequence(request, self.limits.block_size)
        self._sequences[request.id] = sequence
        self._fairness.enter(sequence, self._scheduled.number)

    def remove(self, request_id: int) -> None:
        """Remove the request `request_id`, whether waiting or running. It may have finished already."""
        sequence = self._sequences.pop(request_id, None)
        if sequence is None:
            return
        if sequence.is_running:
            self._free(sequence)
        elif sequence in self.loads:
            self.loads.cancel(sequence)
        else:
            self._waiting.remove(sequence)
        self.loads.settle(sequence)
        self._fairness.leave(sequence)

    def schedule(self) -> SchedulerOutput:
        """Schedule a step. At most one earlier step may still await its `update`."""
        scheduled = self._scheduled

        # Phase 1: preempt the requests that have to give way. Without a cache, all are in their only step.
        if self._has_kv_cache:
            self._make_way()
        elif self._fairness.is_mixed:
            self._fairness.promote_overdue(scheduled.number)

        # Phase 2: decode.
        unfinished = self._schedule_decodes()
        budget = self._prefill_budget()

        # Phase 3: go on with the prompt that the last step left unfinished.
        if unfinished:
            self._continue_prefill(unfinished, budget)

        # Phase 4: admit waiting requests. One whose prefix is being loaded has a claim on an index.
        while self._waiting and len(self._free_indices) > len(self.loads) and budget.has_room:
            sequence = self._fairness.next_in_line()
            if not self._start_prefill(sequence, budget):
                break

        self._scheduled = SchedulerOutput(scheduled.number + 1)
        return scheduled

    # Phase 1: making way.

    def _make_way(self) -> None:
        """Preempt the running requests that have to give way to a more urgent one, or to another parent."""
        num_running = len(self._running)
        if self._fairness.is_mixed:
            self._make_way_for_priority()
        has_displaced = len(self._running) < num_running
        is_blocked = self._is_full or not self._free_indices
        if is_blocked and self._waiting and not has_displaced:
            child = self._fairness.surplus_child(self._fairness.next_in_line())
            if child:
                self._preempt(child)
        self._is_full = False
        self._stalled = None

    def _make_way_for_priority(self) -> None:
        self._fairness.promote_overdue(self._scheduled.number)
        if self._stalled and self._stalled.is_running:
            candidates = self._fairness.displaceable_by(self._stalled)
            if candidates:
                self._preempt(candidates[0])
        elif self._waiting and self._running:
            self._displace_for(self._fairness.next_in_line())

    def _displace_for(self, sequence: Sequence) -> None:
        """Preempt less urgent requests, so that the waiting `sequence` can start in this step."""
        candidates = self._fairness.displaceable_by(sequence)
        if not candidates:
            return
        hashes = self._prefixes.prompt_hashes(sequence)
        if self._prefixes.cached_prefix(sequence, hashes) is None:
            return
        for victim in self._displacement.victims_for(sequence, hashes, candidates):
            self._preempt(victim)

    # Phase 2: decodes.

    def _schedule_decodes(self) -> Sequence | None:
        """Schedule a token for each decoding request, and return the one that is still in prefill, if any."""
        chunks = self._scheduled.chunks
        for sequence in list(self._running.values()):
            if sequence.req_index < 0:  # preempted in this loop
                continue
            start = sequence.num_scheduled
            last = start
            if start < len(sequence.token_ids) - 1:
                if not sequence.is_behind:
                    return sequence
                last = len(sequence.token_ids) - 1
                sequence.is_behind = False
            if sequence.num_unsettled:
                self._schedule_unsettled(sequence)
                continue
            end = last + 1
            if end >= sequence.max_length:  # its last token is in flight
                continue
            if last == sequence.capacity and not self._grow(sequence):
                continue
            sequence.num_scheduled = end
            chunks.append((sequence.req_index, start, end))
        return None

    def _schedule_unsettled(self, sequence: Sequence) -> None:
        """Schedule a decode after proposals in flight.

        If those may end the request, or there is no block for it past them, it sits this step out. So no
        request is preempted for tokens that may be rejected.
        """
        scheduled = self._scheduled
        start = sequence.num_scheduled
        furthest = start + 1 + sequence.num_unsettled
        sits_out = furthest >= sequence.max_length
        if not sits_out and furthest > sequence.capacity:
            sits_out = not self._allocate(sequence, furthest)
        if sits_out:
            scheduled.num_held_rows += 1
            if not self._can_roll_back:
                scheduled.num_held_rows += sequence.num_unsettled
            return
        sequence.num_scheduled = start + 1
        scheduled.chunks.append((sequence.req_index, start, start + 1))
        scheduled.unsettled[sequence.req_index] = sequence.num_unsettled

    def _grow(self, sequence: Sequence) -> bool:
        """Add a block to `sequence`, preempting requests if need be. Return False if it is one of them."""
        while not self._allocate(sequence, sequence.capacity + 1):
            victim = self._fairness.victim_for_blocks()
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def _prefill_budget(self) -> PrefillBudget:
        """Return what the decodes have left of the step."""
        scheduled = self._scheduled
        if self._can_roll_back:  # each decode has one row
            num_rows = len(scheduled.chunks) + scheduled.num_held_rows
        else:
            num_rows = scheduled.num_rows(can_roll_back=False)
        return PrefillBudget(self.limits, num_rows, has_decodes=bool(scheduled.chunks))

    # Phases 3 and 4: prefills.

    def _continue_prefill(self, sequence: Sequence, budget: PrefillBudget) -> None:
        start = sequence.num_scheduled
        end = self._next_chunk(sequence, start, budget)
        if end > sequence.capacity and not self._allocate(sequence, end):
            end = start  # it is the newest, so it waits for the others' blocks
            self._stalled = sequence
        self._schedule_chunk(sequence, end, budget)

    def _start_prefill(self, sequence: Sequence, budget: PrefillBudget) -> bool:
        """Admit the waiting `sequence`, or start to load its prefix. Return False if it has to wait."""
        if not has_adapter_slot(sequence, self._running.values(), self.limits.num_adapter_slots):
            return False
        hashes = self._prefixes.prompt_hashes(sequence)
        num_cached = self._prefixes.cached_prefix(sequence, hashes)
        if num_cached is None:
            return False
        if self.loads.start(sequence, hashes, num_cached):
            return True
        end = self._next_chunk(sequence, num_cached, budget)
        if end == num_cached:
            return False
        if not self.kv.admit(sequence, hashes, num_cached, end):
            self._is_full = True
            return False
        self._admit(sequence, num_cached)
        self._schedule_chunk(sequence, end, budget)
        budget.tokens -= sequence.request.prompt.num_cross_keys  # they cost a projection in each layer
        return True

    def _next_chunk(self, sequence: Sequence, start: int, budget: PrefillBudget) -> int:
        """Return the next chunk's end, or `start` if it has to wait. Charge `budget` for its media."""
        end = budget.chunk_end(sequence, start)
        if self._encoder_budget.admits(sequence, start, end, budget, self._scheduled):
            return end
        return start

    def _admit(self, sequence: Sequence, num_cached: int) -> None:
        """Make `sequence`, which has its blocks, one of the running."""
        req_index = self._free_indices.pop()
        self._waiting.start(sequence)
        self._running[req_index] = sequence
        self.loads.note_admission(sequence, num_cached)
        sequence.req_index = req_index
        sequence.first_step = self._scheduled.number
        sequence.num_scheduled = num_cached
        self.counts.num_cached_tokens += num_cached
        if not sequence.has_output:
            self._prompts[sequence] = sequence.start_prompt(num_cached)
        tables = [table.copy() for table in sequence.block_ids]
        admission = Admission(req_index, sequence.request, sequence.output_ids, tables)
        self._scheduled.admissions.append(admission)

    def _schedule_chunk(self, sequence: Sequence, end: int, budget: PrefillBudget) -> None:
        start = sequence.num_scheduled
        sequence.num_scheduled = end
        budget.charge(sequence, start, end)
        if start == end:
            return
        self._scheduled.chunks.append((sequence.req_index, start, end))
        self._prefixes.start_chunk(self._scheduled.number, sequence, start, end)

    # Between scheduling a step and its results.

    def add_proposals(self, scheduled: SchedulerOutput, proposals: dict[int, list[int]]) -> None:
        """Lengthen decodes of `scheduled` by `proposals`, as far as free blocks allow."""
        if not proposals:
            return
        for index, (req_index, start, end) in enumerate(scheduled.chunks):
            sequence = self._running[req_index]
            token_ids = proposals.get(req_index, [])
            furthest = end + sequence.num_unsettled
            wanted_end = furthest + len(token_ids)
            if wanted_end > sequence.capacity:
                scheduled.new_blocks += self.kv.grow(sequence, wanted_end) or ()
            token_ids = token_ids[: sequence.capacity - furthest]
            if token_ids:
                scheduled.proposals[req_index] = token_ids
                scheduled.chunks[index] = (req_index, start, end + len(token_ids))
                sequence.num_unsettled += len(token_ids)

    def confirm_proposals(self, scheduled: SchedulerOutput, proposals: dict[int, list[int]]) -> None:
        """Replace the proposals of the step just launched by the real ones, which may be fewer."""
        for index, (req_index, start, end) in enumerate(scheduled.chunks):
            num_planned = len(scheduled.proposals.get(req_index, ()))
            num_real = len(proposals.get(req_index, ()))
            num_withdrawn = num_planned - num_real
            scheduled.chunks[index] = (req_index, start, end - num_withdrawn)
            if req_index in self._running:
                self._running[req_index].num_unsettled -= num_withdrawn
        scheduled.proposals = proposals

    def rewind(self, req_indices: list[int]) -> None:
        """Repeat these requests' last token in the next step. The one just launched could not sample them."""
        for req_index in req_indices:
            sequence = self._running.get(req_index)
            if sequence:
                sequence.num_scheduled -= 1
                self._scheduled.rewound.append(req_index)

    # A step's results.

    def end_jobs(self, ended: Mapping[int, bool]) -> None:
        """Take in whether each of these copy jobs has succeeded, by its number."""
        for number, has_succeeded in ended.items():
            self.loads.jobs.close(number, has_succeeded)
        self.loads.requeue_looked_up()

    def update(self, scheduled: SchedulerOutput, result: ModelRunnerOutput) -> EngineCoreOutputs:
        """Take in the `result` of the step `scheduled`, and return what the frontend needs of it."""
        output = EngineCoreOutputs([], {})
        if scheduled.chunks:
            self._prefixes.end_step(scheduled.number)

        for req_index, error in result.failures.items():
            sequence = self._still_running(req_index, scheduled)
            if sequence:
                output.failures[sequence.request_id] = error
                self.remove(sequence.request_id)
        for req_index, scores in result.prompt_logprobs.items():
            sequence = self._still_running(req_index, scheduled)
            if sequence:
                self._prompts[sequence].logprobs.extend(scores)
        self._update_chunks(scheduled, result, output)

        if self._prompts:
            output = output._replace(prompts=self._take_prompts())
        log = self.pool.log
        if log and log.events:
            output = output._replace(block_events=log.take())
        return output

    def _still_running(self, req_index: int, scheduled: SchedulerOutput) -> Sequence | None:
        """Return the sequence that had `req_index` in `scheduled`, unless it has left or was preempted."""
        sequence = self._running.get(req_index)
        if sequence is None or sequence.first_step > scheduled.number:
            return None
        return sequence

    def _update_chunks(
        self, scheduled: SchedulerOutput, result: ModelRunnerOutput, output: EngineCoreOutputs
    ) -> None:
        """Cache each chunk's full blocks, and append its token. The loop is on every token's path."""
        block_size = self.limits.block_size
        running = self._running
        token_ids = result.token_ids
        logprobs = result.logprobs
        pooled = result.pooled
        for req_index, start, scheduled_end in scheduled.chunks:
            sequence = running.get(req_index)
            if sequence is None or sequence.first_step > scheduled.number:  # as in `_still_running`
                continue
            if req_index in scheduled.proposals:
                self._update_checked(sequence, start, scheduled.proposals[req_index], result, output)
                continue
            end = scheduled_end
            if req_index in scheduled.unsettled:  # the runner has moved its chunk on to its last token
                end = len(sequence.token_ids)
            if start // block_size < end // block_size:
                self.kv.commit(sequence, start, end)
            token_id = token_ids.get(req_index)
            if token_id is None:
                continue
            request_id = sequence.request_id
            reason = sequence.append(token_id)
            row = (request_id, token_id, logprobs.get(req_index), reason, pooled.get(req_index))
            output.rows.append(row)
            if reason:
                self.remove(request_id)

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

        # Append its token, and one more for each accepted proposal.
        reason = None
        if req_index in result.token_ids:
            sampled = [(result.token_ids[req_index], result.logprobs.get(req_index))]
            sampled += result.further.get(req_index, ())
            for token_id, logprobs in sampled:
                reason = sequence.append(token_id)
                output.rows.append((sequence.request_id, token_id, logprobs, reason, None))
                if reason:
                    break
        num_accepted = max(0, len(sequence.token_ids) - length - 1)
        self.counts.add_draft(proposed, num_accepted, sequence.request.stop_token_ids)
        sequence.num_unsettled -= len(proposed)

        # Work out how far the cache has got.
        is_followed = sequence.num_scheduled > length  # by a chunk in flight, which the runner has moved on
        if self._can_roll_back or is_followed:
            sequence.num_scheduled += num_accepted
        else:
            sequence.is_behind = num_accepted > 0
        end = length
        if self._can_roll_back:
            end += num_accepted
        block_size = self.limits.block_size
        if start // block_size < end // block_size:
            self.kv.commit(sequence, start, end)

        if reason:
            self.remove(sequence.request_id)

    def _take_prompts(self) -> tuple[PromptResult, ...]:
        """Return the results of the prompts that have their first token, and forget those that have left."""
        results = []
        for sequence in list(self._prompts):
            if sequence.has_output:
                result = self._prompts.pop(sequence)
                if sequence.request.offers_kv:
                    result = result._replace(kv_offer=self.loads.offer(sequence))
                results.append(result)
            elif not sequence.is_running:
                del self._prompts[sequence]
        return tuple(results)

    # Blocks and request indices.

    def _allocate(self, sequence: Sequence, end: int) -> bool:
        """Give `sequence` the blocks for its tokens up to `end`. Return False if too few are free."""
        new_blocks = self.kv.grow(sequence, end)
        if new_blocks is None:
            return False
        self._scheduled.new_blocks += new_blocks
        return True

    def _preempt(self, sequence: Sequence) -> None:
        """Send the running `sequence` back to the queue. What is not cached by then is computed again."""
        self._scheduled.withdraw(sequence.req_index)  # it may have had its turn already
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
