"""Pickled messages over a socket that only the front and its child process hold."""

import pickle
import socket
import struct
import threading
from dataclasses import replace
from typing import Any

import numpy as np
from cachetools import LRUCache

from despina.engine.core.request import MediaItem, Request

_HEADER = struct.Struct("QQ")  # the pickle's size, and how many arrays follow it
_KEPT_MEDIA_BYTES = 128 << 20


class Channel:
    """Arrays go straight from their memory into new memory, without holding the interpreter's lock.

    Both ends keep the same record of the latest media, so a known item's pixels are not sent again.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._send_lock = threading.Lock()
        self._sent: LRUCache[bytes, int] = LRUCache(_KEPT_MEDIA_BYTES, int)
        self._received: LRUCache[bytes, MediaItem] = LRUCache(_KEPT_MEDIA_BYTES, lambda item: item.num_bytes)

    def send(self, message: object) -> None:
        with self._send_lock:
            if isinstance(message, Request):
                message = replace(message, prompt=message.prompt.with_media(self._outgoing))
            buffers: list[pickle.PickleBuffer] = []
            data = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
            arrays = [buffer.raw() for buffer in buffers]
            sizes = struct.pack(f"{len(arrays)}Q", *(array.nbytes for array in arrays))
            self.socket.sendall(_HEADER.pack(len(data), len(arrays)) + sizes + data)
            for array in arrays:
                self.socket.sendall(array)

    def receive(self) -> Any:
        """Raises EOFError once the other end has closed."""
        data_size, num_arrays = _HEADER.unpack(self._read(_HEADER.size))
        body = self._read(8 * num_arrays + data_size)
        arrays = [self._read(size) for size in struct.unpack_from(f"{num_arrays}Q", body)]
        message = pickle.loads(body[8 * num_arrays :], buffers=arrays)
        if isinstance(message, Request):
            return replace(message, prompt=message.prompt.with_media(self._incoming))
        return message

    def _read(self, size: int) -> memoryview:
        rest = whole = np.empty(size, np.uint8).data
        while rest:
            if not (count := self.socket.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return whole

    def _outgoing(self, item: MediaItem) -> MediaItem:
        if self._sent.get(item.key) is not None:
            return replace(item, inputs={})
        if item.num_bytes <= _KEPT_MEDIA_BYTES:
            self._sent[item.key] = item.num_bytes
        return item

    def _incoming(self, item: MediaItem) -> MediaItem:
        if (known := self._received.get(item.key)) is not None:
            return replace(item, inputs=known.inputs)
        if item.num_bytes <= _KEPT_MEDIA_BYTES:
            self._received[item.key] = item
        return item
