"""A CPU's counterpart of a CUDA graph: a step's calls, noted once and repeated on the same memory.

Each product pushes the interpreter out of the caches, so with few rows the Python between two kernels
costs half as much as the kernels do.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Recording(threading.local):
    calls: list[Callable[[], object]] | None = None


_recording = _Recording()


def recordable(kernel: Callable[..., None]) -> Callable[..., None]:
    def call(*arguments: object) -> None:
        kernel(*arguments)
        if _recording.calls is not None:
            _recording.calls.append(partial(kernel, *arguments))

    return call


def _storages(values: Any) -> set[int]:
    return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(values) if torch.is_tensor(leaf)}


class _Recorder(TorchDispatchMode):
    """Notes PyTorch's own ops among the kernels, and keeps every tensor, so that all addresses hold."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        self.tensors: list[object] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(op, *args, **kwargs or {})
        self.tensors.append(result := call())
        if op._schema.is_mutable:
            self.calls.append(call)
        elif "empty" not in op.name() and not _storages(result) <= _storages(args):  # else only a view
            self.calls.append(lambda: result.copy_(call()))
        return result

    def replay(self) -> None:
        for call in self.calls:
            call()


def record(step: Callable[[], None]) -> Callable[[], None]:
    recorder = _Recorder()
    _recording.calls = recorder.calls
    try:
        with recorder:
            step()
    finally:
        _recording.calls = None
    return recorder.replay
