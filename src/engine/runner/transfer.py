"""Moves a step's arrays to the device and its results back, without waiting for the device."""

import weakref
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

_STAGING_BYTES = 16 << 20
_ALIGNMENT = 16
_MIN_PINNED_BYTES = 64 << 10  # a smaller array is copied to the staging buffer in no time
_MAX_PINNED_BYTES = 1 << 30  # for all requests' media


def _on_host(array: np.ndarray, into: Tensor | None) -> Tensor:
    """Do an upload's work on a CPU, where each of PyTorch's calls costs more than the copy."""
    if into is None:
        return torch.from_numpy(array)
    into.numpy()[: len(array)] = array
    return into


class Transfer:
    """Copies to and from the device. Steps alternate between two pinned buffers, as two may be in flight."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._is_on_host = device.type == "cpu"
        self._staging: list[Tensor] = []  # the first is this step's. A CPU needs none
        if device.type == "cuda":
            for _ in range(2):
                buffer = torch.empty(_STAGING_BYTES, dtype=torch.uint8)
                self._staging.append(buffer.pin_memory())
        self._num_used = 0  # bytes of this step's buffer
        self._in_use: list[list[Tensor]] = [[], []]  # pinned media that this step and the last one upload
        self._pinned_sizes: dict[int, int] = {}  # of the arrays from `pin` that are alive, by address

    def pin(self, array: np.ndarray) -> np.ndarray:
        """Copy `array` to pinned memory, so that a step can upload it as it is. Any thread may call this."""
        if not self._staging or array.nbytes < _MIN_PINNED_BYTES:
            return array
        sizes = self._pinned_sizes.copy()  # other threads change it
        if sum(sizes.values()) + array.nbytes > _MAX_PINNED_BYTES:
            return array
        try:
            pinned = torch.from_numpy(array).pin_memory().numpy()
        except RuntimeError:  # the system has no more to pin
            return array
        address = pinned.ctypes.data
        self._pinned_sizes[address] = pinned.nbytes
        weakref.finalize(pinned, self._pinned_sizes.pop, address, None)
        return pinned

    def next_step(self) -> None:
        """Switch to the other staging buffer. The step before the last must have finished."""
        self._staging.reverse()
        self._in_use = [[], self._in_use[0]]
        self._num_used = 0

    def upload(self, array: np.ndarray, into: Tensor | None = None) -> Tensor:
        """Start copying `array` to the device. With `into`, copy to its start and return all of `into`."""
        if self._is_on_host and not self._staging:
            return _on_host(array, into)
        tensor = torch.from_numpy(array)
        if array.nbytes >= _MIN_PINNED_BYTES and array.ctypes.data in self._pinned_sizes:
            self._in_use[0].append(tensor)  # its request may end before the copy does
        elif self._staging:
            tensor = self._staged(tensor)
        if into is None:
            return tensor.to(self.device, non_blocking=True)
        into[: len(tensor)].copy_(tensor, non_blocking=True)
        return into

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        """Start copying `tensors` to the host. Return a function that awaits all work up to the copies."""
        copies = tensors
        event = None
        if not self._is_on_host:
            copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
            event = torch.cuda.current_stream().record_event()

        def wait() -> list[np.ndarray]:
            if event:
                event.synchronize()
            return [copy.numpy() for copy in copies]

        return wait

    def _staged(self, tensor: Tensor) -> Tensor:
        """Copy `tensor` to pinned memory: to this step's buffer, if it is small and there is room."""
        start = self._num_used
        end = start + tensor.nbytes
        if tensor.nbytes > _STAGING_BYTES // 4 or end > _STAGING_BYTES:
            return tensor.pin_memory()  # torch keeps the copy until the transfer is over
        padding = -end % _ALIGNMENT
        self._num_used = end + padding
        room = self._staging[0][start:end]
        return room.view(tensor.dtype).view(tensor.shape).copy_(tensor)
