"""Paged attention. One kernel, launched once for a step's decodes and once for its prompts."""

from functools import cache as memoise
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.interface import AttentionBatch, PagedKV

_MAX_SPLITS = 32
_MIN_KEYS_PER_SPLIT = 128
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["first_seq", "num_splits"])
def attention_kernel(
    output: tl.tensor,  # [tokens, heads, head_size]; with SPLIT, float32 [tokens, heads, splits, head_size]
    log_sums: tl.tensor,  # with SPLIT, [tokens, heads, splits]
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_starts: tl.tensor,
    key_starts: tl.tensor,
    key_ends: tl.tensor,
    block_ids: tl.tensor,
    table_starts: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    first_seq: tl.tensor,
    num_splits: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_PAD: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    CAPPED: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """One program takes one KV head of one sequence, and a tile of its queries or a split of its keys.

    A tile's rows are (query, head of the group) pairs, so the group shares each load of K and V.
    """
    seq = first_seq + tl.program_id(2)
    kv_head = tl.program_id(1)
    # A prompt's last tiles see the most keys, so they start first.
    tile = 0 if SPLIT else tl.num_programs(0) - 1 - tl.program_id(0)
    first_token = tl.load(query_starts + seq)
    num_rows = (tl.load(query_starts + seq + 1) - first_token) * GROUP
    if tile * TILE_ROWS >= num_rows:
        return

    rows = tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    is_row = rows < num_rows
    tokens = first_token + rows // GROUP
    heads = tokens.to(tl.int64) * (KV_HEADS * GROUP) + kv_head * GROUP + rows % GROUP
    dims = tl.arange(0, HEAD_PAD)
    is_dim = dims < HEAD_SIZE
    is_cell = is_row[:, None] & is_dim[None, :]
    query = tl.load(queries + heads[:, None] * HEAD_SIZE + dims[None, :], mask=is_cell, other=0.0)

    starts = tl.load(key_starts + tokens, mask=is_row, other=0)
    ends = tl.load(key_ends + tokens, mask=is_row, other=0)
    end = tl.max(ends, axis=0)
    start = tl.min(tl.where(starts < ends, starts, end), axis=0)
    if SPLIT:
        share = tl.cdiv(tl.cdiv(end - start, num_splits), TILE_KEYS) * TILE_KEYS
        start += tl.program_id(0) * share
        end = tl.minimum(end, start + share)
        ends = tl.minimum(ends, end)

    table = block_ids + tl.load(table_starts + seq)
    row_max = tl.full([TILE_ROWS], float("-inf"), tl.float32)
    row_sum = tl.zeros([TILE_ROWS], tl.float32)
    total = tl.zeros([TILE_ROWS, HEAD_PAD], tl.float32)
    for tile_start in range(start, end, TILE_KEYS):
        indices = tile_start + tl.arange(0, TILE_KEYS)
        is_key = indices < end
        blocks = tl.load(table + indices // BLOCK_SIZE, mask=is_key, other=0)
        slots = blocks.to(tl.int64) * BLOCK_SIZE + indices % BLOCK_SIZE
        offsets = (slots[:, None] * KV_HEADS + kv_head) * HEAD_SIZE + dims[None, :]
        is_stored = is_key[:, None] & is_dim[None, :]
        key = tl.load(keys + offsets, mask=is_stored, other=0.0)
        value = tl.load(values + offsets, mask=is_stored, other=0.0)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if CAPPED:  # tanh(x) = 2 sigmoid(2x) - 1
            scores = (2 * tl.sigmoid(scores * (2 * scale / soft_cap)) - 1) * (soft_cap * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        visible = (starts[:, None] <= indices[None, :]) & (indices[None, :] < ends[:, None])
        scores = tl.where(visible, scores, float("-inf"))

        new_max = tl.maximum(row_max, tl.max(scores, axis=1))
        shift = tl.where(new_max == float("-inf"), 0.0, new_max)  # a row may have seen no key yet
        weights = tl.exp2(scores - shift[:, None])
        decay = tl.exp2(row_max - shift)
        row_sum = row_sum * decay + tl.sum(weights, axis=1)
        total = tl.dot(weights.to(value.dtype), value, total * decay[:, None], input_precision="ieee")
        row_max = new_max

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    if SPLIT:
        heads = heads * num_splits + tl.program_id(0)
        tl.store(log_sums + heads, row_max + tl.log2(row_sum), mask=is_row)
    attended = (total / row_sum[:, None]).to(output.dtype.element_ty)
    tl.store(output + heads[:, None] * HEAD_SIZE + dims[None, :], attended, mask=is_cell)


@triton.jit(do_not_specialize=["num_splits"])
def merge_kernel(
    output: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    num_splits: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    HEAD_PAD: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Weigh the splits of one head of one token by their shares of the softmax."""
    head = tl.program_id(0).to(tl.int64)
    splits = tl.arange(0, MAX_SPLITS)
    dims = tl.arange(0, HEAD_PAD)
    is_split, is_dim = splits < num_splits, dims < HEAD_SIZE
    parts = head * num_splits + splits
    log_sum = tl.load(log_sums + parts, mask=is_split, other=float("-inf"))
    top = tl.max(log_sum, axis=0)
    weights = tl.exp2(log_sum - tl.where(top == float("-inf"), 0.0, top))
    is_cell = is_split[:, None] & is_dim[None, :]
    partial = tl.load(partials + parts[:, None] * HEAD_SIZE + dims[None, :], mask=is_cell, other=0.0)
    # The top split weighs 1, so the sum is below 1 only where there was no key at all.
    merged = tl.sum(partial * weights[:, None], axis=0) / tl.maximum(tl.sum(weights, axis=0), 1.0)
    tl.store(output + head * HEAD_SIZE + dims, merged.to(output.dtype.element_ty), mask=is_dim)


class _Tiling(NamedTuple):
    rows: int
    keys: int
    num_warps: int
    num_stages: int


def _tiling(head_bytes: int, group_size: int, decoding: bool) -> _Tiling:
    """Each fits the 99 KiB of shared memory that the smallest GPUs since Ampere give a program."""
    keys = 64 if head_bytes <= 256 else 32 if head_bytes <= 512 else 16
    if decoding:
        return _Tiling(max(16, triton.next_power_of_2(group_size)), keys, 4, 2)
    if head_bytes <= 256:
        return _Tiling(128, keys, 4 if head_bytes <= 128 else 8, 2)
    return _Tiling(64 if head_bytes <= 512 else 32, keys, 4, 2)


@memoise
def _programs_to_fill(device: torch.device) -> int:
    num_processors = (
        torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4
    )
    return 4 * num_processors


def attend(
    queries: Tensor, cache: PagedKV, batch: AttentionBatch, scale: float, soft_cap: float | None
) -> Tensor:
    _, num_heads, head_size = queries.shape
    _, block_size, num_kv_heads, _ = cache.keys.shape
    group_size = num_heads // num_kv_heads
    head_pad = max(16, triton.next_power_of_2(head_size))
    head_bytes = head_pad * queries.element_size()
    output = torch.empty_like(queries)

    def launch(target: Tensor, log_sums: Tensor | None, seqs: range, width: int, tiling: _Tiling) -> None:
        attention_kernel[(width, num_kv_heads, len(seqs))](
            target,
            log_sums,
            queries,
            cache.keys,
            cache.values,
            batch.query_starts,
            batch.key_starts,
            batch.key_ends,
            batch.block_ids,
            batch.table_starts,
            scale,
            soft_cap or 1.0,
            seqs.start,
            width,
            KV_HEADS=num_kv_heads,
            GROUP=group_size,
            HEAD_SIZE=head_size,
            HEAD_PAD=head_pad,
            BLOCK_SIZE=block_size,
            TILE_ROWS=tiling.rows,
            TILE_KEYS=tiling.keys,
            CAPPED=soft_cap is not None,
            SPLIT=log_sums is not None,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
        )

    if num_decodes := batch.num_decodes:
        tiling = _tiling(head_bytes, group_size, decoding=True)
        # A few long contexts would leave most of the GPU idle, so their keys are shared out.
        wanted = _programs_to_fill(queries.device) // (num_decodes * num_kv_heads)
        num_splits = min(wanted, _MAX_SPLITS, batch.max_keys // _MIN_KEYS_PER_SPLIT)
        if num_splits <= 1:
            launch(output, None, range(num_decodes), 1, tiling)
        else:
            log_sums = queries.new_empty((num_decodes, num_heads, num_splits), dtype=torch.float32)
            partials = log_sums.new_empty((*log_sums.shape, head_size))
            launch(partials, log_sums, range(num_decodes), num_splits, tiling)
            merge_kernel[(num_decodes * num_heads,)](
                output,
                partials,
                log_sums,
                num_splits,
                HEAD_SIZE=head_size,
                HEAD_PAD=head_pad,
                MAX_SPLITS=_MAX_SPLITS,
            )
    if batch.num_seqs > num_decodes:
        tiling = _tiling(head_bytes, group_size, decoding=False)
        num_tiles = triton.cdiv(batch.max_queries * group_size, tiling.rows)
        launch(output, None, range(num_decodes, batch.num_seqs), num_tiles, tiling)
    return output
