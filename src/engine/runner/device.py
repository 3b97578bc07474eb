"""Choosing the device and the number type."""

import torch

from despina.errors import LoadError

_DTYPES = {
    "float32": torch.float32,
    "float": torch.float32,
    "float16": torch.float16,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
}


def open_device(name: str) -> torch.device:
    """`name` is auto, cpu, cuda or cuda:N. The GPU becomes the calling thread's current one."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    kind, _, number = name.partition(":")
    if kind not in ("auto", "cuda") or not (number or "0").isdecimal():
        raise LoadError(f"device {name!r} is not one of auto, cpu, cuda and cuda:N")
    if (index := int(number or 0)) >= torch.cuda.device_count():
        raise LoadError(f"GPU {index} was asked for, but PyTorch sees {torch.cuda.device_count()} GPUs")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def choose_dtype(name: str, stored: torch.dtype | None, device: torch.device) -> torch.dtype:
    if name != "auto":
        return _DTYPES[name]
    if device.type == "cpu":
        return torch.float32  # most CPUs multiply 16-bit matrices several times slower
    has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if has_bfloat16 and stored != torch.float16 else torch.float16
