"""Latent attention's rotary embedding, fused with the write to the KV pool."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.cuda.fp8 import narrow
from despina.engine.ops.quantized_weight import FP8

_TILE_HEADS = 16


@triton.jit
def _rotate_pairs(
    sources: tl.tensor,
    targets: tl.tensor,
    is_pair: tl.tensor,
    pairs: tl.tensor,
    cos_sin: tl.tensor,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Rotate the `pairs` of the heads that `sources` points to, and write them in halves to `targets`."""
    dtype: tl.constexpr = targets.dtype.element_ty
    cos = tl.load(cos_sin + pairs, mask=pairs < HALF)
    sin = tl.load(cos_sin + HALF + pairs, mask=pairs < HALF)
    if INTERLEAVED:
        first = tl.load(sources + 2 * pairs, mask=is_pair)
        second = tl.load(sources + 2 * pairs + 1, mask=is_pair)
    else:
        first = tl.load(sources + pairs, mask=is_pair)
        second = tl.load(sources + HALF + pairs, mask=is_pair)
    first = first.to(tl.float32)
    second = second.to(tl.float32)
    tl.store(targets + pairs, narrow(first * cos - second * sin, dtype), mask=is_pair)
    tl.store(targets + HALF + pairs, narrow(second * cos + first * sin, dtype), mask=is_pair)


@triton.jit
def store_latents_kernel(
    rotated: tl.tensor,
    pool: tl.tensor,
    queries: tl.tensor,
    latents: tl.tensor,
    keys: tl.tensor,
    cos_sin: tl.tensor,
    slots: tl.tensor,
    query_stride: tl.tensor,
    head_stride: tl.tensor,
    latent_stride: tl.tensor,
    key_stride: tl.tensor,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    LATENT_PAD: tl.constexpr,
    HALF: tl.constexpr,
    HALF_PAD: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TILE_HEADS: tl.constexpr,
) -> None:
    """Rotate TILE_HEADS query heads of one token. The token's first program also writes its row."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    pairs = tl.arange(0, HALF_PAD)[None, :]
    cos_sin += token * 2 * HALF
    sources = queries + token * query_stride + heads * head_stride
    targets = rotated + (token * HEADS + heads) * 2 * HALF
    _rotate_pairs(sources, targets, (heads < HEADS) & (pairs < HALF), pairs, cos_sin, HALF, INTERLEAVED)
    if tl.program_id(1) == 0:
        row = pool + tl.load(slots + token).to(tl.int64) * (LATENT + 2 * HALF)
        dims = tl.arange(0, LATENT_PAD)
        latent = tl.load(latents + token * latent_stride + dims, mask=dims < LATENT)
        tl.store(row + dims, narrow(latent, pool.dtype.element_ty), mask=dims < LATENT)
        key = keys + token * key_stride
        _rotate_pairs(key, row + LATENT, pairs < HALF, pairs, cos_sin, HALF, INTERLEAVED)


def store_latents(
    rotary_queries: Tensor,
    latents: Tensor,
    rotary_keys: Tensor,
    cos_sin: Tensor,
    is_interleaved: bool,
    slots: Tensor,
    pool: Tensor,
) -> Tensor:
    """Launch the kernel. It gets an FP8 pool as bytes, so that every GPU rounds and saturates alike."""
    num_tokens, num_heads, rotary_size = rotary_queries.shape
    latent_size = latents.shape[1]
    if pool.dtype == FP8:
        pool = pool.view(torch.uint8)
    rotated = rotary_queries.new_empty(rotary_queries.shape)
    grid = (num_tokens, triton.cdiv(num_heads, _TILE_HEADS))
    store_latents_kernel[grid](
        rotated,
        pool,
        rotary_queries,
        latents,
        rotary_keys,
        cos_sin,
        slots,
        rotary_queries.stride(0),
        rotary_queries.stride(1),
        latents.stride(0),
        rotary_keys.stride(0),
        HEADS=num_heads,
        LATENT=latent_size,
        LATENT_PAD=triton.next_power_of_2(latent_size),
        HALF=rotary_size // 2,
        HALF_PAD=triton.next_power_of_2(rotary_size // 2),
        INTERLEAVED=is_interleaved,
        TILE_HEADS=_TILE_HEADS,
    )
    return rotated
