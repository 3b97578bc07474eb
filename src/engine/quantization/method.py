"""The LinearMethod that collects a layer's matrices as they are stored: quantised, or for the CPU's kernels.

Each matrix that a layer fuses may have its own form.
"""

from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from despina.engine.layers.experts import ExpertLinear, ExpertMethod
from despina.engine.layers.linear import (
    Linear,
    LinearMethod,
    MatrixShard,
    PackedLinearMethod,
    VocabParallelEmbedding,
)
from despina.engine.ops.interface import Ops, Product
from despina.engine.ops.quantized_check import checked_product
from despina.engine.ops.quantized_weight import MIN_GROUP, QuantizedWeight, Scheme, stack
from despina.engine.ops.slow_paths import report_unquantized
from despina.engine.quantization.at_load import quantize
from despina.errors import LoadError

Matrix = Tensor | QuantizedWeight


class _Slot(NamedTuple):
    method: "QuantizedMethod"
    matrix: MatrixShard
    first_row: int

    @property
    def stored_shape(self) -> tuple[int, int]:
        return self.matrix.shape

    def load(self, stored: Matrix) -> None:
        if self.matrix.rows.stop > self.matrix.rows.start:  # else another rank's expert
            self.method.add(self.first_row, self.method.share_of(stored, self.matrix))


def _run_key(part: Matrix) -> Any:
    if isinstance(part, Tensor):
        return None
    return part.form, None if part.order is None else part.order.tolist()


def _joined(run: list[Any]) -> Matrix:
    return run[0] if len(run) == 1 else torch.cat(run) if isinstance(run[0], Tensor) else stack(run)


def product_of(ops: Ops, matrix: Matrix, bias: Tensor | None, like: Tensor) -> Product:
    if isinstance(matrix, QuantizedWeight):
        return checked_product(ops, matrix, bias, like)
    packed = ops.pack_linear and ops.pack_linear(matrix, bias)
    return packed or partial(F.linear, weight=matrix.to(like, copy=True), bias=bias)


def _reordered(product: Product, order: Tensor, matrix: MatrixShard, x: Tensor) -> Tensor:
    """Apply `product` to the inputs in activation order. A rank's columns then take every rank's inputs."""
    if len(order) < matrix.shape[1]:
        x = F.pad(x, (matrix.columns.start, matrix.shape[1] - matrix.columns.stop))
        dist.all_reduce(x)
    return product(x.index_select(-1, order))


