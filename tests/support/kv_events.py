"""Followers of the prefix cache's events: a mirror of the engine's own, and a real ZMQ subscriber."""

from contextlib import contextmanager

import msgspec
import zmq

from despina.engine.request import AllBlocksCleared, BlockEvicted

_TIMEOUT_MS = 180_000


class Mirror:
    """What is cached, by the events alone. An event that does not fit those before it fails."""

    def __init__(self):
        self.events = []
        self.blocks = {"device": {}, "host": {}}

    def __call__(self, events):
        for event in events:
            if isinstance(event, AllBlocksCleared):
                self.blocks = {"device": {}, "host": {}}
            elif isinstance(event, BlockEvicted):
                stored = self.blocks[event.medium].pop(event.key)
                assert (event.group, event.part) == (stored.group, stored.part)
                assert event.is_private == stored.is_private
            else:
                assert event.key not in self.blocks[event.medium]
                self.blocks[event.medium][event.key] = event
            self.events.append(event)


class Subscriber:
    """Follows one publisher as a router does. `blocks` has the tokens by medium and hash."""

    def __init__(self, socket):
        self.socket = socket
        self.messages = []  # each as its three frames
        self.events = []
        self.blocks = {}
        self.ranks = set()

    def read_until(self, condition):
        while not condition():
            self.read()

    def read(self):
        """Return the next message's events."""
        frames = self.socket.recv_multipart()
        _, events, rank = msgspec.msgpack.decode(frames[2])
        self.messages.append(frames)
        self.ranks.add(rank)
        self.events += events
        for event in events:
            self._apply(event)
        return events

    @property
    def num_clearings(self):
        return self.events.count({"type": "AllBlocksCleared"})

    def _apply(self, event):
        if event["type"] == "AllBlocksCleared":
            self.blocks.clear()
            return
        for index, number in enumerate(event["block_hashes"]):
            if event["type"] == "BlockRemoved":
                del self.blocks[event["medium"], number]
            else:
                size = event["block_size"]
                self.blocks[event["medium"], number] = event["token_ids"][index * size : (index + 1) * size]


@contextmanager
def zmq_socket(kind):
    with zmq.Context() as context, context.socket(kind) as socket:
        socket.setsockopt(zmq.RCVTIMEO, _TIMEOUT_MS)
        socket.setsockopt(zmq.LINGER, 0)
        yield socket


@contextmanager
def subscribed(endpoint, topic=""):
    """Yield a subscriber that has had its first message, so that it misses no later one."""
    with zmq_socket(zmq.SUB) as socket:
        socket.subscribe(topic)
        socket.connect(endpoint)
        subscriber = Subscriber(socket)
        subscriber.read()
        yield subscriber
