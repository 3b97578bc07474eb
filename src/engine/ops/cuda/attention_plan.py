"""Divides a step's attention into work items of about equal size. It runs on the host, once for all layers.

A tile is some consecutive queries of one sequence. A work item is a tile with a range of its keys, and runs
as one program for each KV head. A tile with more than its share of the step's keys is split into several
items, whose partial results a second kernel merges.
"""

from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from despina.engine.ops.cuda.tiling import Tiling, gpu_of, tilings
from despina.engine.ops.interface import AttentionPlan, KeyRanges, OpShapes, Upload

# The work table is int32 [rows, ROW_SIZE]. It has three sections: the decode items, the prompt items and the
# merges. Row 0 holds the first row of each, and the end of the last.
ROW_SIZE = 8
DECODES = 0
PROMPTS = 1
MERGES = 2
_NOT_SPLIT = -1
_MIN_KEYS_PER_SPLIT = (128, 512)  # for decodes and prompts; with fewer, merging costs more than it saves
_SPARE_TILES = 8  # in a CUDA graph's grid, for prompts that end inside a tile; programs loop over any more
_MAX_MERGE_PROGRAMS = 8  # for each SM, in a CUDA graph


_Counts = TypeVar("_Counts", int, np.ndarray)


class WorkItems(NamedTuple):
    """The columns of the table's item rows."""

    first_token: np.ndarray
    num_tokens: np.ndarray
    table_start: np.ndarray
    key_start: np.ndarray
    key_end: np.ndarray
    unmasked_start: np.ndarray  # every query of the tile sees the keys from here
    unmasked_end: np.ndarray
    first_partial: np.ndarray  # the row of the partial results, or _NOT_SPLIT


class Merges(NamedTuple):
    """The first columns of the table's merge rows. There is one for each token of a split tile."""

    token: np.ndarray
    first_partial: np.ndarray
    stride: np.ndarray  # from one of the token's partial results to the next
    num_splits: np.ndarray


class Launch(NamedTuple):
    """What the host needs to launch the kernels. The pairs are for DECODES and for PROMPTS."""

    tilings: tuple[Tiling, Tiling]
    num_items: tuple[int, int]  # in each grid; 0 skips the launch
    num_merges: int
    num_partials: int


class _Section(NamedTuple):
    """One launch's rows of the work table."""

    items: np.ndarray
    merges: np.ndarray
    end_partial: int  # the first row of partial results that is still free


_NO_ROWS = np.empty((0, ROW_SIZE), np.int32)


