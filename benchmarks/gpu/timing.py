"""Time work on the device, and measure the two ceilings that the targets are shares of."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks.gpu.report import Report

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
DTYPE = torch.bfloat16 if HAS_GPU else torch.float32


class Ceilings(NamedTuple):
    bandwidth: float  # bytes a second of a copy, read and written
    matrix_rate: float  # operations a second of a square product


def median_seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """Time `work` until the device has finished it. A first call, which may compile, is not counted."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        work()
        if HAS_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _as_graph(work: Callable[[], object]) -> Callable[[], None]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # this also brings the usual stream back if the capture fails
        work()  # compiling and setting up cuBLAS cannot be captured
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            work()
    return graph.replay


@torch.inference_mode()
def kernel_seconds(call: Callable[[int], object], num_calls: int = 32) -> float:
    """Time one of `call(0)`, `call(1)` and so on. On a GPU they are one graph, so launches cost nothing."""
    if not HAS_GPU:
        return median_seconds(lambda: call(0), repeats=1)

    def all_calls() -> None:
        for index in range(num_calls):
            call(index)

    return median_seconds(_as_graph(all_calls)) / num_calls


def measure_ceilings(report: Report) -> Ceilings:
    side = 256 if report.is_tiny else 8192
    source, target = torch.randn(2, 8 * side * side, dtype=DTYPE, device=DEVICE)  # 1 GiB each, far past L2
    left, right, product = torch.randn(3, side, side, dtype=DTYPE, device=DEVICE)
    bandwidth = 2 * source.nbytes / kernel_seconds(lambda _: target.copy_(source), 20)
    matrix_rate = 2 * side**3 / kernel_seconds(lambda _: torch.mm(left, right, out=product), 20)
    report.figure("Copy bandwidth", bandwidth / 1e9, "GB/s")
    report.figure("Matrix rate", matrix_rate / 1e12, "TFLOP/s")
    return Ceilings(bandwidth, matrix_rate)
