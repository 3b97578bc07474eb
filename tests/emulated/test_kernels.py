"""Every kernel's self-test, compiled for sm_90 in bfloat16, at the sizes of real models."""

from dataclasses import replace

import pytest
import torch

from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.quantized import FP8
from despina.engine.ops.self_test import SELF_TESTS, compare_with_reference
from tests.support.shapes import MIXER_OPS, real_mixer_shapes, real_shapes

CUDA = torch.device("cuda", 0)
LLAMA = real_shapes(128, torch.bfloat16, CUDA)
MIXERS = real_mixer_shapes(torch.bfloat16, CUDA)
ATTENTION = {
    "sinks": replace(LLAMA, head_size=64, rotary_size=64, num_heads=16, num_kv_heads=2, has_sinks=True),
    "head of two parts": replace(real_shapes(80, torch.bfloat16, CUDA), num_heads=2, num_kv_heads=2),
    "soft cap": replace(real_shapes(256, torch.bfloat16, CUDA), num_heads=4, num_kv_heads=2),
    "FP8 cache": replace(LLAMA, kv_dtype=FP8),
}


@pytest.mark.parametrize("name", SELF_TESTS)
def test_the_self_test(name, gpu):
    compare_with_reference(name, KERNEL_OPS, MIXERS if name in MIXER_OPS else LLAMA)
    assert gpu.launches


@pytest.mark.parametrize("shapes", ATTENTION.values(), ids=ATTENTION)
def test_other_kinds_of_attention(shapes, gpu):
    compare_with_reference("rotate_and_store", KERNEL_OPS, shapes)
    compare_with_reference("attend", KERNEL_OPS, shapes)
