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
_MEDIA_PART = re.compile(rb'"(image_url|input_audio|video_url|file_data|images)"')


class NewInput(NamedTuple):
    """The event that a worker has made an input of a request."""

    parent_id: int
    child_input: ChildInput | None  # None after the last


class EndRequest(NamedTuple):
    """The event that a request has failed on a worker, or has been cancelled."""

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
            for origin in (current.__cause__, current.__context__):
                if origin is not None:
                    waiting.append(origin)


def choose_pool(raw: RawInput, may_fetch: bool, further_bytes: int = 0) -> tuple[str, int]:
    """Return the thread pool for `raw`, and the bytes that it counts against `max_waiting_media_bytes`."""
    parts = [raw.text, raw.messages, raw.token_ids]
    parts += [item.payload for item in raw.attachments]
    num_bytes = sum(map(len, parts)) + further_bytes
    if may_fetch:
        return "urls", num_bytes
    if raw.has_media or num_bytes >= _LONG_TEXT or _MEDIA_PART.search(raw.messages):
        return "media", num_bytes
    return "text", 0


def _yield_to_engine_core() -> None:
    os.nice(10)  # on Linux, this affects only the calling thread


def _new_pool(name: str, num_threads: int, on_start: Callable[[], None] | None = None) -> PriorityPool:
    threads = ThreadPoolExecutor(num_threads, f"despina-{name}", initializer=on_start)
    return PriorityPool(threads)


class InputWorkers:
    """Keeps three pools, so that a short text waits neither for a large image nor for the network."""

    def __init__(self, admission: AdmissionController, post: Callable[[NewInput | EndRequest], None]) -> None:
        self._admission = admission
        self._post = post
        self.media_seconds = 0.0
        num_cores = len(os.sched_getaffinity(0))
        num_media_threads = min(max(2, num_cores // 2), 8)
        self._pools = {
            "text": _new_pool("text", num_threads=2),
            "media": _new_pool("media", num_media_threads, on_start=_yield_to_engine_core),
            "urls": _new_pool("urls", num_threads=16, on_start=_yield_to_engine_core),
        }

    def prepare(self, job: InputJob, count: int) -> None:
        """Make up to `count` more of the job's inputs. Call it again only once those have been posted."""
        work = partial(self._prepare, job, count)
        self._pools[job.pool].submit(work, job.priority)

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
                child_input = job.next_input()
                if child_input:
                    self._admission.hold_pixels(child_input.requests[0])
                self._post(NewInput(job.parent_id, child_input))
                if child_input is None:
                    break
        except Exception as error:
            release_frames(error)
            self._post(EndRequest(job.parent_id, error))
        if has_media:
            spent = time.thread_time() - start
            self.media_seconds += spent
