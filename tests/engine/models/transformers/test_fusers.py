"""What speeds up a model in transformers' code: fused RoPE and MLPs, and replayed steps on a CPU."""

import logging
from typing import get_args

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama import modeling_llama

from despina.engine.models.transformers.attention_calls import AttentionCall
from despina.engine.models.transformers.fusers import mlps
from despina.engine.models.transformers.fusers.rotary import TracedRotation, fusable_rotary_size
from despina.engine.ops import reference
from despina.engine.ops.cpu import native
from despina.engine.ops.interface import Activation
from despina.engine.request import Prompt
from despina.engine.runner.graphs import DecoderGraphs
from despina.engine.startup import capture
from tests.support.adapters import adapted_oracle
from tests.support.cases import TEXT_CASES
from tests.support.harness import Harness, run_prompts
from tests.support.oracle import Oracle, assert_matches
from tests.support.quantized_forms import random_weight
from tests.support.sweep import own_logprobs
from tests.support.sweep_models import save_tiny_model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its MLP is wide enough to be fused."""
    size = 64 * torch.get_num_threads()
    return save_tiny_model("llama", tmp_path_factory.mktemp("llama"), intermediate_size=size, mlp_bias=True)


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (calls.append(1), function(*arguments))[1])
    return calls


@pytest.mark.parametrize(
    ("model_type", "num_requests"),
    [("llama", 1), ("llama", 19), ("gpt2", 37), ("mixtral", 1), ("mixtral", 19), ("qwen3_next", 5)],
)
def test_replayed_decodes_are_exact_at_each_size(model_type, num_requests, tmp_path, monkeypatch):
    harness = Harness(save_tiny_model(model_type, tmp_path), model_impl="transformers")
    core = harness.new_core(num_blocks=4096, max_num_reqs=64, token_budget=256)
    assert not (harness.model.decoder.capture_obstacle or harness.model.decoder.replay_obstacle)
    core.runner.capture_graphs(harness.model.ops.record)
    replays, model = counted(monkeypatch, DecoderGraphs, "run"), Oracle(tmp_path).model
    prompts = [Prompt(list(range(20 + at, 23 + at + at % 3))) for at in range(num_requests)]
    for prompt, output in zip(prompts, run_prompts(core, prompts, 3), strict=True):
        expected = own_logprobs(model, prompt.token_ids + output.token_ids[:-1])[-3:]
        for ours, theirs in zip(output.logprobs, expected, strict=True):
            assert torch.allclose(torch.tensor([*ours.values()]), theirs[[*ours]], atol=1e-3)
    assert len(replays) == 2


def test_a_model_that_reads_its_tensors_is_not_replayed(llama, monkeypatch):
    forward = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x.tolist() and forward(self, x))
    assert "`tolist`" in Harness(llama, model_impl="transformers").model.decoder.capture_obstacle.cause


def test_a_model_with_a_layer_that_is_not_by_token_is_not_replayed(llama, monkeypatch):
    forward = modeling_llama.LlamaMLP.forward

    def with_one_row(self, x):
        return forward(self, x) + self.down_proj(x.new_ones(1, self.intermediate_size))

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", with_one_row)
    decoder = Harness(llama, model_impl="transformers").model.decoder
    assert decoder.capture_obstacle is None
    assert "rows are not the step's tokens" in decoder.replay_obstacle.cause


@pytest.mark.parametrize(("num_blocks", "is_kept"), [(3, True), (2, False)])
def test_steps_are_replayed_only_if_the_pool_has_room_to_prove_them(llama, num_blocks, is_kept):
    runner = Harness(llama, model_impl="transformers").new_core(num_blocks=num_blocks, block_size=4).runner
    capture.capture_graphs(runner)
    assert (runner.graphs is not None) == is_kept


def test_rope_whose_results_change_in_place_stays_the_models():
    def rotate(queries, keys, cos, sin):
        return tuple(one * cos + modeling_llama.rotate_half(one) * sin for one in (queries, keys))

    with torch.inference_mode(False):
        arguments = (*torch.ones(2, 1, 2, 3, 16), *torch.ones(2, 1, 3, 16))
        queries, keys = result = rotate(*arguments)
    rotations = [TracedRotation(rotate, arguments, False, result, 0)]
    calls = [AttentionCall(queries, keys, arguments[1], mask=None, options={})]
    assert fusable_rotary_size(rotations, calls) == 16
    queries.mul_(2)
    assert fusable_rotary_size(rotations, calls) == 0


def test_rope_with_tables_of_unequal_halves_stays_the_models(llama, monkeypatch):
    forward, factors = modeling_llama.LlamaRotaryEmbedding.forward, torch.linspace(1, 1.0001, 16)

    def skewed(*arguments, **options):
        return [table * factors for table in forward(*arguments, **options)]

    monkeypatch.setattr(modeling_llama.LlamaRotaryEmbedding, "forward", skewed)
    assert Harness(llama, model_impl="transformers").model.decoder.spec.rotary_size == 0


def test_a_step_that_attends_to_other_queries_than_it_rotated_fails(llama):
    step, heads = Harness(llama, model_impl="transformers").model.decoder._step, torch.ones(1, 2, 3, 16)
    queries, keys = step.rotate(None, heads, heads, heads[:, 0], heads[:, 0])
    with pytest.raises(RuntimeError, match="changed its queries or keys"):
        step.rotation_of(queries * 2, keys)


@pytest.mark.device
@pytest.mark.parametrize(
    ("model_type", "size"),
    [
        ("llama", 16),
        ("gpt_neox", 4),  # rotates a quarter of a head
        ("gpt_oss", 16),  # has each angle once in its tables
        ("cohere", 0),  # rotates neighbours
        ("hunyuan_v1_dense", 0),  # has norms after it
        ("diffllama", 0),  # attends twice with the results
        ("gpt2", 0),
    ],
)
def test_only_the_usual_rope_is_left_to_our_kernel(model_type, size, tmp_path):
    harness = Harness(save_tiny_model(model_type, tmp_path), model_impl="transformers")
    assert harness.model.decoder.spec.rotary_size == size
    harness.check(harness.new_core(), TEXT_CASES[:2], Oracle(tmp_path), 3)


def test_the_fusers_say_what_they_did(llama, caplog):
    caplog.set_level(logging.INFO, "despina")
    count = Harness(llama, model_impl="transformers").family.config.num_hidden_layers
    norms = 2 * count + 1
    counts = f"{norms} of {norms} norms, {count} of {count} MLPs, {count} of {count} rotations"
    assert f"Fused in transformers' code: {counts}, 0 of 0 layers of experts" in caplog.text


def test_a_fused_mlp_is_exact(llama, monkeypatch):
    harness = Harness(llama, model_impl="transformers")
    calls = counted(monkeypatch, native._kernels, "mlp")
    harness.check(harness.new_core(), TEXT_CASES, Oracle(llama), 4)
    assert calls


@pytest.mark.parametrize("activation", get_args(Activation))
def test_the_fused_mlp_computes_each_activation(activation):
    """Whisper has GELU, and OPT has ReLU. Both matrices here are the identity."""
    size = 64 * torch.get_num_threads()
    identity = native.pack_linear(torch.eye(size), None)
    x = torch.linspace(-20, 20, 50 * size).view(50, size)
    output = native.fused_mlp(x, identity, identity, activation, False)
    expected = reference.activate(x.double(), activation, False).float()
    torch.testing.assert_close(output, expected, rtol=1e-6, atol=1e-6)


def test_a_gate_that_rounds_its_inputs_otherwise_is_not_fused():
    size = 64 * torch.get_num_threads()
    gate, down = (native.pack_linear(torch.randn(shape), None) for shape in ((size, 64), (64, size)))
    rests = (
        native.pack_linear(torch.randn(size, 64), None),
        native.PackedProduct(random_weight("w8a8", size, 64), None),
    )
    outputs = [native.fused_mlp(torch.randn(3, 64), gate, down, "silu", True, rest) for rest in rests]
    assert [output is None for output in outputs] == [False, True]


@pytest.mark.parametrize("target", ["gate_proj", "up_proj", "down_proj"])
def test_a_fused_mlp_gives_way_to_an_adapter(llama, target, tmp_path):
    oracles = [Oracle(llama), adapted_oracle(llama, tmp_path, 0, target_modules=[target])]
    harness, case = Harness(llama, {"doll": tmp_path}, model_impl="transformers"), TEXT_CASES[0]
    core = harness.new_core()
    core.runner.capture_graphs(harness.model.ops.record)
    outputs = run_prompts(core, [harness.prompt(case)] * 2, 6, adapters=[0, 1])
    for output, oracle in zip(outputs, oracles, strict=True):
        assert_matches(output.token_ids, output.logprobs, oracle.answer(case, 6))
    assert outputs[0].logprobs != outputs[1].logprobs


@pytest.mark.parametrize(
    ("forward", "activation"),
    [
        (lambda gate, up, down, x: down(F.silu(gate(x)) * up(x)), "silu"),
        (lambda gate, up, down, x: down(up(x) * F.gelu(gate(x), approximate="tanh")), "gelu_tanh"),
        (lambda gate, up, down, x: down(F.gelu(gate(x)) * up(x)), "gelu"),
        (lambda gate, up, down, x: down(F.silu(up(x)) * gate(x)), None),
        (lambda gate, up, down, x: down(F.silu(gate(x).clamp(max=100)) * up(x)), None),
        (lambda gate, up, down, x: down(F.silu(gate(x)) * up(x).clamp(min=-100)), None),
        (lambda gate, up, down, x: down(F.silu(gate(x)) * up(x)).clamp(max=100), None),
        (lambda gate, up, down, x: down(F.silu(gate(x * 1.001)) * up(x)), None),
        (lambda gate, up, down, x: down(F.silu(gate(x)) * up(x)).add_(x), None),
        (lambda gate, up, down, x: (down(F.silu(gate(x)) * up(x)), None), None),
    ],
)
def test_only_a_plain_gated_mlp_is_fused(forward, activation):
    module = nn.ModuleDict({name: nn.Identity() for name in ("gate_proj", "up_proj", "down_proj")})
    module.forward = lambda x: forward(*module.values(), x)
    assert mlps._activation_of(module) == activation
