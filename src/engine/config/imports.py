"""Keeps transformers from importing what a model does not need."""

import sys

from despina.engine.config.checkpoint import Checkpoint

_UNUSED_PACKAGES = ("torchvision", "accelerate", "kernels")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "params.json")


def skip_unused_imports(checkpoint: Checkpoint) -> None:
    """For a text model, tell transformers that torch.distributed and `_UNUSED_PACKAGES` are absent.

    Its configs would import all, and with them torch's compiler and sympy: 2.7 s and 240 MiB. It caches the
    answers, so call this only in a process that belongs to the one model.
    """
    has_media = any((checkpoint.folder / name).is_file() for name in _PROCESSOR_FILES)
    if has_media or not sys.modules.keys().isdisjoint({"transformers", *_UNUSED_PACKAGES}):
        return
    import torch.distributed as dist

    is_available, dist.is_available = dist.is_available, lambda: False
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
