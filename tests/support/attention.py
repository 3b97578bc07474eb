"""Batches for the attention kernels, and their results beside the reference's."""

import numpy as np
import torch

from despina.engine.ops import reference
from despina.engine.ops.cuda.attention import attend
from despina.engine.ops.cuda.attention_plan import SplitKVPlanner
from despina.engine.ops.interface import AttentionBatch, KeyRanges, PagedKV
from tests.support.shapes import DEVICE


def upload(array):
    return torch.from_numpy(array).to(DEVICE)


def causal(sequences, sliding_window=None):
    """The ranges of each query, for (queries, keys) pairs."""
    return [
        [(max(0, end - (sliding_window or end)), end) for end in range(keys - queries + 1, keys + 1)]
        for queries, keys in sequences
    ]


def bidirectional(lengths, reach=None):
    """The ranges of each query of an encoder's texts. With a `reach`, it sees so many keys on each side."""
    sequences = []
    for length in lengths:
        own_reach = reach or length
        sequences.append([(max(0, at - own_reach), min(length, at + own_reach + 1)) for at in range(length)])
    return sequences


def key_ranges(sequences, block_size=16):
    widths = [max(end for _, end in ranges) // block_size + 1 for ranges in sequences]
    starts, ends = np.array([one for ranges in sequences for one in ranges]).T
    return KeyRanges(np.cumsum([0, *map(len, sequences)]), starts, ends, np.cumsum([0, *widths[:-1]])), widths


def random_sequences(rng, max_tokens, max_queries, max_keys):
    sequences = []
    while (room := max_tokens - sum(map(len, sequences))) and (not sequences or rng.random() < 0.9):
        queries = min(room, max_queries, rng.choice([1, 1, 1, 2, 5, 9, 40, 600]))
        keys = queries + int(max_keys ** rng.random())
        if rng.random() < 0.7:
            sequences += causal([(queries, keys)], rng.choice([None, None, 7, 300]))
        else:
            sequences.append([sorted(rng.choices(range(keys + 1), k=2)) for _ in range(queries)])
    return sequences


def attend_both_ways(shapes, sequences, kv_dtype=None, change_step=lambda planner, plan: plan):
    """The kernel's result and the reference's, from a pool that holds NaN wherever no key was written."""
    torch.manual_seed(0)
    ranges, widths = key_ranges(sequences, size := shapes.block_size)
    block_ids, heads = torch.randperm(sum(widths)), (shapes.num_kv_heads, shapes.head_size)
    pool = torch.full((2, sum(widths), size, *heads), torch.nan)
    for table, own in zip(block_ids.split(widths), sequences, strict=True):
        places = torch.arange(max(end for _, end in own))
        pool[:, table[places // size], places % size] = torch.randn(2, len(places), *heads)
    pool = pool.to(DEVICE, kv_dtype or shapes.dtype)
    queries = 3 * torch.randn(len(ranges.key_ends), shapes.num_heads, shapes.head_size).to(
        DEVICE, shapes.dtype
    )
    batch = AttentionBatch.from_host(ranges, block_ids.numpy(), planner := SplitKVPlanner(shapes), upload)
    batch.plan = change_step(planner, batch.plan)
    sinks = 4 + 3 * torch.randn(shapes.num_heads).to(DEVICE) if shapes.has_sinks else None
    arguments = (batch, shapes.head_size**-0.5, shapes.soft_cap, sinks)
    expected = reference.attend(queries, PagedKV(*pool.to(shapes.dtype)), *arguments)
    return attend(queries, PagedKV(*pool), *arguments), expected, batch.plan
