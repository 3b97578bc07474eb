"""Lays out a matrix, dense or quantised, in the panels that matrix.h describes."""

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops.quantized_weight import FP8, QuantizedWeight

STORAGES = (  # as storage.h numbers them
    torch.float32,
    torch.bfloat16,
    torch.float16,
    FP8,
    "int8",
    "int4",
    "fp4",
)


def narrowest(weight: Tensor, dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16)) -> Tensor:
    """Return `weight` in one of these `dtypes` if that is lossless, and else in float32."""
    if weight.dtype in dtypes:
        return weight
    for dtype in dtypes:
        narrow = weight.to(dtype)
        if torch.equal(narrow.to(weight.dtype), weight):
            return narrow
    return weight.float()


class PackedMatrix(ctypes.Structure):
    """`count` matrices of one shape, given as one stack of rows. It owns the memory that it points to."""

    _fields_ = (
        ("weights", ctypes.c_void_p),
        ("scales", ctypes.c_void_p),
        ("zeros", ctypes.c_void_p),
        ("row_scales", ctypes.c_void_p),
        ("bias", ctypes.c_void_p),
        ("in_size", ctypes.c_long),
        ("out_size", ctypes.c_long),
        ("group_size", ctypes.c_long),
        ("storage", ctypes.c_long),
        ("scale_storage", ctypes.c_long),
        ("rounds_rows", ctypes.c_long),
        ("widens", ctypes.c_long),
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
        self._panel_width = library.panel_width()
        self._count = count
        self._narrow_dtypes: tuple[torch.dtype, ...] = (torch.bfloat16,)
        if library.reads_float16():
            self._narrow_dtypes += (torch.float16,)
        self._arrays: list[Tensor] = []  # which the pointers need alive

        height, width = weight.shape
        self.in_size = width
        self.out_size = height // count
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

    @property
    def form(self) -> tuple[object, ...]:
        """Describe all but the numbers: the sizes, the storage and which arrays there are."""
        description = []
        for name, kind, *_ in self._fields_:
            value = getattr(self, name)
            description.append(bool(value) if kind is ctypes.c_void_p else value)
        return tuple(description)

    def _add_dense(self, rows: Tensor) -> None:
        self.group_size = self.in_size
        self.storage = STORAGES.index(rows.dtype)
        if rows.dtype == torch.bfloat16:  # two neighbouring columns stay together
            rows = rows.contiguous().view(torch.int32)
        self.weights = self._add_panels(rows)

    def _add_quantized(self, weight: QuantizedWeight) -> None:
        kind = weight.kind
        self.group_size = weight.group_size
        self.rounds_rows = kind != "fp8"
        self.storage = STORAGES.index(FP8 if kind == "fp8" else kind)
        offset = 128 if kind == "int8" else 0  # the instructions take unsigned codes

        codes = weight.unpacked().view(torch.uint8)
        if weight.has_4_bits:  # of eight columns, the last four get the high halves of the bytes
            fours = codes.unflatten(1, (-1, 2, 4))
            low, high = fours.unbind(2)
            codes = (low | high << 4).flatten(1)
        if kind != "fp8":  # four neighbouring bytes stay together
            codes = (codes ^ offset).view(torch.int32)
        self.weights = self._add_panels(codes)

        if weight.scales is not None:
            scales = narrowest(weight.scales, self._narrow_dtypes)
            self.scales = self._add_panels(scales)
            self.scale_storage = STORAGES.index(scales.dtype)
        if weight.zeros is not None:
            zeros = weight.zeros.view(torch.uint8) ^ offset
            self.zeros = self._add_panels(zeros)

        row_scales = weight.row_scales
        if row_scales is None:
            row_scales = torch.ones(len(codes), dtype=torch.float32)
        if kind == "fp4":  # the kernels' `from_fp4` doubles the values, to make integers of them
            row_scales = row_scales / 2
        self.row_scales = self._add_panels(row_scales[:, None])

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
        memory = panels.new_empty(panels.numel() + 1)  # product_floats.c reads two bytes past the end
        memory[:-1].view(panels.shape).copy_(panels)
        self._arrays.append(memory)
        return memory.data_ptr()
