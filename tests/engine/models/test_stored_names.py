"""Checkpoints that other programs than `save_pretrained` wrote, in our own loader and in transformers'."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model

from despina import Engine, InvalidRequest, LoadError
from tests.support.cases import CASES, MIXER_CASES
from tests.support.harness import SMALL, Harness, embed
from tests.support.oracle import Oracle

in_both_loaders = pytest.mark.parametrize("model_impl", ["despina", "transformers"])
# As TRL's AutoModelForCausalLMWithValueHead stores it.
VALUE_HEAD = {"v_head.summary.weight": torch.ones(1, 48), "v_head.summary.bias": torch.ones(1)}
# As ColossalAI stores RoPE's tables, and MiMo its layer for multi-token prediction.
UNUSED = {
    "model.layers.0.self_attn.rotary_emb.cos_cached": torch.ones(8, 12),
    "model.mtp_layers.0.input_proj.weight": torch.ones(48, 96),
}


def with_weights(source, target, changes):
    """A copy of a checkpoint with some tensors changed. None removes one."""
    folder = shutil.copytree(source, target / "copy")
    weights = load_file(source / "model.safetensors") | changes
    save_file({name: one for name, one in weights.items() if one is not None}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("name", "model_impl"),
    [("llama", "despina"), ("llama", "transformers"), ("gemma3", "despina"), ("qwen3_vl", "despina")],
)
def test_tied_weights_load_from_the_head_alone(name, model_impl, tiny, oracle, tmp_path):
    folder = shutil.copytree(tiny(name), tmp_path / "copy")
    save_model(oracle(name).model, folder / "model.safetensors")
    assert not any("embed_tokens" in key for key in load_file(folder / "model.safetensors"))
    harness = Harness(folder, model_impl=model_impl)
    harness.check(harness.new_core(), (CASES | MIXER_CASES)[name][:1], Oracle(folder), 4)


@in_both_loaders
def test_other_heads_and_rope_tables_are_left_aside(model_impl, tiny, oracle, tmp_path):
    harness = Harness(with_weights(tiny("qwen3"), tmp_path, VALUE_HEAD | UNUSED), model_impl=model_impl)
    harness.check(harness.new_core(), CASES["qwen3"][:1], oracle("qwen3"), 4)


@in_both_loaders
def test_prefixed_names_without_a_head_give_only_embeddings(model_impl, tiny, oracle, tmp_path):
    folder = with_weights(tiny("qwen3"), tmp_path, {"lm_head.weight": None})
    token_ids = [5, 80, 17, 33]
    state = oracle("qwen3").model.base_model(torch.tensor([token_ids])).last_hidden_state[0, -1]
    with Engine(folder, model_impl=model_impl, **SMALL) as engine:
        torch.testing.assert_close(embed(engine, token_ids), state / state.norm(), atol=1e-5, rtol=1e-4)
        with pytest.raises(InvalidRequest, match="saved without its `lm_head`"):
            engine.generate("the")


@in_both_loaders
@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3", {"model.embed_tokens.weight": None}, r"missing: \S*embed_tokens"),  # its head is not tied
        ("llama", {"model.embed_tokens.weight": None}, r"missing: \S*embed_tokens"),
        ("llama", {"model.layers.1.self_attn.q_norm.weight": torch.ones(12)}, r"left over: \S*q_norm"),
        ("llama", {"model.layers.0.self_attn.o_proj.bias": torch.ones(48)}, r"left over: \S*o_proj\.bias"),
    ],
)
def test_a_tensor_that_is_missing_or_would_go_unused_fails_the_load(
    model_impl, name, changes, message, tiny, tmp_path
):
    with pytest.raises(LoadError, match=message):
        Harness(with_weights(tiny(name), tmp_path, changes), model_impl=model_impl)


@in_both_loaders
def test_an_unused_tensor_of_a_base_model_fails_the_load(model_impl, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "copy")
    stored = load_file(folder / "model.safetensors")
    weights = {name.removeprefix("model."): one for name, one in stored.items()}
    save_file(weights | {"layers.1.self_attn.q_norm.weight": torch.ones(12)}, folder / "model.safetensors")
    with pytest.raises(LoadError, match=r"left over: \S*q_norm"):
        Harness(folder, model_impl=model_impl)
