"""Finds where a transformers model makes the host wait for the device. A graph cannot hold such a step."""

import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_WAITING_OPS = ("aten::item", "aten::is_nonzero")  # which lack those tags
_is_ignoring: ContextVar[bool] = ContextVar("is_ignoring_waits", default=False)


class Wait(NamedTuple):
    """Something that needs a tensor's values on the host."""

    action: str
    place: str  # the file and the line
    is_ours: bool  # that line is Despina's, and not the model's


@contextmanager
def ignoring_waits() -> Iterator[None]:
    """Mark work that a trace does and a step does not. Its waits say nothing about a step."""
    token = _is_ignoring.set(True)
    try:
        yield
    finally:
        _is_ignoring.reset(token)


def _wait_at_caller(action: str) -> Wait:
    """Place `action` at the innermost line of the engine or of a model on the stack."""
    frame = inspect.currentframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        is_ours = module.startswith("despina.")
        if module != __name__ and (is_ours or module.startswith("transformers")):
            file = Path(frame.f_code.co_filename).name
            return Wait(action, f"{file}:{frame.f_lineno}", is_ours)
        frame = frame.f_back
    return Wait(action, "an unknown line", is_ours=False)


def _op_waits(op: Any, args: Any) -> bool:
    if op is torch.ops.aten.index.Tensor:  # only a mask makes its shape depend on the data
        indices = [index for index in args[1] if index is not None]
        return any(index.dtype == torch.bool for index in indices)
    if op._schema.name in _WAITING_OPS:
        return True
    return not _WAITING_TAGS.isdisjoint(op.tags)


class _OpDetector(TorchDispatchMode):
    """Notices the ops whose result, or its shape, the host must read."""

    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _op_waits(op, args):
            self._note(f"`{op._schema.name}`")
        return op(*args, **kwargs or {})


class _ReadDetector(TorchFunctionMode):
    """Notices the reads of a CPU's tensor that are not ops."""

    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            self._note(f"`{function.__name__}`")
        return function(*args, **kwargs or {})


@contextmanager
def _gpu_detector(note: Callable[[str], None]) -> Iterator[None]:
    """Notice copies to and from the host, and waits inside an op. torch warns of each as the op returns."""

    def show_warning(message: Warning | str, *_: object, **__: object) -> None:
        if "called a synchronizing" in str(message):
            note("a synchronising CUDA call")

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = show_warning
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


@contextmanager
def noting_waits(device: torch.device) -> Iterator[list[Wait]]:
    """Yield a list that collects this thread's waits for `device`. On a CPU, those are reads of values."""
    waits: list[Wait] = []
    thread = threading.current_thread()

    def note(action: str) -> None:
        # The warnings are the whole process's, and another engine may be serving on its own thread.
        if threading.current_thread() is thread and not _is_ignoring.get():
            waits.append(_wait_at_caller(action))

    with ExitStack() as stack:
        stack.enter_context(_ReadDetector(note))
        stack.enter_context(_OpDetector(note))
        if device.type == "cuda":
            stack.enter_context(_gpu_detector(note))
        yield waits
