"""Every kernel's self-test, compiled for sm_90 in 16 bits, at the head sizes of real models."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from despina.engine.ops import cuda, quantized_check
from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.interface import ExpertWeights, Gate
from despina.engine.ops.quantized_check import checked_experts, checked_outside_experts, checked_product
from despina.engine.ops.selection import checked_kernels
from despina.engine.ops.self_test import compare_with_reference
from tests.support.attention_shapes import INDEXED_OPS, INDEXED_SHAPES, LATENT_OPS, LATENT_SHAPES
from tests.support.quantized_forms import random_weight
from tests.support.shapes import ATTENTION_SHAPES, FUSED_NORMS, real_mixer_shapes, real_shapes

CUDA = torch.device("cuda", 0)
LLAMA = real_shapes(128, torch.bfloat16, CUDA)
MIXERS = real_mixer_shapes(torch.bfloat16, CUDA)


def check_linear_layer(form, like):
    """Run the load's check of a linear layer. A failure raises, as a slow path does here."""
    weight = random_weight(form, 128, 512)  # wide enough to be split
    if form == "fp8_block":  # as published, a block of rows shares its scales
        weight = replace(weight, scales=weight.scales[:1].repeat(128, 1))
    checked_product(KERNEL_OPS, weight.to(CUDA), None, like)


def check_experts(form, like):
    up = ExpertWeights(random_weight(form, 2 * 256, 128).to(CUDA), None, 2)
    down = ExpertWeights(random_weight(form, 2 * 128, 128).to(CUDA), None, 2)
    checked_experts(KERNEL_OPS, up, down, Gate("silu"), like)
    checked_outside_experts(KERNEL_OPS, up, down, Gate("silu"), like)


def test_every_kernel_passes_a_check_of_the_load(gpu, monkeypatch):
    """So a new kernel fails this test until a check launches it."""
    monkeypatch.setattr(quantized_check, "_passed", set())
    mixers = {name: getattr(MIXERS, name) for name in ("router", "gate", "states")}
    assert checked_kernels(replace(LLAMA, **FUSED_NORMS, **mixers)) == KERNEL_OPS
    for op in LATENT_OPS:
        compare_with_reference(op, KERNEL_OPS, replace(LATENT_SHAPES["DeepSeek-V3 on 8 ranks"], device=CUDA))
    for op in INDEXED_OPS:
        compare_with_reference(op, KERNEL_OPS, replace(INDEXED_SHAPES["GLM-5 on 8 ranks"], device=CUDA))
    like = torch.empty(0, dtype=torch.bfloat16, device=CUDA)
    for form in ("w4a16", "fp8", "fp8_block"):
        check_linear_layer(form, like)
    check_experts("fp8", like)  # the one form that an outside kernel takes too
    sources = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    assert set(gpu.launches) == set(re.findall(r"^def (\w+_kernel)\(", sources, re.MULTILINE))


@pytest.mark.parametrize("name", ["sinks", "two parts", "wide and capped", "FP8 KV"])
def test_other_kinds_of_attention(name, gpu):
    shapes = replace(ATTENTION_SHAPES[name], device=CUDA)
    compare_with_reference("rotate_and_store", KERNEL_OPS, shapes)
    compare_with_reference("attend", KERNEL_OPS, shapes)


def test_the_heads_norms_with_a_partial_rotation_and_an_fp8_cache(gpu):
    shapes = replace(ATTENTION_SHAPES["FP8 KV"], device=CUDA, rotary_size=32, **FUSED_NORMS)
    compare_with_reference("rotate_and_store", KERNEL_OPS, shapes)
