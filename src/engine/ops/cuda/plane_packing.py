"""Lays out the forms of GGUF's types: codes in bit planes, and integer scales under float16 factors."""

import math
from operator import itemgetter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops.quantized_weight import QuantizedWeight, chunk_rows

# For each kind, the bits of a code that the first plane holds, and those that the second does.
PLANE_BITS = {
    "int2": (2, 0),
    "int3": (2, 1),
    "int4": (4, 0),
    "int5": (4, 1),
    "int6": (4, 2),
    "int8": (8, 0),
    "nl4": (4, 0),
}
MIN_STEP = 128  # columns, in a kernel's loop: in a plane of one bit, these fill a word for each thread
_MAX_PAIRED_SPAN = MIN_STEP // 2  # a step must take both factors of a word


class PlaneLayout(NamedTuple):
    """What a kernel must know, beside the kind and the group size, to read a matrix in planes."""

    low_bits: int
    high_bits: int  # 0 without a second plane
    zero_point: int
    has_offsets: bool
    factor_span: int  # the columns that share a factor: a super-group, or else a group
    factor_bits: int  # 16, or 32 where matrices of several types have been given one form
    pairs_factors: bool  # two neighbours share a word. If not, a scale's is followed by its offset's
    integer_bits: int  # of the integer scales and offsets, or 0


class Planes(NamedTuple):
    """A matrix in planes. All its tensors are of int32."""

    layout: PlaneLayout
    low_codes: Tensor  # [rows, words]
    high_codes: Tensor | None
    factors: Tensor  # [words, rows]
    integer_scales: Tensor | None  # [words, rows]. Each is followed by its offset, or else has 128 added


def needs_planes(weight: QuantizedWeight) -> bool:
    """Tell whether `weight` has a kind, offsets or super-groups that only this layout holds."""
    if weight.offsets is not None or weight.super_scales is not None:
        return True
    return weight.kind not in ("int4", "int8", "fp4", "fp8")


def _pad_rows(matrix: Tensor, multiple: int) -> Tensor:
    return F.pad(matrix, (0, -matrix.shape[1] % multiple))


def _fill_words(fields: Tensor, bits: int) -> Tensor:
    """Pack uint8 `fields` [..., fields in a byte, 4 bytes] into int32 [...], the first in the lowest bits."""
    first, *others = fields.unbind(-2)
    word_bytes = first.contiguous()
    for place, field in enumerate(others, start=1):
        word_bytes = word_bytes | field << place * bits
    return word_bytes.view(torch.int32).squeeze(-1)


def _plane(codes: Tensor, bits: int, run_length: int) -> Tensor:
    """Pack uint8 `codes` of so many `bits`, so that each word holds only codes of one thread.

    The columns are dealt to four words in turn, `run_length` at a time, until those are full. Each four
    codes of a word lie in the same bits of its four bytes, so that one mask takes them out.
    """
    height = len(codes)
    fields_in_byte = 8 // bits
    padded = _pad_rows(codes, 16 * fields_in_byte)
    by_turn = padded.reshape(height, -1, 4 * fields_in_byte // run_length, 4, run_length)
    by_word = by_turn.transpose(2, 3).reshape(height, -1, fields_in_byte, 4)
    return _fill_words(by_word, bits)


def _code_plane(weight: QuantizedWeight, first_bit: int, bits: int, run_length: int) -> Tensor:
    """Make the plane of the codes' `bits` from `first_bit` on, a few rows at a time."""
    height, width = weight.shape
    num_words = 4 * math.ceil(width * bits / 128)
    plane = weight.codes.new_empty((height, num_words), dtype=torch.int32)
    step = chunk_rows(weight.codes, width)
    for start in range(0, height, step):
        rows = slice(start, start + step)
        codes = weight.map_rows(itemgetter(rows)).unpacked()
        if weight.kind == "int8":
            codes = codes.view(torch.uint8) ^ 128
        fields = (codes >> first_bit) & ((1 << bits) - 1)
        plane[rows] = _plane(fields, bits, run_length)
    return plane


def _interleave(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first, second], dim=-1).flatten(1)


def _factor_words(scales: Tensor, offsets: Tensor | None, layout: PlaneLayout) -> Tensor:
    if offsets is not None:
        factors = _interleave(scales, offsets)
    elif layout.pairs_factors:
        factors = _pad_rows(scales, 2).contiguous()
    elif layout.factor_bits == 16:
        factors = _interleave(scales, torch.zeros_like(scales))
    else:
        factors = scales.contiguous()
    return factors.view(torch.int32).T.contiguous()


def _integer_words(scales: Tensor, offsets: Tensor | None, bits: int) -> Tensor:
    if offsets is None:
        fields = scales.view(torch.uint8) ^ 128
    else:
        fields = _interleave(scales, offsets).view(torch.uint8)
        largest = min(127, (1 << bits) - 1)
        if not fields.is_meta and fields.max() > largest:
            raise ValueError(f"integer scales and offsets of this form must be from 0 to {largest}")
    fields_in_byte = 8 // bits
    padded = _pad_rows(fields, 4 * fields_in_byte)
    by_word = padded.unflatten(1, (-1, fields_in_byte, 4))
    return _fill_words(by_word, bits).T.contiguous()


def _layout_of(weight: QuantizedWeight, factor_bits: int) -> PlaneLayout:
    has_offsets = weight.offsets is not None
    if weight.super_scales is None:
        factor_span = weight.group_size
        integer_bits = 0
    else:
        factor_span = weight.super_size
        integer_bits = 4 if weight.kind == "int2" and has_offsets else 8  # Q2_K's are from 0 to 15
    low_bits, high_bits = PLANE_BITS[weight.kind]
    return PlaneLayout(
        low_bits=low_bits,
        high_bits=high_bits,
        zero_point=128 if weight.kind == "nl4" else weight.usual_zero,  # the kernel's table has 128 added
        has_offsets=has_offsets,
        factor_span=factor_span,
        factor_bits=factor_bits,
        pairs_factors=factor_bits == 16 and not has_offsets and factor_span <= _MAX_PAIRED_SPAN,
        integer_bits=integer_bits,
    )


def pack_planes(weight: QuantizedWeight, run_length: int) -> Planes:
    """Lay out `weight`, which has the form of one of GGUF's types, or of a rank's columns of it."""
    scales = weight.scales
    offsets = weight.offsets
    if weight.super_scales is not None:
        scales = weight.super_scales
        offsets = weight.super_offsets
    factor_dtypes = (torch.float16, torch.float32) if weight.super_scales is None else (torch.float16,)
    has_plain_codes = weight.kind in PLANE_BITS and weight.zeros is None
    has_small_groups = weight.scales is not None and weight.group_size <= 32
    has_known_factors = scales is not None and scales.dtype in factor_dtypes
    if not (has_plain_codes and has_small_groups and has_known_factors):
        raise ValueError(f"no GGUF type has the form {weight.form}, so the GPU has no layout for it")
    assert scales is not None and weight.scales is not None

    layout = _layout_of(weight, factor_bits=8 * scales.element_size())
    high_codes = None
    if layout.high_bits:
        high_codes = _code_plane(weight, layout.low_bits, layout.high_bits, run_length)
    integer_scales = None
    if layout.integer_bits:
        integer_scales = _integer_words(weight.scales, weight.offsets, layout.integer_bits)
    return Planes(
        layout=layout,
        low_codes=_code_plane(weight, 0, layout.low_bits, run_length),
        high_codes=high_codes,
        factors=_factor_words(scales, offsets, layout),
        integer_scales=integer_scales,
    )
