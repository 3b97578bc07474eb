"""Families, adapters and formats on several ranks. tests/backend/test_ranks.py has ranks in a server."""

import logging
import re
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from despina import DespinaError, Engine, LoadError
from tests.support.adapters import adapted_oracle
from tests.support.cases import CASES, MIXER_CASES, TEXT_CASES
from tests.support.checkpoints import randomise, text_model
from tests.support.harness import SMALL
from tests.support.oracle import Case, Oracle, assert_output_matches
from tests.support.quantized_checkpoints import HYBRID
from tests.support.ranks import engine_on_ranks
from tests.support.sweep_models import save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

LOADS_LATER = ("paligemma", "fuyu")
ADAPTERS = {
    "paligemma": {"target_modules": ["q_proj", "v_proj", "o_proj", "embed_tokens", "lm_head"]},
    "pixtral": {"modules_to_save": ["embed_tokens", "lm_head", "norm", "multi_modal_projector"]},
    "fuyu": {"target_modules": "all-linear", "modules_to_save": ["dense"], "bias": "all", "lora_bias": True},
    "mllama": {"target_modules": "all-linear"},
}


@pytest.fixture(autouse=True)
def log_of_the_load(caplog):
    caplog.set_level(logging.INFO, "despina")


def check(engine, cases, oracle, **sampling):
    sampling |= {"max_tokens": 8, "ignore_eos": True, "logprobs": 5}
    streams = [engine.stream(**case.request, **sampling) for case in cases]
    for case, stream in zip(cases, streams, strict=True):
        assert_output_matches(stream.result(), oracle.answer(case, 8))


def share_held(caplog, whole_decoder):
    """By rank 0, of the decoder's matrices."""
    held = int(re.findall(r"with ([\d,]+) of the decoder's weights", caplog.text)[-1].replace(",", ""))
    return held / sum(weight.numel() for weight in whole_decoder if weight.dim() == 2)


def decoder_weights(model):
    return {*model.model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}


def check_a_later_adapter(engine, checkpoint, case, folder):
    """First comes one that only rank 0 refuses, since it alone looks for tensors that have no place."""
    targets = ["q_proj", "o_proj", "query_key_value", "dense", "embed_tokens", "lm_head"]
    later = adapted_oracle(checkpoint, folder / "later", 1, target_modules=targets)
    weights = shutil.copytree(folder / "later", folder / "odd") / "adapter_model.safetensors"
    tensors = load_file(weights)
    tensors |= {name: 2 * tensor for name, tensor in tensors.items() if "lora_B" in name}
    save_file(tensors | {"score.weight": torch.zeros(1)}, weights)
    with pytest.raises(DespinaError, match=r"it holds score\.weight"):
        engine.load_lora_adapter("own", "odd", load_inplace=True)
    engine.load_lora_adapter("own", "later", load_inplace=True)
    check(engine, [case], later, lora_name="own")


def check_prompt_scores(engine, oracle):
    expected = oracle.answer(Case("the rain in the hat is thin, and that is that"), 3)
    token_ids = expected.prompt_ids + expected.token_ids
    output = engine.generate(prompt_token_ids=token_ids, prompt_logprobs=0, max_tokens=1)
    scores = [entry.logprob for step in output.prompt_logprobs[-3:] for entry in step.values()]
    assert scores == pytest.approx(expected.logprobs.max(dim=-1).values.tolist(), abs=1e-3)


@pytest.mark.parametrize("name", ADAPTERS)
def test_two_ranks_answer_as_one_does_with_half_the_weights_each(tiny, oracle, name, tmp_path, caplog):
    adapted = adapted_oracle(tiny(name), tmp_path, 0, **ADAPTERS[name])
    settings = {"enable_lora": True}
    if name in LOADS_LATER:
        settings["runtime_lora_dir"] = str(tmp_path)
    with engine_on_ranks(tiny(name), adapters={"own": str(tmp_path)}, **settings) as engine:
        check(engine, CASES[name], oracle(name))
        check(engine, CASES[name][:1], adapted, lora_name="own")
        if name in LOADS_LATER:
            check_a_later_adapter(engine, tiny(name), CASES[name][0], tmp_path)
        if name != "paligemma":  # whose prompt sees itself
            check_prompt_scores(engine, oracle(name))
    assert 0.5 <= share_held(caplog, decoder_weights(oracle(name).model)) < 0.56