def _ceil_div(total: _Counts, parts: int) -> _Counts:
    return -(-total // parts)


def _enumerate_parts(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For counts of [2, 3], return the owners [0, 0, 1, 1, 1] and the indices [0, 1, 0, 1, 2]."""
    owners = np.arange(len(counts)).repeat(counts)
    starts = counts.cumsum() - counts
    indices = np.arange(len(owners)) - starts[owners]
    return owners, indices


def _merge_rows(items: WorkItems, is_first_split: np.ndarray, num_splits: np.ndarray) -> np.ndarray:
    """Make the merge rows of the split tiles, each of which is described by its first item."""
    counts = np.where(is_first_split, items.num_tokens, 0)
    leaders, offsets = _enumerate_parts(counts)
    merges = Merges(
        token=items.first_token[leaders] + offsets,
        first_partial=items.first_partial[leaders] + offsets,
        stride=items.num_tokens[leaders],
        num_splits=num_splits[leaders],
    )
    columns = np.zeros((ROW_SIZE, len(leaders)), np.int32)
    columns[: len(merges)] = merges
    return columns.T


def _largest_first(columns: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Turn the `columns` of work items into rows, sorted so that a launch ends on small items."""
    order = np.argsort(-sizes, kind="stable")
    return columns.T[order]


class SplitKVPlanner:
    """The GPU kernels' AttentionPlanner."""

    def __init__(self, shapes: OpShapes, own_tilings: tuple[Tiling, Tiling] | None = None) -> None:
        gpu = gpu_of(shapes.device)
        group_size = shapes.num_heads // shapes.num_kv_heads
        self._device = shapes.device
        self._tilings = own_tilings or tilings(gpu.capability, shapes.head_size, shapes.dtype, group_size)
        # Each of these is a pair too, for DECODES and for PROMPTS.
        self._tile_tokens = []
        self._wanted_items = []  # which keep the GPU busy
        for tiling in self._tilings:
            self._tile_tokens.append(tiling.rows // group_size)
            num_programs = tiling.programs_per_processor * gpu.num_processors
            self._wanted_items.append(_ceil_div(num_programs, shapes.num_kv_heads))
        max_merge_programs = _MAX_MERGE_PROGRAMS * gpu.num_processors
        self._max_merges = _ceil_div(max_merge_programs, shapes.num_heads)

    def plan(self, ranges: KeyRanges, upload: Upload) -> AttentionPlan:
        """Cut the step into tiles, split the large ones, and upload the work table."""
        tiles, is_prompt = self._tiles(ranges)
        decodes = self._split(tiles[:, ~is_prompt], DECODES, first_partial=0)
        prompts = self._split(tiles[:, is_prompt], PROMPTS, first_partial=decodes.end_partial)

        num_decodes = len(decodes.items)
        num_prompts = len(prompts.items)
        num_merges = len(decodes.merges) + len(prompts.merges)
        header = np.zeros((1, ROW_SIZE), np.int32)
        section_starts = np.cumsum([1, num_decodes, num_prompts, num_merges])
        header[0, :4] = section_starts
        parts = [header, decodes.items, prompts.items, decodes.merges, prompts.merges]
        work = np.concatenate(parts, dtype=np.int32)
        launch = Launch(
            tilings=self._tilings,
            num_items=(num_decodes, num_prompts),
            num_merges=num_merges,
            num_partials=prompts.end_partial,
        )
        return AttentionPlan(upload(work), launch)

    def narrow(self, plan: AttentionPlan, key_starts: Tensor, key_ends: Tensor) -> None:
        """Fit `plan` to the true ranges, on the device.

        Within a sequence, neither end of the ranges may fall from one query to the next.
        """
        num_items = sum(plan.launch.num_items)
        columns = plan.work[1 : 1 + num_items].unbind(dim=1)
        column = dict(zip(WorkItems._fields, columns, strict=True))
        firsts = column["first_token"]
        lasts = firsts + column["num_tokens"] - 1
        # A mask is not enough for keys that were never written: a weight of zero times NaN is NaN.
        column["key_end"].clamp_(max=key_ends.index_select(0, lasts))
        column["key_end"].clamp_(min=column["key_start"].clone())  # a tile's last split may now be empty
        column["unmasked_start"].clamp_(min=key_starts.index_select(0, lasts))
        column["unmasked_end"].clamp_(max=key_ends.index_select(0, firsts))

    def reserve(self, max_tokens: int, max_queries: int, are_whole: bool = False) -> AttentionPlan:
        """Allocate a plan that any step within these bounds fits.

        Splitting adds at most the wanted number of items. It at least doubles the tiles that it touches, so
        at most twice that number of items have partial results.
        """
        decode_tokens, prompt_tokens = self._tile_tokens
        decode_splits, prompt_splits = self._wanted_items
        # A whole sequence has as many keys as queries, which may be too few for any tile to be split.
        can_split = not are_whole or max_queries > _MIN_KEYS_PER_SPLIT[PROMPTS]
        if max_queries > decode_tokens:  # the step may have prompts, and then most of its tokens are theirs
            num_prompt_tiles = _ceil_div(max_tokens, prompt_tokens) + _SPARE_TILES
            num_items = (2 * decode_splits, num_prompt_tiles + prompt_splits)
        else:
            prompt_splits = 0
            num_items = (max_tokens + decode_splits, 0)
        decode_partials = 2 * decode_splits * min(max_queries, decode_tokens)
        prompt_partials = 2 * prompt_splits * min(max_queries, prompt_tokens)
        launch = Launch(
            tilings=self._tilings,
            num_items=num_items,
            num_merges=min(max_tokens, self._max_merges) if can_split else 0,
            num_partials=decode_partials + prompt_partials if can_split else 0,
        )
        # After the header, a token has at most one tile and one merge.
        num_rows = 1 + 2 * max_tokens + decode_splits + prompt_splits
        work = torch.zeros(num_rows, ROW_SIZE, dtype=torch.int32, device=self._device)
        return AttentionPlan(work, launch)

    def _tiles(self, ranges: KeyRanges) -> tuple[np.ndarray, np.ndarray]:
        """Cut `ranges` into tiles. Return them as unsplit work items, by column, and which are prompts'."""
        query_starts, starts, ends, table_starts = ranges
        decode_tokens, prompt_tokens = self._tile_tokens
        num_queries = np.diff(query_starts)
        is_prompt = num_queries > decode_tokens
        num_tiles = np.where(is_prompt, _ceil_div(num_queries, prompt_tokens), 1)
        seqs, indices = _enumerate_parts(num_tiles)
        firsts = query_starts[seqs] + indices * prompt_tokens

        # A tile's range covers those of its queries. An empty one must not widen it.
        sees_keys = starts < ends
        key_ends = np.maximum.reduceat(ends * sees_keys, firsts)
        real_starts = np.where(sees_keys, starts, key_ends.max())
        key_starts = np.minimum.reduceat(real_starts, firsts)
        tiles = WorkItems(
            first_token=firsts,
            num_tokens=np.diff(firsts, append=query_starts[-1]),
            table_start=table_starts[seqs],
            key_start=np.minimum(key_starts, key_ends),
            key_end=key_ends,
            unmasked_start=np.maximum.reduceat(starts, firsts),
            unmasked_end=np.minimum.reduceat(ends, firsts),
            first_partial=np.full(len(firsts), _NOT_SPLIT),
        )
        return np.stack(tiles), is_prompt[seqs]

    def _split(self, columns: np.ndarray, section: int, first_partial: int) -> _Section:
        """Split those of one launch's tiles, given by their `columns`, that have more than their share."""
        if not columns.size:
            return _Section(_NO_ROWS, _NO_ROWS, first_partial)
        tiles = WorkItems(*columns)
        # Sizes are counted in steps of the kernel's loop.
        keys_in_step = self._tilings[section].keys
        sizes = _ceil_div(tiles.key_end - tiles.key_start, keys_in_step)
        even_share = _ceil_div(int(sizes.sum()), self._wanted_items[section])
        least_share = _MIN_KEYS_PER_SPLIT[section] // keys_in_step
        share = max(even_share, least_share)
        if sizes.max() <= share:
            return _Section(_largest_first(columns, sizes), _NO_ROWS, first_partial)

        # Repeat each tile for each of its splits, and give each copy an even part of the steps.
        split_counts = _ceil_div(sizes, share).clip(min=1)
        owners, indices = _enumerate_parts(split_counts)
        num_splits = split_counts[owners]
        tile_sizes = sizes[owners]
        first_steps = tile_sizes * indices // num_splits
        end_steps = tile_sizes * (indices + 1) // num_splits
        columns = columns[:, owners]
        items = WorkItems(*columns)  # these are views, so the writes below change `columns`
        split_ends = items.key_start + end_steps * keys_in_step
        items.key_end[:] = np.minimum(items.key_end, split_ends)
        items.key_start[:] += first_steps * keys_in_step

        # Each item of a split tile gets a partial result for each of its tokens.
        is_split = num_splits > 1
        num_partials = items.num_tokens * is_split
        partial_ends = first_partial + num_partials.cumsum()
        partial_starts = partial_ends - items.num_tokens
        items.first_partial[is_split] = partial_starts[is_split]
        is_first_split = is_split & (indices == 0)
        return _Section(
            items=_largest_first(columns, end_steps - first_steps),
            merges=_merge_rows(items, is_first_split, num_splits),
            end_partial=int(partial_ends[-1]),
        )
