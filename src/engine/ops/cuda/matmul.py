"""The matrix product of quantised layers, and the grouped product of experts, dense or quantised."""

import math
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.cuda import tiling
from despina.engine.ops.cuda.activation import activated
from despina.engine.ops.cuda.fp8 import has_fp8, readable
from despina.engine.ops.cuda.quantized import dequantize, load_weights, round_rows
from despina.engine.ops.interface import Gate, Product
from despina.engine.ops.quantized import QuantizedWeight

FEW_ROWS = 16  # with no more for each matrix, reading the weights takes longer than multiplying
_MANY_ROWS = 256


class Tiling(NamedTuple):
    rows: int
    columns: int  # of the weights: half as many results, if they are gated
    inputs: int
    num_warps: int
    num_stages: int


class Groups(NamedTuple):
    """Which expert multiplies each (token, expert) pair."""

    ids: Tensor | None = None  # None for a linear layer
    order: Tensor | None = None  # [pairs], sorted by expert; None if each pair is a tile of its own
    spans: Tensor | None = None  # [experts, 2]: where each expert's pairs start in `order`, and how many
    first_expert: int = 0
    count_held: int = 1


def rounds_inputs(weight: Tensor | QuantizedWeight, x: Tensor, num_rows: float) -> bool:
    """Return whether `x` is quantised too, for the GPU's 8-bit tensor cores (W8A8)."""
    if isinstance(weight, Tensor) or not weight.rounds_inputs or num_rows <= FEW_ROWS:
        return False
    has_cores = has_fp8(x.device) if weight.kind == "fp8" else tiling.gpu_of(x.device).capability >= 80
    fits_tiles = weight.scales is None or (weight.group_size >= 128 and weight.zeros is None)
    return has_cores and fits_tiles and x.dtype != torch.float32


def _choose_tiling(x: Tensor, weight: Tensor | QuantizedWeight, num_rows: float) -> Tiling:
    capability, is_dense = tiling.gpu_of(x.device).capability, isinstance(weight, Tensor)
    if capability < 80 or x.dtype == torch.float32:  # without tensor cores
        return Tiling(16 if num_rows <= FEW_ROWS else 64, 64, 32, 8, 2)
    if num_rows <= FEW_ROWS:  # many narrow tiles, with deep loads
        return Tiling(16, 64, 128, 4, 4) if is_dense else Tiling(16, 32, 256, 4, 4)
    if rounds_inputs(weight, x, num_rows):
        return Tiling(64, 64, 128, 4, 4) if num_rows <= 96 else Tiling(128, 128, 128, 8, 3)
    if num_rows <= 96:
        return Tiling(64, 128 if is_dense else 64, 64, 4, 3)
    return Tiling(128, 256 if capability == 90 and is_dense else 128, 64, 8, 3)


