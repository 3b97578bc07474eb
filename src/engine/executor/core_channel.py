"""The channel between the frontend and the engine core's process."""

import socket
from dataclasses import replace
from operator import attrgetter
from typing import Any

from cachetools import LRUCache

from despina.engine.request import MediaItem, Prompt, Request
from despina.engine.system.channel import Channel

_KEPT_MEDIA_BYTES = 128 << 20


class _MediaCache:
    """The media items sent most recently. Both ends add the same prompts, so their caches agree."""

    def __init__(self) -> None:
        self._recent: LRUCache[bytes, MediaItem] = LRUCache(_KEPT_MEDIA_BYTES, attrgetter("num_bytes"))
        self._oversized: dict[bytes, MediaItem] = {}  # of one prompt, whose further choices may follow

    def find(self, key: bytes) -> MediaItem | None:
        return self._oversized.get(key) or self._recent.get(key)

    def add(self, prompt: Prompt) -> None:
        items = {item.key: item for item in prompt.all_media}
        num_bytes = sum(item.num_bytes for item in items.values())
        if num_bytes > _KEPT_MEDIA_BYTES:
            self._oversized = items
        else:
            self._recent.update(items)


class CoreChannel(Channel):
    """Does not send the pixels of a media item again while the other end has them cached."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        self._media = _MediaCache()  # requests go one way only, and from one thread

    def send(self, message: object) -> None:
        if isinstance(message, Request):
            prompt = message.prompt
            message = replace(message, prompt=prompt.with_media(self._outgoing))
            self._media.add(prompt)
        super().send(message)

    def receive(self) -> Any:
        message = super().receive()
        if isinstance(message, Request):
            prompt = message.prompt.with_media(self._incoming)
            message = replace(message, prompt=prompt)
            self._media.add(prompt)
        return message

    def _outgoing(self, item: MediaItem) -> MediaItem:
        if self._media.find(item.key):
            return replace(item, inputs={})
        return item

    def _incoming(self, item: MediaItem) -> MediaItem:
        known = self._media.find(item.key)
        if known:
            return replace(item, inputs=known.inputs)
        return item
