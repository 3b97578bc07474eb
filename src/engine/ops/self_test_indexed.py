"""The self-tests' workloads for the ops of indexed attention. A model without an indexer has none."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from despina.engine.ops.interface import AttentionBatch, ChosenKeys, IndexedShapes, KeyRanges, Ops, PagedKV
from despina.engine.ops.self_test_inputs import NUM_TOKENS, SeededInputs

_TOP_K = 21  # the kernels take it as an argument, so a small one runs the same code as the model's
_LONG_CONTEXT = 2200  # in pools; more than a GPU's top-k reads at once
_MAX_CHOSEN = 300


def _small_integers(inputs: SeededInputs, *shape: int) -> Tensor:
    """Draw numbers whose products and sums are exact in any order, and which FP8 holds."""
    return inputs.normal(*shape).round().clamp(-2, 2)


def _in_pool_dtype(inputs: SeededInputs, x: Tensor) -> Tensor:
    shapes = inputs.shapes
    return x.to(shapes.kv_dtype or shapes.precision or shapes.dtype)


def _index_pages(inputs: SeededInputs, indexed: IndexedShapes, num_blocks: int) -> tuple[Tensor, Tensor]:
    """Draw wide pages, and return them with the part that is one indexer's."""
    size = indexed.index_size
    page_size = inputs.shapes.block_size // indexed.selection.pool_size
    wide = _small_integers(inputs, num_blocks, page_size + 1, 1, 2 * size)
    wide = _in_pool_dtype(inputs, wide)
    return wide, wide[:, 1:, :, size:]


def run_store_index_keys(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    indexed = inputs.shapes.indexed
    if not indexed:
        return []
    wide, pages = _index_pages(inputs, indexed, num_blocks=NUM_TOKENS)
    all_slots = inputs.shuffled(NUM_TOKENS * pages.shape[1])
    slots = inputs.integers([-1, *all_slots[1:NUM_TOKENS]])
    queries = inputs.normal(NUM_TOKENS, indexed.index_heads, indexed.index_size)
    keys = _small_integers(inputs, NUM_TOKENS, indexed.index_size)
    cos_sin = _small_integers(inputs, NUM_TOKENS, indexed.rotary_size).float()
    rotated = ops.store_index_keys(queries, keys, cos_sin, indexed.is_interleaved, slots, pages)
    return [rotated, wide.to(rotated.dtype)]


def _batch(inputs: SeededInputs, key_ends: list[list[int]]) -> AttentionBatch:
    """Give shuffled blocks to sequences whose queries have these `key_ends`."""
    table_lengths = [max(ends) // inputs.shapes.block_size + 1 for ends in key_ends]
    *table_starts, num_blocks = accumulate(table_lengths, initial=0)
    query_starts = accumulate(map(len, key_ends), initial=0)
    all_ends = np.concatenate(key_ends)
    ranges = KeyRanges(
        query_starts=np.array(list(query_starts)),
        key_starts=np.zeros_like(all_ends),
        key_ends=all_ends,
        table_starts=np.array(table_starts),
    )
    block_ids = np.array(inputs.shuffled(num_blocks))
    return AttentionBatch.from_host(ranges, block_ids, None, inputs.upload)


def _run_choice(
    ops: Ops, inputs: SeededInputs, indexed: IndexedShapes, key_ends: list[list[int]]
) -> list[Tensor]:
    batch = _batch(inputs, key_ends)
    kv_batch = _batch(inputs, key_ends)
    _, pages = _index_pages(inputs, indexed, num_blocks=len(batch.block_ids))
    num_tokens = len(batch.key_ends)
    queries = _small_integers(inputs, num_tokens, indexed.index_heads, indexed.index_size)
    weights = _small_integers(inputs, num_tokens, indexed.index_heads)
    weights[0, 1:] = 0  # so that many scores of this row tie, at zero
    weights[0, 0] = -1
    selection = indexed.selection._replace(top_k=_TOP_K)
    slots, counts = ops.choose_keys(queries, weights, pages, batch, kv_batch, selection)
    columns = torch.arange(selection.max_keys, device=slots.device)
    return [slots.masked_fill(columns >= counts[:, None], -1), counts]


def run_choose_keys(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    indexed = inputs.shapes.indexed
    if not indexed:
        return []
    pool_size = indexed.selection.pool_size
    limit = _TOP_K * pool_size
    decodes = [[7 * limit + 1], [0], [1]]
    across_the_limit = list(range(limit - 1, limit + pool_size + 3))
    late_chunk = list(range(8 * limit, 8 * limit + 5))
    long_decode = [_LONG_CONTEXT * pool_size + 1]
    with_prompts = _run_choice(ops, inputs, indexed, [*decodes, across_the_limit, late_chunk])
    return with_prompts + _run_choice(ops, inputs, indexed, [*decodes, long_decode])


def _run_attention(ops: Ops, inputs: SeededInputs, indexed: IndexedShapes, counts: list[int]) -> Tensor:
    block_size = inputs.shapes.block_size
    num_blocks = _MAX_CHOSEN // block_size + 2
    shape = (num_blocks, block_size, indexed.num_kv_heads, indexed.head_size)
    keys = _in_pool_dtype(inputs, inputs.normal(*shape))
    values = keys if indexed.latent_size else _in_pool_dtype(inputs, inputs.normal(*shape))
    slots = [inputs.shuffled(num_blocks * block_size)[: max(counts)] for _ in counts]
    chosen = ChosenKeys(inputs.integers(slots), inputs.integers(counts))
    # Large queries give sharp weights. Flat ones would average the values to about zero.
    queries = inputs.rounded(3 * inputs.normal(len(counts), indexed.num_heads, indexed.head_size))
    scale = indexed.head_size**-0.5
    return ops.attend_chosen(queries, PagedKV(keys, values), chosen, scale, indexed.latent_size)


def run_attend_chosen(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    indexed = inputs.shapes.indexed
    if not indexed:
        return []
    whole = _run_attention(ops, inputs, indexed, counts=[1, 0, 70])
    split = _run_attention(ops, inputs, indexed, counts=[_MAX_CHOSEN, 0, 5])  # a GPU splits these keys
    return [whole, split]
