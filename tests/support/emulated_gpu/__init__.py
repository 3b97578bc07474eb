"""An emulated GPU, on which the engine's compiled kernels and its device code run without a real one.

    with emulated_kernels():       # Triton's kernels take CPU tensors
        compare_with_reference("attend", KERNEL_OPS, shapes)

    with emulated_gpu() as gpu:    # and `cuda:0` exists too, for this thread
        core = load_engine_core(family, settings, "cuda")

Triton compiles each kernel as it would for the real card, and the machine in `machine/` executes the PTX. A
GpuFault is raised by an access that is out of bounds or misaligned, by a race between programs or warps, by
mixed devices, by a wait during a capture, and by a pinned buffer that is reused too early.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton

from despina.engine.kv_cache.pool import KVPool
from despina.engine.ops.cuda import attention_plan, tiling
from tests.support.emulated_gpu.compiler import stopping_at_ptx
from tests.support.emulated_gpu.driver import Driver, Submit, run_at_once
from tests.support.emulated_gpu.kernel import GpuFault
from tests.support.emulated_gpu.scratch import construct_noted_pool
from tests.support.emulated_gpu.stream import Event, Graph, Stream
from tests.support.emulated_gpu.tensors import Generator, GpuTensors, Runtime, is_on_gpu, tensors_in

__all__ = ["GpuFault", "emulated_gpu", "emulated_kernels"]

_GIB = 1 << 30


class EmulatedGpu(NamedTuple):
    launches: Counter[str]  # of each Triton kernel, by name
    variants: set[tuple[str, str]]  # the name and hash of each compiled kernel that has run
    stream: Stream  # it counts the waits and the replays of graphs


@contextmanager
def emulated_kernels(
    capability: int = 90, num_processors: int = 4, submit: Submit = run_at_once
) -> Iterator[Driver]:
    """Run Triton's kernels on the emulated machine. Few processors keep the grids of CUDA graphs small."""
    driver = Driver(capability, submit)
    gpu = tiling.Gpu(capability, num_processors)
    previous = triton.runtime.driver._active
    triton.runtime.driver.set_active(driver)
    try:
        with (
            stopping_at_ptx(),
            patch.object(tiling, "gpu_of", lambda _: gpu),
            patch.object(attention_plan, "gpu_of", lambda _: gpu),
            patch.object(KVPool, "__init__", construct_noted_pool),
        ):
            yield driver
    finally:
        # A kernel that has been loaded asks the active driver to unload it, at any later time.
        triton.runtime.driver.set_active(previous or driver)


def _cuda_functions(stream: Stream, capability: int, num_processors: int) -> dict[str, Any]:
    """Return what stands in for the functions of `torch.cuda`. The memory figures are fixed."""
    major, minor = divmod(capability, 10)
    properties = SimpleNamespace(
        name="Emulated GPU",
        uuid=f"emulated-{os.getpid()}",  # or the loads of all processes would take turns
        major=major,
        minor=minor,
        multi_processor_count=num_processors,
        total_memory=16 * _GIB,
        memory_clock_rate=2_619_000,  # this and the next three are an H100's
        memory_bus_width=5120,
        clock_rate=1_980_000,
        L2_cache_size=50 << 20,
    )
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
        "is_bf16_supported": capability >= 80,
        "mem_get_info": (15 * _GIB, 16 * _GIB),
        "memory_reserved": 0,
        "max_memory_reserved": 1 << 20,
        "reset_peak_memory_stats": None,
        "empty_cache": None,
        "current_stream": stream,
        "stream": nullcontext(),
        "graph_pool_handle": None,
        "cudart": Runtime(),
    }
    return {name: partial(_answer, value) for name, value in answers.items()} | {
        "Stream": _class_of(lambda: stream),
        "Event": _class_of(partial(Event, stream)),
        "CUDAGraph": _class_of(partial(Graph, stream)),
        "graph": stream.capture,
        "synchronize": lambda device=None: stream.synchronize(),
        "is_current_stream_capturing": lambda: stream.captured is not None,
        "set_sync_debug_mode": lambda mode: setattr(stream, "warns_of_waits", mode == "warn"),
    }


def _answer(value: Any, *arguments: Any, **options: Any) -> Any:
    return value


def _class_of(make: Callable[[], Any]) -> type:
    """Return a class whose instances come from `make`. Libraries name these in annotations, as classes."""
    return type("Emulated", (), {"__new__": lambda *arguments, **options: make()})


@contextmanager
def emulated_gpu(capability: int = 90, num_processors: int = 4) -> Iterator[EmulatedGpu]:
    """Give this thread a device `cuda:0`, whose kernels run on the emulated machine."""
    stream = Stream()

    def submit(launch: Callable[[], None], arguments: Sequence[Any]) -> None:
        with torch._C.DisableTorchFunction():
            if any(tensor.numel() and not is_on_gpu(tensor) for tensor in tensors_in(arguments)):
                raise GpuFault("a kernel was given a tensor on the host")
            stream.submit(launch)

    with ExitStack() as stack:
        driver = stack.enter_context(emulated_kernels(capability, num_processors, submit))
        stack.enter_context(patch.multiple(torch.cuda, **_cuda_functions(stream, capability, num_processors)))
        stack.enter_context(patch.object(torch, "Generator", Generator))
        stack.enter_context(GpuTensors(stream))
        yield EmulatedGpu(driver.launches, driver.variants, stream)
