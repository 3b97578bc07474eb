"""Passes the engine core's block events on to their listeners, each on a thread of its own."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from despina.engine.executor.messages import Ended
from despina.engine.request import AllBlocksCleared, BlockEvent, EngineCoreOutputs

logger = logging.getLogger(__name__)

BlockListener = Callable[[Sequence[BlockEvent]], None]


def _tell(listener: BlockListener, events: Sequence[BlockEvent]) -> None:
    try:
        listener(events)
    except Exception:
        logger.exception("A listener to the KV cache's events failed")


class BlockFeed:
    """Stands between the supervisor and the output processor. It never waits for a listener."""

    def __init__(self, pass_on: Callable[[EngineCoreOutputs | Ended], None]) -> None:
        self._pass_on = pass_on
        self._listeners: list[tuple[BlockListener, ThreadPoolExecutor]] = []

    def add(self, listener: BlockListener) -> None:
        thread = ThreadPoolExecutor(1, thread_name_prefix="despina-blocks")
        self._listeners.append((listener, thread))

    def post(self, message: EngineCoreOutputs | Ended) -> None:
        """Pass `message` on, and queue its events. A core that has ended has lost all its blocks."""
        self._pass_on(message)
        events = (AllBlocksCleared(),) if isinstance(message, Ended) else message.block_events
        if events:
            for listener, thread in self._listeners:
                thread.submit(_tell, listener, events)

    def close(self) -> None:
        """Wait until the listeners have had all events."""
        for _, thread in self._listeners:
            thread.shutdown()
