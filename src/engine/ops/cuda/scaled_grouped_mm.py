"""FP8 experts with many rows each, by torch's `scaled_grouped_mm`, which runs CUTLASS on sm_90.

That takes only scales by row, no bias, and inputs that are sorted by expert. It reads the same codes as
our kernel. Where each expert's rows end stays on the device, so a CUDA graph can capture all of this.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.cuda import tiling
from despina.engine.ops.cuda.activation import activate
from despina.engine.ops.cuda.quantized import round_rows
from despina.engine.ops.cuda.scaled_mm import ALIGNMENT, has_only_row_scales, suits_torch
from despina.engine.ops.interface import ExpertWeights, Gate, OutsideExperts, PackedExperts
from despina.engine.ops.quantized_weight import FP8, QuantizedWeight

_MAX_EXPERTS = 1023  # torch describes the groups with one block of threads
_SUM_TILE = 1024


class _Projection(NamedTuple):
    """Views of one projection of all the experts, as torch takes it."""

    codes: Tensor  # [experts, in_size, out_size], each column-major
    scales: Tensor  # [experts, out_size]

    def multiply(self, x_codes: Tensor, x_scales: Tensor, ends: Tensor) -> Tensor:
        """Multiply each expert's rows by its weights. The results past the last of `ends` are not written."""
        return F.scaled_grouped_mm(  # type: ignore[attr-defined]  # torch's stubs lack it
            x_codes,
            self.codes,
            scale_a=x_scales,
            scale_recipe_a=F.ScalingType.RowWise,
            scale_b=self.scales,
            scale_recipe_b=F.ScalingType.RowWise,
            offs=ends,
            output_dtype=torch.bfloat16,
        )


def _projection(weights: ExpertWeights, like: Tensor) -> _Projection | None:
    """View `weights` for torch. Return None if it cannot multiply by them."""
    weight, bias, count = weights
    if not isinstance(weight, QuantizedWeight) or bias is not None:
        return None
    if not suits_torch(weight, like) or not has_only_row_scales(weight):
        return None
    out_size = weight.shape[0] // count
    if count > _MAX_EXPERTS or out_size % ALIGNMENT:
        return None
    assert weight.row_scales is not None
    codes = weight.codes.unflatten(0, (count, out_size))
    scales = weight.row_scales.view(count, out_size)
    return _Projection(codes.mT, scales)


@triton.jit(do_not_specialize=["num_experts", "top_k"])
def sum_sorted_kernel(
    output: tl.tensor,
    parts: tl.tensor,  # [pairs, size], sorted by expert
    places: tl.tensor,  # [pairs]: each pair's row in `parts`
    scores: tl.tensor,
    ends: tl.tensor,
    num_experts: tl.tensor,
    top_k: tl.tensor,
    size: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Sum one token's parts by their scores. Those of other ranks' experts come last, and are left out."""
    token = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * TILE + tl.arange(0, TILE)
    num_written = tl.load(ends + num_experts - 1)
    total = tl.zeros([TILE], tl.float32)
    for rank in range(top_k):
        pair = token * top_k + rank
        place = tl.load(places + pair)
        is_written = (dims < size) & (place < num_written)
        part_ptrs = parts + place * size + dims
        part = tl.load(part_ptrs, mask=is_written, other=0.0)
        total += tl.load(scores + pair) * part
    tl.store(output + token * size + dims, total, mask=dims < size)


class _Experts(NamedTuple):
    """One layer's experts, as PackedExperts."""

    up: _Projection
    down: _Projection
    gate: Gate

    def __call__(self, x: Tensor, ids: Tensor, scores: Tensor, first_expert: int) -> Tensor:
        num_tokens, size = x.shape
        top_k = ids.shape[1]
        count = len(self.up.codes)

        # Sort the (token, expert) pairs by expert. Those of other ranks' experts come last.
        own_ids = ids.flatten() - first_expert
        sorted_ids, order = own_ids.masked_fill(own_ids < 0, count).sort(stable=True)
        experts = torch.arange(count, dtype=ids.dtype, device=ids.device)
        ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
        sorted_rows = torch.arange(len(order), device=ids.device)
        places = torch.empty_like(order).scatter_(0, order, sorted_rows)

        # Run both products, each on rows that have been rounded to FP8.
        codes, scales = round_rows(x, FP8)
        tokens = order // top_k
        code_bytes = codes.view(torch.uint8)
        sorted_codes = code_bytes.index_select(0, tokens).view(FP8)
        sorted_scales = scales.index_select(0, tokens)
        wide = self.up.multiply(sorted_codes, sorted_scales, ends)
        hidden = activate(wide, self.gate.activation, self.gate.gated)
        codes, scales = round_rows(hidden, FP8)
        del hidden  # so that the next product can have its memory
        parts = self.down.multiply(codes, scales, ends)

        output = torch.empty_like(x)
        grid = (num_tokens, triton.cdiv(size, _SUM_TILE))
        sum_sorted_kernel[grid](output, parts, places, scores, ends, count, top_k, size, TILE=_SUM_TILE)
        return output


def _pack(up: ExpertWeights, down: ExpertWeights, gate: Gate, like: Tensor) -> PackedExperts | None:
    is_plain_gate = gate == Gate(gate.activation, gate.gated)  # with no clamp, offset or bias
    # torch also accepts sm_100, but then launches its kernel for sm_90, which aborts there.
    if not is_plain_gate or tiling.gpu_of(like.device).capability != 90:
        return None
    up_views = _projection(up, like)
    down_views = _projection(down, like)
    if up_views is None or down_views is None:
        return None
    return _Experts(up_views, down_views, gate)


# CUTLASS gives each expert whole tiles of this many rows.
SCALED_GROUPED_MM = OutsideExperts("scaled_grouped_mm", min_rows=128, pack=_pack)
