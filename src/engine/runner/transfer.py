"""Moves a step's arrays to the device and its results back, without waiting for the device."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

_STAGING_BYTES = 16 << 20
_ALIGNMENT = 16


class Transfer:
    """Uploads pass through two pinned buffers, which steps take in turn: at most two are under way."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        num_buffers = 2 if device.type == "cuda" else 0
        self._staging = [
            torch.empty(_STAGING_BYTES, dtype=torch.uint8).pin_memory() for _ in range(num_buffers)
        ]
        self._num_used = 0

    def next_step(self) -> None:
        """The step before the last must be over."""
        self._staging.reverse()
        self._num_used = 0

    def upload(self, array: np.ndarray, into: Tensor | None = None) -> Tensor:
        """With `into`, to the start of that buffer, which is returned."""
        tensor = torch.from_numpy(array)
        if self._staging:
            tensor = self._pinned(tensor)
        if into is None:
            return tensor.to(self.device, non_blocking=True)
        into[: len(tensor)].copy_(tensor, non_blocking=True)
        return into

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        """Start the copies. The result waits for them and for the work before, not for later work."""
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        event = torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None

        def wait() -> list[np.ndarray]:
            if event:
                event.synchronize()
            return [copy.numpy() for copy in copies]

        return wait

    def _pinned(self, tensor: Tensor) -> Tensor:
        start, end = self._num_used, self._num_used + tensor.nbytes
        if tensor.nbytes > _STAGING_BYTES // 4 or end > _STAGING_BYTES:
            return tensor.pin_memory()  # pixels; torch keeps the copy until the transfer is over
        self._num_used = end + -end % _ALIGNMENT
        return self._staging[0][start:end].view(tensor.dtype).view(tensor.shape).copy_(tensor)
