"""Lays out a matrix, dense or quantised, in the panels that matrix.h describes."""

import ctypes
from dataclasses import replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops.cpu.cache_room import claim_room
from despina.engine.ops.quantized_weight import FP8, QuantizedWeight

STORAGES = (  # as storage.h numbers them
    torch.float32,
    torch.bfloat16,
    torch.float16,
    FP8,
    "int8",
    "int6",
    "int5",
    "int4",
    "int3",
    "int2",
    "fp4",
    "nl4",
    "nested",
)
# What the kernels add to a code to make it unsigned, as codes.h unpacks it.
_UNSIGNED_OFFSETS = {"int8": 128, "nested": 128, "nl4": 128, "fp4": 12}


def narrowest(weight: Tensor, dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16)) -> Tensor:
    """Return `weight` in one of these `dtypes` if that is lossless, and else in float32."""
    if weight.dtype in dtypes:
        return weight
    for dtype in dtypes:
        narrow = weight.to(dtype)
        if torch.equal(narrow.to(weight.dtype), weight):
            return narrow
    return weight.float()


def _lowest_bytes(weight: QuantizedWeight) -> Tensor:
    """Return the unsigned byte of each nested group's lowest value. The kernels read it as an offset."""
    zeros = cast(Tensor, weight.zeros).view(torch.uint8)
    scales = cast(Tensor, weight.scales).view(torch.uint8)
    lowest = _UNSIGNED_OFFSETS["nested"] - zeros * scales
    return lowest.view(torch.int8)


