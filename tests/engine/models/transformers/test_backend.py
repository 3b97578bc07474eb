"""Language models in transformers' code: part of the sweep, the proof at load, and engine features."""

import json
import re
from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from despina import Engine, LoadError
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.models.registry import load_family
from despina.engine.models.transformers import decoder as hf_decoder
from despina.engine.models.transformers import proof, step
from despina.engine.ops import selection
from despina.engine.startup import capture
from despina.engine.startup.engine_core import load_engine_core
from tests.support.adapters import adapted_oracle
from tests.support.cases import TEXT_CASES
from tests.support.checkpoints import TOWER, edited_copy, randomise
from tests.support.harness import SMALL, Harness, run_prompts
from tests.support.media import ROOT
from tests.support.oracle import Oracle, assert_matches
from tests.support.replays import run_again
from tests.support.sweep import EXACT, REFUSED, compare, try_model
from tests.support.sweep_models import save_tiny_model, tiny_model

pytestmark = pytest.mark.device
# Between them: Conv1D, learned positions, soft caps, sinks, windows, chunks, shared KV, several head
# sizes, narrower values, experts, two attention calls in a layer, and heads with a scale or a further layer.
SPREAD = [
    "gpt2",
    "opt",
    "phi3",
    "cohere2",
    "granite",
    "gemma2",
    "gemma3n_text",
    "gemma4_text",
    "gpt_oss",
    "llama4_text",
    "deepseek_v3",
]
SPREAD += ["mixtral", "qwen3_moe", "glm4_moe", "olmo3", "diffllama", "gpt_bigcode", "ministral3", "bert"]
SPREAD += ["granitemoehybrid", "falcon_h1", "olmo_hybrid"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda model_type: save_tiny_model(model_type, tmp_path_factory.mktemp(model_type)))


@pytest.mark.parametrize("model_type", SPREAD)
def test_a_spread_of_models_is_exact_and_listed_so(model_type, tmp_path):
    assert try_model(model_type, tmp_path) == (EXACT, "")
    listed = (ROOT / "docs/model-types.md").read_text().partition("**Exact")[2].partition("\n- ")[0]
    assert model_type in re.findall(r"[\w-]+", listed)


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("mamba", "layers of the type|no attention"),
        ("bloom", "does not call transformers' attention interface"),
        ("bart", "ignores `position_ids`"),
        ("moshi", "`sliding_window`"),
        ("roberta", "its logits differ"),
    ],
)
def test_a_model_that_would_be_wrong_is_refused(model_type, cause, tmp_path):
    outcome, message = try_model(model_type, tmp_path)
    assert outcome == REFUSED and re.search(cause, message)


