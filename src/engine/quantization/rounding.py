"""Rounds a matrix to the nearest codes of a scheme, with no calibration.

The CPU's kernels make the very same codes for the rotated and the nested scheme, many times faster.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from despina.engine.ops.quantized_weight import (
    FP8_MAX,
    MIN_GROUP,
    QuantizedWeight,
    Scheme,
    chunk_rows,
    nested_super_size,
    nested_weight,
    rotate,
    stack,
    stored_codes,
    to_fp8,
)
from despina.engine.ops.selection import cpu_kernels
from despina.engine.ops.slow_paths import report_unquantized

_SMALLEST_RANGE = 1e-20  # so that a group of zeros has a scale to divide by
_INT8_MAX = 127
_INT4_MAX = 15
# The parts of one step of int8. Nested codes are found from whole numbers of them, so all sums are exact.
_FINE_STEPS = 8
_LARGEST_NESTED_SCALE = 16
# The largest weight as int8. That leaves room to round it up by half of the largest step.
_NESTED_PEAK = 119
_NESTED_COPIES = 12  # of a chunk, about, that nested rounding holds at once
_LEAST_IMPORTANCE = 200  # in fine steps. An error counts by this plus its weight's size


class _Rounded(NamedTuple):
    codes: Tensor  # [rows, groups, group size]
    scales: Tensor  # [rows, groups, 1]
    zeros: Tensor | None = None  # as the scales


def _symmetric_scales(groups: Tensor, largest_code: float) -> Tensor:
    magnitudes = groups.abs()
    largest = magnitudes.amax(dim=-1, keepdim=True)
    return largest.clamp(min=_SMALLEST_RANGE) / largest_code


def _best_scales(steps: Tensor, groups: Tensor) -> Tensor:
    """Return the scale with the least squared error for each group's rounded `steps`."""
    squares = torch.linalg.vecdot(steps, steps).clamp(min=1)
    scales = torch.linalg.vecdot(steps, groups) / squares
    return scales[..., None]


def _round_to_int8(groups: Tensor) -> _Rounded:
    scales = _symmetric_scales(groups, _INT8_MAX)
    codes = (groups / scales).round_()
    return _Rounded(codes.to(torch.int8), scales)


def _round_to_fp8(groups: Tensor) -> _Rounded:
    scales = _symmetric_scales(groups, FP8_MAX)
    return _Rounded(to_fp8(groups / scales), scales)


def _round_to_int4(groups: Tensor) -> _Rounded:
    low = groups.amin(dim=-1, keepdim=True)
    high = groups.amax(dim=-1, keepdim=True)
    # The range includes zero, so that zero has a code.
    low.clamp_(max=0)
    high.clamp_(min=0)
    step = (high - low).clamp(min=_SMALLEST_RANGE) / _INT4_MAX
    zeros = (-low / step).round_()
    steps = (groups / step).round_()
    steps.clamp_(-zeros, _INT4_MAX - zeros)
    scales = _best_scales(steps, groups)
    codes = steps.add_(zeros).to(torch.uint8)
    return _Rounded(
        codes=codes,
        scales=scales.bfloat16(),
        zeros=zeros.to(torch.int8),
    )


_ROUNDINGS = {
    "int8": _round_to_int8,
    "fp8": _round_to_fp8,
    "int4": _round_to_int4,
}


class _NestedGroups(NamedTuple):
    steps: Tensor  # [groups, group size]: the codes less the zero point
    scales: Tensor  # [groups, 1], as are the other two
    zeros: Tensor
    errors: Tensor


