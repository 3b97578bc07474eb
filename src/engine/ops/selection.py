"""Chooses the ops for a device, and self-tests each kernel before using it."""

import importlib
import logging
import os
import shutil
import sys
import sysconfig
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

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


def _is_interpreting() -> bool:
    return _choice() == "kernels" and os.environ.get("TRITON_INTERPRET") == "1"


def cpu_kernels() -> Any:
    """Return the module of the CPU's kernels, if they build and are to be used. Else return None."""
    if _choice() != "reference" and not _is_interpreting():
        with suppress(Exception):  # `checked_cpu_kernels` reports it
            return importlib.import_module("despina.engine.ops.cpu.native")
    return None


def select_ops(*shapes: OpShapes) -> Ops:
    """Choose the ops for a model whose decoder and tower have these `shapes`."""
    if _choice() == "reference":
        return REFERENCE_OPS
    if shapes[0].device.type == "cuda" or _is_interpreting():
        return checked_kernels(*shapes)
    if shapes[0].dtype == torch.float32:
        return checked_cpu_kernels(*shapes)
    remedy = "set `dtype` to auto" if shapes[0].dtype == torch.float16 else "install gcc"
    logger.warning(
        "There are no CPU kernels for %s, so slower ops run. To fix it, %s", shapes[0].dtype, remedy
    )
    return PORTABLE_OPS


def checked_cpu_kernels(*shapes: OpShapes) -> Ops:
    try:
        from despina.engine.ops.cpu.native import BFLOAT16_OPS, NATIVE_OPS

        ops = BFLOAT16_OPS if shapes[0].precision else NATIVE_OPS
        for name, one in product([*SELF_TESTS, "pack_linear"], shapes):
            compare_with_reference(name, ops, one)
    except Exception as error:
        remedy = "run `apt-get install gcc libc6-dev`"
        report_fallback("Building the CPU kernels with gcc", error, "PyTorch's slower ops run", remedy)
        return PORTABLE_OPS
    return ops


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
