"""Reads the weights of a GGUF model. A matrix stays in its file until a layer asks for its share."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from despina.engine.gguf.header import GgufTensor
from despina.engine.gguf.model import GgufModel
from despina.engine.gguf.paths import GgufPaths
from despina.engine.gguf.weight import Weight
from despina.engine.models.mapped_tensors import TensorInFile
from despina.engine.ops.slow_paths import report_slow_path, report_unquantized
from despina.engine.quantization.gguf_blocks import in_common_form, read_blocks, take_columns
from despina.engine.quantization.stored_matrix import Matrix, StoredMatrix

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_EXPERT_INPUT = re.compile(r"(?P<expert>.*\.experts\.\d+)\.(gate|up)_proj\.weight")


def _map(tensor: GgufTensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return TensorInFile(tensor.file, tensor.offset, torch.Size(shape), dtype).map()


def _read_part(tensor: GgufTensor, rows: slice, columns: slice) -> Matrix:
    part = tensor.part(rows.start, rows.stop)
    if part.type in _DTYPES:
        return _map(part, part.shape, _DTYPES[part.type])[:, columns]
    data = _map(part, (part.shape[0], part.row_bytes), torch.uint8)
    return read_blocks(part.name, part.type, data, columns)


def stored_matrix(tensor: GgufTensor) -> StoredMatrix:
    """Return the matrix `tensor`, unread."""
    is_quantized = tensor.type not in _DTYPES
    return StoredMatrix(torch.Size(tensor.shape), partial(_read_part, tensor), is_quantized)


def _values(tensor: GgufTensor) -> np.ndarray:
    *_, width = tensor.shape
    height = int(np.prod(tensor.shape[:-1]))
    matrix = stored_matrix(tensor._replace(shape=(height, width)))
    return matrix.values(torch.float32).view(tensor.shape).numpy()


def _with_columns(matrix: StoredMatrix, order: np.ndarray) -> StoredMatrix:
    def read_part(rows: slice, columns: slice) -> Matrix:
        whole_rows = matrix.read(rows)
        if isinstance(whole_rows, Tensor):
            return whole_rows[:, order[columns]]
        part = take_columns(whole_rows, order[columns])
        if isinstance(part, Tensor):
            report_unquantized("the converter has reordered their columns within a group")
        return part

    return replace(matrix, read_part=read_part)


def _stackable(matrix: StoredMatrix, types: list[str]) -> StoredMatrix:
    """Give one form to an expert's gate and up projection, which have these `types` and are one product."""
    if types[0] == types[1]:
        return matrix
    if any(name in _DTYPES for name in types):
        report_unquantized("an expert's gate and up projection differ in type, and one has plain numbers")
        return StoredMatrix.of(matrix.values(torch.float32))
    report_slow_path(
        "Some experts take more memory than in the file", "their gate and up projection differ in type"
    )

    def read_part(rows: slice, columns: slice) -> Matrix:
        return in_common_form(matrix.read_part(rows, columns), types)  # type: ignore[arg-type]

    return replace(matrix, read_part=read_part)


class GgufWeights:
    """The weights of a GGUF model, by the names that a checkpoint would give them."""

    def __init__(self, paths: GgufPaths) -> None:
        self.by_name: dict[str, Weight] = {weight.name: weight for weight in GgufModel.open(paths).weights}

    def _partner_types(self, name: str) -> list[str] | None:
        """Return the types of an expert's gate and up projection, if `name` is one of two such."""
        match = _EXPERT_INPUT.fullmatch(name)
        if not match:
            return None
        pair = [self.by_name.get(f"{match['expert']}.{part}_proj.weight") for part in ("gate", "up")]
        types = [weight.tensors[0].type for weight in pair if weight]
        return types if len(types) == 2 else None

    def read(self, name: str) -> Tensor | StoredMatrix:
        """Return a matrix unread, and any other weight in float32."""
        weight = self.by_name[name]
        tensor, *others = weight.tensors
        if weight.restore or others or len(tensor.shape) != 2:
            values = [_values(part) for part in weight.tensors]
            restored = weight.restore(*values) if weight.restore else np.concatenate(values)
            return torch.from_numpy(np.ascontiguousarray(restored, np.float32))
        matrix = stored_matrix(tensor)
        if weight.columns is not None:
            matrix = _with_columns(matrix, weight.columns)
        if weight.rows is not None:
            matrix = matrix.select_rows(torch.from_numpy(weight.rows))
        types = self._partner_types(name)
        return _stackable(matrix, types) if types else matrix

    def values(self, name: str) -> Tensor:
        """Return a weight as plain numbers."""
        weight = self.read(name)
        return weight if isinstance(weight, Tensor) else weight.values(torch.float32)
