"""Mixtures of experts: transformers' models on our op, checkpoints' layouts, and the ranks' shares."""

import pytest
import torch
from safetensors.torch import save_file

from despina import LoadError
from despina.engine.layers import experts
from despina.engine.layers.experts import FusedExperts
from despina.engine.layers.spec import Shard
from despina.engine.models.native.loader import load_model
from despina.engine.ops.reference import REFERENCE_OPS
from tests.support.adapters import adapted_oracle
from tests.support.cases import MIXER_CASES, TEXT_CASES
from tests.support.checkpoints import edited_copy
from tests.support.harness import Harness, run_prompts
from tests.support.oracle import assert_matches
from tests.support.sweep import EXACT, try_model

pytestmark = pytest.mark.device


def fused_in(model):
    return [module for module in model.modules() if isinstance(module, FusedExperts)]


@pytest.mark.parametrize(
    "name", ["mixtral", "gpt_oss", "deepseek_v3", "qwen3_5_moe", "nemotron_h", "gemma4", "llama4"]
)
def test_transformers_experts_run_as_our_op_and_a_step_can_be_captured(name, tiny):
    model = Harness(tiny(name), model_impl="transformers").model
    assert fused_in(model) and model.decoder.capture_obstacle is None
    assert not [path for path, weight in model.named_parameters() if "experts" in path and weight.dim() == 3]
    assert model.flops_per_token < 2 * model.num_decoder_weights


def test_experts_of_an_odd_width_stay_in_transformers_code(tmp_path):
    assert try_model("mixtral", tmp_path, intermediate_size=20) == (EXACT, "")
    assert not fused_in(Harness(tmp_path).model)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_vl_moe"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_stacked_experts_load_either_way_round(name, is_transposed, tiny, oracle, tmp_path):
    (folder := edited_copy(tiny(name), tmp_path, "config.json")).joinpath("model.safetensors").unlink()
    weights = oracle(name).model.state_dict().items()
    # A square stack cannot show which way round it is. Like transformers, we leave it as it is.
    turned = {
        key: one.mT if is_transposed and one.dim() == 3 and one.shape[1] != one.shape[2] else one
        for key, one in weights
    }
    save_file({key: one.contiguous() for key, one in turned.items()}, folder / "model.safetensors")
    harness = Harness(folder, model_impl="despina")
    harness.check(harness.new_core(), MIXER_CASES[name][:1], oracle(name), 4)


@pytest.mark.parametrize(("num_ranks", "is_parallel"), [(2, False), (2, True), (4, True)])
def test_the_ranks_shares_add_up(num_ranks, is_parallel, tiny, monkeypatch):
    """Six experts of three units each, which the ranks cannot divide evenly."""
    monkeypatch.setattr(experts.dist, "all_reduce", lambda _: None)
    family, torch_cpu = Harness(tiny("qwen3_moe")).family, torch.device("cpu")

    def first_layer(shard):
        return fused_in(load_model(family, REFERENCE_OPS, torch_cpu, torch.float32, shard))[0]

    whole, parts = (
        first_layer(Shard()),
        [first_layer(Shard(at, num_ranks, is_parallel)) for at in range(num_ranks)],
    )
    inputs = torch.randn(9, 48), torch.rand(9, 6).topk(2).indices.int(), torch.rand(9, 2)
    torch.testing.assert_close(sum(part(*inputs) for part in parts), whole(*inputs))
    assert sum(part.up.weight.numel() for part in parts) == whole.up.weight.numel()
    assert sum(len(part.up.held) for part in parts) == (6 if is_parallel else 6 * num_ranks)
    with pytest.raises(LoadError, match="cannot be divided among 4 ranks; try with `enable_expert_parallel`"):
        first_layer(Shard(0, 4))


def test_lora_changes_attention_beside_experts_and_is_refused_on_them(tiny, tmp_path):
    adapted = adapted_oracle(tiny("qwen3_moe"), tmp_path / "good", 0, target_modules=["q_proj", "o_proj"])
    harness, case = Harness(tiny("qwen3_moe"), {"doll": tmp_path / "good"}), TEXT_CASES[0]
    (output,) = run_prompts(harness.new_core(), [harness.prompt(case)], 6, adapters=[1])
    assert_matches(output.token_ids, output.logprobs, adapted.answer(case, 6))
    adapted_oracle(
        tiny("qwen3_moe"), tmp_path / "bad", 0, target_modules=[], target_parameters=["experts.down_proj"]
    )
    with pytest.raises(LoadError, match="the LoRA adapter 'doll' cannot be used"):
        Harness(tiny("qwen3_moe"), {"doll": tmp_path / "bad"})
