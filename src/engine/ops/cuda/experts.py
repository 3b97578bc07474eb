"""A fused mixture of experts: sort (token, expert) pairs by expert, run two grouped products, and sum.

Every grid follows from the number of tokens alone, so a CUDA graph can capture it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.cuda import tiling
from despina.engine.ops.cuda.activation import activated
from despina.engine.ops.interface import ExpertWeights, Gate

_PAIRS_AT_ONCE, _SUM_TILE = 2048, 1024


class _Tiling(NamedTuple):
    rows: int
    columns: int  # of the weights: half as many results, if they are gated
    inputs: int
    num_warps: int
    num_stages: int


def _choose_tiling(capability: int, dtype: torch.dtype, rows_per_expert: float) -> _Tiling:
    if capability < 80 or dtype == torch.float32:  # without tensor cores
        return _Tiling(16 if rows_per_expert <= 16 else 64, 64, 32, 8, 2)
    if rows_per_expert <= 16:  # bound by reading the weights: many narrow tiles, with deep loads
        return _Tiling(16, 64, 128, 4, 4)
    if rows_per_expert <= 96:
        return _Tiling(64, 128, 64, 4, 3)
    return _Tiling(128, 256 if capability == 90 else 128, 64, 8, 3)


@triton.jit(do_not_specialize=["num_pairs", "first_expert"])
def group_kernel(
    order: tl.tensor,  # [pairs]: the pairs, sorted by expert
    spans: tl.tensor,  # [experts, 2]: where each expert's pairs start in `order`, and how many they are
    ids: tl.tensor,
    num_pairs: tl.tensor,
    first_expert: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    expert, start = first_expert + tl.program_id(0), 0
    for first in range(0, num_pairs, TILE):
        pairs = first + tl.arange(0, TILE)
        others = tl.load(ids + pairs, pairs < num_pairs, -1)
        start += tl.sum(((others >= first_expert) & (others < expert)).to(tl.int32))
    end = start
    for first in range(0, num_pairs, TILE):
        pairs = first + tl.arange(0, TILE)
        is_own = tl.load(ids + pairs, pairs < num_pairs, -1) == expert
        tl.store(order + end + tl.cumsum(is_own.to(tl.int32)) - 1, pairs, is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(spans + 2 * tl.program_id(0), start)
    tl.store(spans + 2 * tl.program_id(0) + 1, end - start)


@triton.jit(do_not_specialize=["first_expert", "num_experts", "pairs_per_row"])
def grouped_product_kernel(
    output: tl.tensor,  # [pairs, out_size]
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,  # or None
    ids: tl.tensor,
    order: tl.tensor,  # None, like the next, if each pair is a tile of its own
    spans: tl.tensor,
    first_expert: tl.tensor,
    num_experts: tl.tensor,
    pairs_per_row: tl.tensor,  # of `x`
    in_size: tl.tensor,
    out_size: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,  # or None
    GATED: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """Multiply one tile of one expert's rows by one tile of its weights."""
    num_columns = tl.cdiv(out_size, COLUMNS)
    # Eight row tiles go together, so that they find their expert's weights in the L2 cache.
    place, num_tiles = tl.program_id(0), tl.num_programs(0) // num_columns
    tile, column = tl.swizzle2d(place // num_columns, place % num_columns, num_tiles, num_columns, 8)
    rows = tl.arange(0, ROWS)
    if order is None:
        expert, pairs, is_row = tl.load(ids + tile) - first_expert, tile + 0 * rows, rows == 0
    else:
        candidates = tl.arange(0, PADDED_EXPERTS)
        tile_counts = tl.cdiv(tl.load(spans + 2 * candidates + 1, candidates < num_experts, 0), ROWS)
        is_earlier = tl.cumsum(tile_counts) <= tile
        expert = tl.sum(is_earlier.to(tl.int32))
        rows += (tile - tl.sum(tl.where(is_earlier, tile_counts, 0))) * ROWS
        is_row = rows < tl.load(spans + 2 * expert + 1, expert < num_experts, 0)
        pairs = tl.load(order + tl.load(spans + 2 * expert, expert < num_experts, 0) + rows, is_row, 0)
    if (expert < 0) | (expert >= num_experts):
        return

    columns, inputs = column * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, INPUTS)
    first_row = expert.to(tl.int64) * out_size * (2 if GATED else 1)
    weight_rows = tl.minimum(columns, out_size - 1)  # the padding repeats a row, and so needs no mask
    weight += first_row * in_size
    weight_offsets = weight_rows[None, :] * in_size + inputs[:, None]
    x += (pairs // pairs_per_row).to(tl.int64)[:, None] * in_size + inputs[None, :]
    total, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, in_size, INPUTS):
        is_input = inputs < in_size - start
        values = tl.load(x + start, is_input[None, :], 0.0)
        part = tl.load(weight + start + weight_offsets, is_input[:, None], 0.0)
        total = tl.dot(values, part, total, input_precision="ieee")
        if GATED:
            part = tl.load(weight + out_size * in_size + start + weight_offsets, is_input[:, None], 0.0)
            up = tl.dot(values, part, up, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + first_row + weight_rows)[None, :]
        if GATED:
            up += tl.load(bias + first_row + out_size + weight_rows)[None, :]
    if ACTIVATION is not None:
        total = activated(tl.minimum(total, limit), ACTIVATION)
    if GATED:
        total *= tl.minimum(tl.maximum(up, -limit), limit) + up_offset
    output += pairs.to(tl.int64)[:, None] * out_size + columns[None, :]
    tl.store(output, total, is_row[:, None] & (columns < out_size)[None, :])


