"""Latent and indexed attention, compiled for sm_90. `test_kernels.py` has one more shape of each."""

from dataclasses import replace

import pytest
import torch

from despina.engine.ops.cuda import indexer
from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.interface import MAX_SHORT_CHUNK
from despina.engine.ops.self_test import compare_with_reference
from despina.engine.request import Prompt
from tests.support.attention_shapes import INDEXED_OPS, INDEXED_SHAPES, LATENT_OPS, LATENT_SHAPES
from tests.support.cases import TEXT_CASES
from tests.support.emulated_loads import Loaded
from tests.support.harness import run_prompts
from tests.support.oracle import Case, logprob_errors

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("name", ["GLM-4 MoE Lite", "Mistral Small 4 with FP8 KV"])
def test_the_latent_kernels_equal_the_reference(name, gpu):
    for op in LATENT_OPS:
        compare_with_reference(op, KERNEL_OPS, replace(LATENT_SHAPES[name], device=CUDA))


@pytest.mark.parametrize("name", ["DeepSeek-V3.2 on 2 ranks with FP8 KV", "Qwen4"])
def test_the_indexed_kernels_equal_the_reference(name, gpu):
    for op in INDEXED_OPS:
        compare_with_reference(op, KERNEL_OPS, replace(INDEXED_SHAPES[name], device=CUDA))


def test_queries_take_turns_if_their_scores_would_not_fit(gpu, monkeypatch):
    monkeypatch.setattr(indexer, "MAX_INDEX_SCORES", 600)
    compare_with_reference(
        "choose_keys", KERNEL_OPS, replace(INDEXED_SHAPES["GLM-5 on 8 ranks"], device=CUDA)
    )
    assert gpu.launches["top_keys_kernel"] > 2


@pytest.mark.usefixtures("short_loads")
@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        ("deepseek_r1", "bfloat16", 0.25),
        ("qwen4_exp_text", "bfloat16", 0.25),
        ("glm_moe_dsa", "float32", 1e-3),  # Rounding would change which 8 keys it reads, and so its answer.
    ],
)
def test_a_model_is_captured_and_gives_transformers_answers(name, dtype, tolerance, gpu, tiny, oracle):
    loaded = Loaded(gpu, tiny(name), dtype=dtype, num_gpu_blocks_override=128)
    loaded.check_against(oracle(name), TEXT_CASES[1:], tolerance)
    loaded.check_graphs_equal_eager_steps()


@pytest.mark.usefixtures("short_loads")
def test_a_long_chunk_is_expanded_alone_and_beside_a_short_one(gpu, tiny, oracle):
    limits = {"max_model_len": 1024, "max_num_batched_tokens": 1024, "num_gpu_blocks_override": 128}
    loaded = Loaded(gpu, tiny("deepseek_r1"), **limits)
    long_case = Case("a b " * (MAX_SHORT_CHUNK // 4 + 5))
    for cases in ([long_case], [long_case, TEXT_CASES[2]]):
        gpu.launches.clear()
        prompts = [Prompt(oracle("deepseek_r1").answer(case, 1).prompt_ids) for case in cases]
        for case, answer in zip(cases, run_prompts(loaded.core, prompts, 3), strict=True):
            assert logprob_errors(answer, oracle("deepseek_r1").score(case, answer.token_ids)).median() < 0.25
        assert gpu.launches["expanded_attention_kernel"] == 2
