"""The one internal form of a quantised matrix. Every checkpoint format is converted to it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor

from despina.errors import LoadError

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MIN_GROUP = 16
NIBBLE_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # so that one mask takes two neighbours out of a word
NL4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # of GGUF's IQ4_NL
# The fields of QuantizedWeight that have a number for each group, for each super-group, and that are by row.
_GROUP_FIELDS = ("scales", "zeros", "offsets")
_SUPER_FIELDS = ("super_scales", "super_offsets")
_ROW_FIELDS = ("codes", "row_scales", *_GROUP_FIELDS, *_SUPER_FIELDS)
_MAX_NESTED_SUPER_SIZE = 128
_MAX_GROUP = 1 << 20
_CPU_CHUNK = 1 << 18  # weights
_GPU_CHUNK = 1 << 25

Kind = Literal["int2", "int3", "int4", "int5", "int6", "int8", "nl4", "fp4", "fp8"]


class BrokenWeight(LoadError):
    """A quantised matrix's tensors do not fit its format. That may show only when it is read."""


class Scheme(NamedTuple):
    """One way in which matrices are quantised."""

    kind: Kind
    group_size: int = 0  # the columns that share a scale; 0 is all
    block_rows: int = 1  # the rows that share a scale; 0 is all
    has_zeros: bool = False  # it is asymmetric
    rounds_inputs: bool = False  # activations may be quantised too
    is_rotated: bool = False  # the rows go through `rotate` before they are rounded
    is_nested: bool = False  # as in QuantizedWeight

    @property
    def bits(self) -> int:
        return int(self.kind[-1])


