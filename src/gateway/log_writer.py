"""Writes a logger's lines to the standard output from a thread, so that no request waits for their reader."""

import contextlib
import json
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator

_MAX_WAITING_LINES = 10_000
_LAST_LINES_SECONDS = 1  # at the exit


class _Writer(logging.Handler):
    """Lines are numbered, so that the next one to be written can say how many were lost before it."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._num_lines = 0
        self._waiting: queue.SimpleQueue[tuple[int, str] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write_lines, name="log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        self._num_lines += 1
        if self._waiting.qsize() < _MAX_WAITING_LINES:
            self._waiting.put((self._num_lines, record.getMessage()))

    def finish(self) -> None:
        self._waiting.put(None)
        self._thread.join(_LAST_LINES_SECONDS)

    def _write_lines(self) -> None:
        last_written = 0
        for number, line in iter(self._waiting.get, None):
            text = f"{line}\n"
            num_lost = number - last_written - 1
            if num_lost:
                text = json.dumps({"lost_lines": num_lost}) + "\n" + text
            with contextlib.suppress(OSError):  # the reader has gone, or the disk is full
                os.write(self._descriptor, text.encode())  # sys.stdout has a lock, which the exit needs
                last_written = number


@contextlib.contextmanager
def to_standard_output(logger: logging.Logger) -> Iterator[None]:
    """Write `logger`'s lines to standard output during the block, from a thread of their own."""
    if sys.stdout is None:  # it was closed, and its descriptor may be a socket's by now
        yield
        return
    writer = _Writer(sys.stdout.fileno())
    logger.addHandler(writer)
    try:
        yield
    finally:
        logger.removeHandler(writer)
        writer.finish()
