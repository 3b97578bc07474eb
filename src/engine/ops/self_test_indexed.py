"""The self-tests' workloads for the ops of indexed attention. A model without an indexer has none."""

import torch
from torch import Tensor

from despina.engine.ops.interface import ChosenKeys, IndexerShape, Ops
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


def _index_pages(inputs: SeededInputs, indexer: IndexerShape, num_blocks: int) -> tuple[Tensor, Tensor]:
    """Draw wide pages, and return them with the part that is one indexer's."""
    size = indexer.size
    page_size = inputs.shapes.block_size // indexer.selection.pool_size
    wide = _small_integers(inputs, num_blocks, page_size + 1, 1, 2 * size)
    wide = _in_pool_dtype(inputs, wide)
    return wide, wide[:, 1:, :, size:]


def run_store_index_keys(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    """Store some index keys beside another indexer's, and return the queries and the whole pages."""
    indexer = inputs.shapes.indexer
    if not indexer:
        return []
    wide, pages = _index_pages(inputs, indexer, num_blocks=NUM_TOKENS)
    all_slots = inputs.shuffled(NUM_TOKENS * pages.shape[1])
    slots = inputs.integers([-1, *all_slots[1:NUM_TOKENS]])
    queries = inputs.normal(NUM_TOKENS, indexer.num_heads, indexer.size)
    keys = _small_integers(inputs, NUM_TOKENS, indexer.size)
    cos_sin = _small_integers(inputs, NUM_TOKENS, indexer.rotary_size).float()
    rotated = ops.store_index_keys(queries, keys, cos_sin, indexer.is_interleaved, slots, pages)
    return [rotated, wide.to(rotated.dtype)]


def _run_choice(
    ops: Ops, inputs: SeededInputs, indexer: IndexerShape, key_ends: list[list[int]]
) -> list[Tensor]:
    sequences = [[(0, end) for end in ends] for ends in key_ends]
    batch = inputs.attention_batch(ops, sequences)
    _, pages = _index_pages(inputs, indexer, num_blocks=len(batch.block_ids))
    num_tokens = len(batch.key_ends)
    queries = _small_integers(inputs, num_tokens, indexer.num_heads, indexer.size)
    weights = _small_integers(inputs, num_tokens, indexer.num_heads)
    weights[0, 1:] = 0  # so that many scores of this row tie, at zero
    weights[0, 0] = -1
    selection = indexer.selection._replace(top_k=_TOP_K)
    slots, counts = ops.choose_keys(queries, weights, pages, batch, selection)
    columns = torch.arange(selection.max_keys, device=slots.device)
    return [slots.masked_fill(columns >= counts[:, None], -1), counts]


def run_choose_keys(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    """Choose for queries that see fewer and more keys than the top-k, and for one whose scores tie."""
    indexer = inputs.shapes.indexer
    if not indexer:
        return []
    pool_size = indexer.selection.pool_size
    limit = _TOP_K * pool_size
    decodes = [[7 * limit + 1], [0], [1]]
    across_the_limit = list(range(limit - 1, limit + pool_size + 3))
    late_chunk = list(range(8 * limit, 8 * limit + 5))
    long_decode = [_LONG_CONTEXT * pool_size + 1]
    with_prompts = _run_choice(ops, inputs, indexer, [*decodes, across_the_limit, late_chunk])
    return with_prompts + _run_choice(ops, inputs, indexer, [*decodes, long_decode])


def _run_attention(ops: Ops, inputs: SeededInputs, counts: list[int]) -> Tensor:
    shapes = inputs.shapes
    num_blocks = _MAX_CHOSEN // shapes.block_size + 2
    cache = inputs.cache(num_blocks)
    slots = [inputs.shuffled(num_blocks * shapes.block_size)[: max(counts)] for _ in counts]
    chosen = ChosenKeys(inputs.integers(slots), inputs.integers(counts))
    # Large queries give sharp weights. Flat ones would average the values to about zero.
    queries = inputs.rounded(3 * inputs.normal(len(counts), shapes.num_heads, shapes.head_size))
    latent_size = shapes.latent.latent_size if shapes.latent else None
    return ops.attend_chosen(queries, cache, chosen, shapes.head_size**-0.5, latent_size)


def run_attend_chosen(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    """Attend to few chosen keys, and to so many that a GPU splits them."""
    if not inputs.shapes.indexer:
        return []
    whole = _run_attention(ops, inputs, counts=[1, 0, 70])
    split = _run_attention(ops, inputs, counts=[_MAX_CHOSEN, 0, 5])
    return [whole, split]
