"""Thread pools that run the input processor, and post what it makes to the output processor."""

import os
import re
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from despina.engine.frontend.admission import AdmissionController
from despina.engine.frontend.priority_pool import PriorityPool
from despina.engine.inputs.input_processor import ChildInput
from despina.engine.inputs.job import InputJob
from despina.engine.inputs.raw_input import RawInput

_LONG_TEXT = 1 << 16  # bytes; a text this long goes to the media pool
_MEDIA_PART = re.compile(rb'"(image_url|input_audio|video_url|file_data)"')


class NewInput(NamedTuple):
    parent_id: int
    child_input: ChildInput | None  # None after the last


class EndRequest(NamedTuple):
    parent_id: int
    error: Exception | None = None  # None if it was cancelled


def release_frames(error: BaseException) -> None:
    """Drop the variables of the finished calls that `error` and its causes came through.

    They hold the request's files and sockets. Libraries also tie them into cycles with the error, which
    would keep them until the next full collection, and the garbage collector is tuned to make that rare.
    """
    waiting = [error]
    seen = set()
    while waiting:
        current = waiting.pop()
        if id(current) not in seen:
            seen.add(id(current))
            traceback.clear_frames(current.__traceback__)
            waiting += filter(None, (current.__cause__, current.__context__))


def choose_pool(raw: RawInput, may_fetch: bool, further_bytes: int = 0) -> tuple[str, int]:
    """Return the thread pool for `raw`, and the bytes that it counts against `max_waiting_media_bytes`."""
    parts = [raw.text, raw.messages, raw.embedding_request or b"", raw.token_ids]
    parts += [item.payload for item in raw.attachments]
    num_bytes = sum(map(len, parts)) + further_bytes
    is_heavy = raw.has_media or num_bytes >= _LONG_TEXT or _MEDIA_PART.search(raw.messages)
    return ("urls", num_bytes) if may_fetch else ("media", num_bytes) if is_heavy else ("text", 0)


class InputWorkers:
    """Keeps three pools, so that a short text waits neither for a large image nor for the network."""

    def __init__(self, admission: AdmissionController, post: Callable[[NewInput | EndRequest], None]) -> None:
        self._admission = admission
        self._post = post
        self.media_seconds = 0.0
        num_decoders = min(max(2, len(os.sched_getaffinity(0)) // 2), 8)
        low_priority = (os.nice, (10,))  # yield to the engine core; on Linux, nice affects only its thread
        self._pools = {
            "text": PriorityPool(ThreadPoolExecutor(2, "despina-text")),
            "media": PriorityPool(ThreadPoolExecutor(num_decoders, "despina-media", *low_priority)),
            "urls": PriorityPool(ThreadPoolExecutor(16, "despina-urls", *low_priority)),
        }

    def prepare(self, job: InputJob, count: int) -> None:
        """Make up to `count` more of the job's inputs. Call it again only once those have been posted."""
        self._pools[job.pool].submit(partial(self._prepare, job, count), job.priority)

    def run(self, pool: str, work: Callable[[], None]) -> None:
        self._pools[pool].submit(work)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    def _prepare(self, job: InputJob, count: int) -> None:
        start = time.thread_time()
        has_media = job.pool != "text"
        try:
            if has_media and job.inputs:
                self._admission.await_room_for_pixels(job.priority)
            for _ in range(count):
                if child_input := next(job.inputs or iter(()), None):
                    self._admission.hold_pixels(child_input.requests[0])
                self._post(NewInput(job.parent_id, child_input))
                if child_input is None:
                    break
        except Exception as error:
            release_frames(error)
            self._post(EndRequest(job.parent_id, error))
        spent = time.thread_time() - start
        self.media_seconds += spent * has_media
