"""The kernels of indexed attention, compiled for sm_90. `test_kernels.py` has them at GLM-5's shapes."""

from dataclasses import replace

import pytest
import torch

from despina.engine.ops.cuda import indexer
from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.self_test import compare_with_reference
from tests.support.indexed_shapes import INDEXED_OPS, INDEXED_SHAPES

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("name", ["DeepSeek-V3.2 with FP8 KV", "Qwen4"])
def test_the_kernels_equal_the_reference(name, gpu):
    shapes = replace(INDEXED_SHAPES[name], device=CUDA)
    for op in INDEXED_OPS:
        compare_with_reference(op, KERNEL_OPS, shapes)


def test_queries_take_turns_if_their_scores_would_not_fit(gpu, monkeypatch):
    monkeypatch.setattr(indexer, "MAX_SCORES", 600)
    shapes = replace(INDEXED_SHAPES["GLM-5"], device=CUDA)
    compare_with_reference("choose_keys", KERNEL_OPS, shapes)
    assert gpu.launches["top_keys_kernel"] > 2
