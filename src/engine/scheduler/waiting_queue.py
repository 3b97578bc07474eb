"""The requests that wait to run.

A lower rank goes first. Within a rank, parents take turns, so that one's children cannot hold up the others.
"""

from bisect import insort
from collections import Counter, OrderedDict
from collections.abc import Iterator

from despina.engine.scheduler.sequence import Sequence

_CHILDREN_PER_TURN = 8  # so that a usual `n`, or a recording's open windows, go through the queue once


class _Line:
    """The waiting sequences of one rank."""

    def __init__(self) -> None:
        # By parent id, in the order of their turns: the waiting children, as an ordered set.
        self.by_parent: OrderedDict[int, OrderedDict[Sequence, None]] = OrderedDict()
        self._num_started = Counter[int]()  # by parent id: children started since the parent began to wait

    def __iter__(self) -> Iterator[Sequence]:
        for children in self.by_parent.values():
            yield from children

    def add(self, sequence: Sequence, at_front: bool) -> None:
        children = self.by_parent.setdefault(sequence.parent_id, OrderedDict())
        children[sequence] = None
        if at_front:
            children.move_to_end(sequence, last=False)
            self.by_parent.move_to_end(sequence.parent_id, last=False)

    def remove(self, sequence: Sequence) -> None:
        children = self.by_parent[sequence.parent_id]
        del children[sequence]
        if not children:
            del self.by_parent[sequence.parent_id]
            del self._num_started[sequence.parent_id]

    def count_start(self, parent_id: int) -> None:
        """Send the parent to the back if its turn is over."""
        self._num_started[parent_id] += 1
        if self._num_started[parent_id] % _CHILDREN_PER_TURN == 0:
            self.by_parent.move_to_end(parent_id)


class WaitingQueue:
    """A line of waiting sequences for each rank."""

    def __init__(self) -> None:
        self.num_running = Counter[int]()  # by parent id; the scheduler reports starts and stops
        self.ranks: list[float] = []  # of the waiting sequences, each once and in ascending order
        self._lines: dict[float, _Line] = {}  # by rank
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Sequence]:
        for rank in self.ranks:
            yield from self._lines[rank]

    def add(self, sequence: Sequence, at_front: bool = False) -> None:
        if sequence.rank not in self._lines:
            self._lines[sequence.rank] = _Line()
            insort(self.ranks, sequence.rank)
        self._lines[sequence.rank].add(sequence, at_front)
        self._size += 1

    def remove(self, sequence: Sequence) -> None:
        line = self._lines[sequence.rank]
        line.remove(sequence)
        self._size -= 1
        if not line.by_parent:
            del self._lines[sequence.rank]
            self.ranks.remove(sequence.rank)

    def start(self, sequence: Sequence) -> None:
        """Remove `sequence` because it starts to run."""
        self.num_running[sequence.parent_id] += 1
        self._lines[sequence.rank].count_start(sequence.parent_id)
        self.remove(sequence)

    def stop(self, sequence: Sequence) -> None:
        """Note that `sequence` no longer runs."""
        self.num_running[sequence.parent_id] -= 1
        if not self.num_running[sequence.parent_id]:
            del self.num_running[sequence.parent_id]

    def peek(self, total_running: int) -> Sequence:
        """Return the next sequence to run.

        It is the oldest child of the first parent, in the first rank, that has under half of `total_running`.
        If none has, it is that of the parent with the fewest running.
        """
        first_line = self._lines[self.ranks[0]]
        by_parent = first_line.by_parent
        for parent_id, children in by_parent.items():
            if 2 * self.num_running[parent_id] < total_running:
                return next(iter(children))
        parent_id = min(by_parent, key=self.num_running.__getitem__)
        return next(iter(by_parent[parent_id]))
