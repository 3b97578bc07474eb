"""How a product is divided among programs: its tiles, and the splits of its inputs (split-K)."""

from typing import NamedTuple

import torch
from torch import Tensor

from despina.engine.ops.cuda import tiling
from despina.engine.ops.cuda.fp8 import has_fp8
from despina.engine.ops.cuda.packing import PackedWeight, has_warpgroups

FEW_ROWS = 16  # with no more for each matrix, reading the weights takes longer than multiplying
_SOME_ROWS = 96
_MIN_SPLIT = 256  # inputs; a shorter split would spend its time on starting and ending


class Tiling(NamedTuple):
    rows: int  # of the inputs
    columns: int  # rows of the weights: half as many results, if they are gated
    inputs: int  # in one step of the loop
    num_warps: int
    num_stages: int
    max_registers: int | None = None  # for each thread


def rounds_inputs(weight: Tensor | PackedWeight, x: Tensor, num_rows: float) -> bool:
    """Return whether `x` is quantised too, for the GPU's 8-bit tensor cores (W8A8)."""
    if isinstance(weight, Tensor) or not weight.rounds_inputs or num_rows <= FEW_ROWS:
        return False
    has_cores = has_fp8(x.device) if weight.kind == "fp8" else tiling.gpu_of(x.device).capability >= 80
    fits_tiles = weight.scales is None or (weight.has_plain_scales and weight.group_size >= 128)
    return has_cores and fits_tiles and x.dtype != torch.float32


def _for_few_rows(weight: PackedWeight) -> Tiling:
    """Keep 16 to 32 KiB of codes on their way, in so little room that four programs fit an H100's SM."""
    if weight.kind in ("int4", "fp4"):
        return Tiling(16, 64, 256, 4, 3, max_registers=128)
    if weight.has_plain_scales and weight.group_size == 64:  # blocks of 128 that a width or a shard cuts
        return Tiling(16, 64, 64, 4, 8, max_registers=128)
    return Tiling(16, 64, 128, 4, 5, max_registers=128)


def choose_tiling(x: Tensor, weight: Tensor | PackedWeight, num_rows: float) -> Tiling:
    """Choose the tiles for `num_rows` rows of `x` for each matrix.

    Each tiling is a variant to compile, so the load's checks have a number of rows for each.
    """
    capability = tiling.gpu_of(x.device).capability
    is_dense = isinstance(weight, Tensor)
    if capability < 80 or x.dtype == torch.float32:  # without tensor cores
        if isinstance(weight, PackedWeight) and weight.pairs_groups:
            return Tiling(16, 64, 64, 8, 2)
        return Tiling(16 if num_rows <= FEW_ROWS else 64, 64, 32, 8, 2)
    if num_rows <= FEW_ROWS:
        return Tiling(16, 64, 128, 4, 4) if isinstance(weight, Tensor) else _for_few_rows(weight)
    if rounds_inputs(weight, x, num_rows):
        if num_rows <= _SOME_ROWS:
            return Tiling(64, 64, 128, 4, 4)
        if isinstance(weight, PackedWeight) and weight.kind == "int8" and not has_warpgroups(x.device):
            return Tiling(128, 128, 64, 8, 4)  # longer steps would spill
        return Tiling(128, 128, 128, 8, 3)
    if num_rows <= _SOME_ROWS:
        return Tiling(64, 128, 64, 4, 3 if is_dense else 4)
    return Tiling(128, 256 if capability == 90 and is_dense else 128, 64, 8, 3)


def count_splits(x: Tensor, num_programs: int) -> int:
    """Count the parts into which to split the inputs, where `num_programs` would leave processors idle.

    The splits give each processor nearly two programs. A few more would give some a third, for which all
    the others would wait.
    """
    num_processors = tiling.gpu_of(x.device).num_processors
    if num_programs >= num_processors:
        return 1
    return max(1, min(2 * num_processors // num_programs, x.shape[1] // _MIN_SPLIT))
