"""The attention kernels as encoders use them: many short texts, whose tokens also see the later ones."""

import random
from dataclasses import replace

import pytest
import torch

from despina.engine.ops.cuda import attention, hopper_attention
from despina.engine.ops.cuda.attention_plan import PROMPTS, SplitKVPlanner
from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.self_test import compare_with_reference
from tests.support.attention import attend_both_ways, bidirectional, key_ranges, upload
from tests.support.emulated_gpu import emulated_kernels
from tests.support.launches import recorded_launches
from tests.support.shapes import ENCODER_SHAPES, H100


def many_texts():
    """Texts on both sides of each tile's edge, some with a window, among 200 short ones."""
    rng = random.Random(0)
    short = [rng.randint(1, 16) for _ in range(200)]
    return bidirectional([*short, 17, 40, 128, 129]) + bidirectional([3, 30, 300], reach=64)


@pytest.mark.parametrize("name", ENCODER_SHAPES)
def test_many_texts_that_look_ahead(name):
    with recorded_launches(executes=True) as launches:
        actual, expected, plan = attend_both_ways(ENCODER_SHAPES[name], many_texts())
    torch.testing.assert_close(actual, expected, atol=0.04, rtol=0.02)
    kernels = [launch.function for launch in launches]
    assert kernels == [attention.attention_kernel, hopper_attention.attention_kernel]
    assert plan.launch.num_items[PROMPTS] == 9


def test_a_relative_bias_stays_out_of_the_kernel_that_lacks_it():
    shapes = replace(ENCODER_SHAPES["heads of 64"], has_relative_bias=True)
    with recorded_launches(executes=True) as launches:
        compare_with_reference("attend", KERNEL_OPS, shapes)
    assert {launch.function for launch in launches} == {attention.attention_kernel, attention.merge_kernel}


@pytest.mark.parametrize("capability", [75, 80, 89, 90, 100])
def test_a_graph_of_whole_texts_needs_no_merge(capability):
    with emulated_kernels(capability, H100.num_processors):
        planner = SplitKVPlanner(ENCODER_SHAPES["heads of 64"])
    assert planner.reserve(512, 512, are_whole=True).launch.num_merges == 0
    for lengths in ([512], [16], [1, 16, 495]):
        ranges, _ = key_ranges(bidirectional(lengths))
        assert planner.plan(ranges, upload).launch.num_merges == 0
    ranges, _ = key_ranges(bidirectional([513]))
    assert planner.plan(ranges, upload).launch.num_merges > 0
    assert planner.reserve(513, 513, are_whole=True).launch.num_merges > 0
