"""Divides a step's attention into work items of about equal size. It runs on the host, once for all layers.

A tile is some consecutive queries of one sequence. A work item is a tile with a range of its keys, and runs
as one program for each KV head. A tile with more than its share of the step's keys is split into several
items, whose partial results a second kernel merges.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.engine.ops.cuda.tiling import Tiling, gpu_of, tilings
from despina.engine.ops.interface import AttentionPlan, KeyRanges, OpShapes, Upload

# The work table is int32 [rows, ROW_SIZE]. Row 0 holds the first and the end row of its three sections: the
# decode items, the prompt items and the merges.
ROW_SIZE = 8
_MIN_KEYS_PER_SPLIT = (128, 512)  # for decodes and prompts; with fewer, merging costs more than it saves
_SPARE_TILES = 8  # in a CUDA graph's grid, for prompts that end inside a tile; programs loop over any more
_MAX_MERGE_PROGRAMS = 8  # for each SM, in a CUDA graph


class WorkItems(NamedTuple):
    """The columns of the table's item rows."""

    first_token: np.ndarray
    num_tokens: np.ndarray
    table_start: np.ndarray
    key_start: np.ndarray
    key_end: np.ndarray
    unmasked_start: np.ndarray  # every query of the tile sees the keys from here
    unmasked_end: np.ndarray
    first_partial: np.ndarray  # the row of the partial results, or -1 for a tile that is not split


class Launch(NamedTuple):
    tilings: tuple[Tiling, Tiling]
    num_items: tuple[int, int]  # the grids for decodes and for prompts; 0 skips the launch
    num_merges: int
    num_partials: int