def _try_nested_scales(groups: Tensor, middles: Tensor, scales: Tensor) -> _NestedGroups:
    """Round `groups`, which are in fine steps, with zero points that keep every value within int8."""
    scales = scales.clamp(1, _LARGEST_NESTED_SCALE)
    step = _FINE_STEPS * scales
    most_below = ((_INT8_MAX + 1) // scales).clamp(max=_INT4_MAX)
    most_above = (_INT8_MAX // scales).clamp(max=_INT4_MAX)
    zeros = (_INT4_MAX / 2 - middles / step).round().clamp(_INT4_MAX - most_above, most_below)
    steps = (groups / step).round_().clamp_(-zeros, _INT4_MAX - zeros)
    squares = (steps * step).sub_(groups).square_().int()
    importances = groups.abs().add_(_LEAST_IMPORTANCE).int()
    errors = squares.mul_(importances).sum(dim=1, keepdim=True, dtype=torch.int32)
    return _NestedGroups(steps, scales, zeros, errors)


def _round_to_nested(rows: Tensor, group_size: int) -> QuantizedWeight:
    """Round to int4 that is nested in int8.

    A group gets the better of the two scales nearest to its range. Two things keep a model's outputs close:
    zero has a code of its own, and errors in large weights count for more.
    """
    height, width = rows.shape
    super_groups = rows.unflatten(1, (-1, nested_super_size(width)))
    fine_steps = _symmetric_scales(super_groups, _NESTED_PEAK) / _FINE_STEPS
    super_groups = (super_groups / fine_steps).round()

    groups = super_groups.reshape(-1, group_size)
    low = groups.amin(dim=1, keepdim=True).clamp(max=0)
    high = groups.amax(dim=1, keepdim=True).clamp(min=0)
    whole_steps = ((high - low) / (_INT4_MAX * _FINE_STEPS)).floor()
    middles = (high + low) / 2
    smaller = _try_nested_scales(groups, middles, whole_steps)
    larger = _try_nested_scales(groups, middles, whole_steps + 1)
    takes_larger = larger.errors < smaller.errors
    pairs = zip(larger, smaller, strict=True)
    best = _NestedGroups(*(torch.where(takes_larger, *pair) for pair in pairs))

    rounded = (best.steps * best.scales).view(super_groups.shape)
    super_scales = _best_scales(rounded, super_groups) * fine_steps
    codes = (best.steps + best.zeros).to(torch.uint8)
    return nested_weight(
        codes=stored_codes("int4", codes.view(height, width)),
        scales=best.scales.view(height, -1).to(torch.int8),
        zeros=best.zeros.view(height, -1).to(torch.int8),
        super_scales=super_scales.flatten(1).bfloat16(),
    )


def _round_rows(rows: Tensor, scheme: Scheme) -> QuantizedWeight:
    rows = rows.float()
    if scheme.is_nested:
        return _round_to_nested(rows, scheme.group_size)
    if scheme.is_rotated:
        rows = rotate(rows)
    groups = rows.unflatten(1, (-1, scheme.group_size or rows.shape[1]))
    codes, scales, zeros = _ROUNDINGS[scheme.kind](groups)
    if zeros is not None:
        zeros = zeros.flatten(1)
    return QuantizedWeight.of(scheme, codes.flatten(1), scales.flatten(1), zeros)


def has_whole_groups(width: int, scheme: Scheme) -> bool:
    """Return whether rows of `width` can be quantised. If not, report that they stay as they are."""
    if width % (scheme.group_size or MIN_GROUP):
        report_unquantized(f"rows of {width} weights are not whole groups")
        return False
    return True


def quantize(matrix: Tensor, scheme: Scheme) -> QuantizedWeight | Tensor:
    """Round `matrix` to the nearest codes. One whose rows are not whole groups stays as it is."""
    width = matrix.shape[1]
    if not has_whole_groups(width, scheme):
        return matrix
    has_kernel = matrix.is_cpu and (scheme.is_rotated or scheme.is_nested)
    kernels = cpu_kernels() if has_kernel else None
    if kernels:
        return kernels.round_weights(matrix, scheme)
    scratch_width = _NESTED_COPIES * width if scheme.is_nested else width
    chunks = matrix.split(chunk_rows(matrix, scratch_width))
    return stack([_round_rows(rows, scheme) for rows in chunks])
