"""Makes Triton stop at the PTX, which the emulator runs. A test that reads machine code asks for `cubin_of`.

All results are kept in Triton's cache, under the hash of the kernel's source and its specialisation. So the
workers share them, and so do later runs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.cache import get_cache_manager

_run_ptxas = CUDABackend.make_cubin
_backend_hash = CUDABackend.hash


def _no_cubin(*arguments: Any) -> bytes:
    return b""


def _own_hash(backend: CUDABackend) -> str:
    """Keep these kernels apart in the cache from those for a real GPU, which need their machine code."""
    return f"{_backend_hash(backend)}-ptx-only"


@contextmanager
def stopping_at_ptx() -> Iterator[None]:
    with patch.multiple(CUDABackend, make_cubin=_no_cubin, hash=_own_hash):
        yield


def cached_with(metadata: Any, suffix: str, make: Callable[[], bytes]) -> bytes:
    """Return what `make` derives from the kernel with this `metadata`. It is kept beside the kernel."""
    cache = get_cache_manager(metadata.hash)
    name = f"{metadata.name}.{suffix}"
    path = cache.get_file(name) or cache.put(make(), name)
    return Path(path).read_bytes()


def cubin_of(kernel: Any) -> bytes:
    """Finish the compilation of `kernel`, as Triton would have."""
    options = kernel.metadata  # which has all of the compiler's options

    def assemble() -> bytes:
        backend = CUDABackend(options.target)
        return _run_ptxas(backend, kernel.asm["ptx"], {}, options, options.target.arch)

    return cached_with(kernel.metadata, "assembled", assemble)