@triton.jit
def _accumulate(
    total: tl.tensor,
    values: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    in_size: tl.tensor,
    stride: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Add `values` times the weights' `rows`, from the column `start` on, to `total`."""
    INPUTS: tl.constexpr = values.shape[1]
    if values.dtype.primitive_bitwidth == 8:
        inputs = start + tl.arange(0, INPUTS)[:, None]
        codes = tl.load(
            weight + first_row * stride + (rows[None, :] * stride + inputs), inputs < in_size, 0.0
        )
        if scales is None:  # sm_90 sums FP8 products in fewer bits, which must not go on past a tile
            total = tl.dot(values, codes, total, out_dtype=total.dtype, max_num_imprecise_acc=INPUTS)
        else:
            scale = tl.load(scales + (first_row + rows) * (in_size // GROUP) + start // GROUP)
            total += tl.dot(values, codes) * scale.to(tl.float32)[None, :]
    else:
        part = load_weights(
            weight, scales, zeros, first_row, rows, start, in_size, stride, KIND, GROUP, INPUTS, values.dtype
        )
        total = tl.dot(values, tl.trans(part), total, input_precision="ieee")
    return total


@triton.jit
def _finish(
    total: tl.tensor, x_scale: tl.tensor, row_scales: tl.tensor, bias: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    result = total.to(tl.float32) * x_scale
    if row_scales is not None:
        result *= tl.load(row_scales + rows)[None, :]
    if bias is not None:
        result += tl.load(bias + rows)[None, :]
    return result


@triton.jit(do_not_specialize=["first_expert", "num_experts", "num_pairs", "pairs_per_row"])
def matmul_kernel(
    output: tl.tensor,  # [pairs, out_size]
    x: tl.tensor,
    x_scales: tl.tensor,  # this and the next eight, but for `weight`, may be None
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    spans: tl.tensor,
    first_expert: tl.tensor,
    num_experts: tl.tensor,
    num_pairs: tl.tensor,
    pairs_per_row: tl.tensor,  # of `x`
    in_size: tl.tensor,
    stride: tl.tensor,  # of `weight`
    out_size: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    KIND: tl.constexpr,  # or None, as is ACTIVATION
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """Multiply one tile of one expert's rows by one tile of its weights."""
    num_columns = tl.cdiv(out_size, COLUMNS)
    # Eight row tiles go together, so that they find their weights in the L2 cache.
    place, num_tiles = tl.program_id(0), tl.num_programs(0) // num_columns
    tile, column = tl.swizzle2d(place // num_columns, place % num_columns, num_tiles, num_columns, 8)
    rows = tl.arange(0, ROWS)
    if ids is None:
        expert, is_row = 0 * tile, tile * ROWS + rows < num_pairs
        pairs = tl.minimum(tile * ROWS + rows, num_pairs - 1)
    elif order is None:
        expert, pairs, is_row = tl.load(ids + tile) - first_expert, tile + 0 * rows, rows == 0
    else:
        candidates = tl.arange(0, PADDED_EXPERTS)
        tile_counts = tl.cdiv(tl.load(spans + 2 * candidates + 1, candidates < num_experts, 0), ROWS)
        is_earlier = tl.cumsum(tile_counts) <= tile
        expert = tl.sum(is_earlier.to(tl.int32))
        rows += (tile - tl.sum(tl.where(is_earlier, tile_counts, 0))) * ROWS
        is_row = rows < tl.load(spans + 2 * expert + 1, expert < num_experts, 0)
        pairs = tl.load(order + tl.load(spans + 2 * expert, expert < num_experts, 0) + rows, is_row, 0)
    if (expert < 0) | (expert >= num_experts):
        return

    columns, inputs = column * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, INPUTS)[None, :]
    first = expert.to(tl.int64) * out_size * (2 if GATED else 1) + column * COLUMNS
    own = tl.minimum(columns, out_size - 1) - column * COLUMNS  # the padding repeats a row, and needs no mask
    x += (pairs // pairs_per_row).to(tl.int64)[:, None] * in_size + inputs
    SUMS: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.int8 and scales is None else tl.float32
    total, up, second = tl.zeros([ROWS, COLUMNS], SUMS), tl.zeros([ROWS, COLUMNS], SUMS), first + out_size
    for at in range(0, in_size, INPUTS):
        values = tl.load(x + at, inputs < in_size - at, 0.0)
        total = _accumulate(
            total, values, weight, scales, zeros, first, own, at, in_size, stride, KIND, GROUP
        )
        if GATED:
            up = _accumulate(up, values, weight, scales, zeros, second, own, at, in_size, stride, KIND, GROUP)
    x_scale = 1.0 if x_scales is None else tl.load(x_scales + pairs // pairs_per_row)[:, None]
    result = _finish(total, x_scale, row_scales, bias, first + own)
    if ACTIVATION is not None:
        result = activated(tl.minimum(result, limit), ACTIVATION)
    if GATED:
        other = _finish(up, x_scale, row_scales, bias, second + own)
        result *= tl.minimum(tl.maximum(other, -limit), limit) + up_offset
    output += pairs.to(tl.int64)[:, None] * out_size + columns[None, :]
    tl.store(output, result, is_row[:, None] & (columns < out_size)[None, :])


def matmul(
    x: Tensor, weight: Tensor | QuantizedWeight, bias: Tensor | None, groups: Groups, gate: Gate | None = None
) -> Tensor:
    """Multiply contiguous `x`, which has a row for each pair or for each token, and apply the `gate`."""
    num_pairs, gated = len(x) if groups.ids is None else groups.ids.numel(), bool(gate and gate.gated)
    tiles = _choose_tiling(x, weight, num_rows := num_pairs / groups.count_held)
    num_tiles = (
        num_pairs if groups.order is None else min(num_pairs, num_pairs // tiles.rows + groups.count_held)
    )
    num_tiles = triton.cdiv(num_pairs, tiles.rows) if groups.ids is None else num_tiles
    out_size, columns = weight.shape[0] // groups.count_held // (1 + gated), tiles.columns // (1 + gated)
    output = x.new_empty((num_pairs, out_size))
    inputs, arrays, form = cast(Any, ((x, None), (weight, None, None, None), (None, 0)))
    if not isinstance(weight, Tensor):
        inputs = round_rows(x, weight.codes.dtype) if rounds_inputs(weight, x, num_rows) else inputs
        arrays = (readable(weight.codes), weight.scales, weight.zeros, weight.row_scales)
        form = (weight.kind, 0 if weight.scales is None else weight.group_size)
    limit, up_offset = (float(gate.limit), float(gate.up_offset)) if gate else (math.inf, 0.0)
    matmul_kernel[(num_tiles * triton.cdiv(out_size, columns),)](
        *(output, *inputs, *arrays, bias, *groups, num_pairs, num_pairs // len(x), x.shape[1]),
        *(arrays[0].stride(0), out_size, limit, up_offset, *form, gate and gate.activation, gated),
        max(512, triton.next_power_of_2(groups.count_held)),  # as in the self-test, which so compiles it
        *(tiles.rows, columns, tiles.inputs),
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
    )
    return output


def pack_quantized(weight: QuantizedWeight, bias: Tensor | None) -> Product:
    def multiply(x: Tensor) -> Tensor:
        rows = x.reshape(-1, weight.shape[1]).contiguous()
        if not len(rows):
            return x.new_empty((*x.shape[:-1], weight.shape[0]))
        # With this many rows, unpacking once for cuBLAS costs less than unpacking in each tile.
        if len(rows) > _MANY_ROWS and not rounds_inputs(weight, x, len(rows)):
            return F.linear(x, dequantize(weight, x.dtype), bias)
        return matmul(rows, weight, bias, Groups()).unflatten(0, x.shape[:-1])

    return multiply
