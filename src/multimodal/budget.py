"""A weighted semaphore, which bounds the total amount that threads hold at once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Budget:
    def __init__(self, total: int) -> None:
        self._free = total
        self._changed = threading.Condition()
        self._next_in_line = threading.Lock()  # so that small amounts cannot starve a large one

    @contextmanager
    def reserve(self, amount: int) -> Iterator[None]:
        """Wait until `amount` is free, and hold it for the block. `amount` must not exceed the total."""
        with self._next_in_line, self._changed:
            self._changed.wait_for(lambda: amount <= self._free)
            self._free -= amount
        try:
            yield
        finally:
            with self._changed:
                self._free += amount
                self._changed.notify()
