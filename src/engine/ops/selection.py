"""Chooses the ops for a device, and self-tests each kernel before using it."""

import importlib
import logging
import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from despina.engine.ops.cpu.portable import PORTABLE_OPS
from despina.engine.ops.interface import Ops, OpShapes
from despina.engine.ops.outside import allowed_names
from despina.engine.ops.reference import REFERENCE_OPS
from despina.engine.ops.self_test import CPU_SELF_TESTS, SELF_TESTS, compare_with_reference
from despina.engine.ops.slow_paths import log_slow_path, note_fast_path, report_slow_path
from despina.errors import LoadError, describe


def _choice() -> str:
    choice = os.environ.get("DESPINA_OPS", "auto")
    if choice not in ("auto", "kernels", "reference"):
        raise LoadError(f"DESPINA_OPS is {choice!r}; it must be auto, kernels or reference")
    return choice


def report_fallback(what: str, error: Exception, instead: str, remedy: str) -> None:
    """Report that `what` failed, though the model should have had it. With DESPINA_OPS=kernels, raise.

    Otherwise it is logged and counted once in a load, with what runs `instead` and the `remedy`.
    """
    if _choice() == "kernels":
        message = f"{what} failed, and DESPINA_OPS=kernels allows no fallback. To fix it, {remedy}"
        raise LoadError(f"{message}. The cause: {describe(error)}") from error
    message = f"{what} failed, so {instead}. To fix it, {remedy}. The cause: {describe(error)}"
    log_slow_path(logging.ERROR, message)


def _gpu_kernel_remedy() -> str:
    """Say how to fix the GPU kernels. Triton builds a C module for each, with a compiler and Python.h."""
    missing = []
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not has_compiler:
        missing.append("gcc libc6-dev")
    header = Path(sysconfig.get_path("include")) / "Python.h"
    if not header.exists():
        missing.append(f"python3.{sys.version_info.minor}-dev")
    if missing:
        return f"run `apt-get install {' '.join(missing)}`"
    version, _, _ = torch.__version__.partition("+")
    return f"install the triton that torch was built for: `{sys.executable} -m pip install torch=={version}`"


def cpu_kernels() -> Any:
    """Return the module of the CPU's kernels, if they build and are to be used. Else return None."""
    if _choice() == "reference":
        return None
    try:
        return importlib.import_module("despina.engine.ops.cpu.native")
    except Exception:  # `checked_cpu_kernels` reports it
        return None


def select_ops(*shapes: OpShapes) -> Ops:
    """Choose the ops for a model whose decoder and tower have these `shapes`."""
    allowed_names()  # This refuses a bad DESPINA_OUTSIDE_KERNELS, whatever the model and the device.
    if _choice() == "reference":
        effect = "The much slower reference ops run, without graphs"
        report_slow_path(effect, cause="DESPINA_OPS is reference", remedy="unset DESPINA_OPS")
        return REFERENCE_OPS
    if shapes[0].device.type == "cuda":
        return checked_kernels(*shapes)
    dtype = shapes[0].dtype
    # With the CPU's kernels, a model in bfloat16 has float32 tensors. So here their build has failed.
    lacks_kernels = dtype == torch.bfloat16 and not cpu_kernels()
    if dtype == torch.float32 or lacks_kernels:
        return checked_cpu_kernels(*shapes)
    cause = f"there are no CPU kernels for {dtype}"
    report_slow_path("PyTorch's slower ops run", cause, remedy="set `dtype` to auto")
    return PORTABLE_OPS


def checked_cpu_kernels(*shapes: OpShapes) -> Ops:
    """Return the C kernels if all of them build and pass their self-tests, and else PyTorch's ops."""
    try:
        from despina.engine.ops.cpu.native import BFLOAT16_OPS, NATIVE_OPS

        ops = BFLOAT16_OPS if shapes[0].precision else NATIVE_OPS
        for name in [*SELF_TESTS, *CPU_SELF_TESTS]:
            for own_shapes in shapes:
                compare_with_reference(name, ops, own_shapes)
    except Exception as error:
        remedy = "run `apt-get install gcc libc6-dev`"
        report_fallback("Building the CPU kernels with gcc", error, "PyTorch's slower ops run", remedy)
        return PORTABLE_OPS
    note_fast_path("CPU kernels")
    return ops


def checked_kernels(*shapes: OpShapes) -> Ops:
    """Return the GPU's kernels, with the reference's op in place of each that fails its self-test."""
    instead = "the much slower reference ops run, without CUDA graphs"
    try:
        from despina.engine.ops.cuda.kernels import KERNEL_OPS
    except Exception as error:
        report_fallback("Importing the GPU kernels", error, instead, _gpu_kernel_remedy())
        return REFERENCE_OPS
    ops = KERNEL_OPS
    failures = {name: _failure(name, ops, shapes) for name in SELF_TESTS}

    # Prompts have two attention kernels. If only the one that overlaps its softmax fails, the other serves.
    overlap_failure = failures["attend"]
    if overlap_failure:
        plain = replace(ops, attend=partial(ops.attend, may_overlap=False))  # type: ignore[call-arg]
        if not _failure("attend", plain, shapes):
            what = "The check of the prompt attention that overlaps its softmax"
            report_fallback(what, overlap_failure, "the plain attention kernel runs", _gpu_kernel_remedy())
            ops = plain
            failures["attend"] = None

    for name, failure in failures.items():
        if failure:
            report_fallback(f"The check of the GPU kernel `{name}`", failure, instead, _gpu_kernel_remedy())
            ops = _with_reference_op(ops, name)

    note_fast_path("GPU kernels" if ops.capturable else "some GPU kernels")
    if not overlap_failure and shapes[0].device.type == "cuda":
        _report_softmax_overlap(shapes)
    return ops


def _with_reference_op(ops: Ops, name: str) -> Ops:
    changes = {name: getattr(REFERENCE_OPS, name)}
    if name == "experts":  # the reference cannot read the kernel's layout
        changes["pack_experts"] = REFERENCE_OPS.pack_experts
    return replace(ops, capturable=False, **changes)


def _failure(name: str, ops: Ops, shapes: Sequence[OpShapes]) -> Exception | None:
    """Self-test the op called `name` at each of `shapes`, and return what that raises."""
    try:
        for own_shapes in shapes:
            compare_with_reference(name, ops, own_shapes)
    except Exception as error:
        return error
    return None


def _report_softmax_overlap(shapes: Sequence[OpShapes]) -> None:
    """Report which heads get the overlapped prompt attention, if this GPU has it."""
    from despina.engine.ops.cuda import tiling

    gpu = tiling.gpu_of(shapes[0].device)
    if not tiling.can_overlap(gpu.capability, shapes[0].dtype):
        return
    for heads in shapes:
        if heads.latent or heads.indexer:  # which have kernels of their own
            continue
        group_size = heads.num_heads // heads.num_kv_heads
        kv_dtype = heads.kv_dtype or heads.dtype
        effect = "Prompt attention does not overlap its softmax with its products"
        if heads.has_relative_bias:
            report_slow_path(effect, cause="that kernel has no relative bias")
        elif tiling.overlapped_tiling(heads.head_size, kv_dtype, group_size):
            note_fast_path("overlapped softmax")
        else:
            cause = f"that kernel has no tiling for heads of {heads.head_size} in groups of {group_size}"
            report_slow_path(effect, cause)
