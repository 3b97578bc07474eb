"""Pickled messages over a socket that only a process and its child hold."""

import pickle
import socket
import struct
import threading
from typing import Any

import numpy as np

_HEADER = struct.Struct("QQ")  # the pickle's size, and how many arrays follow it
_MIN_APART_BYTES = 64 << 10  # copying a smaller array into the pickle costs less than a call to send it


class Channel:
    """One end of the socket. Large arrays go straight from their memory into new memory, without the GIL."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._send_lock = threading.Lock()

    def send(self, message: object) -> None:
        arrays: list[memoryview] = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            array = buffer.raw()
            if array.nbytes < _MIN_APART_BYTES:
                return True
            arrays.append(array)
            return False

        data = pickle.dumps(message, protocol=5, buffer_callback=stays_in_pickle)
        sizes = struct.pack(f"{len(arrays)}Q", *(array.nbytes for array in arrays))
        header = _HEADER.pack(len(data), len(arrays))
        with self._send_lock:
            self.socket.sendall(header + sizes + data)
            for array in arrays:
                self.socket.sendall(array)

    def receive(self) -> Any:
        """Return the next message, or raise EOFError once the other end has closed."""
        data_size, num_arrays = _HEADER.unpack(self._read(_HEADER.size))
        sizes_format = f"{num_arrays}Q"
        data_start = struct.calcsize(sizes_format)
        body = self._read(data_start + data_size)
        sizes = struct.unpack_from(sizes_format, body)
        arrays = [self._read(size) for size in sizes]
        return pickle.loads(body[data_start:], buffers=arrays)

    def _read(self, size: int) -> memoryview:
        buffer = np.empty(size, np.uint8).data
        rest = buffer
        while rest:
            count = self.socket.recv_into(rest)
            if not count:
                raise EOFError
            rest = rest[count:]
        return buffer
