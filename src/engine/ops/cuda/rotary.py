"""Rotary embedding of queries and keys, fused with the write to the KV pool."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.cuda.fp8 import narrow
from despina.engine.ops.interface import PagedKV
from despina.engine.ops.quantized_weight import FP8

_TILE_HEADS = 8


@triton.jit
def _move_heads(
    source: tl.tensor,
    target: tl.tensor,
    cos_sin: tl.tensor,
    heads: tl.tensor,
    num_heads: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    HEAD_PAD: tl.constexpr,
    HALF: tl.constexpr,
    HALF_PAD: tl.constexpr,
) -> None:
    """Copy some heads of one token, with their first 2 * HALF dimensions rotated."""
    dtype: tl.constexpr = target.dtype.element_ty
    is_head = heads[:, None] < num_heads
    if HALF > 0:
        pairs = tl.arange(0, HALF_PAD)[None, :]
        cos = tl.load(cos_sin + pairs, mask=pairs < HALF)
        sin = tl.load(cos_sin + HALF + pairs, mask=pairs < HALF)
        offsets, is_pair = heads[:, None] * HEAD_SIZE + pairs, is_head & (pairs < HALF)
        first = tl.load(source + offsets, mask=is_pair).to(tl.float32)
        second = tl.load(source + HALF + offsets, mask=is_pair).to(tl.float32)
        tl.store(target + offsets, narrow(first * cos - second * sin, dtype), mask=is_pair)
        tl.store(target + HALF + offsets, narrow(second * cos + first * sin, dtype), mask=is_pair)
    if 2 * HALF < HEAD_SIZE:
        dims = 2 * HALF + tl.arange(0, HEAD_PAD)[None, :]
        rest, is_rest = heads[:, None] * HEAD_SIZE + dims, is_head & (dims < HEAD_SIZE)
        tl.store(target + rest, narrow(tl.load(source + rest, mask=is_rest), dtype), mask=is_rest)


@triton.jit
def rotate_and_store_kernel(
    rotated: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cos_sin: tl.tensor,
    slots: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_PAD: tl.constexpr,
    HALF: tl.constexpr,
    HALF_PAD: tl.constexpr,
    TILE_HEADS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)
    cos_sin += token * 2 * HALF
    query, rotated = queries + token * query_stride, rotated + token * HEADS * HEAD_SIZE
    _move_heads(query, rotated, cos_sin, heads, HEADS, HEAD_SIZE, HEAD_PAD, HALF, HALF_PAD)
    if tl.program_id(1) * TILE_HEADS < KV_HEADS:
        slot = tl.load(slots + token).to(tl.int64) * KV_HEADS * HEAD_SIZE
        key, value = keys + token * key_stride, values + token * value_stride
        _move_heads(key, key_cache + slot, cos_sin, heads, KV_HEADS, HEAD_SIZE, HEAD_PAD, HALF, HALF_PAD)
        _move_heads(value, value_cache + slot, cos_sin, heads, KV_HEADS, HEAD_SIZE, HEAD_PAD, 0, 1)


def rotate_and_store(
    queries: Tensor, keys: Tensor, values: Tensor, cos_sin: Tensor, slots: Tensor, cache: PagedKV
) -> Tensor:
    num_tokens, num_heads, head_size = queries.shape
    half = cos_sin.shape[1] // 2
    rotated = queries.new_empty(queries.shape)
    rotate_and_store_kernel[(num_tokens, triton.cdiv(num_heads, _TILE_HEADS))](
        rotated,
        *(part.view(torch.uint8) if part.dtype == FP8 else part for part in cache),
        queries,
        keys,
        values,
        cos_sin,
        slots,
        queries.stride(0),
        keys.stride(0),
        values.stride(0),
        HEADS=num_heads,
        KV_HEADS=keys.shape[1],
        HEAD_SIZE=head_size,
        HEAD_PAD=triton.next_power_of_2(head_size),
        HALF=half,
        HALF_PAD=triton.next_power_of_2(max(half, 1)),
        TILE_HEADS=_TILE_HEADS,
    )
    return rotated
