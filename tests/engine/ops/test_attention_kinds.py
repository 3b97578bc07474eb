"""The C kernels of latent and of indexed attention. The models' tests compare them with transformers."""

from dataclasses import replace

import pytest
import torch

from despina.engine.ops.cpu.native import NATIVE_OPS
from despina.engine.ops.self_test import compare_with_reference
from tests.support.attention_shapes import INDEXED_OPS, INDEXED_SHAPES, LATENT_OPS, LATENT_SHAPES


@pytest.mark.parametrize("name", LATENT_SHAPES)
def test_latent_attention_equals_the_reference(name):
    for op in LATENT_OPS:
        compare_with_reference(op, NATIVE_OPS, replace(LATENT_SHAPES[name], dtype=torch.float32))


@pytest.mark.parametrize("name", INDEXED_SHAPES)
def test_indexed_attention_equals_the_reference(name):
    for op in INDEXED_OPS:
        compare_with_reference(op, NATIVE_OPS, replace(INDEXED_SHAPES[name], dtype=torch.float32))
