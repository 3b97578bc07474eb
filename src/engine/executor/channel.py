"""Pickled messages over a socket that only the frontend and its child process hold."""

import pickle
import socket
import struct
import threading
from dataclasses import replace
from typing import Any

import numpy as np
from cachetools import LRUCache

from despina.engine.scheduler.request import MediaItem, Prompt, Request

_HEADER = struct.Struct("QQ")  # the pickle's size, and how many arrays follow it
_KEPT_MEDIA_BYTES = 128 << 20


class _MediaCache:
    """The media items sent most recently. Both ends add the same prompts, so their caches agree."""

    def __init__(self) -> None:
        self._recent: LRUCache[bytes, MediaItem] = LRUCache(_KEPT_MEDIA_BYTES, lambda item: item.num_bytes)
        self._oversized: dict[bytes, MediaItem] = {}  # of one prompt, whose further choices may follow

    def find(self, key: bytes) -> MediaItem | None:
        return self._oversized.get(key) or self._recent.get(key)

    def add(self, prompt: Prompt) -> None:
        items = {item.key: item for item in prompt.all_media}
        if sum(item.num_bytes for item in items.values()) > _KEPT_MEDIA_BYTES:
            self._oversized = items
        else:
            self._recent.update(items)


class Channel:
    """One end of the socket. Arrays go straight from their memory into new memory, without holding the GIL.

    The pixels of a media item that the other end has cached are not sent again.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._send_lock = threading.Lock()
        self._media = _MediaCache()  # requests go one way only

    def send(self, message: object) -> None:
        with self._send_lock:
            if isinstance(message, Request):
                prompt = message.prompt
                message = replace(message, prompt=prompt.with_media(self._outgoing))
                self._media.add(prompt)
            buffers: list[pickle.PickleBuffer] = []
            data = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
            arrays = [buffer.raw() for buffer in buffers]
            sizes = struct.pack(f"{len(arrays)}Q", *(array.nbytes for array in arrays))
            self.socket.sendall(_HEADER.pack(len(data), len(arrays)) + sizes + data)
            for array in arrays:
                self.socket.sendall(array)

    def receive(self) -> Any:
        """Return the next message, or raise EOFError once the other end has closed."""
        data_size, num_arrays = _HEADER.unpack(self._read(_HEADER.size))
        body = self._read(8 * num_arrays + data_size)
        arrays = [self._read(size) for size in struct.unpack_from(f"{num_arrays}Q", body)]
        message = pickle.loads(body[8 * num_arrays :], buffers=arrays)
        if isinstance(message, Request):
            message = replace(message, prompt=message.prompt.with_media(self._incoming))
            self._media.add(message.prompt)
        return message

    def _read(self, size: int) -> memoryview:
        rest = buffer = np.empty(size, np.uint8).data
        while rest:
            if not (count := self.socket.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return buffer

    def _outgoing(self, item: MediaItem) -> MediaItem:
        return replace(item, inputs={}) if self._media.find(item.key) else item

    def _incoming(self, item: MediaItem) -> MediaItem:
        return replace(item, inputs=known.inputs) if (known := self._media.find(item.key)) else item