class QuantizedMethod(LinearMethod):
    """Collects a layer's matrices as they are read, and then gives way to their products."""

    def __init__(self, like: Tensor, scheme: Scheme | None = None, stays_narrow: bool = False) -> None:
        """Hold them on the device of `like`. With a `scheme`, quantise those that come in 16 bits.

        With `stays_narrow`, a dense one is not widened before it is packed.
        """
        self._like = like
        self._scheme = scheme
        self._stays_narrow = stays_narrow
        self._is_table = self._is_experts = self._keeps_views = False
        self._early: tuple[Linear, Ops] | None = None
        self.parts: dict[int, Matrix] = {}  # by first row

    def install(self, layer: Linear, is_table: bool = False) -> None:
        layer.method, self._is_table, self._is_experts = self, is_table, isinstance(layer, ExpertLinear)
        self._keeps_views = self._stays_narrow and isinstance(layer, VocabParallelEmbedding)
        del layer.weight

    def pack_early(self, layer: Linear, ops: Ops) -> None:
        """Pack `layer` as soon as it is whole, since each view holds a map of all the file."""
        self._early = (layer, ops)
        self._keeps_views = True

    def add(self, first_row: int, part: Matrix) -> None:
        self.parts[first_row] = part
        if self._early and len(self.parts) == len(self._early[0].matrices("")):
            self.process_weights_after_loading(*self._early, keeps_weight=False)

    def weight_slots(self, layer: Linear, matrix: MatrixShard, rows: slice) -> dict[str, Any]:
        return {"weight": _Slot(self, matrix, rows.start)}

    def share_of(self, stored: Matrix, matrix: MatrixShard) -> Matrix:
        """Copy this rank's share of `stored` to the device."""
        device, (start, end, _) = self._like.device, matrix.columns.indices(matrix.shape[1])
        if self._is_table and isinstance(stored, QuantizedWeight):  # only our own int8 can be looked up
            report_unquantized("embeddings cannot be looked up in the checkpoint's codes")
            stored = stored.dequantize(self._like.dtype)
        if self._scheme and isinstance(stored, Tensor):  # whole, so that all numbers of ranks get the same
            stored = quantize(stored.to(device), self._scheme)
        if isinstance(stored, QuantizedWeight) and (start % MIN_GROUP or end % MIN_GROUP):
            report_unquantized(f"a rank's columns do not start and end at multiples of {MIN_GROUP}")
            stored = stored.dequantize(self._like.dtype)
        # A head's rows may pass the vocabulary's end. Their results are dropped.
        rows = torch.arange(matrix.rows.start, matrix.rows.stop).clamp(max=matrix.shape[0] - 1)
        if isinstance(stored, Tensor):
            if self._keeps_views and matrix.rows.stop <= len(stored):
                return stored[matrix.rows, start:end]
            part = stored[:, start:end].index_select(0, rows.to(stored.device))
            return part if self._stays_narrow else part.to(self._like)
        return (
            stored.columns(start, end)
            .map_rows(lambda one: one.index_select(0, rows.to(one.device)))
            .to(device)
        )

    def apply(self, layer: Linear, x: Tensor) -> Tensor:
        """Stand in for the product in a trace, which only follows where each token's numbers go."""
        return x.index_select(-1, torch.arange(layer.out_size, device=x.device) % layer.in_size)

    def process_weights_after_loading(self, layer: Linear, ops: Ops, keeps_weight: bool) -> None:
        parts = (self.parts.pop(row) for row in sorted(self.parts))
        runs = [_joined(list(run)) for _, run in groupby(parts, _run_key)]
        if len(runs) == 1 and isinstance(runs[0], Tensor):
            layer.weight, layer.method = nn.Parameter(runs[0], requires_grad=False), layer.method_type()
            layer.method.process_weights_after_loading(layer, ops, keeps_weight)
            if self._stays_narrow and not self._is_experts and hasattr(layer, "weight"):  # it was not packed
                layer.weight.data = layer.weight.to(self._like, copy=True)
        elif isinstance(layer, ExpertLinear):
            if len(runs) > 1 or getattr(runs[0], "order", None) is not None:
                raise LoadError(
                    "experts with activation order, or not all quantised alike, are not supported"
                )
            layer.method = ExpertMethod(cast(QuantizedWeight, runs[0]))
        else:
            heights = [run.shape[0] for run in runs]
            biases = [None] * len(runs) if layer.bias is None else layer.bias.split(heights)
            products = [self._product(layer, ops, *pair) for pair in zip(runs, biases, strict=True)]
            if self._is_table and not hasattr(products[0], "look_up"):  # the kernel has failed its check
                table = cast(QuantizedWeight, runs[0]).dequantize(self._like.dtype)
                layer.weight = nn.Parameter(table, requires_grad=False)
            layer.method = PackedLinearMethod(
                products[0]
                if len(products) == 1
                else lambda x: torch.cat([one(x) for one in products], dim=-1)
            )

    def _product(self, layer: Linear, ops: Ops, run: Matrix, bias: Tensor | None) -> Product:
        if isinstance(run, Tensor) or run.order is None:
            return product_of(ops, run, bias, self._like)
        product = product_of(ops, replace(run, order=None), bias, self._like)
        return partial(_reordered, product, run.order, next(iter(layer.matrices("").values())))


def load_codes(layer: Linear, codes: dict[str, Matrix], like: Tensor) -> None:
    """Give `layer` its share of `codes`, by the names of the matrices that it fuses; a lone one's is ""."""
    QuantizedMethod(like).install(layer)
    for name, slot in layer.weight_slots("").items():
        if name.endswith(".weight"):
            if (
                found := codes.get(own := name.removesuffix(".weight").lstrip("."))
            ) is None or found.shape != slot.stored_shape:
                raise LoadError(
                    f"the quantised matrix {own} is missing, or is not of the shape {list(slot.stored_shape)}"
                )
            slot.load(found)
