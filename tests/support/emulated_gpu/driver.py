"""A driver for Triton whose GPU is the emulated machine. Triton compiles and launches as it always does."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager

from tests.support.emulated_gpu.kernel import GpuFault, Kernel
from tests.support.emulated_gpu.scratch import scratch_regions

SHARED_KIB = {75: 64, 80: 163, 89: 99, 90: 227, 100: 227, 120: 99}  # the most that a program may have
_MAX_GRID = (2**31 - 1, 65535, 65535)
_NUM_SCRATCH_POINTERS = 2  # Triton ends each kernel's parameters with these, and ours do not use them

Submit = Callable[[Callable[[], None], Sequence[Any]], None]  # takes a launch, and its arguments


def run_at_once(launch: Callable[[], None], arguments: Sequence[Any]) -> None:
    launch()


class Driver:
    """Offers the part of Triton's driver interface that a launch uses. It is its own `utils`."""

    def __init__(self, capability: int, submit: Submit = run_at_once) -> None:
        self.capability = capability
        self.submit = submit
        self.launches = Counter[str]()  # of each kernel, by name; a graph's count at each replay
        self.variants: set[tuple[str, str]] = set()  # the name and hash of each compiled kernel that has run
        self.utils = self

    def get_current_device(self) -> int:
        """Name the device by its capability, since Triton keeps compiled kernels apart by device."""
        return self.capability

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": SHARED_KIB[device] << 10}

    def load_binary(self, name: str, cubin: bytes, shared_bytes: int, device: int) -> tuple[Any, ...]:
        """Load nothing, as the launcher reads the PTX. The last value is the limit on threads."""
        return name, None, 0, 0, 1024

    def unload_module(self, module: str) -> None:
        pass

    def launcher_cls(self, source: Any, metadata: Any) -> "_Launcher":
        return _Launcher(source, metadata)


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        ptx = Path(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.ptx")).read_text()
        self._kernel = Kernel(metadata.name, ptx, metadata.num_warps, metadata.shared)
        self._variant = (metadata.name, metadata.hash)
        self._types = list(source.signature.values())

    def __call__(self, *given: Any) -> None:
        """Take the grid, six values that only CUDA needs, and then the kernel's arguments."""
        grid = given[:3]
        arguments = _passed(given[9:], self._types) + [0] * _NUM_SCRATCH_POINTERS
        if any(size > most for size, most in zip(grid, _MAX_GRID, strict=True)):
            raise GpuFault(f"the grid {grid} of {self._kernel.name} is too large")
        active = driver.active

        def launch() -> None:
            active.launches[self._kernel.name] += 1
            active.variants.add(self._variant)
            self._kernel.run(grid, arguments, scratch_regions())

        active.submit(launch, arguments)


def _passed(arguments: Sequence[Any], types: Sequence[Any]) -> list[Any]:
    """Return the arguments that were not compiled into the kernel. A tuple is passed as its items."""
    passed = []
    for argument, kind in zip(arguments, types, strict=True):
        if isinstance(kind, tuple):
            passed += _passed(argument, kind)
        elif kind != "constexpr":
            passed.append(argument)
    return passed
