"""The setting `kv_events_config`, which has vLLM's fields."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from despina.errors import LoadError

# The setting's value for a program that listens through the frontend, and publishes nothing over ZMQ.
UNPUBLISHED_EVENTS = {"enable_kv_cache_events": True, "publisher": "null"}

_Count = Annotated[int, Meta(ge=0, lt=2**31)]
_ENDPOINT = re.compile(r"ipc://[^\0]+|tcp://[^\0]+:(?P<port>\*|[0-9]{1,5})")
_MAX_PORT = 65535


def _check_endpoint(field: str, endpoint: str) -> None:
    match = _ENDPOINT.fullmatch(endpoint)
    port = match["port"] if match else None
    is_past_range = port is not None and port != "*" and int(port) > _MAX_PORT
    if match is None or is_past_range:
        raise ValueError(f"`{field}` is {endpoint!r:.200}, but must be tcp://HOST:PORT or ipc://PATH")


class KVEventsConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Says whether the prefix cache's changes are reported, and where they are published."""

    enable_kv_cache_events: bool = False
    publisher: Literal["null", "zmq"] | None = None  # by default zmq
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None
    buffer_steps: _Count = 10_000  # the latest messages that are kept for a replay
    hwm: _Count = 100_000  # the messages that ZMQ holds for one subscriber; 0 is no limit
    max_queue_size: _Count = 100_000  # with more messages waiting, a snapshot replaces them; 0 is no limit
    topic: str = ""

    def __post_init__(self) -> None:
        if self.publishes:
            _check_endpoint("endpoint", self.endpoint)
            if self.replay_endpoint is not None:
                _check_endpoint("replay_endpoint", self.replay_endpoint)
            if self.replay_endpoint == self.endpoint and not self.endpoint.endswith((":*", ":0")):
                raise ValueError("`replay_endpoint` must differ from `endpoint`")

    @property
    def publishes(self) -> bool:
        return self.enable_kv_cache_events and self.publisher != "null"


def parse_kv_events(value: dict[str, Any]) -> KVEventsConfig:
    """Check the `value` of `kv_events_config`."""
    try:
        return msgspec.convert(value, KVEventsConfig)
    except msgspec.ValidationError as error:
        raise LoadError(f"settings: `kv_events_config`: {error}") from error
