"""`speculative_config`, and the draft models that it loads."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from despina import LoadError
from despina.engine.config.settings import parse_settings, read_model_json
from despina.engine.request import Prompt, Request, Sampling
from tests.support.adapters import adapted_oracle
from tests.support.speculation import Scripted, assert_same, load_core, run

REQUESTS = [Request(at, Prompt([5, 6, at]), 30, Sampling(at / 2, seed=at, num_logprobs=1)) for at in range(3)]


def parsed(config):
    return parse_settings({"model": "big", "speculative_config": config}).speculation


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"method": "ngram", "num_speculative_tokens": "5"}, ("ngram", 5, 2, 5)),
        ('{"model": "[ngram]", "prompt_lookup_max": 1}', ("ngram", 4, 1, 1)),
        ({"method": "ngram", "prompt_lookup_min": 8, "disable_by_batch_size": 4}, ("ngram", 4, 8, 8)),
        (
            {"model": "small", "num_speculative_tokens": 3, "draft_tensor_parallel_size": 1},
            ("draft_model", 3, 2, 5),
        ),
        ({"method": "qwen3_next_mtp", "num_speculative_tokens": 2}, ("mtp", 2, 2, 5)),
        ({"method": "deepseek_mtp", "model": "big"}, ("mtp", 4, 2, 5)),
        ({"model": "small", "num_speculative_tokens": 0}, None),
        ({"enforce_eager": True}, None),
        (None, None),
    ],
)
def test_vllms_forms(config, expected):
    own = parsed(config)
    assert (
        own and (own.method, own.num_speculative_tokens, own.prompt_lookup_min, own.prompt_lookup_max)
    ) == expected


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (
            {"method": "eagle3", "model": "head", "parallel_drafting": True},
            "the method `eagle3` is not supported",
        ),
        ({"method": "draft_model"}, "needs a `model`"),
        ({"method": "ngram", "model": "small"}, "takes no `model`"),
        ({"prompt_lookup_min": 4, "prompt_lookup_max": 3}, "`prompt_lookup_min` is 4, over"),
        ({"num_speculative_tokens": -1}, "`num_speculative_tokens` cannot be -1"),
        ({"num_speculative_token": 1}, "did you mean `num_speculative_tokens`"),
    ],
)
def test_mistakes_are_named(config, cause):
    with pytest.raises(LoadError, match=cause):
        parsed(config)


def test_a_drafts_folder_may_be_relative(tmp_path):
    (tmp_path / "small").mkdir()
    (tmp_path / "model.json").write_text('{"model": "big", "speculative_config": {"model": "small"}}')
    assert read_model_json(tmp_path / "model.json")["speculative_config"] == {
        "model": str(tmp_path / "small")
    }


@pytest.mark.parametrize(
    ("draft", "cause"),
    [("mistral", r"vocabulary of \d+ tokens differs .* the id of"), ("whisper", "media of its own")],
)
def test_a_draft_that_does_not_fit_fails_the_load(draft, cause, tiny):
    with pytest.raises(LoadError, match=f"the draft model .* cannot be used: .*{cause}"):
        load_core(tiny("llama"), {"model": str(tiny(draft))})


def check(core, requests, least_share):
    speculator, core.speculator, counts = core.speculator, None, core.scheduler.counts
    expected, core.speculator = run(core, requests), speculator
    for id_, answer in run(core, requests).items():
        assert_same(answer, expected[id_])
    assert counts.num_accepted_tokens >= least_share * counts.num_draft_tokens and counts.num_drafts > 5


def test_a_quantised_draft_for_a_quantised_model_is_replayed(tiny):
    config, calls = {"model": str(tiny("llama")), "quantization": "int8"}, []
    core = load_core(tiny("llama"), config, quantization="fp8")
    for runner in (core.runner, core.speculator.drafter.runner):
        assert runner.model.is_quantized
        runner.model.decoder.register_forward_hook(lambda *_: calls.append(1))
    check(core, REQUESTS, 0.3)
    assert len(calls) <= 3  # the prompts


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_draft_may_have_more_padding_and_fewer_positions(overlaps, tiny, tmp_path):
    weights = load_file(shutil.copytree(tiny("llama"), tmp_path, dirs_exist_ok=True) / "model.safetensors")
    table, config = weights["model.embed_tokens.weight"], json.loads((tmp_path / "config.json").read_text())
    weights["model.embed_tokens.weight"] = table.repeat(2, 1)[: len(table) + 60].clone()
    weights["model.embed_tokens.weight"][len(table) :] *= 1.1
    save_file(weights, tmp_path / "model.safetensors")
    config |= {"vocab_size": len(table) + 60, "max_position_embeddings": 20}
    (tmp_path / "config.json").write_text(json.dumps(config))
    core = load_core(tiny("llama"), {"model": str(tmp_path)})
    core.overlaps = overlaps
    check(core, REQUESTS, 0.3)


@pytest.mark.parametrize("overlaps", [False, True])
def test_the_base_model_drafts_for_an_adapter(overlaps, tiny, tmp_path):
    adapted_oracle(tiny("llama"), tmp_path, 0)
    core = load_core(tiny("llama"), {"model": str(tiny("llama"))}, {"own": tmp_path}, enable_lora=True)
    core.overlaps = overlaps
    check(
        core, [Request(at, Prompt([5, 6]), 30, Sampling(num_logprobs=1), adapter=at) for at in range(2)], 0.2
    )
    assert core.scheduler.counts.num_accepted_tokens < core.scheduler.counts.num_draft_tokens


@pytest.mark.parametrize("name", ["llama", "qwen2", "gemma3_text"])
@pytest.mark.parametrize(("context_length", "token_budget"), [(128, 32), (512, 32), (1024, 16)])
def test_a_small_token_budget_loads_and_changes_no_token(name, context_length, token_budget, tiny):
    """The load times steps at the end of the context, whose block tables must fit those of the graphs."""
    limits = {"max_model_len": context_length, "max_num_batched_tokens": token_budget}
    core = load_core(tiny(name), {"method": "ngram"}, **limits)
    answers = run(core, REQUESTS)
    core.speculator = None
    for id_, expected in run(core, REQUESTS).items():
        assert_same(answers[id_], expected)


def test_the_two_pools_share_the_memory(tiny):
    memory = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 1 << 20}
    core = load_core(tiny("llama"), {"model": str(tiny("qwen3"))}, **memory)
    pools = core.runner.pool, core.speculator.drafter.runner.pool
    assert pools[0].num_blocks == pools[1].num_blocks
    assert 0.95 * 2**20 < sum(pool.num_blocks * pool.layout.bytes_per_block for pool in pools) <= 2**20


@pytest.mark.parametrize("name", ["nemotron_h", "glm_moe_dsa"])
def test_a_cpu_replays_proposals_with_recurrent_states_and_with_an_indexer(name, tiny):
    core, calls = load_core(tiny(name), {"method": "ngram"}), []
    speculator, core.speculator = core.speculator, None
    expected = run(core, REQUESTS)
    speculator._proposers = [Scripted(expected)]
    core.speculator = speculator
    core.runner.model.decoder.register_forward_hook(lambda *_: calls.append(1))
    for id_, answer in run(core, REQUESTS).items():
        assert_same(answer, expected[id_])
    assert 0 < core.scheduler.counts.num_accepted_tokens < core.scheduler.counts.num_draft_tokens
    assert len(calls) <= 1  # the prompts
