"""Bounds the requests that have no first token yet, and the media that they hold."""

import threading

from despina.engine.config.settings import Settings
from despina.errors import Overloaded


class AdmissionController:
    """Files past the limit are refused. Their pixels can be far larger, so those are only made in turn."""

    def __init__(self, settings: Settings) -> None:
        self._max_requests, self._max_bytes = settings.max_waiting_requests, settings.max_waiting_media_bytes
        self._changed = threading.Condition()
        self._file_bytes: dict[int, int] = {}  # by answer id
        self._pixel_bytes: dict[int, int] = {}  # by request id
        self._num_file_bytes = self._num_pixel_bytes = 0

    def __len__(self) -> int:
        return len(self._file_bytes)

    def enter(self, answer_id: int, num_bytes: int) -> None:
        with self._changed:
            if len(self) >= self._max_requests:
                raise Overloaded(
                    f"{len(self)} requests are waiting (`max_waiting_requests`); try again later"
                )
            if self._num_file_bytes and num_bytes and self._num_file_bytes + num_bytes > self._max_bytes:
                raise Overloaded(
                    f"{self._num_file_bytes} bytes of media are waiting, and {num_bytes} more would pass the "
                    f"limit of {self._max_bytes} (`max_waiting_media_bytes`); try again later"
                )
            self._file_bytes[answer_id] = num_bytes
            self._num_file_bytes += num_bytes

    def leave(self, answer_id: int) -> None:
        with self._changed:
            self._num_file_bytes -= self._file_bytes.pop(answer_id, 0)

    def await_room_for_pixels(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._num_pixel_bytes < self._max_bytes)

    def hold_pixels(self, request_id: int, num_bytes: int) -> None:
        with self._changed:
            self._pixel_bytes[request_id] = num_bytes
            self._num_pixel_bytes += num_bytes

    def release_pixels(self, request_id: int) -> None:
        if request_id in self._pixel_bytes:  # asked for every token, and seldom so
            with self._changed:
                self._num_pixel_bytes -= self._pixel_bytes.pop(request_id, 0)
                self._changed.notify_all()
