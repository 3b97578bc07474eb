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
        offsets = heads[:, None] * HEAD_SIZE + pairs
        is_pair = is_head & (pairs < HALF)
        first = tl.load(source + offsets, mask=is_pair)
        first = first.to(tl.float32)
        second = tl.load(source + HALF + offsets, mask=is_pair)
        second = second.to(tl.float32)
        first_targets = target + offsets
        new_first = narrow(first * cos - second * sin, dtype)
        tl.store(first_targets, new_first, mask=is_pair)
        second_targets = target + HALF + offsets
        new_second = narrow(second * cos + first * sin, dtype)
        tl.store(second_targets, new_second, mask=is_pair)
    if 2 * HALF < HEAD_SIZE:
        dims = 2 * HALF + tl.arange(0, HEAD_PAD)[None, :]
        rest = heads[:, None] * HEAD_SIZE + dims
        is_rest = is_head & (dims < HEAD_SIZE)
        rest_targets = target + rest
        unrotated = tl.load(source + rest, mask=is_rest)
        tl.store(rest_targets, narrow(unrotated, dtype), mask=is_rest)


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
    """Take TILE_HEADS query heads of one token, and the KV heads of the same numbers, if there are any."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)
    cos_sin += token * 2 * HALF
    query = queries + token * query_stride
    rotated += token * HEADS * HEAD_SIZE
    _move_heads(
        source=query,
        target=rotated,
        cos_sin=cos_sin,
        heads=heads,
        num_heads=HEADS,
        HEAD_SIZE=HEAD_SIZE,
        HEAD_PAD=HEAD_PAD,
        HALF=HALF,
        HALF_PAD=HALF_PAD,
    )
    if tl.program_id(1) * TILE_HEADS < KV_HEADS:
        slot = tl.load(slots + token).to(tl.int64) * KV_HEADS * HEAD_SIZE
        key = keys + token * key_stride
        value = values + token * value_stride
        _move_heads(
            source=key,
            target=key_cache + slot,
            cos_sin=cos_sin,
            heads=heads,
            num_heads=KV_HEADS,
            HEAD_SIZE=HEAD_SIZE,
            HEAD_PAD=HEAD_PAD,
            HALF=HALF,
            HALF_PAD=HALF_PAD,
        )
        _move_heads(
            source=value,
            target=value_cache + slot,
            cos_sin=cos_sin,
            heads=heads,
            num_heads=KV_HEADS,
            HEAD_SIZE=HEAD_SIZE,
            HEAD_PAD=HEAD_PAD,
            HALF=0,
            HALF_PAD=1,
        )


def rotate_and_store(
    queries: Tensor, keys: Tensor, values: Tensor, cos_sin: Tensor, slots: Tensor, cache: PagedKV
) -> Tensor:
    """Launch the kernel. It gets an FP8 pool as bytes, so that every GPU rounds and saturates alike."""
    num_tokens, num_heads, head_size = queries.shape
    half = cos_sin.shape[1] // 2
    key_cache, value_cache = cache
    if key_cache.dtype == FP8:
        key_cache = key_cache.view(torch.uint8)
        value_cache = value_cache.view(torch.uint8)
    rotated = queries.new_empty(queries.shape)
    grid = (num_tokens, triton.cdiv(num_heads, _TILE_HEADS))
    rotate_and_store_kernel[grid](
        rotated,
        key_cache,
        value_cache,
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
