"""Records a step as a CUDA graph."""

import gc
import threading
from collections.abc import Callable

import torch

from despina.engine.ops.interface import Recorder, Replay


class _CollectorPause:
    """Pauses the garbage collector while any thread captures.

    A collection could destroy the graph of an engine that has been closed, and that breaks a capture.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._num_captures = 0
        self._was_enabled = False

    def __enter__(self) -> None:
        with self._lock:
            if not self._num_captures:
                self._was_enabled = gc.isenabled()
                gc.disable()
            self._num_captures += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._num_captures -= 1
            if not self._num_captures and self._was_enabled:
                gc.enable()


_collector_pause = _CollectorPause()


def cuda_recorder() -> Recorder:
    """Make a recorder whose graphs share their memory. Only one of them may run at a time."""
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream()

    def record(step: Callable[[], None], max_rows: int) -> Replay:
        graph = torch.cuda.CUDAGraph()
        main = torch.cuda.current_stream()
        stream.wait_stream(main)
        # `torch.cuda.graph` switches streams too, but does not switch back if ending the capture raises.
        with torch.cuda.stream(stream):
            step()  # compiles kernels and sets up cuBLAS for this stream, neither of which can be captured
            capture = torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local")
            with _collector_pause, capture:
                step()
        main.wait_stream(stream)
        return lambda num_rows: graph.replay()

    return record
