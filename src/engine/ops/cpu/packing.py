"""Lays out a matrix, dense or quantised, in the panels that matrix.h describes."""

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops.quantized import QuantizedWeight

_STORAGES = (torch.float32, torch.bfloat16, torch.float16, "fp8", "int8", "int4", "fp4")
_UNITS = {"fp8": 256, "fp4": 0.5}  # of the values that panel.c makes of these codes


def narrowest(weight: Tensor, dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16)) -> Tensor:
    """Return float32 `weight` in a 16-bit dtype if that is lossless, as for a 16-bit checkpoint."""
    for dtype in dtypes:
        if torch.equal((narrow := weight.to(dtype)).float(), weight):
            return narrow
    return weight


class PackedMatrix(ctypes.Structure):
    """`count` matrices of one shape, given as one stack of rows. It owns the memory that it points to."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weights", "scales", "zeros", "row_scales", "bias")),
        *(
            (name, ctypes.c_long)
            for name in ("in_size", "out_size", "group_size", "storage", "scale_storage")
        ),
    )

    def __init__(
        self, library: ctypes.CDLL, weight: Tensor | QuantizedWeight, bias: Tensor | None, count: int = 1
    ) -> None:
        self._width, self._count = library.panel_width(), count
        self._dtypes = (torch.bfloat16, torch.float16)[: 1 + library.reads_float16()]
        self.in_size = self.group_size = weight.shape[1]
        self.out_size = weight.shape[0] // count
        self._arrays = {} if bias is None else {"bias": self._panels(bias.reshape(-1, 1))}
        if isinstance(weight, Tensor):
            self._arrays["weights"], self.storage = self._floats(weight)
        else:
            self._add_quantized(weight)
        for name, array in self._arrays.items():
            setattr(self, name, array.data_ptr())

    def _add_quantized(self, weight: QuantizedWeight) -> None:
        codes, arrays = weight.unpacked().view(torch.uint8), self._arrays
        self.group_size, self.storage = weight.group_size, _STORAGES.index(weight.kind)
        offset = 128 if weight.kind == "int8" else 0  # the instructions take unsigned codes
        if weight.kind[-1] == "4":
            low, high = codes.unflatten(1, (-1, 2, 4)).unbind(2)
            codes = (low | high << 4).flatten(1)
        arrays["weights"] = self._panels(
            codes if weight.kind == "fp8" else (codes ^ offset).view(torch.int32)
        )
        if weight.scales is not None:
            arrays["scales"], self.scale_storage = self._floats(weight.scales.float())
        if weight.zeros is not None:
            arrays["zeros"] = self._panels(weight.zeros.view(torch.uint8) ^ offset)
        row_scales = torch.ones(len(codes)) if weight.row_scales is None else weight.row_scales
        arrays["row_scales"] = self._panels(row_scales[:, None] * _UNITS.get(weight.kind, 1))

    def _floats(self, rows: Tensor) -> tuple[Tensor, int]:
        narrow = narrowest(rows, self._dtypes)
        return self._panels(narrow, narrow.dtype == torch.bfloat16), _STORAGES.index(narrow.dtype)

    def _panels(self, rows: Tensor, pairs_halves: bool = False) -> Tensor:
        """Pad each matrix of `rows` to whole panels, and turn each panel into [columns, its rows]."""
        if padding := -self.out_size % self._width:
            rows = F.pad(rows.unflatten(0, (self._count, -1)), (0, 0, 0, padding))
        halves = rows.reshape(-1, 2, self._width // 2, rows.shape[-1])
        return halves.permute((0, 3, 2, 1) if pairs_halves else (0, 3, 1, 2)).contiguous()
