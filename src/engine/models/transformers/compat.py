"""Replaces functions that transformers' model files define for themselves, and that have no interface.

Outside `using_ops` a wrapper only passes the call on, so other users of transformers see no change.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import nn

# A step or a trace. It has `convolve`, `scan` and `rotate`, and finds the state and the batch itself.
_current: ContextVar[Any] = ContextVar("hooked_ops", default=None)


@contextmanager
def using_ops(ops: Any) -> Iterator[None]:
    token = _current.set(ops)
    try:
        yield
    finally:
        _current.reset(token)


def _dispatch(theirs: Callable[..., Any], ours: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    ops = _current.get()
    return theirs(*arguments, **options) if ops is None else ours(ops, theirs, *arguments, **options)


def hook_functions(model: nn.Module, replacements: dict[str, Callable[..., Any]]) -> None:
    """Wrap these functions in `model`'s files. A replacement first takes the ops and the model's function."""
    for file in {sys.modules[type(module).__module__] for module in model.modules()}:
        for name, ours in replacements.items():
            if (theirs := vars(file).get(name)) and getattr(theirs, "func", None) is not _dispatch:
                setattr(file, name, partial(_dispatch, theirs, ours))