def to_fp8(x: Tensor) -> Tensor:
    """Convert `x` to FP8. Values beyond its range become its largest, where `to` alone could give NaN."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def refuse_nan_codes(codes: Tensor, name: str) -> None:
    """Refuse FP8 `codes` that hold a NaN, which the fast unpacking would read as 480 or -480."""
    # The two codes for NaN are the largest signed byte and the largest unsigned one.
    signed = codes.view(torch.int8)
    unsigned = codes.view(torch.uint8)
    if signed.max() == 0x7F or unsigned.max() == 0xFF:
        raise BrokenWeight(f"the quantised weight's tensor {name} holds NaN")


def unpack_words(words: Tensor, shifts: Sequence[int]) -> Tensor:
    """Split each int32 of `words` [rows, any] into the uint8 fields that start at these `shifts`."""
    stored = words.contiguous().view(torch.uint8)
    if len(shifts) == 4:  # the fields are the bytes
        return stored
    by_word = stored.unflatten(1, (-1, 4))
    fields = []
    for shift in shifts:
        byte = by_word[..., shift // 8]
        is_high_nibble = shift % 8 != 0
        fields.append(byte >> 4 if is_high_nibble else byte & 15)
    return torch.stack(fields, dim=-1).flatten(1)


def _pack_words(codes: Tensor) -> Tensor:
    """Put each eight 4-bit `codes` of a row into an int32, at NIBBLE_SHIFTS."""
    eights = codes.unflatten(1, (-1, 8))
    word_bytes = []
    for column in (0, 4, 1, 5):
        low = eights[..., column]
        high = eights[..., column + 2]
        word_bytes.append(low | high << 4)
    stored = torch.stack(word_bytes, dim=-1).flatten(1)
    return stored.view(torch.int32)


def stored_codes(kind: Kind, codes: Tensor) -> Tensor:
    """Turn [rows, columns] of `codes`, with a byte for each, into the form that a QuantizedWeight holds."""
    return _pack_words(codes) if kind.endswith("4") else codes.contiguous()


def fp4_values(codes: Tensor) -> Tensor:
    """Return the values of E2M1 `codes` in float16: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with a sign."""
    codes = codes.short()
    sign = (codes & 8) << 12
    magnitude = (codes & 7) << 9
    # These bits are the low end of float16's range, whose exponent has a bias that is larger by 14.
    return (sign | magnitude).view(torch.float16) * 2**14


def rotate(x: Tensor) -> Tensor:
    """Mix each MIN_GROUP neighbours along the last axis by Hadamard's matrix, which is its own inverse.

    Dot products stay the same, but an outlier is spread over its neighbours, so rounding loses less.
    """
    mixed = x.reshape(-1, MIN_GROUP) / math.sqrt(MIN_GROUP)
    distance = 1
    while distance < MIN_GROUP:
        first, second = mixed.reshape(-1, 2, distance).unbind(1)
        mixed = torch.stack([first + second, first - second], dim=1)
        distance *= 2
    return mixed.reshape(x.shape)


def chunk_rows(matrix: Tensor, width: int) -> int:
    """Count the rows to convert at once: on a CPU, as many as stay in its cache."""
    num_weights = _CPU_CHUNK if matrix.is_cpu else _GPU_CHUNK
    return max(1, num_weights // width)


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix whose values are ((code - zero point) * the group's scale - its offset) * the row's scale.

    In GGUF's K types, the scales and the offsets are small integers, and a super-group of several groups
    has a factor for each of the two.
    """

    kind: Kind
    # With 4 bits, int32 [rows, columns / 8]: codes from 0 to 15, at NIBBLE_SHIFTS. Otherwise [rows, columns]
    # of int8, of FP8, or of uint8 for unsigned codes of 2 to 6 bits, which each device's packing makes small.
    codes: Tensor
    # [rows, groups], in any float dtype, or int8 with `super_scales`.
    # A group is a power of two, from MIN_GROUP.
    scales: Tensor | None
    zeros: Tensor | None  # int8 [rows, groups], in the codes' range. Without them, all are `usual_zero`
    row_scales: Tensor | None  # float32 [rows]
    rounds_inputs: bool = False
    order: Tensor | None = None  # with activation order: which of the layer's inputs each column takes
    offsets: Tensor | None = None  # with the shape and dtype of `scales`. Such a matrix has no `zeros`
    super_scales: Tensor | None = None  # [rows, super-groups] of 16-bit floats
    super_offsets: Tensor | None = None  # the same, if there are both `super_scales` and `offsets`
    is_rotated: bool = False  # it holds the rows after `rotate`. Only a CPU's kernels read such a matrix
    is_nested: bool = False  # each (code - zero point) * scale is an int8, which its super-group then scales

    @classmethod
    def of(
        cls, scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor | None = None, start: int = 0
    ) -> Self:
        """Build one from unpacked `codes`, a multiple of MIN_GROUP wide, and each row's `scales`.

        The codes may be only the columns from `start` on. The scales are always those of whole rows.
        """
        _, width = codes.shape
        _, num_groups = scales.shape
        weight = cls(
            kind=scheme.kind,
            codes=stored_codes(scheme.kind, codes),
            scales=scales,
            zeros=zeros,
            row_scales=None,
            rounds_inputs=scheme.rounds_inputs,
            is_rotated=scheme.is_rotated,
        )
        if num_groups == 1 and zeros is None:
            row_scales = scales[:, 0].float().contiguous()
            return replace(weight, scales=None, row_scales=row_scales)
        group_size = scheme.group_size or width
        return weight._regrouped(_GROUP_FIELDS, group_size, start, start + width)

    @property
    def bits(self) -> int:
        return int(self.kind[-1])

    @property
    def has_4_bits(self) -> bool:
        return self.bits == 4

    @property
    def usual_zero(self) -> int:
        """The zero point where there are no `zeros`. Unsigned codes without offsets have it in the middle."""
        is_unsigned = self.kind.startswith("int") and self.bits < 8
        if is_unsigned and self.offsets is None:
            return 1 << (self.bits - 1)
        return 0

    @property
    def shape(self) -> torch.Size:
        height, width = self.codes.shape
        if self.has_4_bits:
            width *= 8
        return torch.Size([height, width])

    @property
    def group_size(self) -> int:
        _, width = self.shape
        if self.scales is None:
            return width
        return width // self.scales.shape[1]

    @property
    def super_size(self) -> int:
        """The number of columns in a super-group."""
        _, width = self.shape
        if self.super_scales is None:
            return width
        return width // self.super_scales.shape[1]

    @property
    def form(self) -> tuple[Any, ...]:
        """Equal for matrices that one kernel variant multiplies, and that can be stacked."""
        _, width = self.shape
        dtypes = []
        for name in _ROW_FIELDS:
            tensor = getattr(self, name)
            dtypes.append(None if tensor is None else tensor.dtype)
        sizes = (width, self.group_size, self.super_size)
        return self.kind, *sizes, self.rounds_inputs, self.is_rotated, self.is_nested, *dtypes

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Apply `change` to each tensor that has a row for each of the matrix's rows."""
        changed: dict[str, Any] = {}
        for name in _ROW_FIELDS:
            tensor = getattr(self, name)
            if tensor is not None:
                changed[name] = change(tensor)
        return replace(self, **changed)

    def to(self, device: torch.device) -> Self:
        moved = self.map_rows(lambda tensor: tensor.to(device))
        if self.order is None:
            return moved
        return replace(moved, order=self.order.to(device))

    def columns(self, start: int, end: int) -> Self:
        """Return these stored columns. Both are multiples of MIN_GROUP; a group that they cut is split."""
        codes_per_item = 8 if self.has_4_bits else 1
        items = slice(start // codes_per_item, end // codes_per_item)
        order = None if self.order is None else self.order[start:end]
        part = replace(self, codes=self.codes[:, items], order=order)
        if self.scales is None:
            return part
        part = part._regrouped(_SUPER_FIELDS, self.super_size, start, end)
        return part._regrouped(_GROUP_FIELDS, self.group_size, start, end)

    def _regrouped(self, names: Sequence[str], size: int, start: int, end: int) -> Self:
        """Keep the part of these fields that serves the columns from `start` to `end`, in groups of `size`.

        The new size is the largest power of two that divides all three. Each group keeps its old numbers.
        """
        new_size = math.gcd(size, start, end, _MAX_GROUP)
        first_columns = torch.arange(start, end, new_size, device=self.codes.device)
        old_groups = first_columns // size
        changed: dict[str, Any] = {}
        for name in names:
            tensor = getattr(self, name)
            if tensor is not None:
                changed[name] = tensor.index_select(1, old_groups)
        return replace(self, **changed)

    def unpacked(self) -> Tensor:
        """Return the codes as [rows, columns], with a byte for each."""
        if self.has_4_bits:
            return unpack_words(self.codes, NIBBLE_SHIFTS)
        return self.codes

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Return the values, with the columns in the order of the layer's inputs."""
        output = self.codes.new_empty(self.shape, dtype=dtype)
        height, width = output.shape
        step = chunk_rows(output, width)
        for start in range(0, height, step):
            rows = slice(start, start + step)
            chunk = self.map_rows(itemgetter(rows))
            output[rows] = chunk._values()
        if self.order is None:
            return output
        return output[:, self.order.argsort()]

    def _values(self) -> Tensor:
        codes = self.unpacked()
        if self.kind == "fp4":
            codes = fp4_values(codes)
        elif self.kind == "nl4":
            table = torch.tensor(NL4_VALUES, device=codes.device)
            codes = table[codes.long()]
        values = codes.float().unflatten(1, (-1, self.group_size))
        if self.zeros is not None:
            values -= self.zeros[..., None]
        elif self.usual_zero:
            values -= self.usual_zero
        if self.scales is not None:
            values *= _times_super(self.scales, self.super_scales)[..., None]
        if self.offsets is not None:
            values -= _times_super(self.offsets, self.super_offsets)[..., None]
        if self.is_rotated:
            values = rotate(values)
        if self.row_scales is not None:
            values *= self.row_scales[:, None, None]
        return values.flatten(1)


def nested_super_size(width: int) -> int:
    """Count the columns in a super-group of nested rows of this `width`."""
    return math.gcd(width, _MAX_NESTED_SUPER_SIZE)


def nested_weight(*, codes: Tensor, scales: Tensor, zeros: Tensor, super_scales: Tensor) -> QuantizedWeight:
    """Build a matrix of int4 that is nested in int8, which is what `int4` at load makes on a CPU."""
    return QuantizedWeight(
        "int4", codes, scales, zeros, row_scales=None, super_scales=super_scales, is_nested=True
    )


def _times_super(by_group: Tensor, by_super_group: Tensor | None) -> Tensor:
    """Multiply each group's number by that of its super-group. float32 holds the product exactly."""
    if by_super_group is None:
        return by_group
    nested = by_group.float().unflatten(1, (by_super_group.shape[1], -1))
    return (nested * by_super_group[..., None]).flatten(1)


def stack(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Join the rows of `parts`, which have one form."""
    joined: dict[str, Any] = {}
    for name in _ROW_FIELDS:
        tensors = [getattr(part, name) for part in parts]
        if tensors[0] is not None:
            joined[name] = torch.cat(tensors)
    return replace(parts[0], **joined)
