"""A weighted semaphore, which bounds the total amount that threads hold at once."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from despina.multimodal.files import POLL_SECONDS


class Budget:
    """An amount that threads reserve parts of, in the order in which they ask."""

    def __init__(self, total: int) -> None:
        self._free = total
        self._changed = threading.Condition()
        self._line: list[object] = []  # served in order, so that small amounts cannot starve a large one

    @contextmanager
    def reserve(self, amount: int, check_wanted: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Wait until `amount` is free, and hold it for the block. `amount` must not exceed the total.

        `check_wanted` is called while waiting, and may raise to give up the place in the line.
        """
        self._take(amount, check_wanted)
        try:
            yield
        finally:
            with self._changed:
                self._free += amount
                self._changed.notify_all()

    def _take(self, amount: int, check_wanted: Callable[[], None]) -> None:
        ticket = object()
        with self._changed:
            self._line.append(ticket)
            try:
                while self._line[0] is not ticket or amount > self._free:
                    self._changed.wait(POLL_SECONDS)
                    check_wanted()
                self._free -= amount
            finally:
                self._line.remove(ticket)
                self._changed.notify_all()
