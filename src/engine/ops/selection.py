"""Chooses the ops for a device, and checks each kernel before trusting it."""

import logging
import os
from dataclasses import replace

import torch

from despina.engine.ops.cpu.portable import PORTABLE_OPS
from despina.engine.ops.interface import Ops
from despina.engine.ops.probes import PROBES, OpShapes, compare_with_reference
from despina.engine.ops.reference import REFERENCE_OPS
from despina.errors import LoadError, describe

logger = logging.getLogger(__name__)


def _choice() -> str:
    choice = os.environ.get("DESPINA_OPS", "auto")
    if choice not in ("auto", "kernels", "reference"):
        raise LoadError(f"DESPINA_OPS is {choice!r}; it must be auto, kernels or reference")
    return choice


def report_fallback(what: str, error: Exception, instead: str) -> None:
    """A slow server beats none, unless DESPINA_OPS=kernels asks for the fast path or nothing."""
    if _choice() == "kernels":
        raise LoadError(
            f"{what} failed, and DESPINA_OPS=kernels allows no fallback: {describe(error)}"
        ) from error
    logger.error("%s failed; using %s. %s", what, instead, describe(error))


def select_ops(shapes: OpShapes) -> Ops:
    if _choice() == "reference":
        return REFERENCE_OPS
    is_interpreting = _choice() == "kernels" and os.environ.get("TRITON_INTERPRET") == "1"
    if shapes.device.type == "cpu" and not is_interpreting:
        return checked_cpu_kernels(shapes) if shapes.dtype == torch.float32 else PORTABLE_OPS
    return checked_kernels(shapes)


def checked_cpu_kernels(shapes: OpShapes) -> Ops:
    try:
        from despina.engine.ops.cpu.native import NATIVE_OPS

        for name in [*PROBES, "pack_linear"]:
            compare_with_reference(name, NATIVE_OPS, shapes)
    except Exception as error:
        report_fallback("Building the CPU kernels with gcc", error, "PyTorch's slower ops")
        return PORTABLE_OPS
    return NATIVE_OPS


def checked_kernels(shapes: OpShapes) -> Ops:
    instead = "the reference ops, without CUDA graphs"
    try:
        from despina.engine.ops.cuda.kernels import KERNEL_OPS
    except Exception as error:
        report_fallback("Importing the GPU kernels", error, instead)
        return REFERENCE_OPS
    ops = KERNEL_OPS
    for name in PROBES:
        try:
            compare_with_reference(name, KERNEL_OPS, shapes)
        except Exception as error:
            report_fallback(f"The check of the GPU kernel `{name}`", error, instead)
            ops = replace(ops, capturable=False, **{name: getattr(REFERENCE_OPS, name)})
    return ops