def test_an_encoder_is_refused(tmp_path):
    assert "not causal" in try_model("bert", tmp_path, is_decoder=False)[1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("model_type", ["jamba", "minimax"])
def test_a_recurrent_layer_that_we_lack_is_refused(saved, model_type, dtype):
    with pytest.raises(LoadError, match="mixes tokens outside attention"):
        Harness(saved(model_type), dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("model_type", ["gpt2", "gpt_oss"])
def test_the_proof_passes_in_each_dtype_and_notices_a_wrong_scale(model_type, dtype, saved, monkeypatch):
    Harness(saved(model_type), dtype=dtype, model_impl="transformers")
    as_rows = step._as_rows
    monkeypatch.setattr(step, "_as_rows", lambda *arguments: 1.5 * as_rows(*arguments))
    with pytest.raises(LoadError, match="its logits differ"):
        Harness(saved(model_type), dtype=dtype, model_impl="transformers")


def test_a_config_cannot_name_kernels_to_download(saved, tmp_path):
    changes = {"attn_implementation": "kernels-community/flash-attn2", "experts_implementation": "sonicmoe"}
    harness = Harness(
        edited_copy(saved("mixtral"), tmp_path, "config.json", return_dict=False, **changes),
        model_impl="transformers",
    )
    harness.check(harness.new_core(), TEXT_CASES[:1], Oracle(saved("mixtral")), 3)


def test_a_language_model_with_its_own_head_inside_a_vision_model_serves_text(tmp_path):
    text = tiny_model("llama4_text").config.to_dict()
    tower = {**TOWER, "image_size": 32, "patch_size": 8, "vision_output_dim": 32}
    tower |= {"projector_input_dim": 32, "projector_output_dim": 32}
    randomise(
        model := hf.Llama4ForConditionalGeneration(hf.Llama4Config(text_config=text, vision_config=tower))
    )
    model.eval().save_pretrained(tmp_path)
    settings = parse_settings(
        {"model": str(tmp_path), **SMALL, "block_size": 2, "limit_mm_per_prompt": {"image": 0}}
    )
    compare(model, load_engine_core(load_family(Checkpoint.open(settings)), settings, "auto"))


def test_an_override_keeps_a_configs_infinite_values(saved):
    settings = parse_settings({"model": str(saved("nemotron_h")), "hf_overrides": {"use_cache": False}})
    assert load_family(Checkpoint.open(settings)).config.time_step_limit[1] == float("inf")


def test_an_override_of_rope_scaling_keeps_the_other_rotary_settings(saved):
    def rope(model_type, **overrides):
        return Harness(saved(model_type), hf_overrides=overrides).family.config.rope_parameters

    linear = {"rope_type": "linear", "factor": 2.0}
    assert rope("gpt_neox", partial_rotary_factor=0.75, rope_scaling=linear) == rope("gpt_neox") | linear | {
        "partial_rotary_factor": 0.75
    }
    nested = rope("gemma3_text", rope_parameters={"full_attention": linear})
    assert nested == {
        kind: one | linear if kind == "full_attention" else one for kind, one in rope("gemma3_text").items()
    }
    with pytest.raises(LoadError, match=r"for each of .*full_attention"):
        rope("gemma3_text", rope_theta=5.0)


def test_layers_that_share_kv_keep_none_and_groups_differ_in_shape(tmp_path):
    assert try_model("gemma4_text", tmp_path, num_kv_shared_layers=2) == (EXACT, "")
    layout = Harness(tmp_path, model_impl="transformers").new_core().runner.pool.layout
    assert [layer.shares for layer in layout.layers] == [None, None, 0, 1]
    assert [(spec.num_kv_heads, spec.head_size, spec.kind.reach) for spec in layout.specs] == [
        (2, 16, 7),
        (2, 32, None),
    ]


def test_rotary_positions_that_change_with_the_length_end_the_context_there(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "rope_theta": 1e4}
    save_tiny_model("phi3", tmp_path, rope_parameters=rope)
    assert Harness(tmp_path).family.decoder_spec().max_positions == 16
    with pytest.raises(LoadError, match="the model has 16 positions"):
        Harness(tmp_path, max_model_len=17)


def test_missing_weights_fail_the_load(saved, tmp_path):
    weights = load_file((folder := edited_copy(saved("gpt2"), tmp_path, "config.json")) / "model.safetensors")
    save_file(
        {name: one.clone() for name, one in weights.items() if "h.1.ln_1" not in name}, folder / "other"
    )
    (folder / "other").replace(folder / "model.safetensors")
    with pytest.raises(LoadError, match=r"missing: transformer\.h\.1\.ln_1\.bias"):
        Harness(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "homemade"}, "needs remote code.*has no model of the type 'homemade'"),
        ({}, "needs remote code.*has GPT2LMHeadModel built in"),
    ],
)
def test_remote_code_is_refused_with_word_of_a_built_in_model(saved, tmp_path, changes, message):
    remote = {"architectures": ["HomemadeLM"], "auto_map": {"AutoModelForCausalLM": "homemade.HomemadeLM"}}
    edited_copy(saved("gpt2"), tmp_path, "config.json", **remote, **changes)
    (tmp_path / "homemade.py").write_text("raise SystemExit")
    with pytest.raises(LoadError, match=message):
        Engine(tmp_path, trust_remote_code=True)
    if not changes:
        Harness(tmp_path, hf_overrides={"architectures": ["GPT2LMHeadModel"]})


def test_model_impl_chooses_the_way(tiny, saved):
    def is_ours(folder, model_impl):
        return not isinstance(Harness(folder, model_impl=model_impl).model.decoder, hf_decoder.HfDecoder)

    assert [is_ours(tiny("llama"), one) for one in ("auto", "despina", "vllm", "transformers")] == [
        1,
        1,
        1,
        0,
    ]
    with pytest.raises(LoadError, match="not supported by a family of ours"):
        is_ours(saved("gpt2"), "vllm")


@pytest.mark.parametrize("model_impl", ["despina", "transformers"])
def test_hf_overrides_change_the_config(tiny, tmp_path, model_impl):
    rope = {"rope_type": "linear", "factor": 4.0}
    theta = json.loads((tiny("llama") / "config.json").read_text())["rope_parameters"]["rope_theta"]
    edited = edited_copy(tiny("llama"), tmp_path, "config.json", rope_parameters=rope | {"rope_theta": theta})
    harness = Harness(tiny("llama"), model_impl=model_impl, hf_overrides={"rope_scaling": rope})
    harness.check(harness.new_core(), TEXT_CASES, Oracle(edited), 4)


