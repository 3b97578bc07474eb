"""Converts the blocks of GGUF's quantised types to our internal form. No value changes."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from despina.engine.ops.quantized_weight import (
    MIN_GROUP,
    NL4_VALUES,
    BrokenWeight,
    Kind,
    QuantizedWeight,
    fp4_values,
    stored_codes,
)

_CHUNK = 1 << 20  # weights, whose bytes stay in the processor's cache
_EACH_BYTE = 0x0101010101010101
_FP4_NEGATIVE_ZERO = 8

Arrays = dict[str, np.ndarray]  # by the fields of a QuantizedWeight, with a row for each block


def _words(data: np.ndarray) -> np.ndarray:
    """View bytes as 64-bit words, so that one operation serves eight of them."""
    return np.ascontiguousarray(data).reshape(-1).view(np.uint64)


def _bit_fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Unpack `data` [blocks, bytes]. Each `run` of bytes gives its lowest `bits`, and then the next."""
    words = _words(data)
    mask = np.uint64(_EACH_BYTE * (2**bits - 1))
    run_type = np.dtype((np.void, run))
    num_runs = data.size // run
    unpacked = np.empty((num_runs, 8 // bits), run_type)
    for index, shift in enumerate(range(0, 8, bits)):
        field = (words >> np.uint64(shift)) & mask
        unpacked[:, index] = field.view(run_type)
    return unpacked.view(np.uint8).reshape(len(data), -1)


def _with_high_bits(low: np.ndarray, high: np.ndarray, shift: int) -> np.ndarray:
    words = _words(low) | _words(high) << np.uint64(shift)
    return words.view(np.uint8).reshape(low.shape)


def _half(blocks: np.ndarray, start: int) -> np.ndarray:
    """Read the float16 that each block has at the byte `start`."""
    return blocks[:, start : start + 2].view(np.float16)


def _nibbles(blocks: np.ndarray) -> np.ndarray:
    """Read the 32 codes of 4 bits with which each block ends."""
    return _bit_fields(blocks[:, -16:], bits=4, run=16)


def _five_bits(blocks: np.ndarray) -> np.ndarray:
    """Read the 32 codes with which each block ends. Their fifth bits come first."""
    high_bytes = np.ascontiguousarray(blocks[:, -20:-16])
    high = np.unpackbits(high_bytes, bitorder="little")
    return _with_high_bits(_nibbles(blocks), high, 4)


def _q8_0(blocks: np.ndarray) -> Arrays:
    return {"codes": blocks[:, 2:].view(np.int8), "scales": _half(blocks, 0)}


def _scaled(read_codes: Callable[[np.ndarray], np.ndarray], blocks: np.ndarray) -> Arrays:
    return {"codes": read_codes(blocks), "scales": _half(blocks, 0)}


def _with_minimum(read_codes: Callable[[np.ndarray], np.ndarray], blocks: np.ndarray) -> Arrays:
    return _scaled(read_codes, blocks) | {"offsets": -_half(blocks, 2)}


def _mxfp4(blocks: np.ndarray) -> Arrays:
    """The first byte is a scale's exponent, as bfloat16 has it. The smallest scale is subnormal there."""
    exponents = blocks[:, :1].astype(np.int16)
    codes = _nibbles(blocks)
    codes *= codes != _FP4_NEGATIVE_ZERO  # which llama.cpp reads as plain zero
    return {"codes": codes, "scales": np.maximum(exponents << 7, 1 << 6)}


def _q2_k(blocks: np.ndarray) -> Arrays:
    pairs = blocks[:, :16]
    return {
        "codes": _bit_fields(blocks[:, 16:80], bits=2, run=32),
        "scales": (pairs & 15).view(np.int8),
        "offsets": (pairs >> 4).view(np.int8),
        "super_scales": _half(blocks, 80),
        "super_offsets": _half(blocks, 82),
    }


def _q3_k(blocks: np.ndarray) -> Arrays:
    high_codes = _bit_fields(blocks[:, :32], bits=1, run=32)
    low_codes = _bit_fields(blocks[:, 32:96], bits=2, run=32)
    low_scales = _bit_fields(blocks[:, 96:104], bits=4, run=8)
    high_bytes = blocks[:, 104:108]
    high_scales = np.concatenate([high_bytes >> shift & 3 for shift in (0, 2, 4, 6)], axis=1)
    return {
        "codes": _with_high_bits(low_codes, high_codes, 2),
        "scales": _with_high_bits(low_scales, high_scales, 4).view(np.int8) - 32,
        "super_scales": _half(blocks, 108),
    }


def _six_bit_numbers(first: np.ndarray, low_of_last: np.ndarray) -> np.ndarray:
    """Read eight numbers from words of four bytes. The last four have their top bits above the first four."""
    last = low_of_last & 0x0F0F0F0F | first >> 2 & 0x30303030
    return np.concatenate([first & 0x3F3F3F3F, last], axis=1).view(np.int8)


def _q4_k(blocks: np.ndarray) -> Arrays:
    """Read all but the fifth bits of Q5_K too."""
    scales, offsets, both = np.hsplit(blocks[:, 4:16].view(np.uint32), 3)
    return {
        "codes": _bit_fields(blocks[:, -128:], bits=4, run=32),
        "scales": _six_bit_numbers(scales, both),
        "offsets": _six_bit_numbers(offsets, both >> 4),
        "super_scales": _half(blocks, 0),
        "super_offsets": _half(blocks, 2),
    }


def _q5_k(blocks: np.ndarray) -> Arrays:
    arrays = _q4_k(blocks)
    high = _bit_fields(blocks[:, 16:48], bits=1, run=32)
    return arrays | {"codes": _with_high_bits(arrays["codes"], high, 4)}


def _q6_k(blocks: np.ndarray) -> Arrays:
    low = _bit_fields(blocks[:, :128], bits=4, run=64)
    high = _bit_fields(blocks[:, 128:192], bits=2, run=32)
    return {
        "codes": _with_high_bits(low, high, 4),
        "scales": blocks[:, 192:208].view(np.int8),
        "super_scales": _half(blocks, 208),
    }


class _BlockType(NamedTuple):
    kind: Kind
    read: Callable[[np.ndarray], Arrays]
    group_size: int = 32
    has_offsets: bool = False


_TYPES = {
    "Q8_0": _BlockType("int8", _q8_0),
    "Q4_0": _BlockType("int4", partial(_scaled, _nibbles)),
    "Q4_1": _BlockType("int4", partial(_with_minimum, _nibbles), has_offsets=True),
    "Q5_0": _BlockType("int5", partial(_scaled, _five_bits)),
    "Q5_1": _BlockType("int5", partial(_with_minimum, _five_bits), has_offsets=True),
    "IQ4_NL": _BlockType("nl4", partial(_scaled, _nibbles)),
    "MXFP4": _BlockType("fp4", _mxfp4),
    "Q2_K": _BlockType("int2", _q2_k, group_size=16, has_offsets=True),
    "Q3_K": _BlockType("int3", _q3_k, group_size=16),
    "Q4_K": _BlockType("int4", _q4_k, has_offsets=True),
    "Q5_K": _BlockType("int5", _q5_k, has_offsets=True),
    "Q6_K": _BlockType("int6", _q6_k, group_size=16),
}


def _convert_chunk(block_type: _BlockType, blocks: np.ndarray) -> dict[str, Tensor]:
    height, _, block_bytes = blocks.shape
    tensors = {}
    for name, array in block_type.read(blocks.reshape(-1, block_bytes)).items():
        tensors[name] = torch.from_numpy(np.ascontiguousarray(array)).view(height, -1)
    tensors["codes"] = stored_codes(block_type.kind, tensors["codes"])
    if block_type.kind == "fp4":
        tensors["scales"] = tensors["scales"].view(torch.bfloat16)
    return tensors


def _refuse_infinite_scales(tensors: dict[str, Tensor], name: str) -> None:
    for tensor in tensors.values():
        if tensor.is_floating_point() and not all(map(torch.isfinite, tensor.aminmax())):
            raise BrokenWeight(f"the tensor {name} is damaged: it has a scale that is infinite or NaN")


def read_blocks(name: str, type_name: str, rows: Tensor, columns: slice) -> QuantizedWeight:
    """Convert these `columns` of the tensor `name`. `rows` [height, bytes] are as the file has them."""
    block_type = _TYPES[type_name]
    block_size, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
    first_block = columns.start // block_size
    end_block = -(-columns.stop // block_size)
    height = len(rows)
    blocks = rows.numpy().reshape(height, -1, block_bytes)[:, first_block:end_block]
    width = (end_block - first_block) * block_size

    tensors: dict[str, Any] = {}
    step = max(1, _CHUNK // width)
    for start in range(0, height, step):
        for field, chunk in _convert_chunk(block_type, blocks[start : start + step]).items():
            if field not in tensors:
                tensors[field] = chunk.new_empty((height, chunk.shape[1]))
            tensors[field][start : start + step] = chunk
    _refuse_infinite_scales(tensors, name)
    weight = QuantizedWeight(block_type.kind, zeros=None, row_scales=None, **tensors)
    if width == columns.stop - columns.start:
        return weight
    skipped = first_block * block_size
    return weight.columns(columns.start - skipped, columns.stop - skipped)


def take_columns(weight: QuantizedWeight, columns: np.ndarray) -> QuantizedWeight | Tensor:
    """Return these `columns` of `weight`: as codes if they come in aligned runs, and else as values."""
    run_starts = np.flatnonzero(np.diff(columns, prepend=-2) != 1)
    run = int(np.gcd.reduce([*run_starts, *columns[run_starts], len(columns)]))
    if run % MIN_GROUP:
        return weight.dequantize(torch.float32)[:, columns]
    pieces = [weight.columns(start, start + run) for start in columns[::run].tolist()]
    joined = {}
    for field in fields(weight):
        parts = [getattr(piece, field.name) for piece in pieces]
        if isinstance(parts[0], Tensor):
            joined[field.name] = torch.cat(parts, dim=1)
    return replace(weight, **joined)  # type: ignore[arg-type]


def _by_group(weight: QuantizedWeight, numbers: Tensor, factors: Tensor | None, group_size: int) -> Tensor:
    """Return the scales or the offsets in float32, with their super-group's factor, for smaller groups."""
    numbers = numbers.float().repeat_interleave(weight.group_size // group_size, dim=1)
    if factors is None:
        return numbers
    return numbers * factors.repeat_interleave(weight.super_size // group_size, dim=1)


def _integers(weight: QuantizedWeight) -> Tensor:
    """Return as int8 what the scales multiply. For fp4 it is twice that."""
    codes = weight.unpacked()
    if weight.kind == "nl4":
        return torch.tensor(NL4_VALUES, dtype=torch.int8)[codes.long()]
    if weight.kind == "fp4":
        return (2 * fp4_values(codes)).to(torch.int8)
    return codes.view(torch.int8) - weight.usual_zero


def in_common_form(weight: QuantizedWeight, type_names: Sequence[str]) -> QuantizedWeight:
    """Give `weight` a form that holds each of these types without loss, so that they can be stacked."""
    types = [_TYPES[name] for name in type_names]
    kinds = [block_type.kind for block_type in types]
    kind: Kind = max(kinds) if all(kind.startswith("int") for kind in kinds) else "int8"
    group_size = np.gcd(min(block_type.group_size for block_type in types), weight.group_size).item()
    assert weight.scales is not None
    scales = _by_group(weight, weight.scales, weight.super_scales, group_size)
    if weight.kind == "fp4":
        scales /= 2
    middle = 0 if kind == "int8" else 2 ** (int(kind[-1]) - 1)
    offsets = None
    if weight.offsets is not None:
        offsets = _by_group(weight, weight.offsets, weight.super_offsets, group_size)
        middle = 0
    elif any(block_type.has_offsets for block_type in types):
        middle = min(middle, weight.usual_zero)
        offsets = scales * middle
    codes = _integers(weight) + middle
    if kind != "int8":
        codes = codes.view(torch.uint8)
    return QuantizedWeight(kind, stored_codes(kind, codes), scales, None, None, offsets=offsets)
