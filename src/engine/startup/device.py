"""Chooses the device and the dtype."""

import logging
import sys
from pathlib import Path

import torch

from despina.engine.ops.selection import cpu_kernels
from despina.errors import LoadError, describe

logger = logging.getLogger(__name__)

_DTYPES = {
    "float32": torch.float32,
    "float": torch.float32,
    "float16": torch.float16,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
}


def unusable_gpu() -> str | None:
    """If this machine has a GPU that PyTorch cannot use, say why, and how to fix that."""
    pip = f"{sys.executable} -m pip install --force-reinstall torch torchvision"
    if torch.version.cuda is None:
        is_there = Path("/dev/nvidiactl").exists()
        return f"this PyTorch was built without CUDA. To fix it, run `{pip}`" if is_there else None
    if torch.cuda.is_available() or not torch.cuda.device_count():  # the count comes from NVML, not from CUDA
        return None
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return (
            f"CUDA {torch.version.cuda} does not start. To fix it, update the NVIDIA driver, or install a "
            f"PyTorch for the CUDA version that `nvidia-smi` shows, as in `{pip} --index-url "
            f"https://download.pytorch.org/whl/cu126`. The cause: {describe(error)}"
        )
    return None


def open_device(name: str) -> torch.device:
    """Return the device for `name`: auto, cpu, cuda or cuda:N. A GPU becomes this thread's current device."""
    if name == "auto" and (cause := unusable_gpu()):
        logger.error("The GPU cannot be used, so the far slower CPU serves: %s", cause)
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    kind, _, number = name.partition(":")
    if kind not in ("auto", "cuda") or not (number or "0").isdecimal():
        raise LoadError(f"device {name!r} is not one of auto, cpu, cuda and cuda:N")
    if (index := int(number or 0)) >= torch.cuda.device_count():
        cause = unusable_gpu() or f"PyTorch sees {torch.cuda.device_count()} GPUs"
        raise LoadError(f"GPU {index} was asked for, but {cause}")
    try:
        torch.cuda.set_device(index)
    except RuntimeError as error:
        raise LoadError(f"GPU {index} was asked for, but {unusable_gpu() or describe(error)}") from error
    return torch.device("cuda", index)


def choose_dtype(
    name: str, stored: torch.dtype | None, device: torch.device, overflows_float16: bool = False
) -> torch.dtype:
    if name != "auto":
        if overflows_float16 and _DTYPES[name] == torch.float16:
            logger.warning("This model can overflow in float16 and give wrong outputs; set `dtype` to auto")
        return _DTYPES[name]
    if device.type == "cpu":
        is_faster = stored == torch.bfloat16 and (kernels := cpu_kernels()) and kernels.HAS_BFLOAT16
        return torch.bfloat16 if is_faster else torch.float32
    has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    if overflows_float16:
        return torch.bfloat16 if has_bfloat16 else torch.float32
    return torch.bfloat16 if has_bfloat16 and stored != torch.float16 else torch.float16
