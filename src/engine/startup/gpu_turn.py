"""Has loads onto one GPU take turns. Side by side, each would count the same free memory as its own."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock

from despina.engine.startup.memory import used_outside_torch


@contextmanager
def gpu_load_lock(device: torch.device) -> Iterator[None]:
    """Wait for other loads onto the same GPU. The thread that holds the lock may take it again."""
    gpu_id = torch.cuda.get_device_properties(device).uuid
    name = f"despina-{os.getuid()}-{gpu_id}.lock"
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # no folder to write to, or one without locks
            path = Path(tempfile.gettempdir()) / name
            stack.enter_context(FileLock(path, is_singleton=True))
        yield


class GpuTurn(ExitStack):
    """A load's turn on its GPU, from `wait` to the end of the `with` block. Kernels may compile before it."""

    def __init__(self, device: torch.device, num_ranks: int) -> None:
        super().__init__()
        self._device = device
        self._num_ranks = num_ranks
        self.used_at_start = 0  # the bytes of our CUDA context and of other processes

    def wait(self) -> None:
        if self._device.type != "cuda":
            return
        if self._num_ranks == 1:  # all ranks load at the same time, so they cannot take turns
            self.enter_context(gpu_load_lock(self._device))
        self.used_at_start = used_outside_torch()
