"""Decodes clients' media files in worker processes, so that a decoder's crash fails one request."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from despina.engine.config.settings import Settings
from despina.engine.system.fork_server import ForkServer, Worker, WorkerDied, wait_for_any
from despina.errors import InvalidRequest
from despina.multimodal.budget import Budget
from despina.multimodal.decoder_service import DecoderService
from despina.multimodal.files import POLL_SECONDS, FileReader
from despina.multimodal.windows import Window

_MAX_IDLE_WORKERS = 8
_BLOATED_BYTES = 128 << 20  # allocators keep much of what they free, so a worker that took more is retired
# What a decoder may take beyond `max_decode_bytes`, since other limits allow it.
_BYTES_PER_PIXEL = 32  # of the result, which passes through several buffers and copies
_BYTES_PER_FRAME_PIXEL = 128  # a video codec keeps up to 17 frames, with 6 bytes for a pixel
# What a recording may take beyond `max_decode_seconds`. On a busy CPU, stereo takes from 0.02 to 0.05.
_CPU_SECONDS_PER_AUDIO_SECOND = 0.1


class MediaDecoder:
    """The workers that all requests share. Any thread may borrow one."""

    def __init__(self, modalities: list[str], max_pixels: int) -> None:
        self.cpu_seconds = 0.0  # of all the workers
        self.pixels = Budget(max_pixels)  # of all the images being decoded and processed
        self._modalities = modalities
        self._max_pixels = max_pixels
        self._lock = threading.Lock()
        self._server: ForkServer | None = None
        self._idle: list[Worker] = []

    def start(self) -> ForkServer:
        """Return the fork server, and start it if this is the first call."""
        with self._lock:
            if self._server is None:
                self._server = ForkServer(DecoderService, self._modalities, self._max_pixels)
            return self._server

    def close(self) -> None:
        self._idle.clear()
        if self._server:
            self._server.close()

    @contextmanager
    def lend_worker(self) -> Iterator[Worker]:
        """Lend a worker. One that has failed on a file, was interrupted or is bloated is not used again."""
        worker = None
        with suppress(IndexError):
            worker = self._idle.pop()
        if worker is None or worker.has_news():  # an idle worker with news has died
            worker = self.start().fork()
        try:
            yield worker
        except BaseException:
            worker.kill()
            raise
        if worker.peak_bytes < _BLOATED_BYTES and len(self._idle) < _MAX_IDLE_WORKERS:
            self._idle.append(worker)
        else:
            worker.kill()


class MediaReader(FileReader):
    """Reads and decodes the files of one request, within its limits. It stops when the request ends."""

    def __init__(self, decoder: MediaDecoder, settings: Settings, has_ended: threading.Event) -> None:
        super().__init__(
            settings.max_media_bytes, settings.allowed_media_domains, settings.media_fetch_seconds, has_ended
        )
        self._decoder = decoder
        self._settings = settings
        self._cpu_seconds_left = settings.max_decode_seconds
        self._audio_seconds_left = settings.max_audio_seconds  # that can still earn CPU time
        self._num_pixels = 0  # that are reserved

    @contextmanager
    def reserve(self, num_pixels: int) -> Iterator[None]:
        """Wait until there is room to decode `num_pixels`. Calls in the block get the memory for them."""
        with self._decoder.pixels.reserve(num_pixels, self.check_wanted):
            self._num_pixels = num_pixels
            try:
                yield
            finally:
                self._num_pixels = 0

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a `method` of DecoderService."""
        self.check_wanted()
        with self._decoder.lend_worker() as worker:
            return self._call(worker, method, *arguments)

    def windows(self, data: bytes, rate: int, max_seconds: float, max_samples: int) -> Iterator[Window]:
        """Decode the recording `data` as its windows are read. Each earns the request more CPU time."""
        last_end = 0.0
        with self._decoder.lend_worker() as worker:
            self._call(worker, "open_windows", data, rate, max_seconds, max_samples)
            while True:
                window = self._call(worker, "next_window")
                if window is None:
                    return
                end = window.start + len(window.samples) / rate
                self._earn_cpu_time(end - last_end)
                last_end = end
                yield window

    def _earn_cpu_time(self, audio_seconds: float) -> None:
        counted_seconds = min(audio_seconds, self._audio_seconds_left)
        self._audio_seconds_left -= counted_seconds
        self._cpu_seconds_left += _CPU_SECONDS_PER_AUDIO_SECOND * counted_seconds

    def _call(self, worker: Worker, method: str, *arguments: Any) -> Any:
        if self._cpu_seconds_left <= 0:
            raise self._too_slow()
        max_bytes = self._settings.max_decode_bytes + _BYTES_PER_PIXEL * self._num_pixels
        if method in ("check_video", "decode_video"):  # a later frame may be larger than the header says
            max_bytes += _BYTES_PER_FRAME_PIXEL * self._settings.max_video_pixels
        worker.send(self._cpu_seconds_left, method, *arguments, max_bytes=max_bytes)
        while not wait_for_any([worker], POLL_SECONDS):
            self.check_wanted()
        try:
            result = worker.receive()
        except WorkerDied as error:
            raise self._refusal(error) from error
        finally:
            self._cpu_seconds_left -= worker.cpu_seconds
            self._decoder.cpu_seconds += worker.cpu_seconds
        self.check_wanted()  # before the model's processor, which cannot be stopped
        return result

    def _refusal(self, death: WorkerDied) -> InvalidRequest:
        if death.passed_limit == "time":
            return self._too_slow()
        if death.passed_limit == "memory":
            return InvalidRequest(
                "the file cannot be decoded: beyond its pixels, it needs memory over the limit of "
                f"{self._settings.max_decode_bytes} bytes (`max_decode_bytes`)"
            )
        return InvalidRequest("the file cannot be decoded: its decoder crashed")

    def _too_slow(self) -> InvalidRequest:
        return InvalidRequest(
            "the file cannot be decoded: the request's files together took CPU time over the limit of "
            f"{self._settings.max_decode_seconds:g} s (`max_decode_seconds`)"
        )
