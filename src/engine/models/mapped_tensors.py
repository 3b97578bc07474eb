"""Maps a safetensors file's tensors one by one, so that a tensor's pages leave the process with it.

The format's own library maps the whole file for as long as any tensor lives, and parses its header each time.
"""

import ctypes
import mmap
import os
import weakref
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

# Python's own `mmap` would keep a file descriptor open for each tensor.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_MAP_FAILED = -1


class TensorInFile(NamedTuple):
    """Where a tensor lies."""

    file: Path
    offset: int
    shape: torch.Size
    dtype: torch.dtype

    def map(self) -> Tensor:
        """Return the tensor. Only the pages that are used get read, and a write never reaches the file."""
        num_bytes = self.shape.numel() * self.dtype.itemsize
        if not num_bytes:
            return torch.empty(self.shape, dtype=self.dtype)
        lead = self.offset % mmap.PAGESIZE
        length = lead + num_bytes
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        with self.file.open("rb") as opened:
            if os.fstat(opened.fileno()).st_size < self.offset + num_bytes:
                raise OSError(f"{self.file} has been cut short since the load began")
            address = _libc.mmap(
                None, length, protection, mmap.MAP_PRIVATE, opened.fileno(), self.offset - lead
            )
        if address == _MAP_FAILED:
            raise OSError(f"cannot map {self.file}: {os.strerror(ctypes.get_errno())}")
        memory = (ctypes.c_char * length).from_address(address)
        weakref.finalize(memory, _libc.munmap, address, length).atexit = False
        return torch.frombuffer(memory, dtype=self.dtype, offset=lead).view(self.shape)


def locate_tensors(file: Path) -> dict[str, TensorInFile]:
    """List the tensors of `file`, in their order. They fill its end with no gaps, as the library checks."""
    with safe_open(file, "pt") as opened:
        views = {name: opened.get_tensor(name) for name in opened.offset_keys()}
    offset = file.stat().st_size - sum(view.nbytes for view in views.values())
    located = {}
    for name, view in views.items():
        located[name] = TensorInFile(file, offset, view.shape, view.dtype)
        offset += view.nbytes
    return located
