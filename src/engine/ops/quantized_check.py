"""Chooses the kernels for quantised weights, and first checks each against the reference.

A check runs when the first matrix of each form has been loaded. It uses that matrix, and a number of rows
for each of the GPU's tilings, so it also compiles the kernel. Outside kernels are tried in their fixed order.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from despina.engine.ops import reference
from despina.engine.ops.interface import (
    MANY_ROWS,
    ExpertWeights,
    Gate,
    Ops,
    OutsideExperts,
    PackedExperts,
    Product,
)
from despina.engine.ops.outside import VARIABLE, in_order
from despina.engine.ops.quantized_weight import QuantizedWeight, rotate
from despina.engine.ops.selection import report_fallback
from despina.engine.ops.slow_paths import current_record, note_fast_path
from despina.errors import LoadError, describe

_ROW_COUNTS = (1, 9, 40, 140, 300)
_SAMPLE_HEIGHT = 48  # the rows of a matrix on which our own kernel is checked
_SAMPLE_EXPERTS = 4  # on which an outside kernel is checked
_PRODUCT_TOLERANCE = 1e-3
_GATE_TOLERANCE = 0.03  # the reference rounds both factors, and their product
_EXPERTS_TOLERANCE = 0.08  # between their products, the rows are rounded to 8 bits

_passed: set[object] = set()  # the checks that have passed in this process

LookUp = Callable[[Tensor], Tensor]  # gives a matrix's rows for a list of their ids


class ExpertsForManyRows(NamedTuple):
    """An outside kernel with a layer's weights. It serves when the experts have `min_rows` on average."""

    min_rows: int
    run: PackedExperts


class _Fallback(NamedTuple):
    """What to report if a check fails."""

    what: str
    instead: str
    remedy: str


_TO_REFERENCE = _Fallback(
    what="The check of a kernel for quantised weights",
    instead="the much slower reference op runs",
    remedy="use a 16-bit checkpoint, and report this",
)
_TO_REFERENCE_EXPERTS = _TO_REFERENCE._replace(instead="the much slower reference op runs, without graphs")
_TO_GATE_APART = _TO_REFERENCE._replace(instead="an MLP's gate takes a launch of its own")
_TO_DENSE_TABLE = _TO_REFERENCE._replace(instead="the embeddings are also held unpacked")


def _to_next_in_order(name: str) -> _Fallback:
    return _Fallback(
        what=f"The check of the outside kernel `{name}`",
        instead="the next kernel in order runs",
        remedy=f"set {VARIABLE} to none or to the other kernels' names, and report this",
    )


def _passes(key: object, check: Callable[[], None], like: Tensor, fallback: _Fallback) -> bool:
    """Run `check`, unless it has passed for `key` in this process, or failed in this load.

    The next load tries a failed check again, since a cause such as a lack of memory may be gone by then.
    """
    key = (key, like.device, like.dtype)
    failed = current_record().failed_checks
    if key in _passed:
        return True
    if key in failed:
        return False
    try:
        check()
    except Exception as error:
        cause = describe(error)  # The exception itself would keep the weights alive.
    else:
        _passed.add(key)
        return True
    failed.add(key)
    report_fallback(fallback.what, LoadError(cause), fallback.instead, fallback.remedy)
    return False


def _exact_rows(count: int, width: int, like: Tensor) -> Tensor:
    """Make inputs that rounding to 8 bits does not change: -1, 0 and 1, times a power of two for each row."""
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(-1, 2, (count, width), generator=generator)
    sizes = 0.5 ** torch.randint(3, (count, 1), generator=generator)
    return (signs * sizes).to(like)