@pytest.mark.parametrize("model_impl", ["despina", "transformers"])
@pytest.mark.parametrize("is_zip", [True, False])
def test_pytorch_model_bin_loads_and_runs_no_code(tiny, oracle, tmp_path, model_impl, is_zip):
    (folder := edited_copy(tiny("llama"), tmp_path, "config.json")).joinpath("model.safetensors").unlink()
    weights = oracle("llama").model.state_dict()
    torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    harness = Harness(folder, model_impl=model_impl)
    harness.check(harness.new_core(), TEXT_CASES, oracle("llama"), 4)
    torch.save(weights | {"extra": re.compile("a")}, folder / "other.bin")
    (folder / "other.bin").replace(folder / "pytorch_model.bin")
    with pytest.raises(LoadError, match=r"holds more than tensors|Weights only load failed"):
        Engine(folder, model_impl=model_impl, **SMALL)


@pytest.mark.parametrize("model_type", ["gemma4_text", "llama4_text"])
def test_preemption(model_type, saved):
    harness = Harness(saved(model_type), model_impl="transformers")
    core = harness.tight_core(TEXT_CASES, 2, spare_blocks=3, token_budget=24)
    harness.check(core, TEXT_CASES, Oracle(saved(model_type)), 36)
    assert core.scheduler.counts.num_preemptions > 0


def test_grammars_and_random_weights(saved):
    with Engine(saved("gpt2"), **SMALL, load_format="dummy") as engine:
        assert engine.generate("a", structured_outputs={"choice": ["yes"]}).text == "yes"


@pytest.mark.parametrize(("model_type", "targets"), [("gpt2", ["c_attn", "c_fc"]), ("phi3", "all-linear")])
def test_adapters_and_the_base_model_share_a_batch(model_type, targets, saved, tmp_path):
    oracles = [
        Oracle(saved(model_type)),
        adapted_oracle(saved(model_type), tmp_path, 0, target_modules=targets),
    ]
    harness, case = Harness(saved(model_type), {"doll": tmp_path}), TEXT_CASES[0]
    outputs = run_prompts(harness.new_core(token_budget=16), [harness.prompt(case)] * 2, 6, adapters=[0, 1])
    for output, oracle in zip(outputs, oracles, strict=True):
        assert_matches(output.token_ids, output.logprobs, oracle.answer(case, 6))
    assert outputs[0].token_ids != outputs[1].token_ids


@pytest.mark.parametrize("model_type", ["gpt_oss", "deepseek_v3", "gpt_neox"])
def test_on_the_kernels_and_in_padded_graphs(model_type, saved, kernels, monkeypatch):
    monkeypatch.setattr(selection, "compare_with_reference", lambda *_: None)  # the ops' own tests do this
    monkeypatch.setattr("despina.engine.runner.graphs.MIXED_SIZES", (16,))
    folder = save_tiny_model(model_type, saved(model_type) / "short", num_hidden_layers=2, layer_types=None)
    harness = Harness(folder, model_impl="transformers")
    core = harness.new_core(max_num_reqs=2, token_budget=16)
    core.runner.capture_graphs(run_again)
    assert harness.model.ops.capturable and proof._num_prompts(core.runner) == 2
    harness.model.proof.check(core.runner)
    harness.check(core, TEXT_CASES[-2:], Oracle(saved(model_type) / "short"), 3)


def test_only_a_model_that_never_waits_for_the_device_is_captured(saved, tmp_path):
    save_tiny_model(
        "olmo2", tmp_path, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    )
    assert Harness(saved("phi3")).model.decoder.capture_obstacle is None
    assert "waits for a tensor's values" in Harness(tmp_path).model.decoder.capture_obstacle.cause


@pytest.mark.parametrize("max_num_reqs", [1, 2])
def test_graphs_that_fail_the_proof_are_dropped(max_num_reqs, saved, monkeypatch, caplog):
    runner = Harness(saved("gpt2")).new_core(max_num_reqs=max_num_reqs).runner
    monkeypatch.setenv("DESPINA_OPS", "auto")
    runner.model.ops = replace(runner.model.ops, record=lambda step, rows: lambda rows: None)
    capture.capture_graphs(runner)
    assert runner.graphs is None and "its logits differ" in caplog.text
