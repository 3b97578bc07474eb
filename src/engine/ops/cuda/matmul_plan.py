"""How a product is divided among programs: its tiles, and the splits of its inputs (split-K)."""

from typing import NamedTuple

import torch
from torch import Tensor

from despina.engine.ops.cuda import tiling
from despina.engine.ops.cuda.fp8 import has_fp8
from despina.engine.ops.cuda.packing import PackedWeight, has_warpgroups
from despina.engine.ops.cuda.plane_packing import MIN_STEP

FEW_ROWS = 16  # with no more for each matrix, reading the weights takes longer than multiplying
_SOME_ROWS = 96
_MIN_SPLIT = 256  # inputs; a shorter split would spend its time on starting and ending


class Tiling(NamedTuple):
    """How one launch of the product is tiled."""

    rows: int  # of the inputs
    columns: int  # rows of the weights: half as many results, if they are gated
    inputs: int  # in one step of the loop
    num_warps: int
    num_stages: int
    max_registers: int | None = None  # for each thread


# For FEW_ROWS.
_FEW_DENSE = Tiling(rows=16, columns=64, inputs=128, num_warps=4, num_stages=4)
_FEW_4_BITS = _FEW_DENSE._replace(inputs=256, num_stages=3, max_registers=128)
_FEW_8_BITS = _FEW_DENSE._replace(num_stages=5, max_registers=128)
_FEW_8_BITS_IN_HALF_BLOCKS = _FEW_8_BITS._replace(inputs=64, num_stages=8)

_PLANES_WITHOUT_TENSOR_CORES = Tiling(rows=16, columns=32, inputs=MIN_STEP, num_warps=8, num_stages=2)


def rounds_inputs(weight: Tensor | PackedWeight, x: Tensor, num_rows: float) -> bool:
    """Return whether `x` is quantised too, for the GPU's 8-bit tensor cores (W8A8)."""
    if isinstance(weight, Tensor) or not weight.rounds_inputs or num_rows <= FEW_ROWS:
        return False
    if x.dtype == torch.float32:
        return False
    if weight.scales is not None:  # a step of the loop must lie within a group, whose scale its sums take
        fits_tiles = weight.has_plain_scales and weight.group_size >= 128
        if not fits_tiles:
            return False
    if weight.kind == "fp8":
        return has_fp8(x.device)
    return tiling.gpu_of(x.device).capability >= 80


def _without_tensor_cores(weight: Tensor | PackedWeight, num_rows: float) -> Tiling:
    if isinstance(weight, PackedWeight) and weight.pairs_groups:  # a step must take both groups of a word
        return Tiling(rows=16, columns=64, inputs=64, num_warps=8, num_stages=2)
    rows = 16 if num_rows <= FEW_ROWS else 64
    return Tiling(rows, columns=64, inputs=32, num_warps=8, num_stages=2)


def _for_few_rows(weight: Tensor | PackedWeight) -> Tiling:
    """Keep 16 to 32 KiB of codes on their way, in so little room that four programs fit an H100's SM."""
    if isinstance(weight, Tensor):
        return _FEW_DENSE
    if weight.kind in ("int4", "fp4"):
        return _FEW_4_BITS
    if weight.has_plain_scales and weight.group_size == 64:  # blocks of 128 that a width or a shard cuts
        return _FEW_8_BITS_IN_HALF_BLOCKS
    return _FEW_8_BITS


def _for_rounded_inputs(weight: PackedWeight, device: torch.device, num_rows: float) -> Tiling:
    if num_rows <= _SOME_ROWS:
        return Tiling(rows=64, columns=64, inputs=128, num_warps=4, num_stages=4)
    if weight.kind == "int8" and not has_warpgroups(device):  # longer steps would spill
        return Tiling(rows=128, columns=128, inputs=64, num_warps=8, num_stages=4)
    return Tiling(rows=128, columns=128, inputs=128, num_warps=8, num_stages=3)


def _for_planes(device: torch.device, num_rows: float) -> Tiling:
    """Choose tiles whose steps are long enough for planes."""
    if num_rows <= FEW_ROWS:
        if tiling.gpu_of(device).capability == 90:
            return _FEW_4_BITS
        return _FEW_4_BITS._replace(max_registers=168)  # with fewer, the other architectures would spill
    rows = 128 if num_rows > _SOME_ROWS and has_warpgroups(device) else 64  # or 128 would spill
    return Tiling(rows, columns=128, inputs=MIN_STEP, num_warps=8, num_stages=3)


def choose_tiling(x: Tensor, weight: Tensor | PackedWeight, num_rows: float) -> Tiling:
    """Choose the tiles for `num_rows` rows of `x` for each matrix.

    Each tiling is a variant to compile, so the load's checks have a number of rows for each.
    """
    capability = tiling.gpu_of(x.device).capability
    has_tensor_cores = capability >= 80 and x.dtype != torch.float32
    if isinstance(weight, PackedWeight) and weight.layout is not None:
        return _for_planes(x.device, num_rows) if has_tensor_cores else _PLANES_WITHOUT_TENSOR_CORES
    if not has_tensor_cores:
        return _without_tensor_cores(weight, num_rows)
    if num_rows <= FEW_ROWS:
        return _for_few_rows(weight)
    if isinstance(weight, PackedWeight) and rounds_inputs(weight, x, num_rows):
        return _for_rounded_inputs(weight, x.device, num_rows)
    is_dense = isinstance(weight, Tensor)
    if num_rows <= _SOME_ROWS:
        num_stages = 3 if is_dense else 4
        return Tiling(rows=64, columns=128, inputs=64, num_warps=4, num_stages=num_stages)
    columns = 256 if capability == 90 and is_dense else 128
    return Tiling(rows=128, columns=columns, inputs=64, num_warps=8, num_stages=3)


def count_splits(x: Tensor, num_programs: int) -> int:
    """Count the parts into which to split the inputs, where `num_programs` would leave processors idle.

    The splits give each processor nearly two programs. A few more would give some a third, for which all
    the others would wait.
    """
    num_processors = tiling.gpu_of(x.device).num_processors
    if num_programs >= num_processors:
        return 1
    wanted = 2 * num_processors // num_programs
    most = x.shape[1] // _MIN_SPLIT
    return max(1, min(wanted, most))