def _require_near(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    if actual.shape != expected.shape:
        raise ValueError(f"it gives the shape {list(actual.shape)}, not {list(expected.shape)}")
    tolerance = max(tolerance, 2 * torch.finfo(expected.dtype).eps)
    error = (actual.float() - expected.float()).norm()
    size = expected.float().norm()
    is_near = error <= tolerance * size  # which NaN is not
    if not is_near:
        raise ValueError(f"with {len(actual)} rows, it is off by {error / size:.2g}")


def _sample_height(weight: QuantizedWeight) -> int:
    """Count the rows to check. Triton compiles apart for a height of 1, a multiple of 16, and any other."""
    height = weight.shape[0]
    if height % 16:
        return min(height, _SAMPLE_HEIGHT + 1)
    return min(height, _SAMPLE_HEIGHT)


def _check_own_product(ops: Ops, weight: QuantizedWeight, bias: Tensor | None, like: Tensor) -> None:
    rows = slice(_sample_height(weight))
    sample = weight.map_rows(itemgetter(rows))
    sample_bias = None if bias is None else bias[rows]
    product = ops.pack_quantized(sample, sample_bias)
    reference_product = reference.pack_quantized(sample, sample_bias)
    _, width = weight.shape
    for count in _ROW_COUNTS:
        x = _exact_rows(count, width, like)
        if weight.is_rotated:  # the kernel rotates them back
            x = rotate(x)
        _require_near(product(x), reference_product(x), _PRODUCT_TOLERANCE)


def _check_outside_product(
    product: Product, min_rows: int, weight: QuantizedWeight, bias: Tensor | None, like: Tensor
) -> None:
    """Check `product` on the whole matrix, since a library chooses its kernel by the shape."""
    reference_product = reference.pack_quantized(weight, bias)
    _, width = weight.shape
    odd_count = min_rows | 1
    whole_tiles_count = 2 * min_rows // 16 * 16
    for count in (odd_count, whole_tiles_count):
        x = _exact_rows(count, width, like)
        x[:, : width // 2] /= 2  # FP8 holds that exactly too, and blocks get different scales
        _require_near(product(x), reference_product(x), _PRODUCT_TOLERANCE)


@dataclass(frozen=True)
class _ByRowCount:
    """Our own product, and an outside kernel's, which takes over at `min_rows`."""

    own: Product
    outside: Product
    min_rows: int

    def __call__(self, x: Tensor) -> Tensor:
        if x.numel() >= self.min_rows * x.shape[-1]:
            return self.outside(x)
        return self.own(x)


def _own_product(ops: Ops, weight: QuantizedWeight, bias: Tensor | None, like: Tensor) -> Product:
    """Return the product of `ops` with `weight`, or the reference's if they disagree.

    The reference never waits for the device, so a graph can capture either.
    """
    key = (ops.pack_quantized, weight.form, _sample_height(weight), bias is None)
    check = partial(_check_own_product, ops, weight, bias, like)
    if not _passes(key, check, like, _TO_REFERENCE):
        return reference.pack_quantized(weight, bias)
    if ops.pack_quantized is not reference.pack_quantized:
        note_fast_path(f"{weight.kind} products")
    return ops.pack_quantized(weight, bias)


def checked_product(ops: Ops, weight: QuantizedWeight, bias: Tensor | None, like: Tensor) -> Product:
    """Return the product with `weight`. Many rows go to the first outside kernel that applies and passes."""
    own = _own_product(ops, weight, bias, like)
    for kernel in in_order(ops.outside_products):
        product = kernel.pack(weight, bias, like)
        if product is None:
            continue
        key = (kernel, weight.form, weight.shape, bias is None)
        check = partial(_check_outside_product, product, kernel.min_rows, weight, bias, like)
        if _passes(key, check, like, _to_next_in_order(kernel.name)):
            note_fast_path(f"{kernel.name} from {kernel.min_rows} rows")
            return _ByRowCount(own, product, kernel.min_rows)
    return own


def _rows_as(look_up: LookUp, dtype: torch.dtype, ids: Tensor) -> Tensor:
    return look_up(ids).to(dtype)


def _check_look_up(look_up: LookUp, weight: QuantizedWeight, like: Tensor) -> None:
    """Check rows from both ends and the middle, out of order, and with one repeated."""
    last = weight.shape[0] - 1
    ids = [last, 0, last // 2, last // 3, last]
    expected = []
    for row in ids:
        one_row = weight.map_rows(itemgetter(slice(row, row + 1)))
        expected.append(one_row.dequantize(like.dtype))
    actual = look_up(torch.tensor(ids).to(like.device))
    _require_near(actual, torch.cat(expected), _PRODUCT_TOLERANCE)


def checked_look_up(product: Product, weight: QuantizedWeight, like: Tensor) -> LookUp | None:
    """Return what reads rows of `weight` from its `checked_product`, in the dtype of `like`.

    Return None if the product has no such kernel, or that fails its check. A graph can capture the result.
    """
    own = product.own if isinstance(product, _ByRowCount) else product
    if not hasattr(own, "look_up"):
        return None
    look_up = partial(_rows_as, own.look_up, like.dtype)
    key = (type(own), "look_up", weight.form)
    check = partial(_check_look_up, look_up, weight, like)
    return look_up if _passes(key, check, like, _TO_DENSE_TABLE) else None


def _gated_sample_height(weight: QuantizedWeight) -> int:
    half = weight.map_rows(itemgetter(slice(weight.shape[0] // 2)))
    return 2 * _sample_height(half)


def _check_fused_gate(
    ops: Ops, weight: QuantizedWeight, bias: Tensor | None, gate: Gate, like: Tensor
) -> None:
    assert ops.fuse_gate is not None
    rows = slice(_gated_sample_height(weight))
    sample = weight.map_rows(itemgetter(rows))
    sample_bias = None if bias is None else bias[rows]
    fused = ops.fuse_gate(ops.pack_quantized(sample, sample_bias), gate)
    assert fused is not None
    reference_product = reference.pack_quantized(sample, sample_bias)
    _, width = weight.shape
    for count in _ROW_COUNTS:
        if count <= MANY_ROWS:
            x = _exact_rows(count, width, like)
            _require_near(fused(x), reference.apply_gate(reference_product(x), gate), _GATE_TOLERANCE)


def checked_fused_gate(
    ops: Ops, product: Product, weight: QuantizedWeight, bias: Tensor | None, gate: Gate, like: Tensor
) -> Product | None:
    """Join `gate` to `product`, which is `checked_product`'s, if `ops` have that kernel and it passes."""
    if ops.fuse_gate is None:
        return None
    own = product.own if isinstance(product, _ByRowCount) else product
    fused = ops.fuse_gate(own, gate)
    if fused is None:
        return None
    key = (ops.fuse_gate, gate, weight.form, _gated_sample_height(weight), bias is None)
    check = partial(_check_fused_gate, ops, weight, bias, gate, like)
    return fused if _passes(key, check, like, _TO_GATE_APART) else None


def _first_experts(weights: ExpertWeights, count: int) -> ExpertWeights:
    height = weights.weight.shape[0] // weights.count_held
    rows = slice(count * height)
    if isinstance(weights.weight, Tensor):
        weight = weights.weight[rows]
    else:
        weight = weights.weight.map_rows(itemgetter(rows))
    bias = None if weights.bias is None else weights.bias[rows]
    return ExpertWeights(weight, bias, count)


def _form_of(weights: ExpertWeights) -> object:
    if isinstance(weights.weight, Tensor):
        return None
    return weights.weight.form


def _check_own_experts(ops: Ops, up: ExpertWeights, down: ExpertWeights, gate: Gate, like: Tensor) -> None:
    """Check `ops` on the first expert. The self-test has covered the routing."""
    up = _first_experts(up, 1)
    down = _first_experts(down, 1)
    packed_up = ops.pack_experts(up)
    packed_down = ops.pack_experts(down)
    _, width = up.weight.shape
    first_expert = 0
    for count in _ROW_COUNTS:
        x = _exact_rows(count, width, like)
        ids = x.new_zeros((count, 1), dtype=torch.int32)
        scores = x.new_ones((count, 1), dtype=torch.float32)
        actual = ops.experts(x, ids, scores, packed_up, packed_down, gate, first_expert)
        expected = reference.experts(x, ids, scores, up, down, gate, first_expert)
        _require_near(actual, expected, _EXPERTS_TOLERANCE)


def _check_outside_experts(
    kernel: OutsideExperts, up: ExpertWeights, down: ExpertWeights, gate: Gate, like: Tensor
) -> None:
    """Check `kernel` on a few experts with uneven rows. One gets none, and some pairs are other ranks'."""
    count = min(_SAMPLE_EXPERTS, up.count_held)
    up = _first_experts(up, count)
    down = _first_experts(down, count)
    run = kernel.pack(up, down, gate, like)
    if run is None:
        raise ValueError(f"it takes all the experts, but not the first {count}")

    # Of the experts 1 to 4, which are held, the first gets most rows and the second none.
    first_expert = 1
    choices = torch.tensor([0, 1, 1, 1, 3, 4, 5], dtype=torch.int32)
    num_tokens = kernel.min_rows + 50
    top_k = 2
    generator = torch.Generator().manual_seed(0)
    picks = torch.randint(len(choices), (num_tokens, top_k), generator=generator)
    ids = choices[picks].to(like.device)
    scores = torch.rand(ids.shape, generator=generator, dtype=torch.float32)
    scores = scores.to(like.device)
    _, width = up.weight.shape
    x = _exact_rows(num_tokens, width, like)

    expected = reference.experts(x, ids, scores, up, down, gate, first_expert)
    actual = run(x, ids, scores, first_expert)
    _require_near(actual, expected, _EXPERTS_TOLERANCE)


def checked_experts(ops: Ops, up: ExpertWeights, down: ExpertWeights, gate: Gate, like: Tensor) -> Ops:
    """Return `ops`, with the reference's experts if its own disagree on the first of these.

    On most GPUs the reference reads the experts' numbers of rows on the host, which no graph can capture.
    """
    key = (ops.experts, gate, _form_of(up), _form_of(down))
    check = partial(_check_own_experts, ops, up, down, gate, like)
    if _passes(key, check, like, _TO_REFERENCE_EXPERTS):
        if ops.experts is not reference.experts:
            note_fast_path("quantised experts")
        return ops
    return replace(
        ops,
        experts=reference.experts,
        pack_experts=reference.REFERENCE_OPS.pack_experts,  # the reference cannot read the kernel's layout
        capturable=False,
    )


def checked_outside_experts(
    ops: Ops, up: ExpertWeights, down: ExpertWeights, gate: Gate, like: Tensor
) -> ExpertsForManyRows | None:
    """Return the first outside kernel that applies to these experts and passes, if there is one."""
    for kernel in in_order(ops.outside_experts):
        run = kernel.pack(up, down, gate, like)
        if run is None:
            continue
        key = (kernel, gate, _form_of(up), _form_of(down))
        check = partial(_check_outside_experts, kernel, up, down, gate, like)
        if _passes(key, check, like, _to_next_in_order(kernel.name)):
            note_fast_path(f"{kernel.name} from {kernel.min_rows} rows an expert")
            return ExpertsForManyRows(kernel.min_rows, run)
    return None
