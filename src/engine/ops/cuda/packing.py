"""Lays a quantised matrix out at load, in the order in which the threads of a product read it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops.cuda import tiling
from despina.engine.ops.cuda.plane_packing import PlaneLayout, needs_planes, pack_planes
from despina.engine.ops.interface import ExpertWeights
from despina.engine.ops.quantized_weight import Kind, QuantizedWeight

_MAX_PAIRED_GROUP = 32  # a step of a kernel's loop must take both groups of a word
_WORDS_AT_ONCE = 1 << 21  # their copies take about 128 MiB


@dataclass(frozen=True)
class PackedWeight:
    """A quantised matrix as the GPU's kernels read it.

    Its scales and zero points are in words of 32 bits, because the GPU cannot load less ahead of its use.
    They are [groups, rows], so that those of one step of a tile lie together.
    """

    kind: Kind
    shape: torch.Size
    # 8-bit codes stay [rows, columns], and are not copied. For those of 4 bits, see `_deal_codes`.
    codes: Tensor
    run_length: int  # 0 for 8-bit codes
    group_size: int  # 0 without scales
    # Float32 scales fill their words. 16-bit ones are [words, rows, 2]: each shares a word with its zero
    # point, or else with the next group's scale.
    scales: Tensor | None
    zeros_beside_scales: bool
    zeros: Tensor | None  # int32, for float32 scales
    row_scales: Tensor | None
    rounds_inputs: bool
    # These are for a matrix in planes, whose `codes` are its first plane, and whose `scales` its factors.
    layout: PlaneLayout | None = None
    high_codes: Tensor | None = None
    integer_scales: Tensor | None = None

    @property
    def pairs_groups(self) -> bool:
        """Tell whether the scales of two groups share a word."""
        if self.scales is None or self.zeros_beside_scales:
            return False
        return self.scales.element_size() == 2

    @property
    def has_plain_scales(self) -> bool:
        """Tell whether each group has a float32 scale and no more, which can multiply the group's sums."""
        if self.scales is None or self.zeros is not None:
            return False
        return self.scales.dtype == torch.float32


def has_warpgroups(device: torch.device) -> bool:
    """Tell whether four warps multiply together, as on sm_90 and sm_100, or each alone."""
    major = tiling.gpu_of(device).capability // 10
    return major in (9, 10)


def _run_length(device: torch.device) -> int:
    """Count the neighbouring columns that Triton gives one thread. A wrong count is slower, but as exact."""
    return 2 if has_warpgroups(device) else 4


def _deal_codes(codes: Tensor, run_length: int) -> Tensor:
    """Reorder 4-bit `codes`, so that each word holds eight that one thread gives to the tensor cores.

    Each 32 columns are dealt to four words in turn, `run_length` at a time. Neighbours stay in the same
    nibble of a word's two halves. The rows are padded to a multiple of 32 columns.
    """
    height, num_words = codes.shape
    padding = -num_words % 4
    padded_words = num_words + padding
    dealt = codes.new_empty((height, padded_words))
    shifts = torch.arange(0, 16, 4, dtype=torch.int32, device=codes.device)  # of a half word's nibbles
    rows_at_once = max(1, _WORDS_AT_ONCE // padded_words)
    for start in range(0, height, rows_at_once):
        rows = slice(start, start + rows_at_once)
        words = F.pad(codes[rows], (0, padding))
        neighbours = (words[..., None] >> shifts) & 0x000F000F
        by_turn = neighbours.view(-1, 8 // run_length, 4, run_length // 2)
        by_word = by_turn.transpose(1, 2).reshape(neighbours.shape)
        dealt[rows] = (by_word << shifts).sum(dim=-1, dtype=torch.int32)
    return dealt


def _by_group(table: Tensor) -> Tensor:
    return table.transpose(0, 1).contiguous()


def _pair_groups(scales: Tensor) -> Tensor:
    """Let the 16-bit `scales` of each two neighbouring groups share a word."""
    _, num_groups = scales.shape
    padded = F.pad(scales, (0, num_groups % 2))
    return _by_group(padded.unflatten(1, (-1, 2)))


def _pair_with_zeros(weight: QuantizedWeight, scales: Tensor) -> Tensor:
    """Let each of the 16-bit `scales` share a word with its zero point."""
    if weight.zeros is None:
        default = 8 if weight.kind == "int4" else 0
        zeros = torch.full_like(scales, default, dtype=torch.int16)
    else:
        zeros = weight.zeros.to(torch.int16)
    scale_bits = scales.view(torch.int16)
    pairs = torch.stack([scale_bits, zeros], dim=-1)
    return _by_group(pairs).view(scales.dtype)


def _pack_in_planes(weight: QuantizedWeight) -> PackedWeight:
    run_length = _run_length(weight.codes.device)
    planes = pack_planes(weight, run_length)
    return PackedWeight(
        kind=weight.kind,
        shape=weight.shape,
        codes=planes.low_codes,
        run_length=run_length,
        group_size=weight.group_size,
        scales=planes.factors,
        zeros_beside_scales=False,
        zeros=None,
        row_scales=weight.row_scales,
        rounds_inputs=False,
        layout=planes.layout,
        high_codes=planes.high_codes,
        integer_scales=planes.integer_scales,
    )


def pack_weight(weight: QuantizedWeight) -> PackedWeight:
    """Lay `weight` out anew, and leave it as it is. The result holds nothing that it has replaced."""
    if weight.is_rotated:
        raise ValueError("the GPU's kernels do not read a rotated matrix")
    if needs_planes(weight):
        return _pack_in_planes(weight)
    scales = weight.scales
    zeros = None
    zeros_beside_scales = False
    if scales is not None:
        # FP8 codes and rounded inputs are multiplied first, and their sums are scaled in float32.
        is_narrow = scales.element_size() == 2 and weight.kind != "fp8" and not weight.rounds_inputs
        if is_narrow and weight.zeros is None and weight.group_size <= _MAX_PAIRED_GROUP:
            scales = _pair_groups(scales)
        elif is_narrow and weight.kind != "fp4":
            scales = _pair_with_zeros(weight, scales)
            zeros_beside_scales = True
        else:
            scales = _by_group(scales.float())
            if weight.zeros is not None:
                zeros = _by_group(weight.zeros.int())
    if weight.has_4_bits:
        run_length = _run_length(weight.codes.device)
        codes = _deal_codes(weight.codes, run_length)
    else:
        run_length = 0
        codes = weight.codes.contiguous()
    return PackedWeight(
        kind=weight.kind,
        shape=weight.shape,
        codes=codes,
        run_length=run_length,
        group_size=0 if scales is None else weight.group_size,
        scales=scales,
        zeros_beside_scales=zeros_beside_scales,
        zeros=zeros,
        row_scales=weight.row_scales,
        rounds_inputs=weight.rounds_inputs,
    )


def pack_experts(weights: ExpertWeights) -> ExpertWeights:
    """Lay out one projection of quantised experts. The kernel reads dense ones as they are."""
    if isinstance(weights.weight, Tensor):
        return weights
    return weights._replace(weight=pack_weight(weights.weight))
