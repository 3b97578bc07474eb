"""Records a step as a CUDA graph."""

from collections.abc import Callable

import torch

from despina.engine.ops.interface import Recorder, Replay


def cuda_recorder() -> Recorder:
    """Make a recorder whose graphs share their memory. Only one of them may run at a time."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(step: Callable[[], None], max_rows: int) -> Replay:
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        stream.wait_stream(main)
        # `torch.cuda.graph` switches streams too, but does not switch back if ending the capture raises.
        with torch.cuda.stream(stream):
            step()  # compiles kernels and sets up cuBLAS for this stream, neither of which can be captured
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                step()
        main.wait_stream(stream)
        return lambda num_rows: graph.replay()

    return record
