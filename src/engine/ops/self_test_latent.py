"""The self-tests of latent attention's ops. Their tensors are laid out as the layer's are."""

import torch
from torch import Tensor

from despina.engine.ops.interface import Ops, PartialAttention
from despina.engine.ops.quantized_weight import FP8
from despina.engine.ops.self_test_inputs import NUM_TOKENS, QueryRanges, SeededInputs


def run_store_latents(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    """Store some tokens with each pairing of RoPE, and return the queries and the pool."""
    shapes = inputs.shapes
    if not shapes.latent:
        return []
    latent_size, rotary_size, key_size, _ = shapes.latent
    results = []
    for is_interleaved in (False, True):
        pool = inputs.cache(num_blocks=NUM_TOKENS).keys
        slots = inputs.integers(inputs.shuffled(NUM_TOKENS * shapes.block_size)[:NUM_TOKENS])
        angles = inputs.normal(NUM_TOKENS, rotary_size // 2).float()
        cos_sin = torch.cat([angles.cos(), angles.sin()], dim=-1)
        if shapes.kv_dtype == FP8:
            # At most one of a cosine and its sine stays, as 1 or -1, so that only FP8 rounds.
            cos_sin = cos_sin.round() * (cos_sin.abs() > 0.75)
        queries = inputs.normal(NUM_TOKENS, shapes.num_heads, key_size + rotary_size)[..., key_size:]
        keys = inputs.normal(NUM_TOKENS, latent_size + rotary_size)[:, latent_size:]
        latents = inputs.normal(NUM_TOKENS, latent_size)
        latents[0, 0] = 512  # which is past FP8's range
        rotated = ops.store_latents(queries, latents, keys, cos_sin, is_interleaved, slots, pool)
        results += [rotated, pool.to(rotated.dtype)]
    return results


def _run_absorbed(ops: Ops, inputs: SeededInputs, sequences: list[QueryRanges]) -> Tensor:
    shapes = inputs.shapes
    assert shapes.latent
    batch = inputs.attention_batch(ops, sequences)
    num_tokens = len(batch.key_ends)
    # Large queries give sharp weights. Flat ones would average the latents to about zero, whatever the mask.
    latent_queries = 2 * inputs.normal(num_tokens, shapes.num_heads, shapes.latent.latent_size)
    rotary_queries = 4 * inputs.normal(num_tokens, shapes.num_heads, shapes.latent.rotary_size)
    pool = inputs.cache(len(batch.block_ids)).keys
    return ops.attend_latents(latent_queries, rotary_queries, pool, batch, shapes.head_size**-0.5)


def run_attend_latents(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    """Attend decodes and short chunks to latents, with their keys whole and split."""
    if not inputs.shapes.latent or inputs.shapes.indexer:
        return []
    first_token = [(0, 1)]
    sees_nothing = [(0, 0)]
    decode = [(0, 90)]
    causal_chunk = [(0, end) for end in range(60, 69)]
    bidirectional_span = [(0, 1), (0, 4), (0, 4), (0, 4), (0, 5)]
    # These keys are split. Each split of the first reuses every buffer.
    long_decode = [(0, 530)]
    long_prefix = [(0, end) for end in range(575, 580)]
    return [
        _run_absorbed(ops, inputs, [first_token, sees_nothing, decode, causal_chunk, bidirectional_span]),
        _run_absorbed(ops, inputs, [long_decode]),
        _run_absorbed(ops, inputs, [sees_nothing, long_prefix]),
    ]


def run_attend_expanded(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    """Attend a long chunk to expanded keys, a part at a time."""
    shapes = inputs.shapes
    if not shapes.latent or shapes.indexer:
        return []
    latent_size, rotary_size, key_size, value_size = shapes.latent
    num_heads = min(shapes.num_heads, 2)  # each is a task of its own
    # A causal chunk takes its keys in two parts. The first queries see none of the second.
    key_ends = inputs.integers(range(130, 265))
    queries = 2 * inputs.normal(len(key_ends), num_heads, key_size + rotary_size)
    rotary_queries = 2 * inputs.normal(len(key_ends), num_heads, rotary_size)
    scale = (key_size + rotary_size) ** -0.5
    partial = PartialAttention.of_no_keys(queries, value_size)
    for num_keys in (200, 64):
        expanded = inputs.normal(num_keys, num_heads, key_size + value_size)
        rotary_keys = inputs.normal(num_keys, latent_size + rotary_size)[:, latent_size:]
        own = queries[..., :key_size]
        ops.attend_expanded(own, rotary_queries, expanded, rotary_keys, key_ends, scale, partial)
        key_ends = key_ends - num_keys
    return list(partial)
