"""Keeps transformers' import from doing what a model does not need."""

import importlib
import sys
from pathlib import Path

from despina.engine.config.checkpoint import Checkpoint

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "params.json")
_UNUSED_PACKAGES = ("torchvision", "accelerate", "kernels")  # by a text model


def skip_unused_imports(checkpoint: Checkpoint) -> None:
    """Import transformers for `checkpoint` alone. Call this only in a process of the one model."""
    has_media = any((checkpoint.folder / name).is_file() for name in _PROCESSOR_FILES)
    if not has_media and sys.modules.keys().isdisjoint({"transformers", *_UNUSED_PACKAGES}):
        _hide_packages()
    _import_model_index()


def _hide_packages() -> None:
    """Tell transformers that torch.distributed and `_UNUSED_PACKAGES` are absent. It caches the answers.

    Its configs would import them all, and with them torch's compiler and sympy: 2.7 s and 240 MiB.
    """
    import torch.distributed as dist

    is_available = dist.is_available
    dist.is_available = lambda: False
    sys.modules |= dict.fromkeys(_UNUSED_PACKAGES)  # type: ignore[arg-type]
    try:
        from transformers import utils

        for name in _UNUSED_PACKAGES:
            getattr(utils, f"is_{name}_available")()
        getattr(utils, "is_torch_distributed_available", bool)()  # older versions do not ask
    finally:
        dist.is_available = is_available
        for name in _UNUSED_PACKAGES:
            del sys.modules[name]


def _import_model_index() -> None:
    """Import `transformers.models` with the index that its parent has cached. A scan takes half a second."""
    from transformers.utils import import_utils

    scan = import_utils.define_import_structure
    parents = scan(Path(import_utils.__file__).parents[1] / "models", prefix="models")
    index = {
        backends: {
            key.removeprefix("models."): one for key, one in names.items() if key.startswith("models.")
        }
        for backends, names in parents.items()
    }
    vars(import_utils)["define_import_structure"] = lambda _: index
    try:
        importlib.import_module("transformers.models")
    finally:
        vars(import_utils)["define_import_structure"] = scan
