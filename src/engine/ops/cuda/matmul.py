"""The matrix product of quantised layers, and the grouped product of experts, dense or quantised.

The weights are the left operand. The tensor cores take that one from registers, where it is unpacked, and
a few tokens fill the narrow side of their tile.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.cuda.activation import activated
from despina.engine.ops.cuda.matmul_plan import choose_tiling, count_splits, rounds_inputs
from despina.engine.ops.cuda.packing import PackedWeight, pack_weight
from despina.engine.ops.cuda.plane_unpacking import load_planes
from despina.engine.ops.cuda.quantized import dequantize, round_rows, weight_arguments
from despina.engine.ops.cuda.unpacking import load_columns, load_weights
from despina.engine.ops.interface import MANY_ROWS, Gate, Product
from despina.engine.ops.quantized_weight import QuantizedWeight

_SUM_TILE = 512
_SPLITS_AT_ONCE = 8


class Groups(NamedTuple):
    """Which expert multiplies each (token, expert) pair."""

    ids: Tensor | None = None  # None for a linear layer
    order: Tensor | None = None  # [pairs], sorted by expert; None if each pair is a tile of its own
    spans: Tensor | None = None  # [experts, 2]: where each expert's pairs start in `order`, and how many
    first_expert: int = 0
    count_held: int = 1

    def count_tiles(self, num_pairs: int, tile_rows: int) -> int:
        """Count the tiles of rows that the pairs may need, however they are routed."""
        if self.ids is None:
            return triton.cdiv(num_pairs, tile_rows)
        if self.order is None:
            return num_pairs
        return min(num_pairs, num_pairs // tile_rows + self.count_held)


@triton.jit
def _find_pairs(
    tile: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    spans: tl.tensor,
    first_expert: tl.tensor,
    num_experts: tl.tensor,
    num_pairs: tl.tensor,
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the expert of a `tile` of rows, each row's pair, and which rows are not padding."""
    rows = tl.arange(0, ROWS)
    if ids is None:
        expert = 0 * tile
        pairs = tile * ROWS + rows
        is_row = pairs < num_pairs
    elif order is None:
        expert = tl.load(ids + tile) - first_expert
        pairs = tile + rows
        is_row = rows == 0
    else:
        candidates = tl.arange(0, PADDED_EXPERTS)
        pair_counts = tl.load(spans + 2 * candidates + 1, candidates < num_experts, 0)
        tile_counts = tl.cdiv(pair_counts, ROWS)
        is_earlier = tl.cumsum(tile_counts) <= tile
        expert = tl.sum(is_earlier.to(tl.int32))
        first_tile = tl.sum(tl.where(is_earlier, tile_counts, 0))
        rows += (tile - first_tile) * ROWS
        span = spans + 2 * expert
        count = tl.load(span + 1, expert < num_experts, 0)
        is_row = rows < count
        first = tl.load(span, expert < num_experts, 0)
        pairs = tl.load(order + first + rows, is_row, 0)
    return expert, pairs, is_row


