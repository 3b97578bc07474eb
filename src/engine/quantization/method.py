"""The LinearMethod that collects a layer's matrices as they are stored: quantised, or for the CPU's kernels.

Each matrix that a layer fuses may have its own form.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from despina.engine.layers.experts import ExpertLinear, ExpertMethod
from despina.engine.layers.linear import (
    Linear,
    LinearMethod,
    MatrixShard,
    PackedLinearMethod,
    VocabParallelEmbedding,
    frozen_parameter,
)
from despina.engine.ops.interface import Ops, Product
from despina.engine.ops.quantized_check import checked_fused_gate, checked_look_up, checked_product
from despina.engine.ops.quantized_weight import QuantizedWeight, Scheme, stack
from despina.engine.quantization.stored_matrix import Matrix, StoredMatrix, take_rows
from despina.errors import LoadError


class _Slot(NamedTuple):
    """Stands in for a WeightSlot: it hands a matrix to the method, and fills no parameter."""

    method: "QuantizedMethod"
    matrix: MatrixShard
    first_row: int

    @property
    def stored_shape(self) -> tuple[int, int]:
        return self.matrix.shape

    def load(self, stored: Matrix | StoredMatrix) -> None:
        if self.matrix.num_rows > 0:  # else it is another rank's expert
            part = self.method.share_of(StoredMatrix.of(stored), self.matrix)
            self.method.add(self.first_row, part)


def copy_share(stored: StoredMatrix, matrix: MatrixShard) -> Matrix:
    """Read and copy a rank's share. A head's rows may pass the vocabulary's end, and then repeat its last."""
    last_row = matrix.shape[0] - 1
    start = min(matrix.rows.start, last_row)
    part = stored.read(slice(start, matrix.rows.stop), matrix.columns)
    rows = torch.arange(matrix.rows.start, matrix.rows.stop).clamp(max=last_row)
    return take_rows(part, rows - start)


def _form_of(part: Matrix) -> Any:
    """Return what matrices must have in common to be multiplied as one."""
    if isinstance(part, Tensor):
        return None
    order = None if part.order is None else part.order.tolist()
    return part.form, order


def _join(parts: list[Any]) -> Matrix:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    return stack(parts)


def product_of(ops: Ops, matrix: Matrix, bias: Tensor | None, like: Tensor) -> Product:
    """Return the fastest product with `matrix` that `ops` have. `like` has the model's device and dtype."""
    if isinstance(matrix, QuantizedWeight):
        return checked_product(ops, matrix, bias, like)
    if ops.pack_linear:
        packed = ops.pack_linear(matrix, bias)
        if packed:
            return packed
    weight = matrix.to(like, copy=True)
    return partial(F.linear, weight=weight, bias=bias)


def _reordered(product: Product, order: Tensor, matrix: MatrixShard, x: Tensor) -> Tensor:
    """Apply `product` to the inputs in activation order. A rank's columns then take every rank's inputs."""
    width = matrix.shape[1]
    if len(order) < width:
        before = matrix.columns.start
        after = width - matrix.columns.stop
        x = F.pad(x, (before, after))
        dist.all_reduce(x)
    return product(x.index_select(-1, order))


def _side_by_side(products: list[Product], x: Tensor) -> Tensor:
    outputs = [product(x) for product in products]
    return torch.cat(outputs, dim=-1)


