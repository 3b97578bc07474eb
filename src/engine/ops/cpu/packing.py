"""Lays out a matrix, dense or quantised, in the panels that matrix.h describes."""

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops.quantized_weight import FP8, QuantizedWeight

STORAGES = (torch.float32, torch.bfloat16, torch.float16, FP8, "int8", "int4", "fp4")  # as in storage.h


def narrowest(weight: Tensor, dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16)) -> Tensor:
    """Return `weight` in one of these `dtypes` if that is lossless, and else in float32."""
    if weight.dtype in dtypes:
        return weight
    for dtype in dtypes:
        if torch.equal((narrow := weight.to(dtype)).to(weight.dtype), weight):
            return narrow
    return weight.float()


class PackedMatrix(ctypes.Structure):
    """`count` matrices of one shape, given as one stack of rows. It owns the memory that it points to."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weights", "scales", "zeros", "row_scales", "bias")),
        *((name, ctypes.c_long) for name in ("in_size", "out_size", "group_size", "storage")),
        *((name, ctypes.c_long) for name in ("scale_storage", "rounds_rows", "widens")),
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
        self._width = library.panel_width()
        self._count = count
        self._dtypes = (torch.bfloat16, torch.float16)[: 1 + library.reads_float16()]
        self.in_size = self.group_size = weight.shape[1]
        self.out_size = weight.shape[0] // count
        self._arrays = {} if bias is None else {"bias": self._panels(bias.float().reshape(-1, 1))}
        if isinstance(weight, Tensor):
            rows = weight.bfloat16() if in_bfloat16 else narrowest(weight, self._dtypes)
            self.storage = STORAGES.index(rows.dtype)
            self.rounds_rows = in_bfloat16 and library.multiplies_bfloat16()
            in_pairs = rows.dtype == torch.bfloat16
            self._arrays["weights"] = self._panels(rows.contiguous().view(torch.int32) if in_pairs else rows)
        else:
            self._add_quantized(weight)
        for name, array in self._arrays.items():
            setattr(self, name, array.data_ptr())

    @property
    def form(self) -> tuple[object, ...]:
        """Describe all but the numbers: the sizes, the storage and which arrays there are."""
        return tuple(
            bool(getattr(self, name)) if kind is ctypes.c_void_p else getattr(self, name)
            for name, kind, *_ in self._fields_
        )

    def _add_quantized(self, weight: QuantizedWeight) -> None:
        codes = weight.unpacked().view(torch.uint8)
        arrays = self._arrays
        kind = weight.kind
        self.group_size = weight.group_size
        self.rounds_rows = kind != "fp8"
        self.storage = STORAGES.index(FP8 if kind == "fp8" else kind)
        offset = 128 if kind == "int8" else 0  # the instructions take unsigned codes
        if kind[-1] == "4":
            low, high = codes.unflatten(1, (-1, 2, 4)).unbind(2)
            codes = (low | high << 4).flatten(1)
        arrays["weights"] = self._panels(codes if kind == "fp8" else (codes ^ offset).view(torch.int32))
        if weight.scales is not None:
            scales = narrowest(weight.scales, self._dtypes)
            arrays["scales"], self.scale_storage = self._panels(scales), STORAGES.index(scales.dtype)
        if weight.zeros is not None:
            arrays["zeros"] = self._panels(weight.zeros.view(torch.uint8) ^ offset)
        row_scales = (
            torch.ones(len(codes), dtype=torch.float32) if weight.row_scales is None else weight.row_scales
        )
        arrays["row_scales"] = self._panels(row_scales[:, None] / (2 if kind == "fp4" else 1))  # see from_fp4

    def _panels(self, rows: Tensor) -> Tensor:
        """Pad each matrix of `rows` to whole panels, and turn each panel into [columns, its rows]."""
        if padding := -self.out_size % self._width:
            rows = F.pad(rows.unflatten(0, (self._count, -1)), (0, 0, 0, padding))
        panels = rows.reshape(-1, self._width, rows.shape[-1]).mT
        memory = panels.new_empty(panels.numel() + 1)  # product_floats.c reads two bytes past the end
        return memory[:-1].view(panels.shape).copy_(panels)
