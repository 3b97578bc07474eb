"""Chooses the ops for a device, and self-tests each kernel before using it."""

import logging
import os
import shutil
import sys
import sysconfig
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch

from despina.engine.ops.cpu.portable import PORTABLE_OPS
from despina.engine.ops.interface import Ops, OpShapes
from despina.engine.ops.reference import REFERENCE_OPS
from despina.engine.ops.self_test import SELF_TESTS, compare_with_reference
from despina.errors import LoadError, describe

logger = logging.getLogger(__name__)


def _choice() -> str:
    choice = os.environ.get("DESPINA_OPS", "auto")
    if choice not in ("auto", "kernels", "reference"):
        raise LoadError(f"DESPINA_OPS is {choice!r}; it must be auto, kernels or reference")
    return choice


def report_fallback(what: str, error: Exception, instead: str, remedy: str) -> None:
    """Log that `what` failed, what runs `instead`, and the `remedy`. With DESPINA_OPS=kernels, raise."""
    if _choice() == "kernels":
        message = f"{what} failed, and DESPINA_OPS=kernels allows no fallback. To fix it, {remedy}"
        raise LoadError(f"{message}. The cause: {describe(error)}") from error
    logger.error("%s failed, so %s. To fix it, %s. The cause: %s", what, instead, remedy, describe(error))


def _gpu_kernel_remedy() -> str:
    """Say how to fix the GPU kernels. Triton builds a C module for each, with a compiler and Python.h."""
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    has_headers = (Path(sysconfig.get_path("include")) / "Python.h").exists()
    packages = {"gcc libc6-dev": has_compiler, f"python3.{sys.version_info.minor}-dev": has_headers}
    if missing := [name for name, is_there in packages.items() if not is_there]:
        return f"run `apt-get install {' '.join(missing)}`"
    version = torch.__version__.partition("+")[0]
    return f"install the triton that torch was built for: `{sys.executable} -m pip install torch=={version}`"


def select_ops(*shapes: OpShapes) -> Ops:
    """Choose the ops for a model whose decoder and tower have these `shapes`."""
    if _choice() == "reference":
        return REFERENCE_OPS
    is_interpreting = _choice() == "kernels" and os.environ.get("TRITON_INTERPRET") == "1"
    if shapes[0].device.type == "cuda" or is_interpreting:
        return checked_kernels(*shapes)
    if shapes[0].dtype == torch.float32:
        return checked_cpu_kernels(*shapes)
    logger.warning(
        "The CPU kernels take only float32, so PyTorch's slower ops run. To fix it, set `dtype` to auto"
    )
    return PORTABLE_OPS


def checked_cpu_kernels(*shapes: OpShapes) -> Ops:
    try:
        from despina.engine.ops.cpu.native import NATIVE_OPS

        for name, one in product([*SELF_TESTS, "pack_linear"], shapes):
            compare_with_reference(name, NATIVE_OPS, one)
    except Exception as error:
        remedy = "run `apt-get install gcc libc6-dev`"
        report_fallback("Building the CPU kernels with gcc", error, "PyTorch's slower ops run", remedy)
        return PORTABLE_OPS
    return NATIVE_OPS


def checked_kernels(*shapes: OpShapes) -> Ops:
    instead = "the much slower reference ops run, without CUDA graphs"
    try:
        from despina.engine.ops.cuda.kernels import KERNEL_OPS
    except Exception as error:
        report_fallback("Importing the GPU kernels", error, instead, _gpu_kernel_remedy())
        return REFERENCE_OPS
    ops = KERNEL_OPS
    for name in SELF_TESTS:
        try:
            for one in shapes:
                compare_with_reference(name, KERNEL_OPS, one)
        except Exception as error:
            report_fallback(f"The check of the GPU kernel `{name}`", error, instead, _gpu_kernel_remedy())
            ops = replace(ops, capturable=False, **{name: getattr(REFERENCE_OPS, name)})
    return ops
