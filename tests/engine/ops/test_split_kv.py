"""How the attention kernel's work is divided, and that no division changes its numbers."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from despina.engine.ops.cuda import attention_plan
from despina.engine.ops.cuda.attention_plan import SplitKVPlanner, WorkItems
from despina.engine.ops.cuda.tiling import Gpu, gpu_of
from tests.support.attention import attend_both_ways, causal, key_ranges, random_sequences
from tests.support.shapes import DEVICE, H100, SMALL_SHAPES, real_shapes

pytestmark = pytest.mark.device
K = 1024
LLAMA = real_shapes(128, torch.bfloat16, torch.device("cpu"))


@pytest.fixture(autouse=True)
def plans_for_an_h100(monkeypatch):
    monkeypatch.setattr(
        attention_plan, "gpu_of", lambda device: H100 if device.type == "cpu" else gpu_of(device)
    )


def sections(plan):
    """The decode items, the prompt items and the merges."""
    work = plan.work.cpu().numpy()
    return np.split(work, work[0, :4])[1:4]


def items_of(sequences):
    plan = SplitKVPlanner(LLAMA).plan(key_ranges(sequences)[0], torch.from_numpy)
    return [WorkItems(*rows.T) for rows in sections(plan)[:2]]


@pytest.mark.parametrize(
    "sequences",
    [[(1, K)] * 63 + [(1, 32 * K)], [(30, 32 * K + 30)], [(1, 2 * K)] * 64, [(1, 32 * K)], [(4, 32 * K)]],
    ids=["63 of 1k and one of 32k", "30 new on 32k", "64 of 2k", "one of 32k", "4 new on 32k"],
)
def test_an_h100_gets_enough_programs_and_none_with_twice_the_mean_work(sequences):
    (items,) = (one for one in items_of(causal(sequences)) if len(one.key_end))
    num_keys = items.key_end - items.key_start
    assert num_keys.sum() == sum(keys for _, keys in sequences)  # each key is read once for each KV head
    assert len(num_keys) * LLAMA.num_kv_heads >= H100.num_processors
    assert num_keys.max() <= 2 * num_keys.mean()


def test_a_long_context_is_split_in_a_batch_of_any_size():
    for count in (1, 33, 255, 511):
        decodes, _ = items_of(causal([(1, 256)] * count + [(1, 128 * K)]))
        num_keys = decodes.key_end - decodes.key_start
        assert num_keys.max() <= max(256, 1.1 * num_keys.sum() * LLAMA.num_kv_heads / (3 * 132))


def test_a_long_prompt_is_not_split_starts_with_its_largest_tiles_and_masks_only_its_diagonal():
    _, prompts = items_of(causal([(8 * K, 8 * K)]))
    assert (prompts.first_partial == -1).all() and (prompts.unmasked_start == 0).all()
    assert (prompts.key_end - prompts.unmasked_end < 32).all()
    assert (np.diff(-(-prompts.key_end // 128)) <= 0).all()


def test_any_step_fits_the_plan_that_its_graph_reserved(monkeypatch):
    for seed in range(400):
        rng = random.Random(seed)
        gpu = Gpu(rng.choice([75, 80, 89, 90]), rng.choice([40, 132]))
        monkeypatch.setattr(attention_plan, "gpu_of", lambda _, gpu=gpu: gpu)
        num_kv_heads, group_size = rng.choice([1, 8, 64]), rng.choice([1, 4, 7, 20])
        planner = SplitKVPlanner(
            replace(LLAMA, num_heads=num_kv_heads * group_size, num_kv_heads=num_kv_heads)
        )
        max_tokens = rng.choice([1, 16, 64, 512])
        max_queries = rng.choice([1, max_tokens])
        ranges, _ = key_ranges(random_sequences(rng, max_tokens, max_queries, 128 * K))
        plan, reserved = planner.plan(ranges, torch.from_numpy), planner.reserve(max_tokens, max_queries)
        assert len(plan.work) <= len(reserved.work)
        assert plan.launch.num_partials <= reserved.launch.num_partials
        needed, launched = ((*one.launch.num_items, one.launch.num_merges) for one in (plan, reserved))
        assert all(grid or not count for count, grid in zip(needed, launched, strict=True))


UNEVEN = {
    "short decodes and a long one": causal([(1, 40)] * 7 + [(1, 4500)]),
    "a few new tokens on a long prefix": causal([(1, 9), (30, 1100)]),
    "a few tokens for each request": causal([(1, 300), (3, 700), (5, 20), (4, 4)]),
    "a window": causal([(1, 900), (40, 700)], sliding_window=560),
}


@pytest.mark.parametrize("sequences", UNEVEN.values(), ids=UNEVEN)
def test_split_keys_give_the_references_numbers(sequences):
    shapes = replace(SMALL_SHAPES["plain"], num_heads=3, num_kv_heads=1)
    actual, expected, plan = attend_both_ways(shapes, sequences)
    assert plan.launch.num_merges > 0
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_a_graphs_fixed_grid_gives_the_references_numbers_on_any_ranges(seed):
    """The grid is cut to one work item, so that each program loops."""

    def into_a_graph(planner, plan):
        reserved = planner.reserve(48, 48)
        reserved.work[: len(plan.work)] = plan.work
        small = reserved.launch._replace(num_items=(1, 1), num_merges=1)
        return reserved._replace(launch=small) if seed % 2 else reserved

    shapes = SMALL_SHAPES[["odd sizes", "head of two parts", "one big group"][seed % 3]]
    sequences = random_sequences(random.Random(seed), 48, 48, 700)
    actual, expected, _ = attend_both_ways(shapes, sequences, change_step=into_a_graph)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


def test_the_pool_may_be_narrower_than_the_queries():
    actual, expected, _ = attend_both_ways(
        SMALL_SHAPES["float16"], causal([(1, 300), (20, 50)]), torch.float8_e5m2
    )
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sequences", [[(1, K)] * 63 + [(1, 32 * K)], [(1, 5), (30, 32 * K + 30), (2 * K, 3 * K)]]
)
def test_uneven_batches_at_real_sizes(sequences):
    actual, expected, _ = attend_both_ways(replace(LLAMA, device=DEVICE), causal(sequences))
    torch.testing.assert_close(actual, expected, atol=2e-2, rtol=2e-2)
