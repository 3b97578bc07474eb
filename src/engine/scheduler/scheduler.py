"""Continuous batching under one token budget, first come, first served.

Admission stops at the first prompt that a step cannot finish. So only the newest running request is ever
part-way through its prompt, and all the others decode, one token each, ahead of it.

While requests decode, a step's other work is bounded, so that their tokens keep coming: prompts get smaller
chunks, and a large image is encoded over several steps before its chunk is scheduled.

A step may be planned while the one before still runs. A request that turns out to have stopped then takes
part in one more step, whose result is dropped.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from despina.engine.scheduler.block_pool import BlockPool
from despina.engine.scheduler.output import Admission, StepPlan, StepResult
from despina.engine.scheduler.request import MediaItem, Prompt, Request, StepOutput
from despina.engine.scheduler.sequence import Sequence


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
    # The most prompt tokens in a step that also has decodes. Encoder work counts, as tokens of equal cost.
    prefill_budget: float = math.inf

    def num_cross_blocks(self, prompt: Prompt) -> int:
        return -(-prompt.num_cross_keys // self.cross_block_size)

    def max_tokens_with(self, num_cross_blocks: int) -> int:
        """The longest request that the pool holds. Its last token is never fed back, and needs no KV."""
        return (self.num_blocks - num_cross_blocks) * self.block_size + 1


@dataclass
class SchedulerCounts:
    num_preemptions: int = 0
    num_cached_tokens: int = 0


@dataclass(slots=True)
class _Budget:
    """What is left for the prompts of the step being planned."""

    tokens: int
    work: float  # of `prefill_budget`
    is_first: bool = True  # no prompt has been planned yet


class Scheduler:
    """Each request must fit the pool alone. The oldest can then always go on, and none starves."""

    def __init__(
        self, limits: SchedulerLimits, encoder_cost: Callable[[MediaItem], float] = lambda _: 0
    ) -> None:
        """`encoder_cost` gives the work that an item's embeddings still need, in tokens."""
        self.limits, self._encoder_cost = limits, encoder_cost
        self.pool = BlockPool(limits.num_blocks)
        self.counts = SchedulerCounts()
        self._sequences: dict[int, Sequence] = {}  # by request id
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()  # any one can leave at no cost
        self._running: dict[int, Sequence] = {}  # by seat, oldest first
        self._free_seats = list(reversed(range(limits.num_seats)))
        self._plan = StepPlan()  # the next one; seats are also vacated between steps
        # By plan number: the keys of the prompt blocks that are being computed, and for whom.
        self._computing: dict[int, dict[bytes, Sequence]] = {}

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
        limits, chunks = self.limits, self._plan.chunks
        unfinished = self._plan_decodes()
        budget = _Budget(limits.token_budget - len(chunks), limits.prefill_budget if chunks else math.inf)
        if unfinished:
            self._plan_prefill(
                unfinished, self._next_chunk(unfinished, unfinished.num_planned, budget), budget
            )
        while self._waiting and self._free_seats and budget.tokens > 0 and budget.work >= 1:
            sequence = next(iter(self._waiting))
            if not self._has_slot_for(sequence.request.adapter):
                break
            if (cached := self._cached_prefix(sequence)) is None:
                break
            start = len(cached) * limits.block_size
            if (end := self._next_chunk(sequence, start, budget)) == start or not self._admit(
                sequence, cached
            ):
                break
            self._plan_prefill(sequence, end, budget)
            budget.tokens -= sequence.request.prompt.num_cross_keys  # they cost a projection in each layer
        plan, self._plan = self._plan, StepPlan(self._plan.number + 1)
        return plan

    def update(self, plan: StepPlan, result: StepResult) -> StepOutput:
        output, block_size, running = StepOutput([], {}), self.limits.block_size, self._running
        token_ids, logprobs, embeddings = result.token_ids, result.logprobs, result.embeddings
        if plan.chunks:
            self._computing.pop(plan.number, None)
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

    def _plan_decodes(self) -> Sequence | None:
        """Give each running request its next token. Returns the one that is still in its prompt, if any."""
        block_size, chunks = self.limits.block_size, self._plan.chunks
        for sequence in list(self._running.values()):
            if sequence.seat < 0:  # preempted just now, as are all after it
                break
            start = sequence.num_planned
            if start < len(sequence.token_ids) - 1:
                return sequence
            if start + 1 < sequence.max_length:  # else its last token is under way
                if start == len(sequence.block_ids) * block_size and not self._grow(sequence):
                    break
                sequence.num_planned = start + 1
                chunks.append((sequence.seat, start, start + 1))
        return None

    def _next_chunk(self, sequence: Sequence, start: int, budget: _Budget) -> int:
        """Find where the next chunk ends, and charge for its media. It is empty if it has to wait."""
        end = self._chunk_end(sequence, start, int(min(budget.tokens, budget.work)), budget.is_first)
        prompt, costs = sequence.request.prompt, {}
        needed = [item for item in prompt.media if item.overlaps(start, end)]
        needed += prompt.cross.media if prompt.cross and sequence.seat < 0 else []
        for item in needed if budget.work < math.inf else ():
            if item.key not in sequence.encoded_keys and (cost := self._encoder_cost(item)):
                costs[item.key] = cost
            else:  # for good, or media that the encoder cache cannot hold together would never all be ready
                sequence.encoded_keys.add(item.key)
        if costs and sum(costs.values()) + end - start > budget.work:
            if budget.is_first:
                self._plan.encode_ahead = [item for item in needed if item.key in costs]
                self._plan.encoder_budget = budget.work
            return start
        budget.work -= sum(costs.values())
        return end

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

    def _plan_prefill(self, sequence: Sequence, end: int, budget: _Budget) -> None:
        start, sequence.num_planned = sequence.num_planned, end
        budget.tokens = budget.tokens - (end - start) if end == len(sequence.token_ids) else 0
        budget.work, budget.is_first = budget.work - (end - start), False
        if start == end:
            return
        self._plan.chunks.append((sequence.seat, start, end))
        if self._shares_blocks(sequence):
            keys = sequence.block_keys.of_full_blocks(sequence.token_ids, end)[
                start // self.limits.block_size :
            ]
            self._computing.setdefault(self._plan.number, {}).update(dict.fromkeys(keys, sequence))

    def _has_slot_for(self, adapter: int) -> bool:
        if not adapter:
            return True
        in_use = {sequence.request.adapter for sequence in self._running.values()} - {0}
        return adapter in in_use or len(in_use) < self.limits.num_adapter_slots

    def _shares_blocks(self, sequence: Sequence) -> bool:
        return self.limits.prefix_caching or bool(sequence.request.cache_salt)

    def _cached_prefix(self, sequence: Sequence) -> list[int] | None:
        """Find the blocks that it can reuse. None if it should wait for a step that computes more of them."""
        if not self._shares_blocks(sequence):
            return []
        # The last token is always computed: its logits are not cached.
        keys = sequence.block_keys.of_full_blocks(sequence.token_ids, len(sequence.token_ids) - 1)
        cached = self.pool.find_prefix(keys)
        for computing in self._computing.values() if len(cached) < len(keys) else ():
            if (owner := computing.get(keys[len(cached)])) and owner.seat >= 0:
                return None
        return cached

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
