"""Bounds the requests that have no first token yet, and the media that they hold."""

import math
import threading

from despina.engine.config.settings import Settings
from despina.engine.request import Request
from despina.errors import Overloaded

_URGENT_MARGIN = 0.25  # of each limit, so that a backlog of less urgent requests cannot shut one out


class AdmissionController:
    """Refuses requests and files past the limits. Pixels can be far larger, so decoding waits for room."""

    def __init__(self, settings: Settings) -> None:
        self._max_requests = settings.max_waiting_requests
        self._max_bytes = settings.max_waiting_media_bytes
        self._changed = threading.Condition()
        self._is_closed = False
        self._file_bytes: dict[int, int] = {}  # by parent id
        self._priorities: dict[int, int] = {}  # likewise
        self._pixel_bytes: dict[int, int] = {}  # by request id
        self._num_file_bytes = 0
        self._num_pixel_bytes = 0

    def __len__(self) -> int:
        return len(self._file_bytes)

    def enter(self, parent_id: int, num_bytes: int, priority: int = 0) -> None:
        """Count a request with `num_bytes` of files as waiting, or raise Overloaded."""
        with self._changed:
            count = len(self)
            if self._is_over(count + 1, self._max_requests, priority):
                raise Overloaded(f"{count} requests are waiting (`max_waiting_requests`); try again later")
            total_bytes = self._num_file_bytes + num_bytes
            # A request without files always passes, and so does one whose files are the only ones.
            adds_to_others = num_bytes > 0 and self._num_file_bytes > 0
            if adds_to_others and self._is_over(total_bytes, self._max_bytes, priority):
                raise Overloaded(
                    f"{self._num_file_bytes} bytes of media are waiting, and {num_bytes} more would pass the "
                    f"limit of {self._max_bytes} (`max_waiting_media_bytes`); try again later"
                )
            self._file_bytes[parent_id] = num_bytes
            self._priorities[parent_id] = priority
            self._num_file_bytes = total_bytes

    def leave(self, parent_id: int) -> None:
        """Stop counting a request. It may have left already."""
        with self._changed:
            self._num_file_bytes -= self._file_bytes.pop(parent_id, 0)
            self._priorities.pop(parent_id, None)

    def await_room_for_pixels(self, priority: int = 0) -> None:
        def has_room() -> bool:
            return not self._is_over(self._num_pixel_bytes + 1, self._max_bytes, priority)

        with self._changed:
            self._changed.wait_for(lambda: has_room() or self._is_closed)

    def hold_pixels(self, request: Request) -> None:
        """Count the decoded media of a child request, until `release_pixels`."""
        num_bytes = sum(item.num_bytes for item in request.prompt.all_media)
        if num_bytes:
            with self._changed:
                self._pixel_bytes[request.id] = num_bytes
                self._num_pixel_bytes += num_bytes

    def release_pixels(self, request_id: int) -> None:
        if request_id in self._pixel_bytes:  # this runs for every token, and is seldom true
            with self._changed:
                self._num_pixel_bytes -= self._pixel_bytes.pop(request_id, 0)
                self._changed.notify_all()

    def close(self) -> None:
        """Wake the workers that wait for room."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _is_over(self, amount: int, limit: int, priority: int) -> bool:
        """Return whether `amount` is too much. A request more urgent than a waiting one gets a margin."""
        if amount <= limit:
            return False
        least_urgent = max(self._priorities.values(), default=priority)
        if priority >= least_urgent:
            return True
        return amount > limit + math.ceil(limit * _URGENT_MARGIN)
