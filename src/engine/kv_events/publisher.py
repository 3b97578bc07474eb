"""Publishes block events from a thread of its own, so that no one waits for a subscriber."""

import logging
import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from despina.engine.config.kv_events import KVEventsConfig
from despina.engine.kv_events.backlog import Backlog
from despina.engine.kv_events.channel import Channel
from despina.engine.kv_events.ranks import claim_rank
from despina.engine.kv_events.wire import SaltKey, encode_batch, is_for_routers, salt_digest
from despina.engine.request import BlockEvent
from despina.errors import LoadError

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2


class ZmqPublisher:
    """Its `publish` is a listener for `Frontend.listen_to_blocks`. Each new subscriber gets a snapshot."""

    def __init__(
        self,
        config: KVEventsConfig,
        salt_key: SaltKey = salt_digest,
        rank_prefix: str | None = None,
        num_ranks: int = 1,
    ) -> None:
        """Open the sockets, or raise a LoadError.

        The processes with the same `rank_prefix` share `num_ranks`. During a reload the old instances hold
        all of these, so a new one opens its sockets only when an old one has ended.
        """
        self._config = config
        self._salt_key = salt_key
        self._rank_prefix = rank_prefix
        self._num_ranks = num_ranks
        self._backlog = Backlog(config.max_queue_size)
        self._is_closing = threading.Event()
        self._held = ExitStack()  # the rank and its channel
        channel = self._open()
        self._doorbell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._thread = threading.Thread(target=self._run, args=[channel], name="despina-events", daemon=True)
        self._thread.start()

    def publish(self, events: Sequence[BlockEvent]) -> None:
        """Queue `events` as one message. This must not be called after `close`."""
        published = [event for event in events if is_for_routers(event)]
        if published:
            self._backlog.add(published)
            os.eventfd_write(self._doorbell, 1)

    def close(self) -> None:
        """Send what is queued, and free the addresses."""
        if self._is_closing.is_set():
            return
        self._is_closing.set()
        os.eventfd_write(self._doorbell, 1)
        if self._thread is not threading.current_thread():  # the garbage collector may close an engine
            self._thread.join()
            os.close(self._doorbell)

    def _open(self) -> Channel | None:
        """Open the channel of a free rank, if there is one."""
        rank = claim_rank(self._rank_prefix, self._num_ranks)
        if rank is None:
            return None
        with ExitStack() as opened:
            opened.callback(rank.release)
            channel = Channel(self._config, rank.number)
            opened.callback(channel.close)
            self._held = opened.pop_all()
        return channel

    def _run(self, channel: Channel | None) -> None:
        channel = channel or self._open_later()
        if channel is None:
            return
        with self._held:
            while not self._is_closing.is_set():
                self._send_backlog(channel)
                if channel.wait(self._doorbell):
                    self._backlog.start_over()
                with suppress(BlockingIOError):  # it has not rung
                    os.eventfd_read(self._doorbell)
            self._send_backlog(channel)

    def _open_later(self) -> Channel | None:
        """Try until a channel opens, or the publisher is closed."""
        logger.warning("KV events wait until an earlier instance of this model has given up its addresses")
        has_failed = False
        while not self._is_closing.wait(_RETRY_SECONDS):
            try:
                channel = self._open()
            except LoadError as error:
                if not has_failed:
                    logger.error("KV events are not published yet: %s", error)
                has_failed = True
                continue
            if channel:
                return channel
        return None

    def _send_backlog(self, channel: Channel) -> None:
        for events in self._backlog.take():
            channel.send(encode_batch(events, channel.rank, self._salt_key))
