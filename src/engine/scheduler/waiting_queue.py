"""The requests that wait to run. Parents take turns, so that one parent's children cannot hold up others."""

from collections import Counter, OrderedDict
from collections.abc import Iterator

from despina.engine.scheduler.sequence import Sequence

_CHILDREN_PER_TURN = 8  # so that a usual `n`, or a recording's open windows, go through the queue once


class WaitingQueue:
    def __init__(self) -> None:
        self.num_running = Counter[int]()  # by parent id; the scheduler reports starts and stops
        self._by_parent: OrderedDict[int, OrderedDict[Sequence, None]] = OrderedDict()
        self._num_started = Counter[int]()  # in each waiting parent's turn
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for children in self._by_parent.values() for sequence in children)

    def add(self, sequence: Sequence, at_front: bool = False) -> None:
        children = self._by_parent.setdefault(sequence.parent_id, OrderedDict())
        children[sequence] = None
        self._size += 1
        if at_front:
            children.move_to_end(sequence, last=False)
            self._by_parent.move_to_end(sequence.parent_id, last=False)

    def remove(self, sequence: Sequence) -> None:
        del (children := self._by_parent[sequence.parent_id])[sequence]
        self._size -= 1
        if not children:
            del self._by_parent[sequence.parent_id], self._num_started[sequence.parent_id]

    def start(self, sequence: Sequence) -> None:
        self.num_running[parent_id := sequence.parent_id] += 1
        self._num_started[parent_id] += 1
        if self._num_started[parent_id] % _CHILDREN_PER_TURN == 0:
            self._by_parent.move_to_end(parent_id)
        self.remove(sequence)

    def stop(self, sequence: Sequence) -> None:
        self.num_running[sequence.parent_id] -= 1
        if not self.num_running[sequence.parent_id]:
            del self.num_running[sequence.parent_id]

    def peek(self, total_running: int) -> Sequence:
        """Return the oldest child of the first parent in line that has under half of `total_running`."""
        modest = (one for one in self._by_parent if 2 * self.num_running[one] < total_running)
        if (parent_id := next(modest, None)) is None:
            parent_id = min(self._by_parent, key=self.num_running.__getitem__)
        return next(iter(self._by_parent[parent_id]))