class PackedMatrix(ctypes.Structure):
    """`count` matrices of one shape, given as one stack of rows. It owns the memory that it points to."""

    _fields_ = (
        ("weights", ctypes.c_void_p),
        ("scales", ctypes.c_void_p),
        ("offsets", ctypes.c_void_p),
        ("super_scales", ctypes.c_void_p),
        ("super_offsets", ctypes.c_void_p),
        ("zeros", ctypes.c_void_p),
        ("row_scales", ctypes.c_void_p),
        ("bias", ctypes.c_void_p),
        ("in_size", ctypes.c_long),
        ("out_size", ctypes.c_long),
        ("group_size", ctypes.c_long),
        ("super_size", ctypes.c_long),
        ("storage", ctypes.c_long),
        ("scale_storage", ctypes.c_long),
        ("super_storage", ctypes.c_long),
        ("usual_zero", ctypes.c_long),
        ("rounds_rows", ctypes.c_long),
        ("is_rotated", ctypes.c_long),
        ("stays_cached", ctypes.c_long),
    )

    def __init__(
        self,
        library: ctypes.CDLL,
        weight: Tensor | QuantizedWeight,
        bias: Tensor | None,
        count: int = 1,
        in_bfloat16: bool = False,
    ) -> None:
        """With `in_bfloat16`, dense weights are rounded to it, and so are the inputs where that is faster."""
        self._library = library
        self._panel_width = library.panel_width()
        self._count = count
        self._narrow_dtypes: tuple[torch.dtype, ...] = (torch.bfloat16,)
        if library.reads_float16():
            self._narrow_dtypes += (torch.float16,)
        self._arrays: list[Tensor] = []  # which the pointers need alive

        height, width = weight.shape
        self.in_size = width
        self.out_size = height // count
        self.group_size = width
        self.super_size = width
        if bias is not None:
            column = bias.float().reshape(-1, 1)
            self.bias = self._add_panels(column)
        if isinstance(weight, QuantizedWeight):
            self._add_quantized(weight)
        elif in_bfloat16:
            self.rounds_rows = library.multiplies_bfloat16()
            self._add_dense(weight.bfloat16())
        else:
            self._add_dense(narrowest(weight, self._narrow_dtypes))
        self.stays_cached = claim_room(max(self._arrays, key=lambda array: array.nbytes))

    @property
    def form(self) -> tuple[object, ...]:
        """Describe all but the numbers: the sizes, the storage and which arrays there are."""
        description = []
        for name, kind, *_ in self._fields_:
            if name == "stays_cached":
                continue
            value = getattr(self, name)
            description.append(bool(value) if kind is ctypes.c_void_p else value)
        return tuple(description)

    def _add_dense(self, rows: Tensor) -> None:
        self.storage = STORAGES.index(rows.dtype)
        if rows.dtype == torch.float16:
            self.weights = self._add_panels(rows)
        else:
            self._add_words(rows, bits=8 * rows.itemsize)

    def _add_quantized(self, weight: QuantizedWeight) -> None:
        kind: str = weight.kind
        # Only with VNNI are whole bytes multiplied as fast as small codes.
        if weight.is_nested and self._library.has_vnni():
            kind = "nested"
            weight = replace(weight, zeros=None, offsets=_lowest_bytes(weight))
        self.group_size = weight.group_size
        self.super_size = weight.super_size
        self.is_rotated = weight.is_rotated
        self.usual_zero = weight.usual_zero + _UNSIGNED_OFFSETS.get(kind, 0)
        if kind == "fp8":
            self.storage = STORAGES.index(FP8)
            self.weights = self._add_panels(weight.codes.view(torch.uint8))
        else:
            self.storage = STORAGES.index(kind)
            self.rounds_rows = True
            self._add_words(weight.codes, weight.bits)

        if weight.scales is not None:
            self.scale_storage, self.scales, self.offsets = self._add_numbers(weight.scales, weight.offsets)
        if weight.super_scales is not None:
            supers = self._add_numbers(weight.super_scales, weight.super_offsets)
            self.super_storage, self.super_scales, self.super_offsets = supers
        if weight.zeros is not None:
            self.zeros = self._add_panels(weight.zeros - weight.usual_zero)

        row_scales = weight.row_scales
        if kind == "fp4":  # the kernels' table doubles the values, to make integers of them
            halves = torch.full((len(weight.codes),), 0.5, dtype=torch.float32)
            row_scales = halves if row_scales is None else halves * row_scales
        if row_scales is not None:
            self.row_scales = self._add_panels(row_scales[:, None])

    def _add_numbers(self, scales: Tensor, offsets: Tensor | None) -> tuple[int, int, int | None]:
        """Add `scales` and any `offsets` in one narrow dtype. Return its storage, and their addresses."""
        numbers = scales[None] if offsets is None else torch.stack([scales, offsets])
        if numbers.dtype == torch.int8:
            storage = STORAGES.index("int8")
        else:
            numbers = narrowest(numbers, self._narrow_dtypes)
            storage = STORAGES.index(numbers.dtype)
        offsets_address = None if offsets is None else self._add_panels(numbers[1])
        return storage, self._add_panels(numbers[0]), offsets_address

    def _add_words(self, rows: Tensor, bits: int) -> None:
        """Have packing.c lay out the weights, of which each takes this many `bits` in a panel."""
        row_bytes = rows.stride(0) * rows.itemsize
        if rows.stride(1) != 1 or row_bytes % 4 or rows.data_ptr() % 4:
            rows = rows.clone(memory_format=torch.contiguous_format)
        padded_height = self.out_size + -self.out_size % self._panel_width
        memory = rows.new_empty(self._count * padded_height * self.in_size * bits // 8, dtype=torch.uint8)
        self._arrays.append(memory)
        self.weights = memory.data_ptr()
        self._library.pack_weights(
            ctypes.byref(self),
            ctypes.c_long(self._count),
            ctypes.c_void_p(rows.data_ptr()),
            ctypes.c_long(rows.stride(0) * rows.itemsize // 4),
        )

    def _add_panels(self, rows: Tensor) -> int:
        """Copy `rows` into panels, each of which is [columns, its rows], and return their address.

        Each matrix is padded to whole panels.
        """
        padding = -self.out_size % self._panel_width
        if padding:
            matrices = rows.unflatten(0, (self._count, -1))
            rows = F.pad(matrices, (0, 0, 0, padding))
        num_columns = rows.shape[-1]
        panels = rows.reshape(-1, self._panel_width, num_columns).mT
        memory = panels.clone(memory_format=torch.contiguous_format)
        self._arrays.append(memory)
        return memory.data_ptr()
