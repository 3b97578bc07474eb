"""Holds the events that have yet to be published, and can stand in for all of them with a snapshot."""

import threading
from collections.abc import Sequence

from despina.engine.request import AllBlocksCleared, BlockEvent, BlockEvicted, BlockStored, Medium

_SNAPSHOT_BATCH = 256  # events in one message


def _parents_first(blocks: dict[bytes, BlockStored]) -> list[BlockStored]:
    """Put `blocks` in an order that routers can follow: they drop a block whose parent they do not know."""
    left: dict[bytes | None, BlockStored] = dict(blocks.items())
    ordered: list[BlockStored] = []
    for key in blocks:
        ancestors = []
        block = left.pop(key, None)
        while block:
            ancestors.append(block)
            block = left.pop(block.parent_key, None)
        ordered += reversed(ancestors)
    return ordered


class Backlog:
    """Any thread may use it. A snapshot clears all blocks, and then stores those that are cached."""

    def __init__(self, max_batches: int) -> None:
        """With more than `max_batches` waiting, a snapshot replaces them. 0 is no limit."""
        self._max_batches = max_batches
        self._lock = threading.Lock()
        self._batches: list[Sequence[BlockEvent]] | None = []  # None while a snapshot is due
        self._cached: dict[Medium, dict[bytes, BlockStored]] = {"device": {}, "host": {}}

    def add(self, events: Sequence[BlockEvent]) -> None:
        with self._lock:
            for event in events:
                self._apply(event)
            if self._batches is None:
                return
            self._batches.append(events)
            if 0 < self._max_batches < len(self._batches):
                self._batches = None

    def start_over(self) -> None:
        """Have the next batches be a snapshot."""
        with self._lock:
            self._batches = None

    def take(self) -> list[Sequence[BlockEvent]]:
        """Return the batches to publish, oldest first."""
        with self._lock:
            batches = self._snapshot() if self._batches is None else self._batches
            self._batches = []
        return batches

    def _apply(self, event: BlockEvent) -> None:
        match event:
            case BlockStored():
                self._cached[event.medium][event.key] = event
            case BlockEvicted():
                self._cached[event.medium].pop(event.key, None)
            case AllBlocksCleared():
                for blocks in self._cached.values():
                    blocks.clear()

    def _snapshot(self) -> list[Sequence[BlockEvent]]:
        events: list[BlockEvent] = [AllBlocksCleared()]
        for blocks in self._cached.values():
            events += _parents_first(blocks)
        return [events[start : start + _SNAPSHOT_BATCH] for start in range(0, len(events), _SNAPSHOT_BATCH)]
