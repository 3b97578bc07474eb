"""Each patch of transformers has its target, and none fails silently when that is gone."""

import logging
import re
import sys
from importlib import import_module

import pytest
import torch
import transformers as hf
from packaging.version import Version
from transformers.models.llama import modeling_llama
from transformers.models.llama4 import modeling_llama4
from transformers.utils import import_utils

from despina import LoadError
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.models.registry import load_family
from despina.engine.models.transformers import compat
from despina.engine.models.transformers.fusers.experts import fusable_experts, report_experts
from despina.engine.ops.slow_paths import PathRecord, recording_paths
from despina.engine.request import Prompt
from tests.support.attention_models import ATTENTION_MODELS
from tests.support.harness import Harness, run_prompts
from tests.support.media import ROOT
from tests.support.oracle import Oracle
from tests.support.sweep import own_logprobs
from tests.support.sweep_models import save_tiny_model, tiny_model

PATCHES = [
    "HIDDEN_PACKAGES",
    "MODEL_INDEX",
    "IMPLEMENTATIONS",
    "FROM_CONFIG",
    "CONVERSION_MAPPING",
    "WEIGHT_RENAMING",
    "ROPE",
    "CONVOLUTION",
    "DELTA_RULE",
    "MAMBA2",
    "EXPERTS",
    "LLAMA4_EXPERTS",
    "LATENT_ATTENTION",
    "INDEXER",
    "POOLED_ATTENTION",
    "NGRAM_EMBEDDING",
    "NGRAM_CONVOLUTION",
    "LLAMA4_TEMPERATURE",
]
# A model with an instance of each class that a patch names.
MODEL_TYPES = {
    "PreTrainedConfig": "llama",
    "MixtralExperts": "mixtral",
    "Llama4TextMoe": "llama4_text",
    "Llama4TextAttention": "llama4_text",
    "DeepseekV3Attention": "deepseek_r1",
    "DeepseekV32Indexer": "deepseek_v32",
    "Qwen4ExpTextAttention": "qwen4_exp_text",
    "Qwen4ExpTextPLELayer": "qwen4_exp_text",
    "Qwen4ExpTextNGramEmbedding": "qwen4_exp_text",
}


def owner_of(patch):
    module = import_module(f"transformers.{patch.module}")
    if patch.owner is None:
        return module
    name = MODEL_TYPES[patch.owner]
    model = ATTENTION_MODELS[name]()[0] if name in ATTENTION_MODELS else tiny_model(name)
    return next(
        part for part in [model.config, *model.modules()] if isinstance(part, vars(module)[patch.owner])
    )


def checkpoint_of(folder, **settings):
    return Checkpoint.open(parse_settings({"model": str(folder), **settings}))


@pytest.fixture(scope="module")
def llama4(tmp_path_factory):
    """Its queries first grow at position 15, which is past the end of the proof."""
    return save_tiny_model("llama4_text", tmp_path_factory.mktemp("llama4"), floor_scale=16, attn_scale=2.0)


def test_all_patches_are_listed_here():
    assert [name for name, value in vars(compat).items() if isinstance(value, compat.Patch)] == PATCHES


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_has_its_target_in_a_version_that_it_was_tested_on(name):
    patch = getattr(compat, name)
    owner = owner_of(patch)
    patch.find(owner)
    first, last = (Version(version).release for version in patch.tested)
    assert first <= Version(hf.__version__).release[:2] <= last
    with pytest.raises(LoadError, match=rf"lacks what we need {re.escape(patch.purpose)}: .*'gone'"):
        patch._replace(names=(*patch.names, "gone")).find(owner)


def test_no_other_file_uses_transformers_private_names():
    private = re.compile(
        r"\b_(attn_implementation|experts_implementation|from_config|apply_gate)\b"
        r"|transformers\.(conversion_mapping|core_model_loading)|import_utils|__dict__\[\"forward\"\]"
    )
    users = [path.name for path in (ROOT / "src").rglob("*.py") if private.search(path.read_text())]
    assert users == ["compat.py"]


