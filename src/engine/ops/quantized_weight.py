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
_ROW_FIELDS = ("codes", "scales", "zeros", "row_scales")

Kind = Literal["int4", "int8", "fp4", "fp8"]


class Scheme(NamedTuple):
    """One way in which matrices are quantised."""

    kind: Kind
    group_size: int = 0  # the columns that share a scale; 0 is all
    block_rows: int = 1  # the rows that share a scale; 0 is all
    has_zeros: bool = False  # it is asymmetric
    rounds_inputs: bool = False  # activations may be quantised too

    @property
    def bits(self) -> int:
        return int(self.kind[-1])


def to_fp8(x: Tensor) -> Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def refuse_nan_codes(codes: Tensor, name: str) -> None:
    """Refuse FP8 `codes` that hold a NaN, which the fast unpacking would read as 480 or -480."""
    # The two codes for NaN are the largest signed byte and the largest unsigned one.
    if codes.view(torch.int8).max() == 0x7F or codes.view(torch.uint8).max() == 0xFF:
        raise LoadError(f"the quantised weight's tensor {name} holds NaN")


def unpack_words(words: Tensor, shifts: Sequence[int]) -> Tensor:
    """Split each int32 of `words` [rows, any] into the uint8 fields that start at these `shifts`."""
    stored = words.contiguous().view(torch.uint8).unflatten(1, (-1, 4))
    if len(shifts) == 4:
        return stored.flatten(1)
    fields = [stored[..., at // 8] >> 4 if at % 8 else stored[..., at // 8] & 15 for at in shifts]
    return torch.stack(fields, dim=-1).flatten(1)


def _pack_words(codes: Tensor) -> Tensor:
    eights = codes.unflatten(1, (-1, 8))
    pairs = [eights[..., low] | eights[..., low + 2] << 4 for low in (0, 4, 1, 5)]
    return torch.stack(pairs, dim=-1).flatten(1).view(torch.int32)


def fp4_values(codes: Tensor) -> Tensor:
    """Read E2M1 `codes` as the low end of float16's range: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with a sign."""
    return ((codes.short() & 8) << 12 | (codes.short() & 7) << 9).view(torch.float16) * 16384


def chunk_rows(matrix: Tensor, width: int) -> int:
    """Count the rows to convert at once: on a CPU, as many as stay in its cache."""
    return max(1, (1 << 18 if matrix.is_cpu else 1 << 25) // width)


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix whose values are (code - zero point) * the group's scale * the row's scale."""

    kind: Kind
    # [rows, columns] of int8 or FP8. Or int32 [rows, columns / 8]: codes from 0 to 15, at NIBBLE_SHIFTS.
    codes: Tensor
    scales: Tensor | None  # [rows, groups], in any float dtype. A group is a power of two, from MIN_GROUP
    zeros: Tensor | None  # int8 [rows, groups], in the codes' range. Without them it is 0, or 8 for int4
    row_scales: Tensor | None  # float32 [rows]
    rounds_inputs: bool = False
    order: Tensor | None = None  # with activation order: which of the layer's inputs each column takes

    @classmethod
    def of(cls, scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Self:
        """Build one from unpacked `codes`, a multiple of MIN_GROUP wide, and each row's `scales`."""
        width = codes.shape[1]
        packed = _pack_words(codes) if scheme.bits == 4 else codes.contiguous()
        if scales.shape[1] == 1 and zeros is None:
            return cls(
                scheme.kind, packed, None, None, scales[:, 0].float().contiguous(), scheme.rounds_inputs
            )
        weight = cls(scheme.kind, packed, scales, zeros, None, scheme.rounds_inputs)
        return weight._regrouped(scheme.group_size or width, 0, width)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.codes), self.codes.shape[1] * (8 if self.kind[-1] == "4" else 1)])

    @property
    def group_size(self) -> int:
        return self.shape[1] // (1 if self.scales is None else self.scales.shape[1])

    @property
    def form(self) -> tuple[Any, ...]:
        """Equal for matrices that one kernel variant multiplies, and that can be stacked."""
        dtypes = (getattr(getattr(self, name), "dtype", None) for name in _ROW_FIELDS)
        return self.kind, self.shape[1], self.group_size, self.rounds_inputs, *dtypes

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> Self:
        fields: Any = {name: change(one) for name in _ROW_FIELDS if (one := getattr(self, name)) is not None}
        return replace(self, **fields)

    def to(self, device: torch.device) -> Self:
        order = None if self.order is None else self.order.to(device)
        return replace(self.map_rows(lambda one: one.to(device)), order=order)

    def columns(self, start: int, end: int) -> Self:
        """Return these stored columns. Both are multiples of MIN_GROUP; a group that they cut is split."""
        step = self.shape[1] // self.codes.shape[1]
        order = None if self.order is None else self.order[start:end]
        part = replace(self, codes=self.codes[:, start // step : end // step], order=order)
        return part if self.scales is None else part._regrouped(self.group_size, start, end)

    def _regrouped(self, size: int, start: int, end: int) -> Self:
        assert self.scales is not None
        groups = (
            torch.arange(start, end, math.gcd(size, start, end, 1 << 20), device=self.codes.device) // size
        )
        zeros = None if self.zeros is None else self.zeros.index_select(1, groups)
        return replace(self, scales=self.scales.index_select(1, groups), zeros=zeros)

    def unpacked(self) -> Tensor:
        return unpack_words(self.codes, NIBBLE_SHIFTS) if self.kind[-1] == "4" else self.codes

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Return the values, with the columns in the order of the layer's inputs."""
        output = self.codes.new_empty(self.shape, dtype=dtype)
        for start in range(0, len(output), step := chunk_rows(output, self.shape[1])):
            rows = slice(start, start + step)
            output[rows] = self.map_rows(itemgetter(rows))._values()
        return output if self.order is None else output[:, self.order.argsort()]

    def _values(self) -> Tensor:
        codes = self.unpacked()
        if self.kind == "fp4":
            codes = fp4_values(codes)
        values = codes.float().unflatten(1, (-1, self.group_size))
        values -= 8 * (self.kind == "int4") if self.zeros is None else self.zeros[..., None]
        values *= 1 if self.scales is None else self.scales[..., None]
        values *= 1 if self.row_scales is None else self.row_scales[:, None, None]
        return values.flatten(1)


def stack(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Join the rows of `parts`, which have one form."""
    names = (name for name in _ROW_FIELDS if getattr(parts[0], name) is not None)
    fields: Any = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
    return replace(parts[0], **fields)
