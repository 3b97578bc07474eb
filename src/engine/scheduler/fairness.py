"""Decides which request runs next, and which gives way. It changes no running request: the scheduler does.

A lower `priority` goes first, and may displace running requests of a higher one. Among equals, parents take
turns, and the newest gives way. Two rules keep a flood of urgent requests from starving the others:

- Every `PATIENCE` steps, the oldest request that more urgent ones have kept waiting is promoted. It then goes
  ahead of all others, and is protected. Promoted requests hold at most an eighth of the slots, or one, so a
  large backlog does not undo the priorities.
- A request that has given way to more urgent ones `MAX_YIELDS` times is protected.

A protected request is never displaced. It is preempted for blocks only if all the running are protected.
Time is counted in steps, so the same arrivals always give the same schedule.
"""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import filterfalse
from operator import attrgetter

from despina.engine.scheduler.sequence import Sequence
from despina.engine.scheduler.waiting_queue import WaitingQueue

PATIENCE = 64  # steps
MAX_YIELDS = 3
_SLOTS_PER_PROMOTION = 8
_PROMOTED = -math.inf  # as a rank, it is ahead of every priority
_rank_of = attrgetter("rank")


def _is_protected(sequence: Sequence) -> bool:
    return sequence.rank == _PROMOTED or sequence.num_yields >= MAX_YIELDS


class Fairness:
    """Owns the waiting queue, and ranks the waiting and the running against each other."""

    def __init__(self, running: dict[int, Sequence], num_slots: int) -> None:
        """`running` is the scheduler's own dictionary, with the oldest first."""
        self.waiting = WaitingQueue()
        self.is_mixed = False  # whether the requests differ in priority; if not, only parents' turns matter
        self._running = running
        self._num_by_priority = Counter[int]()  # of the waiting and the running
        self._num_promoted = 0
        self._max_promoted = max(1, num_slots // _SLOTS_PER_PROMOTION)
        self._next_promotion = 0  # the earliest step for it

    def enter(self, sequence: Sequence, step: int) -> None:
        """Queue a new sequence, which arrives before `step`."""
        sequence.arrival_step = step
        self._num_by_priority[sequence.request.priority] += 1
        self.is_mixed = len(self._num_by_priority) > 1
        self.waiting.add(sequence)

    def leave(self, sequence: Sequence) -> None:
        """Forget a sequence that neither waits nor runs any more."""
        priority = sequence.request.priority
        self._num_by_priority[priority] -= 1
        if not self._num_by_priority[priority]:
            del self._num_by_priority[priority]
        self.is_mixed = len(self._num_by_priority) > 1
        if sequence.rank == _PROMOTED:
            self._num_promoted -= 1

    def requeue(self, sequence: Sequence) -> None:
        """Queue a preempted sequence ahead of its equals."""
        if self.is_mixed and sequence.request.priority > min(self._num_by_priority):
            sequence.num_yields += 1
        self.waiting.add(sequence, at_front=True)

    def next_in_line(self) -> Sequence:
        return self.waiting.peek(len(self._running))

    def promote_overdue(self, step: int) -> None:
        """Promote the request that more urgent ones have kept waiting the longest, if the time has come."""
        if self._num_promoted == self._max_promoted:
            # The wait starts anew once a promoted request has left. Otherwise, with a single slot, promoted
            # requests would follow each other and take all its steps.
            self._next_promotion = step + PATIENCE
        if step < self._next_promotion or not self.waiting:
            return
        most_urgent = min(self._num_by_priority)
        if self.waiting.ranks[-1] <= most_urgent:
            return
        passed_over = (sequence for sequence in self.waiting if sequence.rank > most_urgent)
        oldest = min(passed_over, key=lambda sequence: sequence.arrival_step)
        if step < oldest.arrival_step + PATIENCE:
            self._next_promotion = oldest.arrival_step + PATIENCE
            return
        self.waiting.remove(oldest)
        oldest.rank = _PROMOTED
        self.waiting.add(oldest)
        self._num_promoted += 1
        self._next_promotion = step + PATIENCE

    def displaceable_by(self, claimant: Sequence) -> list[Sequence]:
        """Return the running sequences that `claimant` may displace, starting with the first to go."""
        priority: float = claimant.request.priority
        if claimant.rank == _PROMOTED:
            # It holds up the requests behind it, so it may displace whatever they could.
            other_ranks = [rank for rank in self.waiting.ranks if rank != _PROMOTED]
            priority = min([priority, *other_ranks])
        victims = [sequence for sequence in self._unprotected() if sequence.rank > priority]
        return sorted(victims, key=_rank_of, reverse=True)

    def victim_for_blocks(self) -> Sequence:
        """Choose a sequence to preempt because the pool is full: the newest of the least urgent."""
        victim = next(reversed(self._running.values()))
        if self.is_mixed:
            victim = max(self._unprotected(), key=_rank_of, default=victim)
        return self.surplus_child(victim) or victim

    def surplus_child(self, other: Sequence) -> Sequence | None:
        """Choose a sequence to preempt in favour of `other`, so that parents get their turns.

        It is the newest child of a parent that holds over half of the running slots, and at least two more
        than the parent of `other`. It is never more urgent than `other`.
        """
        num_running = self.waiting.num_running
        if len(num_running) == len(self._running):  # no parent has several
            return None
        parent_id, num_children = num_running.most_common(1)[0]
        holds_most_slots = 2 * num_children > len(self._running)
        lead = num_children - num_running[other.parent_id]
        if not holds_most_slots or lead < 2:
            return None
        for child in self._unprotected():
            if child.parent_id != parent_id:
                continue
            if child.request.priority < other.request.priority:
                return None
            return child
        return None

    def _unprotected(self) -> Iterator[Sequence]:
        """Iterate over the running sequences that are not protected, the newest first."""
        return filterfalse(_is_protected, reversed(self._running.values()))
