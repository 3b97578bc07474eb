"""The reading agent's connections to other engines, which come and go over its life."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from despina.engine.disaggregation.agent import Agent

logger = logging.getLogger(__name__)

MAX_IDLE_PEERS = 256


class ReadError(Exception):
    """A failure that is not one of NIXL's, and leaves the connection as it is."""


class _Known(NamedTuple):
    name: bytes
    last_use: float


class Connections:
    """Connects to a peer at its first use. It forgets one that has failed, or has long been unused."""

    def __init__(self, agent: Agent, idle_seconds: float) -> None:
        self.agent = agent
        self._idle_seconds = idle_seconds
        self._known: dict[bytes, _Known] = {}  # by metadata, the least recently used first
        self._num_users = Counter[bytes]()

    def __len__(self) -> int:
        return len(self._known)

    @contextmanager
    def using(self, metadata: bytes) -> Iterator[bytes]:
        """Yield the name of the agent with this `metadata`, which stays connected meanwhile."""
        known = self._known.pop(metadata, None)
        name = known.name if known else self.agent.connect(metadata)
        self._known[metadata] = _Known(name, time.monotonic())
        self._num_users[metadata] += 1
        try:
            yield name
        except ReadError:
            raise
        except Exception:
            if self._num_users[metadata] == 1:
                self._forget(metadata)
            raise
        finally:
            self._num_users -= Counter([metadata])  # this also drops a count of zero

    def forget_idle(self) -> None:
        oldest_kept = time.monotonic() - self._idle_seconds
        idle = [metadata for metadata in self._known if metadata not in self._num_users]
        num_surplus = len(idle) - MAX_IDLE_PEERS
        for place, metadata in enumerate(idle):
            if place < num_surplus or self._known[metadata].last_use < oldest_kept:
                self._forget(metadata)

    def _forget(self, metadata: bytes) -> None:
        name = self._known.pop(metadata).name
        try:
            self.agent.disconnect(name)
        except Exception as error:  # NIXL itself drops an agent that has hung up
            logger.debug("NIXL no longer knew %r: %s", name, error)
