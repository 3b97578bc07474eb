"""The setting `kv_events_config`, which has vLLM's fields."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from despina.errors import LoadError

# The setting's value for a program that listens through the frontend, and publishes nothing over ZMQ.
UNPUBLISHED_EVENTS = {"enable_kv_cache_events": True, "publisher": "null"}

_Count = Annotated[int, Meta(ge=0, lt=2**31)]


class KVEventsConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Says whether the prefix cache's changes are reported, and where they are published."""

    enable_kv_cache_events: bool = False
    publisher: Literal["null", "zmq"] | None = None  # by default zmq
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None
    buffer_steps: _Count = 10_000  # the latest messages that are kept for a replay
    hwm: _Count = 100_000  # the messages that ZMQ holds for one subscriber; 0 is no limit
    max_queue_size: _Count = 100_000  # the steps whose events may wait to be published; 0 is no limit
    topic: str = ""

    @property
    def publishes(self) -> bool:
        return self.enable_kv_cache_events and self.publisher != "null"


def parse_kv_events(value: dict[str, Any]) -> KVEventsConfig:
    """Check the `value` of `kv_events_config`."""
    try:
        return msgspec.convert(value, KVEventsConfig)
    except msgspec.ValidationError as error:
        raise LoadError(f"settings: `kv_events_config`: {error}") from error
