"""Latent and indexed attention against transformers, on tiny checkpoints."""

import json
from functools import cache

import pytest
import torch

from despina import LoadError
from despina.engine.kv_cache.pool import KVLayout
from despina.engine.layers import latent_attention
from despina.engine.ops.interface import MAX_SHORT_CHUNK
from despina.engine.ops.quantized_weight import FP8
from tests.support.adapters import adapted_oracle
from tests.support.attention_models import ATTENTION_MODELS, INDEXED_MEDIA_MODELS
from tests.support.cases import QWEN_VL_CASES, TEXT_CASES
from tests.support.checkpoints import edited_copy
from tests.support.harness import Harness, run_prompts
from tests.support.oracle import Case, Oracle, assert_matches, logprob_errors

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
every_model = pytest.mark.parametrize("name", ATTENTION_MODELS)
every_form = pytest.mark.parametrize("name", ["deepseek_r1", "glm_moe_dsa", "qwen4_exp_text"])
STEPS = 12
LONG_CASE = Case("".join(chr(33 + number * number % 89) for number in range(MAX_SHORT_CHUNK + 90)))


def cases_of(name):
    return QWEN_VL_CASES if name in INDEXED_MEDIA_MODELS else TEXT_CASES


@pytest.fixture(scope="module")
def harness(tiny):
    return cache(lambda name: Harness(tiny(name)))


@pytest.mark.device
@every_model
def test_in_a_batch_in_chunks_and_from_the_prefix_cache(name, harness, oracle):
    for token_budget in (2048, 7):
        core = harness(name).new_core(block_size=4, token_budget=token_budget)
        harness(name).check(core, cases_of(name), oracle(name), STEPS)
    num_cached = core.scheduler.counts.num_cached_tokens
    harness(name).check(core, cases_of(name), oracle(name), STEPS)
    assert core.scheduler.counts.num_cached_tokens > num_cached


@pytest.mark.device
@every_model
def test_after_a_preemption(name, harness, oracle):
    cases = cases_of(name)
    core = harness(name).tight_core(cases, block_size=4, spare_blocks=3, token_budget=24)
    extra = cases[-1:] * 12 if name.startswith("qwen4") else []  # recurrent states free blocks as they go
    harness(name).check(core, cases + extra, oracle(name), 2 * STEPS)
    assert core.scheduler.counts.num_preemptions > 0


@pytest.mark.parametrize("name", ["deepseek_v32", "qwen4_exp_text"])
def test_those_prompts_are_long_enough_for_the_choice_to_matter(name, tiny, oracle, tmp_path):
    all_keys = {"index_topk" if name == "deepseek_v32" else "indexer_budget": 512}
    dense = Oracle(edited_copy(tiny(name), tmp_path, "config.json", **all_keys))
    first, second = (one.answer(TEXT_CASES[0], STEPS).logprobs[0] for one in (oracle(name), dense))
    assert (first - second).abs().max() > 0.1


@every_form
def test_the_reference_ops(name, tiny, oracle, monkeypatch):
    monkeypatch.setenv("DESPINA_OPS", "reference")
    harness = Harness(tiny(name))
    harness.check(harness.new_core(token_budget=13), TEXT_CASES, oracle(name), STEPS)


@every_form
def test_a_cpu_replays_its_decodes(name, harness, oracle):
    decoder = harness(name).model.decoder
    assert (decoder.capture_obstacle, decoder.replay_obstacle) == (None, None)
    core = harness(name).new_core()
    core.runner.capture_graphs(harness(name).model.ops.record)
    assert core.runner.graphs
    harness(name).check(core, TEXT_CASES, oracle(name), STEPS)


@pytest.mark.device
@pytest.mark.parametrize("name", ["deepseek_r1", "glm4_moe_lite", "mistral4"])
def test_a_long_chunk_expands_its_keys_in_parts_beside_short_ones(name, harness, oracle, monkeypatch):
    monkeypatch.setattr(latent_attention, "KEYS_AT_ONCE", 250)
    lengths = []
    expand = latent_attention.UpProjection.expand

    def noting_expand(self, latents, row):
        lengths.append(len(latents))
        return expand(self, latents, row)

    monkeypatch.setattr(latent_attention.UpProjection, "expand", noting_expand)
    after_a_prefix = Case(LONG_CASE.text[:50] + LONG_CASE.text[::-1])
    core = harness(name).new_core()
    harness(name).check(core, [TEXT_CASES[0], LONG_CASE, TEXT_CASES[2]], oracle(name), 2)
    harness(name).check(core, [after_a_prefix], oracle(name), 2)
    assert max(lengths) == 250
    assert core.scheduler.counts.num_cached_tokens == 48


