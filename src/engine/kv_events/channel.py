"""A publisher's two ZMQ sockets: one for the numbered messages, and one that sends recent ones again."""

import errno
import logging
import socket as sockets
from collections import deque

from despina.engine.config.kv_events import KVEventsConfig
from despina.errors import LoadError

try:
    import zmq
except ImportError as error:
    raise LoadError("`kv_events_config` needs pyzmq: pip install 'despina[kv-events]'") from error

logger = logging.getLogger(__name__)

_NUMBER_BYTES = 8
_END_OF_REPLAY = [b"", (-1).to_bytes(_NUMBER_BYTES, signed=True), b""]
_SUBSCRIBE = b"\x01"  # the first byte of a subscription; the start of the wanted topics follows
_LINGER_MS = 1000  # for the last messages
_MAX_INCOMING_BYTES = 1 << 16  # peers send only a topic or a number


def endpoint_of_rank(endpoint: str, rank: int) -> str:
    """Return `endpoint` with `rank` added to its port, as in vLLM, or else to its path."""
    if rank == 0:
        return endpoint
    if endpoint.startswith("ipc://"):
        return f"{endpoint}_dp{rank}"
    address, _, port = endpoint.rpartition(":")
    if port in ("0", "*"):  # any free port
        return endpoint
    return f"{address}:{int(port) + rank}"


def _is_for_binding(endpoint: str) -> bool:
    """Return whether subscribers connect to `endpoint`, by vLLM's rule. If not, one listens there."""
    return "*" in endpoint or "::" in endpoint or endpoint.startswith("ipc://")


def _refuse_if_in_use(endpoint: str) -> None:
    """Raise if someone listens at the file of an ipc `endpoint`. ZMQ would take it from them."""
    if endpoint.startswith("ipc://"):
        with sockets.socket(sockets.AF_UNIX) as probe:
            probe.settimeout(0)
            if probe.connect_ex(endpoint.removeprefix("ipc://")) == 0:
                raise zmq.ZMQError(errno.EADDRINUSE)


class Channel:
    """Only one thread at a time may use it."""

    def __init__(self, config: KVEventsConfig, rank: int) -> None:
        """Open the sockets of `rank`, or raise a LoadError."""
        self.rank = rank
        self._topic = config.topic.encode()
        self._next_number = 0
        self._recent: deque[tuple[int, bytes]] = deque(maxlen=config.buffer_steps)
        self._context = zmq.Context()
        self._poller = zmq.Poller()
        self._replay = None

        # To a subscriber this is a PUB socket. It also tells us of each subscription.
        self._events = self._new_socket(zmq.XPUB, config.hwm)
        self._events.setsockopt(zmq.XPUB_VERBOSE, 1)
        self._attach(self._events, "endpoint", config.endpoint, binds=_is_for_binding(config.endpoint))
        if config.replay_endpoint:
            # ZMQ drops what is past the mark, and may count half of it twice.
            whole_replays = min(2 * (config.buffer_steps + 1), 2**31 - 1)
            self._replay = self._new_socket(zmq.ROUTER, whole_replays)
            self._attach(self._replay, "replay_endpoint", config.replay_endpoint, binds=True)

    def send(self, payload: bytes) -> None:
        """Publish `payload`. This never waits: a subscriber that is too far behind misses it."""
        number = self._next_number
        self._next_number += 1
        if self._replay:
            self._recent.append((number, payload))
        self._events.send_multipart(self._frames(number, payload))

    def wait(self, descriptor: int) -> bool:
        """Wait for a peer, or until `descriptor` can be read. Return whether a subscriber has joined."""
        self._poller.register(descriptor, zmq.POLLIN)
        ready = dict(self._poller.poll())
        if self._replay and self._replay in ready:
            self._answer(self._replay)
        has_joined = False
        while self._events.poll(0):
            message = self._events.recv()
            has_joined |= message.startswith(_SUBSCRIBE) and self._topic.startswith(message[1:])
        return has_joined

    def close(self) -> None:
        """Free the addresses, once the last messages are sent."""
        self._context.destroy(linger=_LINGER_MS)

    def _frames(self, number: int, payload: bytes) -> list[bytes]:
        return [self._topic, number.to_bytes(_NUMBER_BYTES), payload]

    def _answer(self, replay: zmq.Socket[bytes]) -> None:
        """Send a peer the messages from the number that it names on, and then the mark for the end."""
        *envelope, asked = replay.recv_multipart()
        if len(envelope) != 2 or len(asked) != _NUMBER_BYTES:
            logger.warning("A request for a replay of KV events is not an empty frame and 8 bytes")
            return
        first = int.from_bytes(asked)
        for number, payload in self._recent:
            if number >= first:
                replay.send_multipart(envelope + self._frames(number, payload))
        replay.send_multipart(envelope + _END_OF_REPLAY)

    def _new_socket(self, kind: int, high_water_mark: int) -> zmq.Socket[bytes]:
        socket = self._context.socket(kind)
        socket.setsockopt(zmq.SNDHWM, high_water_mark)
        socket.setsockopt(zmq.MAXMSGSIZE, _MAX_INCOMING_BYTES)
        self._poller.register(socket, zmq.POLLIN)
        return socket

    def _attach(self, socket: zmq.Socket[bytes], field: str, endpoint: str, binds: bool) -> None:
        endpoint = endpoint_of_rank(endpoint, self.rank)
        try:
            socket.setsockopt(zmq.IPV6, "[" in endpoint)
            if binds:
                _refuse_if_in_use(endpoint)
                socket.bind(endpoint)
            else:
                socket.connect(endpoint)
        except (zmq.ZMQError, OSError) as error:
            self._context.destroy(linger=0)
            raise LoadError(f"`kv_events_config`: cannot use the `{field}` {endpoint}: {error}") from error
        logger.info("The `%s` for KV events is %s", field, socket.getsockopt_string(zmq.LAST_ENDPOINT))
