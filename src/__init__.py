"""Despina: language, vision and audio models on Triton Inference Server, or as a library."""

import importlib
from typing import TYPE_CHECKING, Any

from despina.errors import DespinaError, EngineError, InvalidRequest, LoadError

if TYPE_CHECKING:
    from despina.engine.engine import Engine
    from despina.engine.outputs.output import Output

__all__ = ["DespinaError", "Engine", "EngineError", "InvalidRequest", "LoadError", "Output"]

# Triton's auto-complete and the command line import this package, and must not pay for torch.
_LAZY = {"Engine": "despina.engine.engine", "Output": "despina.engine.outputs.output"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'despina' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
