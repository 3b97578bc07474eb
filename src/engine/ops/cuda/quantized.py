"""Unpacks quantised weights in registers, and quantises activations by row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.cuda.fp8 import narrow, readable, widen
from despina.engine.ops.quantized import FP8, QuantizedWeight


@triton.jit
def _two_floats(words: tl.tensor, KIND: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """Turn the low nibble of both halves of each word into a 16-bit float, without a conversion."""
    if KIND == "fp4":  # as the low end of float16's range
        pair = ((words & 0x00080008) << 12) | ((words & 0x00070007) << 9)
    else:  # as the last digits of 1024, or of 128 in bfloat16
        pair = (words & 0x000F000F) | (0x64006400 if tl.float16 == HALF else 0x43004300)
    return tl.join(pair.to(tl.int16), (pair >> 16).to(tl.int16)).to(HALF, bitcast=True)


@triton.jit
def _unpack(words: tl.tensor, KIND: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Turn [rows, words] into the eight codes of each, or for FP4 their values."""
    HALF: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 and KIND == "int4" else tl.float16
    shifted = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
    halves = tl.reshape(_two_floats(shifted, KIND, HALF), [words.shape[0], 8 * words.shape[1]])
    if KIND == "fp4":
        halves *= 16384
    else:
        halves -= 1024 if tl.float16 == HALF else 128
    return halves.to(dtype)


@triton.jit
def load_weights(
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,  # from `first_row`
    start: tl.tensor,
    in_size: tl.tensor,
    stride: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    INPUTS: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Load [rows, INPUTS] of the weights from the column `start` on, with all but their rows' scales."""
    weight += first_row * stride
    if KIND == "int4" or KIND == "fp4":
        places = tl.multiple_of(start // 8, INPUTS // 8) + tl.arange(0, INPUTS // 8)[None, :]
        part = _unpack(tl.load(weight + (rows[:, None] * stride + places), places < stride, 0), KIND, dtype)
        if KIND == "int4" and zeros is None:
            part -= 8
    else:
        places = start + tl.arange(0, INPUTS)[None, :]
        part = widen(tl.load(weight + (rows[:, None] * stride + places), places < in_size, 0.0), dtype)
    if scales is not None:
        COUNT: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        num_groups, groups = in_size // GROUP, start // GROUP + tl.arange(0, COUNT)[None, :]
        offsets = first_row * num_groups + (rows[:, None] * num_groups + groups)
        grouped = tl.reshape(part, [rows.shape[0], COUNT, INPUTS // COUNT])
        if zeros is not None:
            grouped -= tl.load(zeros + offsets, groups < num_groups, 0).to(tl.float32).to(dtype)[:, :, None]
        scale = tl.load(scales + offsets, groups < num_groups, 0.0)[:, :, None]
        # Float32 scales may be too small for 16 bits.
        scaled = grouped * scale if scale.dtype == tl.float32 else grouped * scale.to(dtype)
        part = tl.reshape(scaled.to(dtype), [rows.shape[0], INPUTS])
    return part


@triton.jit
def dequantize_kernel(
    output: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    in_size: tl.tensor,
    stride: tl.tensor,
    out_size: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    first, start = tl.program_id(0).to(tl.int64) * ROWS, tl.program_id(1) * INPUTS
    rows = tl.minimum(tl.arange(0, ROWS), out_size - 1 - tl.program_id(0) * ROWS)
    dtype: tl.constexpr = output.dtype.element_ty
    part = load_weights(
        weight, scales, zeros, first, rows, start, in_size, stride, KIND, GROUP, INPUTS, dtype
    )
    if row_scales is not None:
        part = (part * tl.load(row_scales + first + rows)[:, None]).to(dtype)
    inputs = start + tl.arange(0, INPUTS)[None, :]
    tl.store(output + (first + rows[:, None]) * in_size + inputs, part, inputs < in_size)


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    output, (out_size, in_size) = weight.codes.new_empty(weight.shape, dtype=dtype), weight.shape
    dequantize_kernel[(triton.cdiv(out_size, 32), triton.cdiv(in_size, 256))](
        *(output, readable(weight.codes), weight.scales, weight.zeros, weight.row_scales, in_size),
        *(
            weight.codes.stride(0),
            out_size,
            weight.kind,
            0 if weight.scales is None else weight.group_size,
            32,
            256,
        ),
    )
    return output


@triton.jit
def round_rows_kernel(
    codes: tl.tensor, scales: tl.tensor, x: tl.tensor, size: tl.tensor, TILE: tl.constexpr
) -> None:
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    peaks = tl.full([TILE], 1e-20, tl.float32)
    for start in range(0, size, TILE):
        peaks = tl.maximum(peaks, tl.abs(tl.load(x + row * size + start + dims, dims < size - start, 0.0)))
    scale = tl.max(peaks) / (127.0 if codes.dtype.element_ty == tl.int8 else 448.0)
    tl.store(scales + row, scale)
    for start in range(0, size, TILE):
        values = tl.load(x + row * size + start + dims, dims < size - start, 0.0) * (1 / scale)
        if codes.dtype.element_ty == tl.int8:
            values = tl.floor(values + 0.5)
        tl.store(
            codes + row * size + start + dims, narrow(values, codes.dtype.element_ty), dims < size - start
        )


def round_rows(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Quantise each row of `x` to int8 or FP8. Return the codes, and the rows' scales."""
    codes, scales = x.new_empty(x.shape, dtype=dtype), x.new_empty(len(x), dtype=torch.float32)
    round_rows_kernel[(len(x),)](
        codes.view(torch.uint8) if dtype == FP8 else codes, scales, x, x.shape[1], 2048
    )
    return codes, scales
