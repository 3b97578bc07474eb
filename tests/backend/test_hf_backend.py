"""Models in transformers' code, through the real server."""

import json

import pytest
import torch
from tritonclient.utils import InferenceServerException

from despina import Engine
from tests.backend.test_ranks import TWO_RANKS, check, share_held
from tests.support.adapters import adapted_oracle
from tests.support.cases import TEXT_CASES
from tests.support.oracle import Case, Oracle
from tests.support.server import add_model, assert_responses_match, text_of
from tests.support.sweep_models import save_tiny_model

GPT2 = "openai-community/gpt2"


def test_gpt2_gives_transformers_tokens(server, oracle):
    case = Case("The three largest cities of Japan are")
    with server.serving("gpt2", GPT2) as model:
        responses = server.ask_by("generate_stream", model, case, max_tokens=16, ignore_eos=True)
    assert_responses_match(responses, expected := oracle(GPT2).answer(case, 16))
    assert text_of(responses) == expected.text


def test_real_gpt2_passes_the_proof_in_bfloat16():
    with Engine(GPT2, dtype="bfloat16", num_gpu_blocks_override=8) as engine:
        assert engine.generate("One, two, three, four,", max_tokens=1).text == " five"


def test_sharding_that_changes_the_result_is_refused(server, tmp_path):
    """Gemma 3n's sparse activation takes a mean over the columns that its plan divides."""
    save_tiny_model("gemma3n_text", tmp_path, activation_sparsity_pattern=[0.95, 0.95, 0.0, 0.0])
    with pytest.raises(InferenceServerException, match=r"its logits differ|rank 1"):
        server.load("misplanned", tmp_path, TWO_RANKS)


def test_two_ranks_follow_the_models_own_plan(server, tmp_path):
    """OLMo 2's has all four kinds of layer: its attention gathers and splits, and its MLP does not."""
    size = 128 * torch.get_num_threads()  # so that each rank's MLP is fused
    folder = save_tiny_model("olmo2", tmp_path / "model", attention_bias=True, intermediate_size=size)
    adapted = adapted_oracle(
        folder, tmp_path / "adapter", 0, target_modules="all-linear", modules_to_save=["lm_head", "norm"]
    )
    add_model(server.repository, "planned", {"model": folder, "enable_lora": True, **TWO_RANKS})
    (server.repository / "planned/1/multi_lora.json").write_text(
        json.dumps({"own": str(tmp_path / "adapter")})
    )
    server.client.load_model("planned")
    try:
        check(server, "planned", TEXT_CASES, oracle := Oracle(folder))
        check(server, "planned", TEXT_CASES[:1], adapted, lora_name="own")
        assert share_held(server, oracle.model.parameters()) < 0.6
    finally:
        server.client.unload_model("planned")


def test_two_ranks_divide_the_heads(server, tmp_path):
    save_tiny_model("glm4_moe", tmp_path, attention_bias=True, use_qk_norm=True)
    with server.serving("heads", tmp_path, TWO_RANKS | {"model_impl": "transformers"}) as model:
        check(server, model, TEXT_CASES, Oracle(tmp_path))