def test_llama_4_scales_queries_by_their_positions_past_the_proof(llama4):
    prompts = [Prompt(list(range(20, 20 + length))) for length in (40, 25)]
    model = Oracle(llama4).model
    outputs = run_prompts(Harness(llama4).new_core(token_budget=12), prompts, 2)
    for prompt, output in zip(prompts, outputs, strict=True):
        expected = own_logprobs(model, prompt.token_ids + output.token_ids[:-1])[-2:]
        for ours, theirs in zip(output.logprobs, expected, strict=True):
            assert torch.allclose(torch.tensor([*ours.values()]), theirs[[*ours]], atol=1e-3)


def test_llama_4_is_refused_if_its_temperature_tuning_gets_another_name(llama4, monkeypatch):
    attention = modeling_llama4.Llama4TextAttention
    forward = attention.forward

    def with_the_name_only_inside(layer, *arguments, **options):
        layer.attn_temperature_tuning = True
        try:
            return forward(layer, *arguments, **options)
        finally:
            del layer.attn_temperature_tuning

    monkeypatch.setattr(attention, "forward", with_the_name_only_inside)
    with pytest.raises(LoadError, match=r"scale Llama 4's queries.*attn_temperature_tuning"):
        Harness(llama4)


def test_a_config_that_names_its_attention_otherwise_fails_the_load(tiny, monkeypatch):
    monkeypatch.setattr(compat, "IMPLEMENTATIONS", compat.IMPLEMENTATIONS._replace(names=("_gone",)))
    with pytest.raises(LoadError, match="choose a model's attention"):
        load_family(checkpoint_of(tiny("llama"), model_impl="transformers"))


def test_rope_under_another_name_is_counted_as_a_slow_path(tiny, monkeypatch, caplog):
    theirs = modeling_llama.apply_rotary_pos_emb
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", getattr(theirs, "args", [theirs])[0])
    monkeypatch.setattr("despina.engine.models.transformers.loader.hook_rotary", lambda _: None)
    caplog.set_level(logging.INFO, "despina")
    Harness(tiny("llama"), model_impl="transformers")
    assert "the model does not call `apply_rotary_pos_emb`" in caplog.text
    assert "0 of 0 rotations" in caplog.text


def test_experts_whose_layout_is_unknown_are_counted_as_a_slow_path():
    model = tiny_model("mixtral")
    del model.model.layers[0].mlp.experts.is_transposed
    record = PathRecord()
    with recording_paths(record):
        fusions = report_experts(model, fusable_experts(model))
    (message,) = record.slow_paths
    assert "The experts are not fused" in message and "is_transposed" in message
    assert (fusions.num_fused, fusions.num_found) == (0, model.config.num_hidden_layers)


def test_experts_that_normalise_their_outputs_are_not_fused():
    model = tiny_model("mixtral")
    assert fusable_experts(model)
    model.model.layers[0].mlp.experts.has_post_expert_norm = True
    assert not fusable_experts(model)


@pytest.mark.parametrize("scan", [None, lambda folder: {}, lambda folder, prefix: {frozenset(): {}}])
def test_a_shortcut_of_the_start_whose_target_has_changed_only_warns(scan, tiny, monkeypatch, caplog):
    checkpoint = checkpoint_of(tiny("llama"))
    if scan:
        monkeypatch.setattr(import_utils, "define_import_structure", scan)
    else:
        monkeypatch.delattr(import_utils, "define_import_structure")
    compat.skip_unused_imports(checkpoint)
    assert "The model starts more slowly" in caplog.text
    assert vars(import_utils).get("define_import_structure") is scan


def test_hiding_packages_leaves_nothing_hidden_when_it_fails(monkeypatch):
    monkeypatch.setattr(compat, "_UNUSED_PACKAGES", ("no_such_package",))
    monkeypatch.setattr(compat, "HIDDEN_PACKAGES", compat.HIDDEN_PACKAGES._replace(names=("gone",)))
    with pytest.raises(LoadError):
        compat._hide_packages()
    assert "no_such_package" not in sys.modules and torch.distributed.is_available()
