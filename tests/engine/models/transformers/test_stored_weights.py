"""The matrices that stay in a checkpoint are those that transformers would have made of it."""

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from despina import LoadError
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import Settings
from despina.engine.models.registry import load_family
from despina.engine.models.transformers.fusers.experts import expert_matrices, fusable_experts
from despina.engine.models.transformers.source import _read
from tests.support.edited_weights import changed
from tests.support.sweep_media_models import save_media_model
from tests.support.sweep_models import save_tiny_model

# One by one under other names, without a gate, interleaved and transposed, and stacked under other names.
TEXT_TYPES = ["mixtral", "nemotron_h", "gpt_oss", "granitemoe"]
MEDIA_TYPES = [name for name in ["step3p7"] if name in hf.CONFIG_MAPPING]  # with a stack for each projection


def read(folder):
    family = load_family(Checkpoint.open(Settings(model=str(folder), model_impl="transformers")))
    return _read(family, torch.float32, torch.device("cpu")).model


def assert_experts_stay_and_are_transformers(folder):
    ours = read(folder)
    theirs = type(ours).from_pretrained(folder, dtype=torch.float32)
    forms = fusable_experts(theirs)
    assert forms
    for path, form in forms.items():
        stored = {name: matrix.read() for name, matrix in ours.get_submodule(path).stored.items()}
        torch.testing.assert_close(stored, expert_matrices(theirs.get_submodule(path), form), rtol=0, atol=0)


@pytest.mark.parametrize("model_type", TEXT_TYPES + MEDIA_TYPES)
def test_experts_are_found_in_each_layout(model_type, tmp_path):
    save = save_tiny_model if model_type in TEXT_TYPES else save_media_model
    assert_experts_stay_and_are_transformers(save(model_type, tmp_path))


def test_stacks_are_turned_only_if_they_do_not_fit(tiny, tmp_path):
    def turn(weights):
        weights.update({name: one.mT for name, one in weights.items() if ".experts." in name})

    assert_experts_stay_and_are_transformers(tiny("qwen3_vl_moe"))
    assert_experts_stay_and_are_transformers(changed(tiny("qwen3_vl_moe"), tmp_path, turn))


def test_experts_that_lack_one_are_refused(tmp_path):
    def drop(weights):
        for projection in ("gate", "up", "down"):
            del weights[f"model.layers.1.mlp.experts.2.{projection}_proj.weight"]

    folder = changed(save_tiny_model("qwen3_moe", tmp_path / "whole"), tmp_path / "cut", drop)
    with pytest.raises(LoadError, match=r"the config has 4 experts, but 3 weights are like .*down_proj"):
        read(folder)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("self_attn.q_proj", r"q_proj.weight has the shape \[3, 64\], but the config implies"),
        ("mlp.experts.1.up_proj", "experts.1.up_proj.weight differ in shape"),
    ],
)
def test_a_weight_that_does_not_fit_is_named(name, cause, tmp_path):
    file = save_tiny_model("qwen3_moe", tmp_path) / "model.safetensors"
    weights = {key: weight.clone() for key, weight in load_file(file).items()}
    key = f"model.layers.0.{name}.weight"
    weights[key] = weights[key][:3]
    save_file(weights, file)
    with pytest.raises(LoadError, match=cause):
        read(tmp_path)
