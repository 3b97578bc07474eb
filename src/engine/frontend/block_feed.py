"""Passes the engine core's block events on to their listeners, each on a thread of its own."""

import logging
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from despina.engine.config.kv_events import KVEventsConfig
from despina.engine.executor.messages import Ended
from despina.engine.request import AllBlocksCleared, BlockEvent, EngineCoreOutputs

logger = logging.getLogger(__name__)

BlockListener = Callable[[Sequence[BlockEvent]], None]


class _ListenerThread:
    """Calls one listener with each batch that is put in `batches`, up to an empty one."""

    def __init__(self, listener: BlockListener) -> None:
        self.batches: SimpleQueue[Sequence[BlockEvent]] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=[listener], name="despina-blocks", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self.batches.put(())
        if self._thread is not threading.current_thread():  # the garbage collector may close an engine
            self._thread.join()

    def _run(self, listener: BlockListener) -> None:
        while events := self.batches.get():
            try:
                listener(events)
            except Exception:
                logger.exception("A listener to the KV cache's events failed")


class BlockFeed:
    """Stands between the supervisor and the output processor. It never waits for a listener."""

    def __init__(
        self,
        pass_on: Callable[[EngineCoreOutputs | Ended], None],
        config: KVEventsConfig,
        rank_prefix: str | None,
        num_ranks: int,
    ) -> None:
        """If `config` asks for a publisher, that is the first listener. The other arguments are for it."""
        self._pass_on = pass_on
        self._listeners: list[_ListenerThread] = []
        self._publisher = None
        if config.publishes:
            from despina.engine.kv_events.publisher import ZmqPublisher  # pyzmq is optional

            self._publisher = ZmqPublisher(config, rank_prefix=rank_prefix, num_ranks=num_ranks)
            self.add(self._publisher.publish)

    def add(self, listener: BlockListener) -> None:
        self._listeners.append(_ListenerThread(listener))

    def post(self, message: EngineCoreOutputs | Ended) -> None:
        """Queue the events of `message`, and pass it on. A core that has ended has lost all its blocks."""
        events = (AllBlocksCleared(),) if isinstance(message, Ended) else message.block_events
        if events:
            for listener in self._listeners:
                listener.batches.put(events)
        self._pass_on(message)

    def close(self) -> None:
        """Wait until the listeners have had all events."""
        for listener in self._listeners:
            listener.close()
        if self._publisher:
            self._publisher.close()
