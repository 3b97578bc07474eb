"""Latent attention with absorbed weights, over the work items of a plan (split-KV).

The keys are the rows of both products, and the queries' heads are their columns. So even 16 heads fill an
asynchronous product, the queries stay in shared memory, and each row of the pool is loaded once for both.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.cuda.attention import load_heads, merge_kernel, store_heads
from despina.engine.ops.cuda.attention_indexing import LOG2_E, ROW_SIZE, heads_of, look_up, slots_of
from despina.engine.ops.cuda.attention_plan import DECODES, PROMPTS
from despina.engine.ops.cuda.fp8 import readable, widen
from despina.engine.ops.cuda.latent_plan import num_head_groups
from despina.engine.ops.cuda.tiling import padded_width
from despina.engine.ops.interface import AttentionBatch


@triton.jit(do_not_specialize=["section"])
def latent_attention_kernel(
    output: tl.tensor,  # [tokens, heads, latent]
    partials: tl.tensor,  # [partials, heads, latent]
    log_sums: tl.tensor,  # float32 [partials, heads]: each partial's softmax denominator, as a log2
    latent_queries: tl.tensor,
    rotary_queries: tl.tensor,
    pool: tl.tensor,
    key_starts: tl.tensor,
    key_ends: tl.tensor,
    block_ids: tl.tensor,
    work: tl.tensor,
    section: tl.tensor,
    scale: tl.tensor,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    LATENT: tl.constexpr,
    LATENT_PAD: tl.constexpr,
    ROTARY: tl.constexpr,
    ROTARY_PAD: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """Attend one group of heads of a work item. Under a graph's fixed grid, a program takes several or none.

    An item's groups are neighbours in the grid, so that all but one find the keys in the L2 cache.
    """
    HEADS: tl.constexpr = GROUPS * GROUP
    dtype: tl.constexpr = latent_queries.dtype.element_ty
    group = tl.program_id(0) % GROUPS
    first_item = tl.load(work + section) + tl.program_id(0) // GROUPS
    end_item = tl.load(work + section + 1)
    for item in tl.range(first_item, end_item, tl.num_programs(0) // GROUPS, disable_licm=True):
        fields = work + item * ROW_SIZE  # as in WorkItems
        first_token = tl.load(fields)
        num_tokens = tl.load(fields + 1)
        table = block_ids + tl.load(fields + 2)
        start = tl.load(fields + 3)
        end = tl.load(fields + 4)

        # Load the queries and their ranges, and start the online softmax.
        rows = tl.arange(0, TILE_ROWS)
        is_row = rows < num_tokens * GROUP
        heads = heads_of(rows, group, GROUPS, GROUP)
        first_head = first_token.to(tl.int64) * HEADS
        query = load_heads(latent_queries + (first_head + heads) * LATENT, is_row, 0, LATENT_PAD, LATENT)
        rotary = load_heads(rotary_queries + (first_head + heads) * ROTARY, is_row, 0, ROTARY_PAD, ROTARY)
        tokens = first_token + tl.minimum(rows // GROUP, num_tokens - 1)
        starts = tl.load(key_starts + tokens)
        ends = tl.minimum(tl.load(key_ends + tokens), end)
        total = tl.zeros([LATENT_PAD, TILE_ROWS], tl.float32)
        row_max = tl.full([TILE_ROWS], -1e30, tl.float32)  # finite, for a row that has seen no key yet
        # The keys are spread over the warps. So their weights are summed only once, after the loop.
        weight_sums = tl.zeros([TILE_KEYS, TILE_ROWS], tl.float32)

        # The block table is read one tile ahead. Inside the tile, that load would use up pipeline stages.
        columns = tl.arange(0, TILE_KEYS)
        blocks = look_up(table, start + columns, end, BLOCK_SIZE)
        for tile_start in range(start, end, TILE_KEYS):
            indices = tile_start + columns
            is_key = indices < end
            stored = pool + slots_of(blocks, indices, BLOCK_SIZE) * (LATENT + ROTARY)
            blocks = look_up(table, indices + TILE_KEYS, end, BLOCK_SIZE)

            # Score the keys. They are widened, since the pool may be in FP8.
            latents = widen(load_heads(stored, is_key, 0, LATENT_PAD, LATENT), dtype)
            rotary_keys = widen(load_heads(stored + LATENT, is_key, 0, ROTARY_PAD, ROTARY), dtype)
            scores = tl.dot(latents, tl.trans(query), input_precision="ieee")
            scores = tl.dot(rotary_keys, tl.trans(rotary), scores, input_precision="ieee")
            visible = (starts[None, :] <= indices[:, None]) & (indices[:, None] < ends[None, :])
            scores = tl.where(visible, scores * (scale * LOG2_E), float("-inf"))

            # Take a step of the softmax, and add the weighted latents.
            new_max = tl.maximum(row_max, tl.max(scores, axis=0))
            weights = tl.exp2(scores - new_max[None, :])
            decay = tl.exp2(row_max - new_max)[None, :]
            row_max = new_max
            weight_sums = weight_sums * decay + weights
            total = tl.dot(tl.trans(latents), weights.to(dtype), total * decay, input_precision="ieee")

        # Store the result, or a partial one if the tile is split.
        row_sum = tl.sum(weight_sums, axis=0)
        row_sum = tl.where(row_sum == 0, 1.0, row_sum)
        target = output + first_head * LATENT
        first_partial = tl.load(fields + 7)
        if first_partial >= 0:
            first_slot = first_partial.to(tl.int64) * HEADS
            target = partials + first_slot * LATENT
            tl.store(log_sums + first_slot + heads, row_max + tl.log2(row_sum), mask=is_row)
        attended = (total * (1 / row_sum)[None, :]).to(dtype)
        store_heads(target + heads * LATENT, is_row, tl.trans(attended), 0, LATENT)


def attend_latents(
    latent_queries: Tensor, rotary_queries: Tensor, pool: Tensor, batch: AttentionBatch, scale: float
) -> Tensor:
    """Run the work items of `batch.plan`. Rows outside it, such as a CUDA graph's padding, stay unwritten."""
    assert batch.plan is not None
    work, launch = batch.plan
    _, num_heads, latent_size = latent_queries.shape
    rotary_size = rotary_queries.shape[2]
    num_groups = num_head_groups(num_heads, launch.tilings[DECODES])
    output = torch.empty_like(latent_queries)
    partials = output.new_empty((max(launch.num_partials, 1), num_heads, latent_size))
    log_sums = output.new_empty(partials.shape[:2], dtype=torch.float32)
    for section in (DECODES, PROMPTS):
        num_items = launch.num_items[section]
        if not num_items:
            continue
        tiles = launch.tilings[section]
        latent_attention_kernel[(num_items * num_groups,)](
            output,
            partials,
            log_sums,
            latent_queries,
            rotary_queries,
            readable(pool),
            batch.key_starts,
            batch.key_ends,
            batch.block_ids,
            work,
            section,
            scale,
            GROUPS=num_groups,
            GROUP=num_heads // num_groups,
            LATENT=latent_size,
            LATENT_PAD=padded_width(latent_size),
            ROTARY=rotary_size,
            ROTARY_PAD=padded_width(rotary_size),
            BLOCK_SIZE=pool.shape[1],
            TILE_ROWS=tiles.rows,
            TILE_KEYS=tiles.keys,
            num_warps=tiles.num_warps,
            num_stages=tiles.num_stages,
        )
    if launch.num_merges:
        merge_kernel[(launch.num_merges * num_heads,)](
            output,
            partials,
            log_sums,
            work,
            None,  # no sinks
            HEADS=num_heads,
            HEAD_SIZE=latent_size,
            HEAD_PAD=triton.next_power_of_2(latent_size),
        )
    return output
