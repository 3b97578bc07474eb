"""The norms and the rotary embedding of a token's heads, fused with the write to the KV pool."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.cuda.fp8 import narrow
from despina.engine.ops.interface import NO_NORMS, HeadNorms, PagedKV
from despina.engine.ops.quantized_weight import FP8

_TILE_HEADS = 8


@triton.jit
def _load_scaled(
    rows: tl.tensor,
    dims: tl.tensor,
    is_head: tl.tensor,
    is_dim: tl.tensor,
    factors: tl.tensor,
    weight: tl.tensor,  # or None
    weight_offset: tl.tensor,
) -> tl.tensor:
    """Load these `dims` of some heads in float32, times each head's factor and the norm's `weight`."""
    x = tl.load(rows + dims, mask=is_head & is_dim)
    x = x.to(tl.float32) * factors
    if weight is not None:
        scale = tl.load(weight + dims, mask=is_dim)
        x *= scale.to(tl.float32) + weight_offset
    return x


@triton.jit
def _move_heads(
    source: tl.tensor,
    head_stride: tl.tensor,
    target: tl.tensor,
    cos_sin: tl.tensor,
    heads: tl.tensor,
    num_heads: tl.tensor,
    factor: tl.tensor,
    weight: tl.tensor,  # or None
    weight_offset: tl.tensor,
    eps: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    HEAD_PAD: tl.constexpr,
    HALF: tl.constexpr,
    HALF_PAD: tl.constexpr,
) -> None:
    """Copy some heads of one token: normalised, times `factor`, and with 2 * HALF dimensions rotated."""
    dtype: tl.constexpr = target.dtype.element_ty
    is_head = heads[:, None] < num_heads
    rows = source + heads[:, None] * head_stride
    targets = target + heads[:, None] * HEAD_SIZE
    dims = tl.arange(0, HEAD_PAD)[None, :]
    if weight is not None:
        whole = tl.load(rows + dims, mask=is_head & (dims < HEAD_SIZE), other=0.0)
        whole = whole.to(tl.float32)
        mean_square = tl.sum(whole * whole, axis=1)[:, None] / HEAD_SIZE
        factors = factor * tl.rsqrt(mean_square + eps)
    else:
        factors = factor
    if HALF > 0:
        pairs = tl.arange(0, HALF_PAD)[None, :]
        is_pair = pairs < HALF
        cos = tl.load(cos_sin + pairs, mask=is_pair)
        sin = tl.load(cos_sin + HALF + pairs, mask=is_pair)
        first = _load_scaled(rows, pairs, is_head, is_pair, factors, weight, weight_offset)
        second = _load_scaled(rows, HALF + pairs, is_head, is_pair, factors, weight, weight_offset)
        new_first = narrow(first * cos - second * sin, dtype)
        tl.store(targets + pairs, new_first, mask=is_head & is_pair)
        new_second = narrow(second * cos + first * sin, dtype)
        tl.store(targets + HALF + pairs, new_second, mask=is_head & is_pair)
    if 2 * HALF < HEAD_SIZE:
        rest = 2 * HALF + dims
        is_rest = rest < HEAD_SIZE
        unrotated = _load_scaled(rows, rest, is_head, is_rest, factors, weight, weight_offset)
        tl.store(targets + rest, narrow(unrotated, dtype), mask=is_head & is_rest)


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
    query_weight: tl.tensor,  # of the norm, or None; as are the next two
    key_weight: tl.tensor,
    value_weight: tl.tensor,
    query_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    weight_offset: tl.tensor,
    eps: tl.tensor,
    key_factor: tl.tensor,
    value_factor: tl.tensor,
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
        head_stride=query_head_stride,
        target=rotated,
        cos_sin=cos_sin,
        heads=heads,
        num_heads=HEADS,
        factor=1.0,
        weight=query_weight,
        weight_offset=weight_offset,
        eps=eps,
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
            head_stride=HEAD_SIZE,
            target=key_cache + slot,
            cos_sin=cos_sin,
            heads=heads,
            num_heads=KV_HEADS,
            factor=key_factor,
            weight=key_weight,
            weight_offset=weight_offset,
            eps=eps,
            HEAD_SIZE=HEAD_SIZE,
            HEAD_PAD=HEAD_PAD,
            HALF=HALF,
            HALF_PAD=HALF_PAD,
        )
        _move_heads(
            source=value,
            head_stride=HEAD_SIZE,
            target=value_cache + slot,
            cos_sin=cos_sin,
            heads=heads,
            num_heads=KV_HEADS,
            factor=value_factor,
            weight=value_weight,
            weight_offset=weight_offset,
            eps=eps,
            HEAD_SIZE=HEAD_SIZE,
            HEAD_PAD=HEAD_PAD,
            HALF=0,
            HALF_PAD=1,
        )


def rotate_and_store(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cos_sin: Tensor,
    slots: Tensor,
    cache: PagedKV,
    norms: HeadNorms = NO_NORMS,
    kv_scales: tuple[float, float] = (1.0, 1.0),
) -> Tensor:
    """Launch the kernel. It gets an FP8 pool as bytes, so that every GPU rounds and saturates alike."""
    num_tokens, num_heads, head_size = queries.shape
    half = cos_sin.shape[1] // 2
    key_scale, value_scale = kv_scales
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
        norms.query,
        norms.key,
        norms.value,
        queries.stride(0),
        queries.stride(1),
        keys.stride(0),
        values.stride(0),
        norms.style.weight_offset,
        norms.style.eps,
        1 / key_scale,
        1 / value_scale,
        HEADS=num_heads,
        KV_HEADS=keys.shape[1],
        HEAD_SIZE=head_size,
        HEAD_PAD=triton.next_power_of_2(head_size),
        HALF=half,
        HALF_PAD=triton.next_power_of_2(max(half, 1)),
        TILE_HEADS=_TILE_HEADS,
    )
    return rotated