def test_three_ranks_share_a_vocabulary_that_they_do_not_divide(tmp_path, caplog):
    sizes = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 96}
    torch.manual_seed(0)
    model, tokenizer = text_model(hf.LlamaConfig, vocab_size=320, tie_word_embeddings=True, **sizes)
    randomise(model)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with engine_on_ranks(tmp_path, num_ranks=3) as engine:
        check(engine, TEXT_CASES, Oracle(tmp_path))
    assert share_held(caplog, model.parameters()) == pytest.approx(1 / 3, abs=0.01)


@pytest.mark.parametrize(
    ("name", "is_parallel"), [("qwen3_vl_moe", True), ("qwen3_5_moe", True), ("gpt_oss", False)]
)
def test_experts_and_recurrent_layers(name, is_parallel, tiny, oracle):
    with engine_on_ranks(tiny(name), enable_expert_parallel=is_parallel) as engine:
        check(engine, MIXER_CASES[name], oracle(name))


@pytest.mark.parametrize("name", ["deepseek_r1", "glm_moe_dsa", "qwen4_exp_text"])
def test_latent_and_indexed_attention_are_sharded_by_head(name, tiny, oracle, caplog):
    with engine_on_ranks(tiny(name)) as engine:
        check(engine, TEXT_CASES, oracle(name))
    assert "Attention` is not sharded" not in caplog.text


@pytest.mark.parametrize(
    ("name", "way"),
    [
        ("gptq_act_order", "despina"),
        ("gptq_act_order", "transformers"),
        ("awq_moe", "despina"),
        ("mxfp4", "transformers"),
        (HYBRID, "auto"),
    ],
)
def test_scales_are_cut_with_their_weights(name, way, quantized, monkeypatch):
    monkeypatch.setenv("DESPINA_OPS", "reference")  # which round no activation
    with engine_on_ranks(quantized / name, model_impl=way) as engine:
        check(engine, TEXT_CASES[:2], Oracle(quantized / f"{name}_read"))


def test_sharding_that_changes_the_result_is_refused(tmp_path):
    """Gemma 3n's sparse activation takes a mean over the columns that its plan divides."""
    save_tiny_model("gemma3n_text", tmp_path, activation_sparsity_pattern=[0.95, 0.95, 0.0, 0.0])
    with pytest.raises(LoadError, match=r"its logits differ|rank 1"), engine_on_ranks(tmp_path):
        pass


def test_two_ranks_follow_the_models_own_plan(tmp_path, caplog):
    """OLMo 2's has all four kinds of layer: its attention gathers and splits, and its MLP does not."""
    size = 256 * torch.get_num_threads()  # so that each rank's MLP is fused
    folder = save_tiny_model("olmo2", tmp_path / "model", attention_bias=True, intermediate_size=size)
    adapter = tmp_path / "adapter"
    adapted = adapted_oracle(
        folder, adapter, 0, target_modules="all-linear", modules_to_save=["lm_head", "norm"]
    )
    oracle = Oracle(folder)
    with engine_on_ranks(folder, adapters={"own": str(adapter)}, enable_lora=True) as engine:
        check(engine, TEXT_CASES, oracle)
        check(engine, TEXT_CASES[:1], adapted, lora_name="own")
    assert share_held(caplog, oracle.model.parameters()) < 0.6


def test_two_ranks_divide_the_heads(tmp_path, caplog):
    """So each keeps half of a token's KV, and the same memory holds twice as many tokens."""
    save_tiny_model("glm4_moe", tmp_path, attention_bias=True, use_qk_norm=True)
    pool = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 4 << 20}
    settings = SMALL | pool | {"model_impl": "transformers"}
    Engine(tmp_path, device="cpu", **settings).close()
    with engine_on_ranks(tmp_path, **settings) as engine:
        check(engine, TEXT_CASES, Oracle(tmp_path))
    alone, divided = map(int, re.findall(r"KV for (\d+) tokens", caplog.text))
    assert divided == pytest.approx(2 * alone, rel=0.02)
