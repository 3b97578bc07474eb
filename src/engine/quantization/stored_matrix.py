"""A matrix that stays where it is stored until some of it is asked for. So a rank reads only its share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from operator import itemgetter
from typing import Any, Self

import torch
from torch import Tensor

from despina.engine.ops.quantized_weight import MIN_GROUP, QuantizedWeight, Scheme, nested_super_size
from despina.engine.ops.slow_paths import report_unquantized
from despina.engine.quantization.rounding import has_whole_groups, quantize

ALL = slice(None)
Matrix = Tensor | QuantizedWeight


def cut(matrix: Matrix, rows: slice, columns: slice) -> Matrix:
    """Return a part of `matrix`, which may be a view. Codes are cut only at multiples of MIN_GROUP."""
    if isinstance(matrix, Tensor):
        return matrix[rows, columns]
    start, end, _ = columns.indices(matrix.shape[1])
    return matrix.map_rows(itemgetter(rows)).columns(start, end)


@dataclass(frozen=True)
class StoredMatrix:
    """It holds no weights itself, and reads them anew each time."""

    shape: torch.Size
    read_part: Callable[[slice, slice], Matrix]  # takes rows and columns, each with a start and a stop
    is_quantized: bool = False

    @classmethod
    def of(cls, matrix: "Matrix | StoredMatrix") -> "StoredMatrix":
        """Wrap a matrix that is already in memory, or in a mapped file."""
        if isinstance(matrix, StoredMatrix):
            return matrix
        return cls(matrix.shape, partial(cut, matrix), isinstance(matrix, QuantizedWeight))

    @classmethod
    def stacked(cls, parts: Sequence["StoredMatrix"]) -> "StoredMatrix":
        """Join the rows of `parts`, which hold plain numbers."""
        *starts, height = accumulate((part.shape[0] for part in parts), initial=0)

        def read_part(rows: slice, columns: slice) -> Matrix:
            pieces: list[Any] = []
            for start, part in zip(starts, parts, strict=True):
                if start < rows.stop and rows.start < start + part.shape[0]:
                    own_rows = slice(max(rows.start - start, 0), rows.stop - start)
                    pieces.append(part.read(own_rows, columns))
            return torch.cat(pieces)

        return cls(torch.Size([height, parts[0].shape[1]]), read_part)

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Matrix:
        """Read a part, which may be a view of the file. Rows past the matrix's end are left out."""
        height, width = self.shape
        rows = slice(*rows.indices(height)[:2])
        columns = slice(*columns.indices(width)[:2])
        cuts_a_group = columns.start % MIN_GROUP or columns.stop % MIN_GROUP
        if self.is_quantized and cuts_a_group:
            report_unquantized(f"a rank's columns do not start and end at multiples of {MIN_GROUP}")
            return self.values(torch.float32, rows)[:, columns]
        return self.read_part(rows, columns)

    def values(self, dtype: torch.dtype, rows: slice = ALL) -> Tensor:
        """Read whole `rows` as plain numbers."""
        part = self.read(rows)
        return part.to(dtype) if isinstance(part, Tensor) else part.dequantize(dtype)

    def in_dtype(self, dtype: torch.dtype) -> Self:
        """Return the matrix with its plain numbers converted to `dtype`. Codes stay as they are."""

        def read_part(rows: slice, columns: slice) -> Matrix:
            part = self.read_part(rows, columns)
            return part.to(dtype) if isinstance(part, Tensor) else part

        return self if self.is_quantized else replace(self, read_part=read_part)

    def select_rows(self, indices: Tensor) -> Self:
        """Return the matrix that is made of these rows."""

        def read_part(rows: slice, columns: slice) -> Matrix:
            wanted = indices[rows]
            first = int(wanted.min())
            last = int(wanted.max())
            span = self.read_part(slice(first, last + 1), columns)
            return take_rows(span, wanted - first)

        return replace(self, shape=torch.Size([len(indices), self.shape[1]]), read_part=read_part)

    def rounded(self, scheme: Scheme, device: torch.device) -> Self:
        """Return the matrix quantised on `device`. Its codes are the same however it is cut."""
        width = self.shape[1]
        if self.is_quantized or not has_whole_groups(width, scheme):
            return self

        def read_part(rows: slice, columns: slice) -> Matrix:
            if _is_rounded_alike(columns, width, scheme):
                return quantize(self.read_part(rows, columns).to(device), scheme)  # type: ignore[arg-type]
            whole_rows = quantize(self.read(rows).to(device), scheme)  # type: ignore[arg-type]
            return cut(whole_rows, ALL, columns)

        return replace(self, read_part=read_part, is_quantized=True)


def _is_rounded_alike(columns: slice, width: int, scheme: Scheme) -> bool:
    """Return whether these `columns` alone get the codes and the form that they have in rows of `width`."""
    num_columns = columns.stop - columns.start
    if scheme.is_nested:
        super_size = nested_super_size(width)
        return columns.start % super_size == 0 and nested_super_size(num_columns) == super_size
    # A scale depends on all of its group. One group alone would get the form of a scale by row.
    group_size = scheme.group_size or width
    return columns.start % group_size == 0 and num_columns % group_size == 0 and num_columns > group_size


def take_rows(matrix: Matrix, indices: Tensor) -> Matrix:
    """Copy these rows of `matrix`."""

    def take(tensor: Tensor) -> Tensor:
        return tensor.index_select(0, indices.to(tensor.device))

    return take(matrix) if isinstance(matrix, Tensor) else matrix.map_rows(take)
