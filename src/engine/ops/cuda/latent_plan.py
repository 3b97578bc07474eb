"""Tiles latent attention, and divides a step's work among the programs of its kernel."""

from dataclasses import replace

import numpy as np
import torch

from despina.engine.ops.cuda import tiling
from despina.engine.ops.cuda.attention_plan import ROW_SIZE, Launch, SplitKVPlanner
from despina.engine.ops.cuda.tiling import Tiling
from despina.engine.ops.interface import MAX_SHORT_CHUNK, AttentionPlan, KeyRanges, OpShapes, Upload

_MAX_GROUP = 32  # heads in one program, whose sums of 512 dimensions take half of its registers


def latent_tilings(capability: int, dtype: torch.dtype, num_heads: int) -> tuple[Tiling, Tiling]:
    """Choose the tilings for decodes and for short prompts. From sm_80 on, each fits with a latent of 512."""
    if capability < 80 or dtype == torch.float32:  # without tensor cores
        plain = Tiling(rows=16, keys=16, num_warps=8, num_stages=1)
        return plain, plain
    if capability != 90:  # sm_100's asynchronous products would keep more copies of a tile than fit
        has_room = capability in (80, 100)
        narrow = Tiling(rows=16, keys=32, num_warps=8, num_stages=3 if has_room else 2)
        return narrow, narrow
    # The keys are the rows of both products, and an asynchronous product has 64 rows.
    wide = Tiling(rows=_MAX_GROUP, keys=64, num_warps=8, num_stages=2)
    if num_heads <= 16:
        return wide._replace(rows=16, num_warps=4), wide
    return wide, wide


def num_head_groups(num_heads: int, tiles: Tiling) -> int:
    """Count the fewest equal groups of heads that each fit a tile. Each group reads the keys for itself."""
    num_groups = 1
    while num_heads % num_groups or num_heads // num_groups > tiles.rows:
        num_groups += 1
    return num_groups


class LatentPlanner(SplitKVPlanner):
    """Plans a step's decodes and short chunks. A group of heads takes the place of a KV head."""

    def __init__(self, shapes: OpShapes) -> None:
        tilings = latent_tilings(tiling.gpu_of(shapes.device).capability, shapes.dtype, shapes.num_heads)
        num_groups = num_head_groups(shapes.num_heads, tilings[0])
        super().__init__(replace(shapes, num_kv_heads=num_groups), tilings)

    def plan(self, ranges: KeyRanges, upload: Upload) -> AttentionPlan:
        """Leave out the long chunks, which come last and are expanded."""
        num_seqs = np.count_nonzero(np.diff(ranges.query_starts) <= MAX_SHORT_CHUNK)
        num_tokens = ranges.query_starts[num_seqs]
        if not num_seqs:
            nothing = Launch(self._tilings, num_items=(0, 0), num_merges=0, num_partials=0)
            return AttentionPlan(upload(np.zeros((1, ROW_SIZE), np.int32)), nothing)
        short = KeyRanges(
            query_starts=ranges.query_starts[: num_seqs + 1],
            key_starts=ranges.key_starts[:num_tokens],
            key_ends=ranges.key_ends[:num_tokens],
            table_starts=ranges.table_starts[:num_seqs],
        )
        return super().plan(short, upload)