def _ceil_div(total: int, parts: int) -> int:
    return -(-total // parts)


def _enumerate_parts(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For counts of [2, 3], return the owners [0, 0, 1, 1, 1] and the indices [0, 1, 0, 1, 2]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


class SplitKVPlanner:
    def __init__(self, shapes: OpShapes) -> None:
        gpu, group_size = gpu_of(shapes.device), shapes.num_heads // shapes.num_kv_heads
        self._device = shapes.device
        self._tilings = tilings(gpu.capability, shapes.head_size, shapes.dtype, group_size)
        self._tile_tokens = [tiling.rows // group_size for tiling in self._tilings]
        self._wanted_items = [
            _ceil_div(tiling.programs_per_processor * gpu.num_processors, shapes.num_kv_heads)
            for tiling in self._tilings
        ]
        self._max_merges = _ceil_div(_MAX_MERGE_PROGRAMS * gpu.num_processors, shapes.num_heads)

    def plan(self, ranges: KeyRanges, upload: Upload) -> AttentionPlan:
        tiles, is_prompt = self._tiles(ranges)
        sections, merges, num_partials = [], [], 0
        for kind in range(2):
            items, own_merges, num_partials = self._split(tiles[:, is_prompt == kind], kind, num_partials)
            sections.append(items)
            merges += own_merges
        sections.append(np.concatenate([np.empty((0, ROW_SIZE), np.int32), *merges]))
        sizes = list(map(len, sections))
        header = np.zeros((1, ROW_SIZE), np.int32)
        header[0, :4] = np.cumsum([1, *sizes])
        work = np.concatenate([header, *sections], dtype=np.int32)
        launch = Launch(self._tilings, (sizes[0], sizes[1]), sizes[2], num_partials)
        return AttentionPlan(upload(work), launch)

    def narrow(self, plan: AttentionPlan, key_starts: Tensor, key_ends: Tensor) -> None:
        """Within a sequence, neither end of the ranges may fall from one query to the next."""
        items = plan.work[1 : 1 + sum(plan.launch.num_items)]
        column = dict(zip(WorkItems._fields, items.unbind(dim=1), strict=True))
        firsts = column["first_token"]
        lasts = firsts + column["num_tokens"] - 1
        # A mask is not enough for keys that were never written: a weight of zero times NaN is NaN.
        column["key_end"].clamp_(max=key_ends.index_select(0, lasts))
        column["key_end"].clamp_(min=column["key_start"].clone())  # a tile's last split may now be empty
        column["unmasked_start"].clamp_(min=key_starts.index_select(0, lasts))
        column["unmasked_end"].clamp_(max=key_ends.index_select(0, firsts))

    def reserve(self, max_tokens: int, max_queries: int) -> AttentionPlan:
        # Splitting adds at most the wanted number of items, and at least doubles those that it touches.
        has_prompts = max_queries > self._tile_tokens[0]
        decode_splits, prompt_splits = self._wanted_items[0], self._wanted_items[1] * has_prompts
        num_partials = 2 * (
            decode_splits * min(max_queries, self._tile_tokens[0])
            + prompt_splits * min(max_queries, self._tile_tokens[1])
        )
        if has_prompts:  # most of such a step's tokens are not decodes
            num_tiles = _ceil_div(max_tokens, self._tile_tokens[1]) + _SPARE_TILES
            num_items = (2 * decode_splits, num_tiles + prompt_splits)
        else:
            num_items = (max_tokens + decode_splits, 0)
        num_rows = 1 + 2 * max_tokens + decode_splits + prompt_splits  # a token has one tile and one merge
        work = torch.zeros(num_rows, ROW_SIZE, dtype=torch.int32, device=self._device)
        num_merges = min(max_tokens, self._max_merges)
        return AttentionPlan(work, Launch(self._tilings, num_items, num_merges, num_partials))

    def _tiles(self, ranges: KeyRanges) -> tuple[np.ndarray, np.ndarray]:
        """Cut `ranges` into tiles. Return them as unsplit work items, by column, and an is-prompt mask."""
        query_starts, starts, ends, table_starts = ranges
        counts = np.diff(query_starts)
        is_prompt = counts > self._tile_tokens[0]
        seqs, indices = _enumerate_parts(np.where(is_prompt, -(-counts // self._tile_tokens[1]), 1))
        firsts = query_starts[seqs] + indices * self._tile_tokens[1]
        sees_keys = starts < ends  # an empty range must not widen its tile's
        key_ends = np.maximum.reduceat(ends * sees_keys, firsts)
        key_starts = np.minimum.reduceat(np.where(sees_keys, starts, key_ends.max()), firsts)
        tiles = WorkItems(
            first_token=firsts,
            num_tokens=np.diff(firsts, append=query_starts[-1]),
            table_start=table_starts[seqs],
            key_start=np.minimum(key_starts, key_ends),
            key_end=key_ends,
            unmasked_start=np.maximum.reduceat(starts, firsts),
            unmasked_end=np.minimum.reduceat(ends, firsts),
            first_partial=np.full(len(firsts), -1),
        )
        return np.stack(tiles), is_prompt[seqs]

    def _split(
        self, tiles: np.ndarray, kind: int, first_partial: int
    ) -> tuple[np.ndarray, list[np.ndarray], int]:
        """Split the `tiles` of one launch. Return its item rows, its merge rows and the next free partial."""
        if not tiles.size:
            return tiles.T, [], first_partial
        tile, tile_keys = WorkItems(*tiles), self._tilings[kind].keys
        sizes = -((tile.key_start - tile.key_end) // tile_keys)  # in steps of the kernel's loop
        even_share = _ceil_div(int(sizes.sum()), self._wanted_items[kind])
        share = max(even_share, _MIN_KEYS_PER_SPLIT[kind] // tile_keys)
        merges = []
        if sizes.max() > share:
            num_splits = (-(-sizes // share)).clip(min=1)
            owners, indices = _enumerate_parts(num_splits)
            begin, end = (sizes[owners] * (indices + side) // num_splits[owners] for side in range(2))
            tiles, sizes = tiles[:, owners], end - begin
            item = WorkItems(*tiles)
            item.key_end[:] = np.minimum(item.key_end, item.key_start + end * tile_keys)
            item.key_start[:] += begin * tile_keys
            is_split = num_splits[owners] > 1
            partial_ends = first_partial + (item.num_tokens * is_split).cumsum()
            item.first_partial[is_split] = (partial_ends - item.num_tokens)[is_split]
            first_partial = int(partial_ends[-1])

            # A merge row is a token, its first partial, the distance between its partials, and their number.
            leaders, offsets = _enumerate_parts(item.num_tokens * (is_split & (indices == 0)))
            columns = np.zeros((ROW_SIZE, len(leaders)), np.int32)
            columns[0] = item.first_token[leaders] + offsets
            columns[1] = item.first_partial[leaders] + offsets
            columns[2], columns[3] = item.num_tokens[leaders], num_splits[owners[leaders]]
            merges.append(columns.T)
        # Largest first, so that the launch ends on small items.
        return tiles.T[np.argsort(-sizes, kind="stable")], merges, first_partial