def test_only_latents_and_index_keys_are_kept(harness):
    def numbers_per_token(name):
        return KVLayout.of(harness(name).model.decoder.spec, 16, torch.int8).bytes_per_token(in_window=False)

    row = 32 + 8
    assert numbers_per_token("deepseek_r1") == 2 * row
    assert numbers_per_token("glm_moe_dsa") == 4 * row + row  # two indexers' keys of 16 fit in one more row


def rounded(x, scale):
    return (x / scale).to(FP8).float() * scale


@pytest.mark.parametrize(
    ("name", "cases"),
    [
        ("deepseek_r1", [TEXT_CASES[0], LONG_CASE]),
        ("glm_moe_dsa", [Case("rain")]),  # with more tokens, rounding could change an indexer's choice
    ],
)
def test_an_fp8_cache_equals_transformers_with_rounded_latents(name, cases, tiny, oracle):
    scale = 0.05
    harness = Harness(tiny(name), kv_cache_dtype="fp8")
    harness.model.decoder.set_kv_scales(dict.fromkeys(range(4), (scale, 1.0)))
    rounding = Oracle(tiny(name))
    for layer in rounding.model.model.layers:
        attention = layer.self_attn
        attention.expand_kv = lambda *kept, expand=attention.expand_kv: expand(
            *(rounded(x, scale) for x in kept)
        )
    for case, answer in zip(cases, harness.run(harness.new_core(), cases, 3), strict=True):
        assert logprob_errors(answer, rounding.score(case, answer.token_ids)).max() < 0.01
        assert logprob_errors(answer, oracle(name).score(case, answer.token_ids)).max() > 0.03


def test_qwen4_applies_the_scales_of_an_fp8_cache(tiny, oracle):
    harness = Harness(tiny("qwen4_exp_text"), kv_cache_dtype="fp8")
    harness.model.decoder.set_kv_scales(dict.fromkeys(range(4), (0.05, 0.02)))
    (answer,) = harness.run(harness.new_core(), [Case("rain")], 2)
    expected = oracle("qwen4_exp_text").score(Case("rain"), answer.token_ids)
    assert 1e-4 < logprob_errors(answer, expected).max() < 0.5


def test_float16_on_a_cpu_with_an_indexer_whose_weights_stay_in_float32(tiny, oracle):
    harness = Harness(tiny("glm_moe_dsa"), dtype="float16")
    (answer,) = harness.run(harness.new_core(), [Case("rain")], 3)
    assert logprob_errors(answer, oracle("glm_moe_dsa").score(Case("rain"), answer.token_ids)).max() < 0.1


def test_a_load_rounds_neither_the_up_projection_nor_the_weights_of_an_indexers_heads(tiny, oracle):
    harness = Harness(tiny("glm_moe_dsa"), quantization="fp8")
    ours = harness.model.decoder.model.model.layers[0].self_attn
    theirs = oracle("glm_moe_dsa").model.model.layers[0].self_attn
    is_exact = {}
    for path in ("kv_b_proj", "indexer.weights_proj", "indexer.wk"):
        original = theirs.get_submodule(path)
        x = torch.eye(original.in_features)
        is_exact[path] = torch.allclose(ours.get_submodule(path)(x), original(x), atol=1e-5)
    assert is_exact == {"kv_b_proj": True, "indexer.weights_proj": True, "indexer.wk": False}


@every_form
def test_lora_on_all_of_attention_beside_the_base_model(name, tiny, oracle, tmp_path):
    targets = r".*self_attn\.(\w+_proj\w*|indexer\.(w[qk]\w*|\w+_proj))"
    adapted = adapted_oracle(tiny(name), tmp_path, 0, target_modules=targets)
    harness = Harness(tiny(name), {"own": tmp_path})
    for case in [TEXT_CASES[0], LONG_CASE] if name == "deepseek_r1" else TEXT_CASES[:1]:
        answers = run_prompts(harness.new_core(), [harness.prompt(case)] * 2, 4, adapters=[0, 1])
        for answer, expected in zip(answers, (oracle(name), adapted), strict=True):
            assert_matches(answer.token_ids, answer.logprobs, expected.answer(case, 4))


def test_a_block_that_would_cut_a_pool_is_refused(tiny):
    with pytest.raises(LoadError, match="`block_size` is 5; it must be a multiple of 2"):
        Harness(tiny("qwen4_exp_text"), block_size=5)


@pytest.mark.parametrize(
    ("model_type", "name"), [("deepseek_v41", "DeepSeek-V4"), ("glm5_next", "GLM-5.3-Flash")]
)
def test_a_model_that_fits_neither_kind_is_refused_by_name_whatever_its_weights(model_type, name, tmp_path):
    config = {"model_type": model_type, "quantization_config": {"quant_method": "fp8", "expert_dtype": "fp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(LoadError, match=f"is not supported: {name} "):
        Harness(tmp_path)
