"""Quantises a 16-bit checkpoint as it loads: which layers get which scheme, and how a matrix is rounded.

Both back ends list their model's layers as `ModelParts`, and round what `choose_schemes` names with
`quantize`. So a checkpoint gets the same codes in either, as long as the model's dtype holds its values:
transformers converts the weights to that dtype before they are quantised.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from despina.engine.ops.quantized_weight import (
    FP8_MAX,
    MIN_GROUP,
    QuantizedWeight,
    Scheme,
    chunk_rows,
    to_fp8,
)
from despina.engine.ops.slow_paths import report_unquantized
from despina.engine.quantization.schemes import AT_LOAD, HEAD_SCHEME

# The last matrix of a layer's MLP, under our name and under those of Persimmon and OPT in transformers.
_DOWN_PROJECTION = re.compile(r"\blayers\.(\d+)\.(?:mlp\.down_proj|mlp\.dense_4h_to_h|fc2)$")
_SMALLEST_RANGE = 1e-20  # so that a group of zeros has a scale to divide by
# BERT's few huge activations magnify the error of a whole row's scale. A CPU pays little for groups.
_ENCODER_INT8 = Scheme("int8", group_size=32)
_INT8_MAX = 127
_INT4_MAX = 15


@dataclass(frozen=True, kw_only=True)
class ModelParts:
    """The layers of a model that may be quantised. Embeddings, routers and projectors are not among them."""

    num_layers: int = 0  # of the decoder
    decoder: Mapping[str, nn.Module] = field(default_factory=dict)  # its linear layers, by path
    experts: Sequence[nn.Module] = ()
    head: nn.Module | None = None
    towers: Sequence[nn.Module] = ()  # the linear layers in the towers' transformer layers
    is_encoder: bool = False  # the `decoder` is a model with no KV cache


def _is_outer_down_projection(path: str, num_layers: int) -> bool:
    match = _DOWN_PROJECTION.search(path)
    if match is None:
        return False
    layer = int(match[1])
    return layer in (0, num_layers - 1)


def choose_schemes(parts: ModelParts, scheme: Scheme, device: torch.device) -> dict[nn.Module, Scheme]:
    """Return the scheme of each layer that is quantised, where the user has asked for `scheme`."""
    if parts.is_encoder and device.type == "cpu" and scheme is AT_LOAD["int8"]:
        scheme = _ENCODER_INT8
    schemes = dict.fromkeys(parts.experts, scheme)
    for path, layer in parts.decoder.items():
        schemes[layer] = scheme
        # The first and the last layer's down projection lose the most in 4 bits.
        if scheme is AT_LOAD["int4"] and _is_outer_down_projection(path, parts.num_layers):
            schemes[layer] = AT_LOAD["int8"]
    if parts.head is not None:
        schemes[parts.head] = HEAD_SCHEME
    # A tower's time goes on arithmetic, which only a CPU does faster in integers.
    if device.type == "cpu" and scheme.kind != "fp8":
        schemes |= dict.fromkeys(parts.towers, AT_LOAD["int8"])
    return schemes


class _Rounded(NamedTuple):
    codes: Tensor  # [rows, groups, group size]
    scales: Tensor  # [rows, groups, 1]
    zeros: Tensor | None = None  # as the scales


def _symmetric_scales(groups: Tensor, largest_code: float) -> Tensor:
    magnitudes = groups.abs()
    largest = magnitudes.amax(dim=-1, keepdim=True)
    return largest.clamp(min=_SMALLEST_RANGE) / largest_code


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
    # The scale with the least squared error for these codes.
    squares = torch.linalg.vecdot(steps, steps).clamp(min=1)
    scales = torch.linalg.vecdot(steps, groups) / squares
    codes = steps.add_(zeros).to(torch.uint8)
    return _Rounded(
        codes=codes,
        scales=scales[..., None].bfloat16(),
        zeros=zeros.to(torch.int8),
    )


_ROUNDINGS = {
    "int8": _round_to_int8,
    "fp8": _round_to_fp8,
    "int4": _round_to_int4,
}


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
    round_groups = _ROUNDINGS[scheme.kind]
    group_size = scheme.group_size or width
    codes = []
    scales = []
    zeros = []
    for rows in matrix.split(chunk_rows(matrix, width)):
        groups = rows.float().unflatten(1, (-1, group_size))
        rounded = round_groups(groups)
        codes.append(rounded.codes.flatten(1))
        scales.append(rounded.scales.flatten(1))
        if rounded.zeros is not None:
            zeros.append(rounded.zeros.flatten(1))
    all_zeros = torch.cat(zeros) if zeros else None
    return QuantizedWeight.of(
        scheme,
        codes=torch.cat(codes),
        scales=torch.cat(scales),
        zeros=all_zeros,
    )
