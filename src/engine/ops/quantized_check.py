"""Checks a kernel on each form of quantised weights when the first such matrix has been loaded.

The check runs at the matrix's own width and for each of the GPU's tilings, so it also compiles the kernel.
"""

from collections.abc import Callable
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from despina.engine.ops import reference
from despina.engine.ops.interface import ExpertWeights, Gate, Ops, Product
from despina.engine.ops.quantized import QuantizedWeight
from despina.engine.ops.selection import report_fallback
from despina.engine.ops.slow_paths import note_fast_path

_ROW_COUNTS = (1, 9, 40, 140, 300)
_passed: dict[Any, bool] = {}


def _passes(
    key: Any, pair: Callable[[Tensor], tuple[Tensor, Tensor]], width: int, like: Tensor, tolerance: float
) -> bool:
    """Compare the `pair` of results on rows of -1, 0 and 1, which rounding to 8 bits does not change."""
    if (key := (key, like.device, like.dtype)) not in _passed:
        try:
            for count in _ROW_COUNTS:
                x = torch.randint(-1, 2, (count, width), generator=torch.Generator().manual_seed(0))
                actual, expected = (one.float() for one in pair(x.to(like)))
                error, size = (actual - expected).norm(), expected.norm()
                if not error <= max(tolerance, 2 * torch.finfo(like.dtype).eps) * size:
                    raise ValueError(f"with {count} rows, it is off by {error / size:.2g}")
            _passed[key] = True
        except Exception as error:
            instead, remedy = "the much slower reference op runs", "use a 16-bit checkpoint, and report this"
            report_fallback("The check of a kernel for quantised weights", error, instead, remedy)
            _passed[key] = False
    return _passed[key]


def checked_product(ops: Ops, weight: QuantizedWeight, bias: Tensor | None, like: Tensor) -> Product:
    """Return the product with `weight`: that of `ops`, if it agrees with the reference."""

    def pair(x: Tensor) -> tuple[Tensor, Tensor]:
        some = weight.map_rows(itemgetter(slice(48))), None if bias is None else bias[:48]
        return ops.pack_quantized(*some)(x), reference.pack_quantized(*some)(x)

    is_right = _passes((ops.pack_quantized, weight.form, bias is None), pair, weight.shape[1], like, 1e-3)
    if is_right and ops.pack_quantized is not reference.pack_quantized:
        note_fast_path(f"{weight.kind} products")
    return (ops.pack_quantized if is_right else reference.pack_quantized)(weight, bias)


def checked_experts(ops: Ops, up: ExpertWeights, down: ExpertWeights, gate: Gate, like: Tensor) -> Ops:
    """Return `ops`, with the reference's experts if its own disagree on the first of these."""

    def first(weights: ExpertWeights) -> ExpertWeights:
        weight, rows = weights.weight, itemgetter(slice(weights.weight.shape[0] // weights.count_held))
        some = rows(weight) if isinstance(weight, Tensor) else weight.map_rows(rows)
        return ExpertWeights(some, None if weights.bias is None else rows(weights.bias), 1)

    def run(ops: Ops, x: Tensor) -> Tensor:
        ids = x.new_zeros((len(x), 1), dtype=torch.int32)
        return ops.experts(
            x, ids, ids + 1.0, ops.pack_experts(first(up)), ops.pack_experts(first(down)), gate, 0
        )

    key = (ops.experts, gate, *(getattr(one.weight, "form", None) for one in (up, down)))
    # Between the products, the rows are rounded to 8 bits.
    if _passes(key, lambda x: (run(ops, x), run(reference.REFERENCE_OPS, x)), up.weight.shape[1], like, 0.08):
        return ops
    return replace(ops, experts=reference.experts, pack_experts=reference.REFERENCE_OPS.pack_experts)
