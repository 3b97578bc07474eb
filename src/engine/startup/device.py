"""Chooses the device and the dtype."""

import logging
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from despina.engine.ops.selection import cpu_kernels, report_fallback
from despina.errors import LoadError, describe

logger = logging.getLogger(__name__)

_DTYPES = {
    "float32": torch.float32,
    "float": torch.float32,
    "float16": torch.float16,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
}
_AMPERE = (8, 0)  # the first compute capability with bfloat16


class _UnusableGpu(NamedTuple):
    error: Exception
    remedy: str

    def __str__(self) -> str:
        return f"it cannot be used. To fix it, {self.remedy}. The cause: {describe(self.error)}"


def _unusable_gpu() -> _UnusableGpu | None:
    """If this machine has a GPU that PyTorch cannot use, say why, and how to fix that."""
    pip = f"{sys.executable} -m pip install --force-reinstall torch torchvision"
    if torch.version.cuda is None:
        if not Path("/dev/nvidiactl").exists():
            return None
        return _UnusableGpu(LoadError("this PyTorch was built without CUDA"), f"run `{pip}`")
    if torch.cuda.is_available() or not torch.cuda.device_count():  # the count comes from NVML, not from CUDA
        return None
    try:
        torch.cuda.init()
    except RuntimeError as error:
        remedy = (
            f"update the NVIDIA driver for CUDA {torch.version.cuda}, or install a PyTorch for the CUDA "
            f"version that `nvidia-smi` shows, as in `{pip} --index-url https://download.pytorch.org/whl/cu126`"
        )
        return _UnusableGpu(error, remedy)
    return None


def open_device(name: str) -> torch.device:
    """Return the device for `name`: auto, cpu, cuda or cuda:N. A GPU becomes this thread's current device."""
    if name == "cpu":
        return torch.device("cpu")
    if name == "auto":
        unusable = _unusable_gpu()
        if unusable:
            report_fallback("Opening the GPU", unusable.error, "the far slower CPU serves", unusable.remedy)
        if not torch.cuda.is_available():
            return torch.device("cpu")
    kind, _, number = name.partition(":")
    number = number or "0"
    if kind not in ("auto", "cuda") or not number.isdecimal():
        raise LoadError(f"device {name!r} is not one of auto, cpu, cuda and cuda:N")
    index = int(number)
    if index >= torch.cuda.device_count():
        cause = _unusable_gpu() or f"PyTorch sees {torch.cuda.device_count()} GPUs"
        raise LoadError(f"GPU {index} was asked for, but {cause}")
    try:
        torch.cuda.set_device(index)
    except RuntimeError as error:
        cause = _unusable_gpu() or describe(error)
        raise LoadError(f"GPU {index} was asked for, but {cause}") from error
    return torch.device("cuda", index)


def choose_dtype(
    name: str,
    stored: torch.dtype | None,
    device: torch.device,
    overflows_float16: bool = False,
    is_encoder: bool = False,
) -> torch.dtype:
    """Return the dtype for the setting `name`. For auto, `stored` is the dtype of the checkpoint."""
    if name != "auto":
        if overflows_float16 and _DTYPES[name] == torch.float16:
            logger.warning("This model can overflow in float16 and give wrong outputs; set `dtype` to auto")
        return _DTYPES[name]
    if device.type == "cpu":
        if stored == torch.bfloat16 and _cpu_multiplies_bfloat16():
            return torch.bfloat16
        return torch.float32
    has_bfloat16 = torch.cuda.get_device_capability(device) >= _AMPERE
    if overflows_float16:
        return torch.bfloat16 if has_bfloat16 else torch.float32
    if is_encoder and stored != torch.bfloat16:  # its vectors are more exact with three more bits
        return torch.float16
    if has_bfloat16 and stored != torch.float16:
        return torch.bfloat16
    return torch.float16


def _cpu_multiplies_bfloat16() -> bool:
    kernels = cpu_kernels()
    return bool(kernels and kernels.HAS_BFLOAT16)


def split_dtype(dtype: torch.dtype, device: torch.device) -> tuple[torch.dtype, torch.dtype | None]:
    """Return the dtype of the tensors between the ops, and that which the ops round to, if it is another.

    The CPU's kernels multiply in bfloat16, but always pass float32 on.
    """
    if device.type == "cpu" and dtype == torch.bfloat16 and cpu_kernels():
        return torch.float32, dtype
    return dtype, None
