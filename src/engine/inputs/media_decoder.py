"""Decodes clients' media files in worker processes, so that a decoder's crash fails one request."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from despina.engine.system.fork_server import ForkServer, Worker, WorkerDied
from despina.errors import InvalidRequest
from despina.multimodal.decoder_service import DecoderService
from despina.multimodal.windows import Window

MAX_DECODE_SECONDS = 120  # of CPU time, for an image, a video's frames or a window of audio
_MAX_IDLE_WORKERS = 8


class MediaDecoder:
    """Any thread may call it. Each call has a worker to itself."""

    def __init__(self, modalities: list[str], max_pixels: int) -> None:
        self.cpu_seconds = 0.0  # of all the workers
        self._arguments, self._lock = (modalities, max_pixels), threading.Lock()
        self._server: ForkServer | None = None
        self._idle: list[Worker] = []

    def start(self) -> ForkServer:
        with self._lock:
            self._server = self._server or ForkServer(DecoderService, *self._arguments)
            return self._server

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a `method` of DecoderService."""
        with self._worker() as worker:
            return self._call(worker, method, *arguments)

    def windows(self, data: bytes, rate: int, max_seconds: float, max_samples: int) -> Iterator[Window]:
        """Decode the recording `data` as its windows are read."""
        with self._worker() as worker:
            self._call(worker, "open_windows", data, rate, max_seconds, max_samples)
            while (window := self._call(worker, "next_window")) is not None:
                yield window

    def close(self) -> None:
        self._idle.clear()
        if self._server:
            self._server.close()

    @contextmanager
    def _worker(self) -> Iterator[Worker]:
        """Lend a worker. One that has failed on a file is not used again."""
        worker = None
        with suppress(IndexError):
            worker = self._idle.pop()
        if worker is None or worker.has_news():
            worker = self.start().fork()
        try:
            yield worker
        except BaseException:
            worker.kill()
            raise
        if len(self._idle) < _MAX_IDLE_WORKERS:
            self._idle.append(worker)

    def _call(self, worker: Worker, method: str, *arguments: Any) -> Any:
        worker.send(MAX_DECODE_SECONDS, method, *arguments)
        try:
            return worker.receive()
        except WorkerDied as error:
            cause = f"took over the limit of {MAX_DECODE_SECONDS} s" if error.timed_out else "crashed"
            raise InvalidRequest(f"the file cannot be decoded: its decoder {cause}") from error
        finally:
            self.cpu_seconds += worker.cpu_seconds
