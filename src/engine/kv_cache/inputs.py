"""What a layer gets from the cache in a step: its pages, and its group's arrays in the form the ops take."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from despina.engine.kv_cache.group import KVGroup
from despina.engine.kv_cache.kinds.base import GroupArrays
from despina.engine.kv_cache.kinds.recurrent import StateArrays
from despina.engine.kv_cache.step import StepBounds
from despina.engine.ops.interface import AttentionBatch, AttentionPlan, PagedKV, StateBatch

_NO_SLOTS = torch.empty(0, dtype=torch.int32, device="cpu")  # for a kind to which a step writes nothing


class LayerCache(NamedTuple):
    """An attention layer's part of the KV pool, and the index of its KV group."""

    pages: PagedKV
    group: int
    index_pages: Tensor | None = None  # [blocks, pools, 1, size], if it has an indexer


class GroupInputs(NamedTuple):
    """A step's inputs for the attention of one KV group."""

    slots: Tensor  # int32 [tokens]: where each token's KV goes
    batch: AttentionBatch


class StepCache(NamedTuple):
    """All that one layer needs of the cache in a step."""

    pages: PagedKV
    slots: Tensor
    batch: AttentionBatch
    arrays: GroupArrays  # its kind's own, as tensors
    scales: tuple[float, float]  # by which an FP8 cache's keys and values are divided
    index_pages: Tensor | None = None


class UploadedArrays(NamedTuple):
    """The cache's arrays for one step, on the device."""

    query_starts: Tensor
    by_group: Sequence[GroupArrays]  # with tensors in their fields
    block_ids: Tensor  # the block tables of all groups and sequences, concatenated


def active_groups(groups: Sequence[KVGroup], bounds: StepBounds) -> list[int]:
    """List the KV groups whose attention a step runs."""
    return [index for index, group in enumerate(groups) if group.kind.max_keys(bounds)]


def attention_inputs(
    groups: Sequence[KVGroup],
    uploaded: UploadedArrays,
    bounds: StepBounds,
    plans: Mapping[int, AttentionPlan],
) -> dict[int, GroupInputs]:
    """Return the inputs of each group whose attention the step runs."""
    inputs = {}
    for index in active_groups(groups, bounds):
        arrays = uploaded.by_group[index]
        batch = AttentionBatch(
            query_starts=uploaded.query_starts,
            key_starts=arrays.key_starts,
            key_ends=arrays.key_ends,
            block_ids=uploaded.block_ids,
            table_starts=arrays.table_starts,
            num_decodes=bounds.num_decodes,
            max_queries=bounds.max_queries,
            max_keys=groups[index].kind.max_keys(bounds),
            plan=plans.get(index),
            long_chunks=bounds.long_chunks,
            are_whole=groups[index].kind.lasts_one_step,
        )
        slots = getattr(arrays, "slots", _NO_SLOTS)
        inputs[index] = GroupInputs(slots, batch)
    return inputs


def state_batch(uploaded: UploadedArrays, bounds: StepBounds) -> StateBatch | None:
    """Return the inputs of the recurrent ops, if the model has any."""
    for arrays in uploaded.by_group:
        if type(arrays) is StateArrays:
            return StateBatch(
                first_rows=uploaded.query_starts,
                block_ids=uploaded.block_ids,
                max_length=bounds.max_queries,
                **arrays._asdict(),
            )
    return None
