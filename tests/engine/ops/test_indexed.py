"""The ops of indexed attention on a CPU. The models' tests compare them with transformers."""

from dataclasses import replace

import pytest
import torch

from despina.engine.ops.cpu.native import NATIVE_OPS
from despina.engine.ops.self_test import compare_with_reference
from tests.support.indexed_shapes import INDEXED_OPS, INDEXED_SHAPES


@pytest.mark.parametrize("name", INDEXED_SHAPES)
def test_the_c_kernels_equal_the_reference(name):
    shapes = replace(INDEXED_SHAPES[name], dtype=torch.float32)
    for op in INDEXED_OPS:
        compare_with_reference(op, NATIVE_OPS, shapes)