class QuantizedMethod(LinearMethod):
    """Collects a layer's matrices as they are read, and then gives way to their products."""

    def __init__(self, like: Tensor, scheme: Scheme | None = None, stays_narrow: bool = False) -> None:
        """Hold the matrices on the device of `like`. With a `scheme`, quantise those that come in 16 bits.

        With `stays_narrow`, a dense one keeps the checkpoint's dtype until it is packed.
        """
        self._like = like
        self._scheme = scheme
        self._stays_narrow = stays_narrow
        self._is_table = False  # rows are looked up in it
        self._keeps_views = False  # dense parts stay in the mapped file
        self._to_pack_early: tuple[Linear, Ops] | None = None
        self.parts: dict[int, Matrix] = {}  # by first row

    def install(self, layer: Linear, is_table: bool = False) -> None:
        """Become the method of `layer`, and free its dense weight."""
        layer.method = self
        del layer.weight
        self._is_table = is_table
        self._keeps_views = self._stays_narrow and isinstance(layer, VocabParallelEmbedding)

    def pack_early(self, layer: Linear, ops: Ops) -> None:
        """Pack `layer` as soon as it has all its parts, since each view keeps the whole file mapped."""
        self._to_pack_early = (layer, ops)
        self._keeps_views = True

    def add(self, first_row: int, part: Matrix) -> None:
        self.parts[first_row] = part
        if self._to_pack_early:
            layer, ops = self._to_pack_early
            num_matrices = len(layer.matrices(""))
            if len(self.parts) == num_matrices:
                self.process_weights_after_loading(layer, ops, keeps_weight=False)

    def weight_slots(self, layer: Linear, matrix: MatrixShard, rows: slice) -> dict[str, Any]:
        return {"weight": _Slot(self, matrix, rows.start)}

    def loaded_matrices(self, layer: Linear) -> list[Matrix]:
        return [self.parts[row] for row in sorted(self.parts)]

    def share_of(self, stored: StoredMatrix, matrix: MatrixShard) -> Matrix:
        """Read this rank's share of `stored`, and copy it to the device."""
        if self._scheme:
            stored = stored.rounded(self._scheme, self._like.device)
        is_padded = matrix.rows.stop > matrix.shape[0]
        if self._keeps_views and not (is_padded or stored.is_quantized):
            return stored.read(matrix.rows, matrix.columns)
        part = copy_share(stored, matrix)
        if isinstance(part, QuantizedWeight):
            return part.to(self._like.device)
        return part if self._stays_narrow else part.to(self._like)

    def apply(self, layer: Linear, x: Tensor) -> Tensor:
        """Stand in for the product in a trace, which only follows where each token's numbers go."""
        outputs = torch.arange(layer.out_size, device=x.device)
        columns = outputs % layer.in_size
        return x.index_select(-1, columns)

    def process_weights_after_loading(self, layer: Linear, ops: Ops, keeps_weight: bool) -> None:
        """Join each run of parts that have one form, and give `layer` the method that multiplies by them."""
        parts = (self.parts.pop(row) for row in sorted(self.parts))
        runs = []
        for _, run in groupby(parts, _form_of):
            runs.append(_join(list(run)))
        if len(runs) == 1 and isinstance(runs[0], Tensor):
            self._become_dense(layer, runs[0], ops, keeps_weight)
        elif isinstance(layer, ExpertLinear):
            self._become_experts(layer, runs)
        else:
            self._become_products(layer, runs, ops)

    def _become_dense(self, layer: Linear, weight: Tensor, ops: Ops, keeps_weight: bool) -> None:
        layer.weight = frozen_parameter(weight)
        layer.method = layer.method_type()
        layer.method.process_weights_after_loading(layer, ops, keeps_weight)
        # Experts are packed later, by FusedExperts.
        stays_unpacked = hasattr(layer, "weight") and not isinstance(layer, ExpertLinear)
        if self._stays_narrow and stays_unpacked:
            layer.weight.data = layer.weight.to(self._like, copy=True)

    def _become_experts(self, layer: Linear, runs: list[Matrix]) -> None:
        weight = cast(QuantizedWeight, runs[0])
        if len(runs) > 1 or weight.order is not None:
            raise LoadError("experts with activation order, or not all quantised alike, are not supported")
        layer.method = ExpertMethod(weight)

    def _become_products(self, layer: Linear, runs: list[Matrix], ops: Ops) -> None:
        products = []
        start = 0
        for run in runs:
            end = start + run.shape[0]
            bias = None
            if layer.bias is not None:
                bias = layer.bias[start:end]
            product = self._product(layer, ops, run, bias)
            products.append(product)
            start = end
        if len(products) > 1:
            layer.method = PackedLinearMethod(partial(_side_by_side, products))
            return
        product = products[0]
        method = PackedLinearMethod(product)
        if self._is_table:
            codes = cast(QuantizedWeight, runs[0])
            method.look_up = checked_look_up(product, codes, self._like)
            if method.look_up is None:
                layer.weight = frozen_parameter(codes.dequantize(self._like.dtype))
        if layer.gate:
            codes = cast(QuantizedWeight, runs[0])
            method.with_gate = checked_fused_gate(ops, product, codes, layer.bias, layer.gate, self._like)
        layer.method = method

    def _product(self, layer: Linear, ops: Ops, run: Matrix, bias: Tensor | None) -> Product:
        if isinstance(run, Tensor) or run.order is None:
            return product_of(ops, run, bias, self._like)
        unordered = replace(run, order=None)
        product = product_of(ops, unordered, bias, self._like)
        matrices = list(layer.matrices("").values())  # which all have the same columns
        return partial(_reordered, product, run.order, matrices[0])


def load_matrices(layer: Linear, stored: Mapping[str, StoredMatrix], like: Tensor) -> None:
    """Give `layer` its share of the `stored` matrices.

    They are by the names of the matrices that it fuses. If it has only one, that name is empty.
    """
    QuantizedMethod(like).install(layer)
    for tensor_name, slot in layer.weight_slots("").items():
        if not tensor_name.endswith(".weight"):
            continue
        name = tensor_name.removesuffix(".weight").lstrip(".")
        matrix = stored.get(name)
        if matrix is None or matrix.shape != slot.stored_shape:
            raise LoadError(f"the matrix {name} is missing, or is not of the shape {list(slot.stored_shape)}")
        cast(_Slot, slot).load(matrix)
