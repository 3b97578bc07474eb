"""A CPU's counterpart of a CUDA graph: a step's calls, recorded once and replayed on the same memory.

Each matrix product evicts the interpreter from the CPU's caches, which slows the Python between two kernels.
"""

import ctypes
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from despina.engine.ops.interface import Replay

_ALL_ROWS = -1  # in a _Call, this stands for the number of rows that a replay is given


def _storages(values: Any) -> set[int]:
    tensors = filter(torch.is_tensor, tree_leaves(values))
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


def _view(memory: np.ndarray, like: Tensor) -> Tensor:
    """Return a tensor with the dtype and the layout of `like`, in `memory`."""
    flat = torch.from_numpy(memory).view(like.dtype)
    return flat.as_strided(like.shape, like.stride(), like.storage_offset())


def _copy_result(target: Any, call: Callable[[], Any]) -> None:
    if isinstance(target, Tensor):
        target.copy_(call())
    else:
        torch._foreach_copy_(list(target), list(call()))


class _Call(ctypes.Structure):
    """One call of a C kernel, as replay.c reads it. Its arguments are divided by their types."""

    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("num_rows", ctypes.c_long),
        ("words", ctypes.c_long * 24),
        ("reals", ctypes.c_float * 6),
    )


class _Recorder(TorchDispatchMode):
    """Records PyTorch's ops and the C kernels in order, and owns the memory that the kernels write to."""

    def __init__(self, max_rows: int) -> None:
        super().__init__()
        self._max_rows = max_rows
        self._num_rows = ctypes.c_long()  # the kernels read it at each call, and so skip the padding
        self._calls: list[Callable[[], object] | _Call] = []
        self._steps: list[Callable[[], object]] = []  # the same, with each run of kernels as one
        self._spare: defaultdict[int, list[np.ndarray]] = defaultdict(list)  # by size
        self._memory: dict[int, np.ndarray] = {}  # all of it, by address

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, and skipping it would import it

    def add_kernel(self, kernel: Any, num_rows: int, *arguments: object) -> None:
        words = []  # the integers and the pointers
        reals = []
        _, *kinds = kernel.argtypes  # the first is that of `num_rows`
        for kind, argument in zip(kinds, arguments, strict=True):
            if kind is ctypes.c_float:
                reals.append(argument)
            else:
                words.append(argument or 0)  # None is the null pointer
        if num_rows == self._max_rows:
            num_rows = _ALL_ROWS
        address = ctypes.cast(kernel, ctypes.c_void_p)
        call = _Call(address, num_rows, tuple(words), tuple(reals))
        self._calls.append(call)

    def finish(self, replay_kernels: Callable[..., None]) -> None:
        """Join each run of C kernels into one step, which does not come back to Python between them."""
        for are_kernels, run in groupby(self._calls, lambda call: isinstance(call, _Call)):
            calls: list[Any] = list(run)
            if are_kernels:
                array = (_Call * len(calls))(*calls)
                step = partial(replay_kernels, self._num_rows, array, len(calls))
                self._steps.append(step)
            else:
                self._steps += calls

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags:
            return result
        if op._schema.is_mutable:
            self._calls.append(self._bound(op, args, kwargs))
            return result
        if "empty" in op.name():
            return self._lend(result)
        if not all(map(torch.is_tensor, tree_leaves(result))):
            raise RuntimeError(f"{op} reads a tensor's value, which a replay would not notice")
        # A literal, which `lift_fresh` brings in, is copied, since the step may write to it.
        is_literal = op is torch.ops.aten.lift_fresh.default
        if not is_literal and _storages(result) <= _storages(args):
            return result  # only a view
        lent = tree_map(self._lend_copy, result)
        call = self._bound(op, args, kwargs)
        self._calls.append(partial(_copy_result, self._unowned(lent), call))
        return lent

    def _bound(self, op: Any, args: Any, kwargs: Any) -> Callable[[], object]:
        return partial(op, *self._unowned(args), **self._unowned(kwargs))

    def _lend_copy(self, tensor: Tensor) -> Tensor:
        return self._lend(tensor).copy_(tensor)

    def _lend(self, like: Tensor) -> Tensor:
        """Allocate a tensor like `like`. Once it is dropped, a later layer reuses its cache-warm memory."""
        if not like.numel():
            return like
        size = like.untyped_storage().nbytes()
        spare = self._spare[size]
        if not spare:
            new_memory = torch.zeros(size, dtype=torch.uint8)
            spare.append(new_memory.numpy())
        memory = spare.pop()
        self._memory[memory.ctypes.data] = memory
        # The view lives as long as a tensor uses it, and then the memory is spare again.
        loan = memory.view()
        weakref.finalize(loan, spare.append, memory)
        return _view(loan, like)

    def _unowned(self, values: Any) -> Any:
        """Return `values` with views of the lent tensors that do not prolong their loans."""

        def alias(tensor: Tensor) -> Tensor:
            memory = self._memory.get(tensor.untyped_storage().data_ptr())
            if memory is None:
                return tensor
            return _view(memory, tensor)

        return tree_map_only(Tensor, alias, values)

    def replay(self, num_rows: int) -> None:
        self._num_rows.value = num_rows
        for step in self._steps:
            step()


class _Current(threading.local):
    recorder: _Recorder | None = None


_current = _Current()


def recordable(kernel: Callable[..., None]) -> Callable[..., None]:
    """Wrap `kernel`, whose first argument counts rows, so that `record` records it without running it."""

    def call(num_rows: int, *arguments: object) -> None:
        recorder = _current.recorder
        if recorder:
            recorder.add_kernel(kernel, num_rows, *arguments)
        else:
            kernel(num_rows, *arguments)

    return call


def record(replay_kernels: Callable[..., None], step: Callable[[], None], max_rows: int) -> Replay:
    """Record `step`. `replay_kernels` is replay.c's function."""
    recorder = _Recorder(max_rows)
    _current.recorder = recorder
    try:
        with recorder:
            step()
    finally:
        _current.recorder = None
    recorder.finish(replay_kernels)
    return recorder.replay
