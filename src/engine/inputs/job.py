"""The work of making one client request's inputs, which a worker thread does."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from despina.engine.inputs.input_processor import ChildInput


@dataclass
class InputJob:
    """A request's child inputs, which are made as they are read, and where that is to happen."""

    parent_id: int
    pool: str  # the name of the thread pool that runs it
    inputs: Iterator[ChildInput] | None  # None once the request has ended, which frees its files
    has_ended: threading.Event = field(default_factory=threading.Event)  # shared with the RawInput
    priority: int = 0

    def next_input(self) -> ChildInput | None:
        """Make the next input. Return None after the last, and once the request has ended."""
        inputs = self.inputs  # another thread may end the request meanwhile
        if inputs is None:
            return None
        return next(inputs, None)

    def end(self) -> None:
        self.inputs = None
        self.has_ended.set()