@triton.jit
def _gate(
    first: tl.tensor,
    up: tl.tensor,  # None if the product is not gated
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """Do what `reference.apply_gate` does. Without an ACTIVATION, return `first` as it is."""
    if ACTIVATION is not None:
        first = activated(tl.minimum(first, limit), ACTIVATION)
    if up is not None:
        first *= tl.minimum(tl.maximum(up, -limit), limit) + up_offset
    return first


@triton.jit(
    do_not_specialize=["first_expert", "num_experts", "num_pairs", "pairs_per_row", "height"],
    do_not_specialize_on_alignment=["row_scales", "bias"],
)
def matmul_kernel(
    output: tl.tensor,  # [pairs, out_size]
    partial_sums: tl.tensor,  # [splits, pairs, 2 if GATED else 1, out_size]; None if it is never split
    x: tl.tensor,
    x_scales: tl.tensor,  # this and the next ten, but for `codes`, may be None
    codes: tl.tensor,  # or the dense weights
    high_codes: tl.tensor,
    scales: tl.tensor,
    integer_scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    spans: tl.tensor,
    first_expert: tl.tensor,
    num_experts: tl.tensor,
    num_pairs: tl.tensor,
    pairs_per_row: tl.tensor,  # of `x`
    in_size: tl.tensor,
    out_size: tl.tensor,
    height: tl.tensor,  # of all the experts' weights
    limit: tl.tensor,
    up_offset: tl.tensor,
    KIND: tl.constexpr,  # or None, as is ACTIVATION
    RUN_LENGTH: tl.constexpr,
    GROUP: tl.constexpr,
    ZEROS_BESIDE_SCALES: tl.constexpr,
    LAYOUT: tl.constexpr,  # a PlaneLayout, or None
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INPUTS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Multiply one tile of one expert's rows by one tile of its weights, over one split of the inputs."""
    MATRICES: tl.constexpr = 2 if GATED else 1
    RESULTS: tl.constexpr = COLUMNS // MATRICES
    num_columns = tl.cdiv(out_size, RESULTS)
    num_tiles = tl.num_programs(0) // num_columns
    place = tl.program_id(0)
    # Eight row tiles go together, so that they find their weights in the L2 cache.
    tile = place // num_columns
    column = place % num_columns
    tile, column = tl.swizzle2d(tile, column, num_tiles, num_columns, 8)
    expert, pairs, is_row = _find_pairs(
        tile=tile,
        ids=ids,
        order=order,
        spans=spans,
        first_expert=first_expert,
        num_experts=num_experts,
        num_pairs=num_pairs,
        PADDED_EXPERTS=PADDED_EXPERTS,
        ROWS=ROWS,
    )
    if (expert < 0) | (expert >= num_experts):
        return

    # A gated tile takes eight rows from each matrix in turn, so that one thread gets both sums of a result.
    places = tl.arange(0, COLUMNS)
    own_columns = places // 16 * 8 + places % 8 if GATED else places
    matrix_starts = places // 8 % MATRICES * out_size
    first_column = column * RESULTS
    first_row = expert * MATRICES * out_size + first_column
    # The padding repeats a row, and needs no mask.
    weight_rows = matrix_starts + tl.minimum(own_columns, out_size - 1 - first_column)

    split = tl.program_id(1)
    num_splits = tl.num_programs(1)
    num_steps = tl.cdiv(in_size, INPUTS)
    tokens = pairs // pairs_per_row
    inputs = tl.arange(0, INPUTS)[:, None]
    x += tokens.to(tl.int64)[None, :] * in_size + inputs
    # Where a step lies within a group, its float32 scale multiplies the step's sums, which are fewer.
    SCALES_SUMS: tl.constexpr = GROUP >= INPUTS and zeros is None and scales.dtype.element_ty == tl.float32
    tl.static_assert(x_scales is None or scales is None or SCALES_SUMS)
    SUMS: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.int8 and scales is None else tl.float32
    total = tl.zeros([COLUMNS, ROWS], SUMS)
    first_step = split * num_steps // num_splits
    end_step = (split + 1) * num_steps // num_splits
    tl.assume(first_step < end_step)  # with a way round the loop, ptxas would wait after each MMA
    # Triton loads ahead what no `dot` takes (the scales of the sums) only if the loop names its stages.
    for step in tl.range(first_step, end_step, num_stages=STAGES):
        start = step * INPUTS
        input_ptrs = x + start
        is_input = is_row[None, :] & (inputs < in_size - start)
        values = tl.load(input_ptrs, is_input, 0.0)
        if KIND is None or x_scales is not None:
            weights = load_columns(codes, first_row, weight_rows, start, in_size, INPUTS)
        elif LAYOUT is not None:
            weights = load_planes(
                codes=codes,
                high_codes=high_codes,
                factors=scales,
                integer_scales=integer_scales,
                first_row=first_row,
                rows=weight_rows,
                start=start,
                in_size=in_size,
                height=height,
                KIND=KIND,
                RUN_LENGTH=RUN_LENGTH,
                GROUP=GROUP,
                LAYOUT=LAYOUT,
                INPUTS=INPUTS,
                dtype=values.dtype,
            )
        else:
            weights = load_weights(
                codes=codes,
                scales=None if SCALES_SUMS else scales,
                zeros=zeros,
                first_row=first_row,
                rows=weight_rows,
                start=start,
                in_size=in_size,
                height=height,
                KIND=KIND,
                RUN_LENGTH=RUN_LENGTH,
                GROUP=GROUP,
                ZEROS_BESIDE_SCALES=ZEROS_BESIDE_SCALES,
                INPUTS=INPUTS,
                dtype=values.dtype,
            )
        if SCALES_SUMS:
            first_scale = start // GROUP * height + first_row
            scale = tl.load(scales + (first_scale + weight_rows[:, None]))
            total += tl.dot(weights, values, input_precision="ieee") * scale
        elif x_scales is not None:  # sm_90 sums FP8 products in fewer bits, which must not go on past a step
            total = tl.dot(weights, values, total, out_dtype=SUMS, max_num_imprecise_acc=INPUTS)
        else:
            total = tl.dot(weights, values, total, input_precision="ieee")

    # Scale the sums and add the bias. Then store them for `sum_splits_kernel`, or else apply the gate.
    sums = total.to(tl.float32)
    if x_scales is not None:
        token_scales = tl.load(x_scales + tokens, is_row, 0.0)
        sums *= token_scales[None, :]
    if row_scales is not None:
        weight_scales = tl.load(row_scales + first_row + weight_rows)
        sums *= weight_scales[:, None]
    if bias is not None:  # only the first split adds it
        biases = tl.load(bias + first_row + weight_rows, split == 0, 0.0)
        sums += biases[:, None]
    if GATED:
        by_turn = tl.reshape(sums, [COLUMNS // 16, 2, 8, ROWS])
        by_matrix = tl.permute(by_turn, [0, 2, 3, 1])
        both_sums = tl.reshape(by_matrix, [RESULTS, ROWS, 2])
        first, up = tl.split(both_sums)
    else:
        first = sums
        up = None
    columns = first_column + tl.arange(0, RESULTS)[:, None]
    is_result = (columns < out_size) & is_row[None, :]
    if partial_sums is not None and num_splits > 1:
        sum_rows = split * num_pairs + pairs[None, :]
        own_sums = partial_sums + sum_rows * MATRICES * out_size + columns
        tl.store(own_sums, first, is_result)
        if GATED:
            tl.store(own_sums + out_size, up, is_result)
    else:
        result = _gate(first, up, limit, up_offset, ACTIVATION)
        output_rows = output + pairs.to(tl.int64)[None, :] * out_size
        tl.store(output_rows + columns, result, is_result)


@triton.jit(do_not_specialize=["num_splits"])
def sum_splits_kernel(
    output: tl.tensor,
    partial_sums: tl.tensor,
    num_splits: tl.tensor,
    out_size: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    SPLITS_AT_ONCE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Add up the splits of one pair's sums, always in the same order, and apply the gate."""
    pair = tl.program_id(0)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    width = 2 * out_size if GATED else out_size
    first = tl.zeros([TILE], tl.float32)
    up = tl.zeros([TILE], tl.float32)
    for first_split in range(0, num_splits, SPLITS_AT_ONCE):
        for offset in tl.static_range(SPLITS_AT_ONCE):  # unrolled, so that the loads are in flight together
            split = first_split + offset
            sums = partial_sums + (split * tl.num_programs(0) + pair) * width + columns
            is_sum = (columns < out_size) & (split < num_splits)
            first += tl.load(sums, is_sum, 0.0)
            if GATED:
                up += tl.load(sums + out_size, is_sum, 0.0)
    result = _gate(first, up if GATED else None, limit, up_offset, ACTIVATION)
    tl.store(output + pair * out_size + columns, result, columns < out_size)


def _gate_arguments(gate: Gate | None) -> dict[str, Any]:
    if gate is None:
        return {"limit": math.inf, "up_offset": 0.0, "ACTIVATION": None, "GATED": False}
    return {
        "limit": float(gate.limit),
        "up_offset": float(gate.up_offset),
        "ACTIVATION": gate.activation,
        "GATED": gate.gated,
    }


def matmul(
    x: Tensor, weight: Tensor | PackedWeight, bias: Tensor | None, groups: Groups, gate: Gate | None = None
) -> Tensor:
    """Multiply contiguous `x`, which has a row for each pair or for each token, and apply the `gate`."""
    num_pairs = len(x) if groups.ids is None else groups.ids.numel()
    num_rows = num_pairs / groups.count_held
    tiles = choose_tiling(x, weight, num_rows)
    width = weight.shape[0] // groups.count_held
    out_size = width // 2 if gate and gate.gated else width
    num_row_tiles = groups.count_tiles(num_pairs, tiles.rows)
    num_programs = num_row_tiles * triton.cdiv(width, tiles.columns)
    output = x.new_empty((num_pairs, out_size))

    num_splits = 1
    partial_sums = None
    x_scales = None
    if isinstance(weight, PackedWeight):
        # Split or not, the kernel gets the same types, so that one compiled variant serves both.
        num_splits = count_splits(x, num_programs)
        shape = (num_splits, num_pairs, width) if num_splits > 1 else (1,)
        partial_sums = x.new_empty(shape, dtype=torch.float32)
        if rounds_inputs(weight, x, num_rows):
            x, x_scales = round_rows(x, weight.codes.dtype)
    matmul_kernel[(num_programs, num_splits)](
        output,
        partial_sums=partial_sums,
        x=x,
        x_scales=x_scales,
        bias=bias,
        ids=groups.ids,
        order=groups.order,
        spans=groups.spans,
        first_expert=groups.first_expert,
        num_experts=groups.count_held,
        num_pairs=num_pairs,
        pairs_per_row=num_pairs // len(x),
        out_size=out_size,
        **weight_arguments(weight),
        **_gate_arguments(gate),
        # The self-test has few experts, and must compile the same variant.
        PADDED_EXPERTS=max(512, triton.next_power_of_2(groups.count_held)),
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        INPUTS=tiles.inputs,
        STAGES=tiles.num_stages,
        num_warps=tiles.num_warps,
        maxnreg=tiles.max_registers,
    )
    if num_splits > 1:
        grid = (num_pairs, triton.cdiv(out_size, _SUM_TILE))
        sum_splits_kernel[grid](
            output,
            partial_sums,
            num_splits,
            out_size,
            **_gate_arguments(gate),
            SPLITS_AT_ONCE=_SPLITS_AT_ONCE,
            TILE=_SUM_TILE,
        )
    return output


@dataclass(frozen=True)
class QuantizedProduct:
    """The product of a linear layer with a quantised matrix."""

    packed: PackedWeight
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        packed = self.packed
        out_size, in_size = packed.shape
        batch_shape = x.shape[:-1]
        rows = x.reshape(-1, in_size).contiguous()
        num_rows = len(rows)
        if not num_rows:
            return x.new_empty((*batch_shape, out_size))
        # With this many rows, unpacking once for cuBLAS costs less than unpacking in each tile.
        if num_rows > MANY_ROWS and not rounds_inputs(packed, x, num_rows):
            return F.linear(x, dequantize(packed, x.dtype), self.bias)
        output = matmul(rows, packed, self.bias, Groups())
        return output.unflatten(0, batch_shape)

    def look_up(self, ids: Tensor) -> Tensor:
        """Return these rows of the matrix, in float32."""
        return dequantize(self.packed, torch.float32, ids.long().contiguous())


def pack_quantized(weight: QuantizedWeight, bias: Tensor | None) -> Product:
    """Lay `weight` out for the kernel, and return the product of a linear layer with it."""
    return QuantizedProduct(pack_weight(weight), bias)


def fuse_gate(product: Product, gate: Gate) -> Product | None:
    """Have the kernel apply `gate` to its sums, if `product` is the kernel's. The weights are shared."""
    if not isinstance(product, QuantizedProduct):
        return None
    return partial(matmul, weight=product.packed, bias=product.bias, groups=Groups(), gate=gate)
