"""Records what the real launchers ask of Triton, so that tests can read the grids and compile the kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import triton

from tests.support.emulated_gpu import emulated_kernels
from tests.support.shapes import H100

_run = triton.JITFunction.run


class Launch(NamedTuple):
    capability: int
    function: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]  # by name, with the compiler's options

    @property
    def name(self) -> str:
        return self.function.__name__

    def compile(self) -> Any:
        """Return the variant of the kernel that this launch needs. Its tensors may be on the meta device."""
        with emulated_kernels(self.capability):
            return _run(self.function, grid=self.grid, warmup=True, **self.arguments)


@contextmanager
def recorded_launches(capability: int = 90, executes: bool = False) -> Iterator[list[Launch]]:
    """Record the launches on a GPU with an H100's number of SMs. If it `executes`, the emulator runs them."""
    launches = []

    def record(function, *positional, grid, warmup, **named):
        arguments = dict(zip(function.arg_names, positional, strict=False)) | named
        launches.append(Launch(capability, function, grid, arguments))
        if executes:
            _run(function, grid=grid, warmup=warmup, **arguments)

    with emulated_kernels(capability, H100.num_processors), patch.object(triton.JITFunction, "run", record):
        yield launches
