"""Checks that Triton's shared memory has room for a large response.

A final response that does not fit is lost. Its sender is closed by then, so the client would wait for ever.
"""

import shutil

from despina.errors import InvalidRequest

_FOLDER = "/dev/shm"
_GROWTH_BYTES = 1 << 20  # the step by which Triton's pool grows, by default


class SharedMemory:
    """The pool of one stub. It grows by the size of a response that it cannot hold, and never shrinks."""

    def __init__(self) -> None:
        self._known_room = _GROWTH_BYTES // 2  # a new pool has that much

    def check_room(self, num_bytes: int) -> None:
        """Refuse a response of `num_bytes` that the pool could not grow for."""
        if num_bytes <= self._known_room:
            return
        num_free = shutil.disk_usage(_FOLDER).free
        if num_bytes + _GROWTH_BYTES > num_free:
            raise InvalidRequest(
                f"the results need {num_bytes} bytes of shared memory, and {_FOLDER} has {num_free} free; "
                "send fewer inputs at a time, or enlarge it, as Docker's `--shm-size` does"
            )
        self._known_room = num_bytes
