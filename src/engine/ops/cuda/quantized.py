"""Converts whole tensors for products with many rows: quantised weights to floats, and inputs to 8 bits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.cuda.fp8 import narrow, readable
from despina.engine.ops.cuda.packing import PackedWeight
from despina.engine.ops.cuda.plane_unpacking import load_planes
from despina.engine.ops.cuda.unpacking import load_weights
from despina.engine.ops.quantized_weight import FP8

_TILE_ROWS = 32
_TILE_INPUTS = 256
_ROUNDED_AT_ONCE = 2048


def weight_arguments(weight: Tensor | PackedWeight) -> dict[str, Any]:
    """Return the arguments by which a kernel takes `weight`."""
    height, in_size = weight.shape
    if isinstance(weight, Tensor):
        return {
            "codes": weight.contiguous(),
            "high_codes": None,
            "scales": None,
            "integer_scales": None,
            "zeros": None,
            "row_scales": None,
            "in_size": in_size,
            "height": height,
            "KIND": None,
            "RUN_LENGTH": None,
            "GROUP": 0,
            "ZEROS_BESIDE_SCALES": None,
            "LAYOUT": None,
        }
    return {
        "codes": readable(weight.codes),
        "high_codes": weight.high_codes,
        "scales": weight.scales,
        "integer_scales": weight.integer_scales,
        "zeros": weight.zeros,
        "row_scales": weight.row_scales,
        "in_size": in_size,
        "height": height,
        "KIND": weight.kind,
        "RUN_LENGTH": weight.run_length,
        "GROUP": weight.group_size,
        "ZEROS_BESIDE_SCALES": weight.zeros_beside_scales,
        "LAYOUT": weight.layout,
    }


@triton.jit(do_not_specialize=["num_rows", "height"], do_not_specialize_on_alignment=["ids", "row_scales"])
def dequantize_kernel(
    output: tl.tensor,
    ids: tl.tensor,  # of the rows to unpack, or None for all
    num_rows: tl.tensor,  # of the output
    codes: tl.tensor,
    high_codes: tl.tensor,
    scales: tl.tensor,
    integer_scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    in_size: tl.tensor,
    height: tl.tensor,
    KIND: tl.constexpr,
    RUN_LENGTH: tl.constexpr,
    GROUP: tl.constexpr,
    ZEROS_BESIDE_SCALES: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """Unpack and scale one tile of the weights."""
    first_row = tl.program_id(0) * ROWS
    start = tl.program_id(1) * INPUTS
    rows = first_row + tl.arange(0, ROWS)
    weight_rows = tl.minimum(rows, num_rows - 1)
    if ids is not None:
        # In 64 bits, as they may be far from `first_row`. No id leads outside the weights.
        chosen = tl.load(ids + weight_rows).to(tl.int64)
        weight_rows = tl.minimum(tl.maximum(chosen, 0), height - 1)
    if LAYOUT is not None:
        values = load_planes(
            codes=codes,
            high_codes=high_codes,
            factors=scales,
            integer_scales=integer_scales,
            first_row=first_row,
            rows=weight_rows - first_row,
            start=start,
            in_size=in_size,
            height=height,
            KIND=KIND,
            RUN_LENGTH=RUN_LENGTH,
            GROUP=GROUP,
            LAYOUT=LAYOUT,
            INPUTS=INPUTS,
            dtype=output.dtype.element_ty,
        )
    else:
        values = load_weights(
            codes=codes,
            scales=scales,
            zeros=zeros,
            first_row=first_row,
            rows=weight_rows - first_row,
            start=start,
            in_size=in_size,
            height=height,
            KIND=KIND,
            RUN_LENGTH=RUN_LENGTH,
            GROUP=GROUP,
            ZEROS_BESIDE_SCALES=ZEROS_BESIDE_SCALES,
            INPUTS=INPUTS,
            dtype=output.dtype.element_ty,
        )
    if row_scales is not None:
        values *= tl.load(row_scales + weight_rows)[:, None]
    inputs = start + tl.arange(0, INPUTS)[None, :]
    is_weight = (rows < num_rows)[:, None] & (inputs < in_size)
    output_rows = output + rows.to(tl.int64)[:, None] * in_size
    tl.store(output_rows + inputs, values, is_weight)


def dequantize(weight: PackedWeight, dtype: torch.dtype, ids: Tensor | None = None) -> Tensor:
    """Return the values of `weight` as a new matrix: all its rows, or those with the contiguous `ids`."""
    height, in_size = weight.shape
    num_rows = height if ids is None else len(ids)
    output = weight.codes.new_empty((num_rows, in_size), dtype=dtype)
    if not num_rows:
        return output
    grid = (triton.cdiv(num_rows, _TILE_ROWS), triton.cdiv(in_size, _TILE_INPUTS))
    arguments = weight_arguments(weight)
    dequantize_kernel[grid](output, ids, num_rows, **arguments, ROWS=_TILE_ROWS, INPUTS=_TILE_INPUTS)
    return output


@triton.jit
def round_rows_kernel(
    codes: tl.tensor, scales: tl.tensor, x: tl.tensor, size: tl.tensor, TILE: tl.constexpr
) -> None:
    """Quantise one row in two passes: the first finds its largest value, which becomes the largest code."""
    CODE: tl.constexpr = codes.dtype.element_ty
    MAX_CODE: tl.constexpr = 127.0 if tl.int8 == CODE else 448.0
    row = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, TILE)
    x += row * size + dims
    codes += row * size + dims
    peaks = tl.full([TILE], 1e-20, tl.float32)
    for start in range(0, size, TILE):
        some = tl.load(x + start, dims < size - start, 0.0)
        peaks = tl.maximum(peaks, tl.abs(some))
    scale = tl.max(peaks) / MAX_CODE
    tl.store(scales + row, scale)
    for start in range(0, size, TILE):
        values = tl.load(x + start, dims < size - start, 0.0)
        values *= 1 / scale
        if tl.int8 == CODE:
            values = tl.floor(values + 0.5)
        tl.store(codes + start, narrow(values, CODE), dims < size - start)


def round_rows(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Quantise each row of `x` to int8 or FP8. Return the codes, and the rows' scales."""
    num_rows, size = x.shape
    codes = x.new_empty(x.shape, dtype=dtype)
    scales = x.new_empty(num_rows, dtype=torch.float32)
    stored = codes.view(torch.uint8) if dtype == FP8 else codes
    round_rows_kernel[(num_rows,)](stored, scales, x, size, _ROUNDED_AT_ONCE)
    return codes, scales
