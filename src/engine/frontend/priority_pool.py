"""A thread pool that takes the most urgent work first, and starves none."""

import itertools
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

_TURNS_PER_OLDEST = 8  # one turn of this many goes to the oldest work, whatever its priority


class _Task(NamedTuple):
    number: int  # in the order of arrival
    work: Callable[[], None]


class PriorityPool:
    """Decides which work runs next only when one of `threads` is free."""

    def __init__(self, threads: ThreadPoolExecutor) -> None:
        self._threads = threads
        self._lock = threading.Lock()
        self._by_priority: dict[int, deque[_Task]] = {}
        self._numbers = itertools.count()
        self._num_turns = 0

    def submit(self, work: Callable[[], None], priority: int = 0) -> None:
        """Queue `work`. A lower `priority` is more urgent."""
        with self._lock:
            task = _Task(next(self._numbers), work)
            self._by_priority.setdefault(priority, deque()).append(task)
        self._threads.submit(self._run_next)

    def close(self) -> None:
        """Drop the work that has not started, and wait for the rest."""
        self._threads.shutdown(cancel_futures=True)
        self._by_priority.clear()

    def _run_next(self) -> None:
        with self._lock:
            self._num_turns += 1
            if self._num_turns % _TURNS_PER_OLDEST == 0:
                priority = min(self._by_priority, key=self._oldest_number)
            else:
                priority = min(self._by_priority)
            tasks = self._by_priority[priority]
            task = tasks.popleft()
            if not tasks:
                del self._by_priority[priority]
        task.work()

    def _oldest_number(self, priority: int) -> int:
        return self._by_priority[priority][0].number
