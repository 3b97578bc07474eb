"""Notes the blocks that enter and leave the prefix cache, for the routers that follow it."""

from despina.engine.kv_cache.group import KVGroup
from despina.engine.kv_cache.kinds.attention import ChunkedAttention, FullAttention, SlidingWindow
from despina.engine.kv_cache.kinds.latent import LatentAttention
from despina.engine.kv_cache.kinds.recurrent import RecurrentState
from despina.engine.request import (
    BlockEvent,
    BlockEvicted,
    BlockStored,
    GroupSummary,
    MediaPlace,
    Medium,
    Prompt,
)


def summarize_group(index: int, group: KVGroup) -> GroupSummary:
    """Return what events say of the KV group `index`."""
    size = group.block_tokens
    match group.kind:
        case LatentAttention():
            return GroupSummary(index, "mla_attention", size)
        case FullAttention():
            return GroupSummary(index, "full_attention", size)
        case SlidingWindow(size=window):
            return GroupSummary(index, "sliding_window", size, window)
        case ChunkedAttention():
            return GroupSummary(index, "chunked_local_attention", size)
        case RecurrentState():
            return GroupSummary(index, "mamba", size)
    return GroupSummary(index, "unknown", size)


def media_in(prompt: Prompt, start: int, end: int) -> tuple[MediaPlace, ...]:
    """Return the items that reach into the block from `start` to `end`. The first has cross-attention's."""
    places = []
    if prompt.cross and start == 0:
        places += [MediaPlace(item.key, 0) for item in prompt.cross.media]
    for item in prompt.media:
        first = int(item.positions[0])
        if first < end and start <= item.positions[-1]:
            places.append(MediaPlace(item.key, first - start))
    return tuple(places)


class BlockLog:
    """Collects events in the order of the changes. It remembers each cached block, so a key is enough."""

    def __init__(self) -> None:
        self.events: list[BlockEvent] = []
        self._cached: dict[tuple[bytes, Medium], BlockStored] = {}

    def stored(self, event: BlockStored) -> None:
        self._cached[event.key, event.medium] = event
        self.events.append(event)

    def copied_to_host(self, key: bytes) -> None:
        """Note that the host has a block too. Call this before its eviction from the device is noted."""
        on_device = self._cached[key, "device"]
        self.stored(on_device._replace(medium="host"))

    def evicted(self, key: bytes, medium: Medium = "device") -> None:
        stored = self._cached.pop((key, medium))
        self.events.append(BlockEvicted(key, stored.group, stored.part, stored.is_private, medium))

    def take(self) -> tuple[BlockEvent, ...]:
        """Return the events since the last call, oldest first."""
        events = tuple(self.events)
        self.events.clear()
        return events
