"""Measure how long running streams of Qwen2.5-VL-7B wait between tokens while 1080p images arrive."""

import itertools
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from benchmarks.gpu.report import Report
from benchmarks.gpu.shapes import photos, write_checkpoint
from despina import Engine

_NUM_STREAMS = 8


def waits_during(times: list[float], start: float, end: float) -> list[float]:
    """Return the gaps between one stream's `times` that reach into the period from `start` to `end`."""
    return [after - before for before, after in itertools.pairwise(times) if after > start and before < end]


class RunningStreams:
    """Text streams that decode until the block ends. A thread for each notes when its tokens come."""

    def __init__(self, engine: Engine, max_tokens: int) -> None:
        self._engine, self._max_tokens = engine, max_tokens
        self._times: list[list[float]] = [[] for _ in range(_NUM_STREAMS)]
        self._stop, self._threads = threading.Event(), ThreadPoolExecutor(_NUM_STREAMS)
        self._readers = [self._threads.submit(self._read, times) for times in self._times]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._threads.shutdown()

    def _read(self, times: list[float]) -> None:
        while not self._stop.is_set():
            stream = self._engine.stream("Go on", max_tokens=self._max_tokens, ignore_eos=True)
            for _ in stream:
                times.append(time.perf_counter())
                if self._stop.is_set():
                    stream.cancel()

    def await_tokens(self) -> float:
        """Wait until every stream has had another token. Return the time of the call."""
        now = time.perf_counter()
        while not all(times and times[-1] > now for times in self._times):
            for reader in self._readers:
                if reader.done():
                    reader.result()  # raises what ended it
            time.sleep(0.01)
        return now

    def waits_since(self, start: float) -> list[float]:
        end = self.await_tokens()
        return [wait for times in self._times for wait in waits_during(times[:], start, end)]


def _ask_about(engine: Engine, files: list[bytes]) -> float:
    """Send all `files` at once, a request for each. Return the seconds until each has had its one token."""
    start = time.perf_counter()
    for stream in [engine.stream("What is this?", images=[file], max_tokens=1) for file in files]:
        stream.result()
    return time.perf_counter() - start


def run(report: Report, scratch: Path) -> None:
    is_tiny = report.is_tiny
    folder, files = write_checkpoint("qwen2_5_vl", scratch, is_tiny), photos(13, is_tiny)
    arrivals = {
        "the first 1080p image arrives": ([files[:1]], None),  # shows what is still compiled while serving
        "1080p images arrive in turn": ([[file] for file in files[1:9]], 60),
        "four 1080p images arrive at once": ([files[9:]], 60),
    }
    with (
        Engine(folder, own_process=True, load_format="dummy", max_num_seqs=16) as engine,
        RunningStreams(engine, 512 if is_tiny else 8192) as streams,
    ):
        streams.await_tokens()
        start = time.perf_counter()
        time.sleep(0.1 if is_tiny else 1)
        report.figure(
            "Median wait between tokens", 1000 * statistics.median(streams.waits_since(start)), "ms"
        )
        for label, (groups, target) in arrivals.items():
            start = time.perf_counter()
            latency = statistics.median(_ask_about(engine, group) for group in groups)
            longest = max(streams.waits_since(start))
            report.figure(f"Longest wait between tokens while {label}", 1000 * longest, "ms", at_most=target)
            report.figure(f"Time to the first token when {label}", 1000 * latency, "ms")
