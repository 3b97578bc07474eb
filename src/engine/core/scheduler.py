"""Continuous batching under one token budget, first come, first served.

Admission stops at the first prompt that a step cannot finish. So only the newest running request is ever
part-way through its prompt, and all the others decode, one token each, ahead of it.

A step may be planned while the one before still runs. A request that turns out to have stopped then takes
part in one more step, whose result is dropped.
"""

from collections import OrderedDict
from dataclasses import dataclass

from despina.engine.core.block_pool import BlockPool
from despina.engine.core.plan import Admission, StepPlan, StepResult
from despina.engine.core.request import Prompt, Request, StepOutput
from despina.engine.core.sequence import Sequence


@dataclass(frozen=True)
class SchedulerLimits:
    num_blocks: int
    block_size: int
    num_seats: int
    token_budget: int
    prefix_caching: bool = True
    chunked_prefill: bool = True
    cross_block_size: int = 1  # cross keys in a block
    num_adapter_slots: int = 0

    def num_cross_blocks(self, prompt: Prompt) -> int:
        return -(-prompt.num_cross_keys // self.cross_block_size)

    def max_tokens_with(self, num_cross_blocks: int) -> int:
        """The longest request that the pool holds. Its last token is never fed back, and needs no KV."""
        return (self.num_blocks - num_cross_blocks) * self.block_size + 1


@dataclass
class SchedulerCounts:
    num_preemptions: int = 0
    num_cached_tokens: int = 0


class Scheduler:
    """Each request must fit the pool alone. The oldest can then always go on, and none starves."""

    def __init__(self, limits: SchedulerLimits) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.num_blocks)
        self.counts = SchedulerCounts()
        self._sequences: dict[int, Sequence] = {}  # by request id
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()  # any one can leave at no cost
        self._running: dict[int, Sequence] = {}  # by seat, oldest first
        self._free_seats = list(reversed(range(limits.num_seats)))
        self._plan = StepPlan()  # the next one; seats are also vacated between steps

    @property
    def has_work(self) -> bool:
        return bool(self._sequences or self._plan.vacated)

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def add(self, request: Request) -> None:
        sequence = self._sequences[request.id] = Sequence(request, self.limits.block_size)
        self._waiting[sequence] = None

    def remove(self, request_id: int) -> None:
        """Forget a request, in any state. It may have ended already."""
        if (sequence := self._sequences.pop(request_id, None)) is None:
            return
        if sequence.seat >= 0:
            self._unseat(sequence)
        else:
            del self._waiting[sequence]

    def schedule(self) -> StepPlan:
        """Plan a step. At most one earlier plan may still await its `update`."""
        budget, block_size, chunks = self.limits.token_budget, self.limits.block_size, self._plan.chunks
        may_stretch = True
        for sequence in list(self._running.values()):
            if sequence.seat < 0:  # preempted just now, as are all after it
                break
            start = sequence.num_planned
            if start < len(sequence.token_ids) - 1:
                end = self._chunk_end(sequence, start, budget, may_stretch)
                budget = self._plan_prefill(sequence, end, budget)
                may_stretch = False
            elif start + 1 < sequence.max_length:  # else its last token is under way
                if start == len(sequence.block_ids) * block_size and not self._grow(sequence):
                    break
                sequence.num_planned = start + 1
                chunks.append((sequence.seat, start, start + 1))
                budget -= 1
        while self._waiting and self._free_seats and budget > 0:
            sequence = next(iter(self._waiting))
            if not self._has_slot_for(sequence.request.adapter):
                break
            cached = self._cached_prefix(sequence)
            end = self._chunk_end(sequence, len(cached) * self.limits.block_size, budget, may_stretch)
            if end == len(cached) * self.limits.block_size or not self._admit(sequence, cached):
                break
            # Cross keys cost an encoder run, so they count against further admissions.
            budget = self._plan_prefill(sequence, end, budget) - sequence.request.prompt.num_cross_keys
            may_stretch = False
        plan, self._plan = self._plan, StepPlan(self._plan.number + 1)
        return plan

    def update(self, plan: StepPlan, result: StepResult) -> StepOutput:
        output, block_size, running = StepOutput([], {}), self.limits.block_size, self._running
        token_ids, logprobs, embeddings = result.token_ids, result.logprobs, result.embeddings
        for seat, error in result.failures.items():
            if (sequence := running.get(seat)) and sequence.first_step <= plan.number:
                output.failures[sequence.request_id] = error
                self.remove(sequence.request_id)
        for seat, start, end in plan.chunks:
            sequence = running.get(seat)
            if sequence is None or sequence.first_step > plan.number:  # it has left its seat since
                continue
            if start // block_size < end // block_size:
                self._publish(sequence, start // block_size, end)
            if (token_id := token_ids.get(seat)) is not None:
                reason = sequence.append(token_id)
                output.rows.append(
                    (sequence.request_id, token_id, logprobs.get(seat), reason, embeddings.get(seat))
                )
                if reason:
                    self.remove(sequence.request_id)
        return output

    def _chunk_end(self, sequence: Sequence, start: int, budget: int, may_stretch: bool) -> int:
        """Where the next chunk ends: never inside a span that has to be computed at once."""
        num_tokens = len(sequence.token_ids)
        end = min(start + budget, num_tokens)
        spans = sequence.request.prompt.two_way_spans if self.limits.chunked_prefill else [(0, num_tokens)]
        for span_start, span_end in spans:
            if span_start < end < span_end:
                if span_start > start:
                    return span_start
                # A step's first prompt may exceed the budget. It would otherwise wait for ever.
                return span_end if may_stretch else start
        return end

    def _plan_prefill(self, sequence: Sequence, end: int, budget: int) -> int:
        """Returns the budget that is left for later prompts."""
        start, sequence.num_planned = sequence.num_planned, end
        self._plan.chunks.append((sequence.seat, start, end))
        return budget - (end - start) if end == len(sequence.token_ids) else 0

    def _has_slot_for(self, adapter: int) -> bool:
        if not adapter:
            return True
        in_use = {sequence.request.adapter for sequence in self._running.values()} - {0}
        return adapter in in_use or len(in_use) < self.limits.num_adapter_slots

    def _shares_blocks(self, sequence: Sequence) -> bool:
        return self.limits.prefix_caching or bool(sequence.request.cache_salt)

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        if not self._shares_blocks(sequence):
            return []
        # The last token is always computed: its logits are not cached.
        keys = sequence.block_keys.of_full_blocks(sequence.token_ids, len(sequence.token_ids) - 1)
        return self.pool.find_prefix(keys)

    def _admit(self, sequence: Sequence, cached: list[int]) -> bool:
        """Seat the first waiting request, with blocks for all its tokens: a prefill never runs dry."""
        num_blocks = -(-len(sequence.token_ids) // self.limits.block_size)
        num_new = num_blocks - len(cached) + self.limits.num_cross_blocks(sequence.request.prompt)
        if (blocks := self.pool.acquire(num_new, cached)) is None:
            return False
        del self._waiting[sequence]
        sequence.seat, sequence.first_step = self._free_seats.pop(), self._plan.number
        sequence.block_ids, sequence.cross_block_ids = blocks[:num_blocks], blocks[num_blocks:]
        sequence.num_planned = len(cached) * self.limits.block_size
        self.counts.num_cached_tokens += sequence.num_planned
        self._running[sequence.seat] = sequence
        self._plan.admissions.append(
            Admission(
                sequence.seat, sequence.request, sequence.output_ids, blocks[:num_blocks], blocks[num_blocks:]
            )
        )
        return True

    def _grow(self, sequence: Sequence) -> bool:
        """Add a block, at the cost of the newest requests. False if it is one of them."""
        while (blocks := self.pool.acquire(1, [])) is None:
            newest = next(reversed(self._running.values()))
            self._unseat(newest)
            self._waiting[newest] = None
            self._waiting.move_to_end(newest, last=False)
            self.counts.num_preemptions += 1
            if newest is sequence:
                return False
        sequence.block_ids += blocks
        self._plan.new_blocks.append((sequence.seat, blocks[0]))
        return True

    def _publish(self, sequence: Sequence, first_block: int, num_computed: int) -> None:
        if self._shares_blocks(sequence):
            keys = sequence.block_keys.of_full_blocks(sequence.token_ids, num_computed)
            for index in range(first_block, len(keys)):
                self.pool.publish(sequence.block_ids[index], keys[index])

    def _unseat(self, sequence: Sequence) -> None:
        del self._running[sequence.seat]
        self._free_seats.append(sequence.seat)
        self._plan.vacated.append(sequence.seat)
        self.pool.release(sequence.block_ids + sequence.cross_block_ids)
        sequence.seat = -1
        sequence.block_ids, sequence.cross_block_ids = [], []
