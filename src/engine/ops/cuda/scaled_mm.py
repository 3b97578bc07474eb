"""FP8 products with many rows, by torch's `scaled_mm`, which runs cuBLAS or CUTLASS.

It reads the same row-major codes as our kernel: their transpose is the column-major matrix that it wants.
Fast accumulation stays off, because it would sum a whole row in fewer bits than our kernel does.
"""

from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from packaging.version import Version
from torch import Tensor

from despina.engine.ops.cuda import tiling
from despina.engine.ops.cuda.quantized import round_rows
from despina.engine.ops.interface import OutsideProduct, Product
from despina.engine.ops.quantized_weight import FP8, QuantizedWeight

ALIGNMENT = 16  # of both sides of a matrix, and in bytes of each tensor's address
BLOCK = 128  # the side of the squares of weights that share a scale
_ROW_TILE = 16  # with scales by block, cuBLAS takes only some numbers of rows, and all multiples of this


def is_aligned(tensor: Tensor) -> bool:
    """Tell whether `tensor` is contiguous, and starts at a multiple of ALIGNMENT bytes."""
    byte_offset = int(tensor.storage_offset()) * tensor.itemsize
    return tensor.is_contiguous() and byte_offset % ALIGNMENT == 0


def suits_torch(weight: QuantizedWeight, like: Tensor) -> bool:
    """Return whether `weight` meets what all of torch's FP8 products ask, whatever its scales are."""
    if not like.is_cuda or like.dtype != torch.bfloat16:
        return False
    if weight.kind != "fp8" or not weight.rounds_inputs or weight.zeros is not None:
        return False
    if any(side % ALIGNMENT for side in weight.shape):
        return False
    return is_aligned(weight.codes)


def has_only_row_scales(weight: QuantizedWeight) -> bool:
    """Tell whether `weight` has one scale for each row and no other, in a tensor that torch can read."""
    if weight.scales is not None or weight.row_scales is None:
        return False
    return is_aligned(weight.row_scales)


def _scales_by_row_work(device: torch.device) -> bool:
    capability = tiling.gpu_of(device).capability
    if capability == 89:  # before torch 2.12, this kernel ignored the current stream, and so a capture too
        return Version(torch.__version__).release >= (2, 12)
    return capability in (90, 100)


def _scales_by_block_work(device: torch.device) -> bool:
    is_recent = Version(torch.version.cuda or "0").release >= (12, 9)
    return is_recent and tiling.gpu_of(device).capability == 90


def _block_scales(weight: QuantizedWeight) -> Tensor | None:
    """Return one scale for each block, laid out for cuBLAS. Return None if the scales are not by block.

    The result is column-major [blocks along the inputs, padded to a multiple of 4, blocks of rows].
    """
    if weight.scales is None or weight.row_scales is not None:
        return None
    if weight.group_size != BLOCK or weight.shape[0] % BLOCK:
        return None
    by_block = weight.scales.unflatten(0, (-1, BLOCK))
    is_shared = by_block == by_block[:, :1]
    if not is_shared.all():
        return None
    scales = by_block[:, 0].float()
    num_row_blocks, num_input_blocks = scales.shape
    padded = scales.new_zeros(num_row_blocks, 4 * triton.cdiv(num_input_blocks, 4))
    padded[:, :num_input_blocks] = scales
    return padded.T


@triton.jit(do_not_specialize=["num_rows"])
def round_blocks_kernel(
    codes: tl.tensor,  # [padded rows, size]
    scales: tl.tensor,  # [size / BLOCK, padded rows]
    x: tl.tensor,
    num_rows: tl.tensor,
    size: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Quantise one block of inputs in a tile of rows. The padding gets zeros."""
    first_row = tl.program_id(0).to(tl.int64) * ROWS
    rows = first_row + tl.arange(0, ROWS)
    block = tl.program_id(1)
    row_starts = rows[:, None] * size
    columns = block * BLOCK + tl.arange(0, BLOCK)
    places = row_starts + columns[None, :]
    is_row = rows < num_rows
    values = tl.load(x + places, mask=is_row[:, None], other=0.0)
    values = values.to(tl.float32)
    peak = tl.max(tl.abs(values), axis=1)
    scale = tl.maximum(peak, 1e-20) / 448.0
    codes += places
    values *= (1 / scale)[:, None]
    tl.store(codes, values.to(codes.dtype.element_ty))
    tl.store(scales + block * tl.num_programs(0) * ROWS + rows, scale)


def round_blocks(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise contiguous `x` to FP8, with a scale for each BLOCK values of a row.

    Return the codes and their column-major scales. Both have rows of padding at the end.
    """
    num_rows, size = x.shape
    num_tiles = triton.cdiv(num_rows, _ROW_TILE)
    padded_rows = num_tiles * _ROW_TILE
    num_blocks = size // BLOCK
    codes = x.new_empty((padded_rows, size), dtype=FP8)
    scales = x.new_empty((num_blocks, padded_rows), dtype=torch.float32)
    grid = (num_tiles, num_blocks)
    round_blocks_kernel[grid](codes, scales, x, num_rows, size, ROWS=_ROW_TILE, BLOCK=BLOCK)
    return codes, scales.T


def _multiply_by_row(codes: Tensor, row_scales: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    x_codes, x_scales = round_rows(rows, FP8)
    output = F.scaled_mm(
        x_codes,
        codes.T,
        scale_a=x_scales[:, None],
        scale_recipe_a=F.ScalingType.RowWise,
        scale_b=row_scales[None, :],
        scale_recipe_b=F.ScalingType.RowWise,
        bias=bias,
        output_dtype=x.dtype,
    )
    return output.unflatten(0, x.shape[:-1])


def _multiply_by_block(codes: Tensor, block_scales: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    x_codes, x_scales = round_blocks(rows)
    padded = F.scaled_mm(
        x_codes,
        codes.T,
        scale_a=x_scales,
        scale_recipe_a=F.ScalingType.BlockWise1x128,
        scale_b=block_scales,
        scale_recipe_b=F.ScalingType.BlockWise128x128,
        output_dtype=x.dtype,
    )
    output = padded[: len(rows)]
    if bias is not None:  # torch's own tests never pass a bias with these scales
        output.add_(bias)
    return output.unflatten(0, x.shape[:-1])


def _pack(weight: QuantizedWeight, bias: Tensor | None, like: Tensor) -> Product | None:
    if not suits_torch(weight, like):
        return None
    if bias is not None:
        suits_bias = bias.dtype == like.dtype and is_aligned(bias)
        if not suits_bias:
            return None
    if has_only_row_scales(weight) and _scales_by_row_work(like.device):
        assert weight.row_scales is not None
        return partial(_multiply_by_row, weight.codes, weight.row_scales, bias)
    if not _scales_by_block_work(like.device):
        return None
    block_scales = _block_scales(weight)
    if block_scales is None:
        return None
    return partial(_multiply_by_block, weight.codes, block_scales, bias)


# Up to about this many rows, reading FP8 weights takes an H100 longer than multiplying by them.
SCALED_MM = OutsideProduct("scaled_mm", min_rows=257, pack=_pack)
