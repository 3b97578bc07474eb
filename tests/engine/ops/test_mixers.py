"""The ops of experts and recurrent layers: the reference against first principles, and the rest."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from despina.engine.ops import reference
from despina.engine.ops.cpu.native import BFLOAT16_OPS, NATIVE_OPS
from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.interface import ExpertWeights, Gate, PagedState, StateBatch
from despina.engine.ops.self_test import compare_with_reference, run_self_test
from tests.support.shapes import DEVICE, MIXER_OPS, MIXER_SHAPES, real_mixer_shapes

pytestmark = pytest.mark.device
CPU = torch.device("cpu")


@pytest.mark.parametrize("name", MIXER_OPS)
@pytest.mark.parametrize("shapes", MIXER_SHAPES.values(), ids=MIXER_SHAPES)
def test_kernels_agree_with_the_reference(name, shapes):
    compare_with_reference(name, KERNEL_OPS, shapes)
    compare_with_reference(name, NATIVE_OPS, shapes := replace(shapes, device=CPU, dtype=torch.float32))
    compare_with_reference(name, BFLOAT16_OPS, replace(shapes, precision=torch.bfloat16))


@pytest.mark.parametrize("name", MIXER_OPS)
def test_cpu_kernels_agree_at_real_sizes(name):
    shapes = real_mixer_shapes(torch.float32, CPU)
    assert run_self_test(name, NATIVE_OPS, shapes)
    compare_with_reference(name, NATIVE_OPS, shapes)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MIXER_OPS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_kernels_agree_at_real_sizes(name, dtype):
    compare_with_reference(name, KERNEL_OPS, real_mixer_shapes(dtype, DEVICE))


@pytest.mark.parametrize(
    ("ops", "device"), [(reference.REFERENCE_OPS, CPU), (NATIVE_OPS, CPU), (KERNEL_OPS, DEVICE)]
)
@pytest.mark.parametrize("num_tokens", [2, 7])
def test_experts_read_only_the_chosen_weights_and_keep_tokens_apart(ops, device, num_tokens):
    torch.manual_seed(0)
    x, scores = torch.randn(num_tokens, 16, device=device), torch.rand(num_tokens, 2, device=device)
    ids = torch.tensor([[3, 17], [17, 0], [5, 3]] * 3, dtype=torch.int32, device=device)[:num_tokens]
    up, down = torch.full((2, 20, 16, 16), torch.nan, device=device)
    up[[0, 3, 5, 17]], down[[0, 3, 5, 17]], x[-1] = *torch.randn(2, 4, 16, 16, device=device), torch.nan
    weights = [ops.pack_experts(ExpertWeights(one.flatten(0, 1), None, 20)) for one in (up, down)]
    output = ops.experts(x, ids, scores, *weights, Gate("silu", False), 0)
    for token in range(num_tokens - 1):
        parts = [
            score * down[at] @ F.silu(up[at] @ x[token])
            for at, score in zip(ids[token], scores[token], strict=True)
        ]
        torch.testing.assert_close(output[token], sum(parts), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_delta", [False, True])
def test_the_chunked_scan_is_the_recurrence(is_delta):
    torch.manual_seed(0)
    (queries, keys, values), (decays, rates) = torch.randn(3, 150, 1, 6), torch.rand(2, 150, 1)
    ones, state = torch.ones(150, dtype=torch.int32), PagedState(torch.randn(1, 1, 6, 6), 0)
    batch = StateBatch(0 * ones[:1], 150 * ones[:1], ones, ones, torch.arange(149, -1, -1), 0 * ones, 150)
    held = state.blocks[0, 0].clone()
    output = reference.scan(queries, keys, values, decays.log(), rates, is_delta, state, batch)
    if is_delta:
        queries, keys = F.normalize(queries, dim=-1) / 6**0.5, F.normalize(keys, dim=-1)
    for at, (query, key, value) in enumerate(zip(queries[:, 0], keys[:, 0], values[:, 0], strict=True)):
        held = held * decays[at]
        held = held + rates[at] * torch.outer(key, value - is_delta * (key @ held))
        torch.testing.assert_close(output[at, 0], query @ held, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(state.blocks[0, 0], held, rtol=1e-4, atol=1e-4)