@triton.jit(do_not_specialize=["first_expert", "num_experts"])
def weighted_sum_kernel(
    output: tl.tensor,
    parts: tl.tensor,  # [pairs, size]; the rows of absent experts were never written
    ids: tl.tensor,
    scores: tl.tensor,
    first_expert: tl.tensor,
    num_experts: tl.tensor,
    size: tl.tensor,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, dims = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        expert = tl.load(ids + pair) - first_expert
        is_held = (dims < size) & (expert >= 0) & (expert < num_experts)
        total += tl.load(scores + pair) * tl.load(parts + pair * size + dims, is_held, 0.0)
    tl.store(output + token * size + dims, total, dims < size)


def experts(
    x: Tensor,
    ids: Tensor,
    scores: Tensor,
    up: ExpertWeights,
    down: ExpertWeights,
    gate: Gate,
    first_expert: int,
) -> Tensor:
    (num_tokens, top_k), num_pairs, count = ids.shape, ids.numel(), len(up.weight)
    tiles = _choose_tiling(tiling.gpu_of(x.device).capability, x.dtype, num_pairs / count)
    order = spans = None
    if num_tokens > 1 and 4 * num_pairs > count:  # else few pairs share an expert, and sorting does not pay
        order, spans = ids.new_empty(num_pairs), ids.new_empty((count, 2))
        group_kernel[(count,)](order, spans, ids, num_pairs, first_expert, _PAIRS_AT_ONCE)
    num_tiles = num_pairs if order is None else min(num_pairs, num_pairs // tiles.rows + count)
    padded_count = max(512, triton.next_power_of_2(count))  # as in the self-test, which so compiles them all

    def multiply(rows: Tensor, weights: ExpertWeights, activation: str | None, gated: bool) -> Tensor:
        out_size, columns = weights.out_size // (1 + gated), tiles.columns // (1 + gated)
        output = x.new_empty((num_pairs, out_size))
        grouped_product_kernel[(num_tiles * triton.cdiv(out_size, columns),)](
            *(output, rows, weights.weight, weights.bias, ids, order, spans, first_expert, count),
            *(num_pairs // len(rows), rows.shape[1], out_size, float(gate.limit), float(gate.up_offset)),
            *(activation, gated, padded_count, tiles.rows, columns, tiles.inputs),
            num_warps=tiles.num_warps,
            num_stages=tiles.num_stages,
        )
        return output

    parts, output = (
        multiply(multiply(x, up, gate.activation, gate.gated), down, None, False),
        torch.empty_like(x),
    )
    weighted_sum_kernel[(num_tokens, triton.cdiv(x.shape[1], _SUM_TILE))](
        output, parts, ids, scores, first_expert, count, x.shape[1], top_k, _SUM_TILE
    )
    return output
