"""Quantised checkpoints, each written by its format's library, against what that library reads back."""

import json
from functools import cache
from itertools import product

import pytest
import torch
from safetensors.torch import load_file

from despina import Engine, LoadError
from despina.engine.layers.experts import FusedExperts
from despina.engine.layers.linear import PackedLinearMethod
from despina.engine.layers.spec import Shard
from despina.engine.models.native.loader import load_model
from despina.engine.models.weight_files import WeightFiles
from despina.engine.ops.quantized_weight import QuantizedWeight
from despina.engine.ops.reference import REFERENCE_OPS
from despina.engine.quantization.schemes import Quantization
from tests.support.adapters import adapted_oracle
from tests.support.cases import TEXT_CASES
from tests.support.checkpoints import edited_copy
from tests.support.edited_weights import changed, with_gptq_zeros
from tests.support.harness import SMALL, Harness, run_prompts
from tests.support.oracle import Oracle, assert_matches, logprob_errors
from tests.support.quantized_checkpoints import CHECKPOINTS, HYBRID

CASE = TEXT_CASES[0]
both_ways = pytest.mark.parametrize("way", ["auto", "transformers"])


@pytest.fixture(scope="module")
def reader(quantized):
    return cache(lambda name: Oracle(quantized / f"{name}_read"))


def holds_codes(layer):
    """With the reference ops, which pack no dense matrix."""
    if isinstance(layer, FusedExperts):
        return all(isinstance(one.weight, QuantizedWeight) for one in layer._packed)
    return isinstance(getattr(layer, "method", None), PackedLinearMethod)


# Both back ends share the formats' readers. Between them, these have each way in which codes reach
# transformers' modules. "auto" runs Llama 4 in transformers' code anyway.
ALSO_IN_TRANSFORMERS = ["ct_w4a16_zeros", "ct_w8a8", "fp8_moe", "awq_moe", "gptq_act_order", "modelopt_mixed"]
ALSO_IN_TRANSFORMERS += ["mxfp4", "modelopt_fp8_stacks"]
ONLY_IN_EXPERTS = {"mxfp4": 2, "gptq_hybrid": 3, "modelopt_nvfp4_hybrid": 3}  # and their numbers of layers


@pytest.mark.parametrize(
    ("name", "way"), [*product(CHECKPOINTS, ["auto"]), *product(ALSO_IN_TRANSFORMERS, ["transformers"])]
)
def test_a_format_gives_its_own_readers_answers(name, way, quantized, reader, monkeypatch):
    """Exactly with the reference ops, and within the rounding of activations with the CPU's kernels."""
    harness = Harness(quantized / name, model_impl=way)
    (answer,) = harness.run(harness.new_core(token_budget=13), [CASE], 8)
    assert logprob_errors(answer, reader(name).score(CASE, answer.token_ids)).median() < 0.15

    monkeypatch.setenv("DESPINA_OPS", "reference")
    harness = Harness(quantized / name, model_impl=way)
    layers = [one for path, one in harness.model.named_modules() if ".layers." in path]
    assert len(list(filter(holds_codes, layers))) >= ONLY_IN_EXPERTS.get(name, 6)
    (answer,) = harness.run(harness.new_core(), [CASE], 4)
    tolerance = 0.05 if name == "ct_nvfp4" else 1e-3  # that reader rounds each weight to bfloat16
    assert_matches(answer.token_ids, answer.logprobs, reader(name).answer(CASE, 4), tolerance)


@both_ways
def test_fp8_experts_may_be_stored_in_stacks(way, quantized, reader, tmp_path, monkeypatch):
    """Turned, as Qwen3-VL publishes them."""

    def stack(weights):
        for path in {key.partition("experts")[0] + "experts" for key in weights if "experts" in key}:
            for name, end in product(("gate_up", "down"), ("", "_scale_inv")):
                parts = [
                    [f"{path}.{at}.{part}_proj.weight{end}" for part in name.split("_")] for at in range(4)
                ]
                stacked = torch.stack([torch.cat([weights.pop(key) for key in own]) for own in parts])
                weights[f"{path}.{name}_proj{end}"] = stacked.mT

    monkeypatch.setenv("DESPINA_OPS", "reference")
    harness = Harness(changed(quantized / "fp8_moe", tmp_path, stack), model_impl=way)
    harness.check(harness.new_core(), [CASE], reader("fp8_moe"), 4)


@pytest.mark.parametrize("quantizer", ["optimum:1.24.0", "gptqmodel:5.7.0"])
@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("word", [0x77777777, 0x88888888 - 2**32])
def test_symmetric_gptq_has_its_zero_in_the_middle(word, layout, quantizer, quantized, tmp_path):
    folder = with_gptq_zeros(quantized / "gptq", tmp_path / "zeros", word)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    config |= {"checkpoint_format": layout, "meta": {"quantizer": [quantizer]}}
    folder = edited_copy(folder, tmp_path / "named", "config.json", quantization_config=config)
    family = Harness(folder).family
    expected = load_file(quantized / "gptq_read/model.safetensors")
    weights = dict(WeightFiles(family).weights(torch.device("cpu")))
    matrices = {name: one for name, one in weights.items() if isinstance(one, QuantizedWeight)}
    assert len(matrices) == 14
    for name, matrix in matrices.items():
        assert matrix.zeros is None  # which keeps it on the faster kernels
        torch.testing.assert_close(matrix.dequantize(torch.float32), expected[name])


def test_symmetric_gptq_with_another_zero_throughout_is_refused(quantized, tmp_path):
    """AutoGPTQ would take the stored zero points, and vLLM the middle code."""
    with pytest.raises(LoadError, match="qzeros is 0 throughout, but `sym` implies 8"):
        Engine(with_gptq_zeros(quantized / "gptq", tmp_path, 0), **SMALL)


@both_ways
def test_a_quantised_layers_other_tensors_are_never_dropped(way, quantized, tmp_path):
    def smooth(weights):
        weights[f"{DOWN}.pre_quant_scale"] = torch.rand(96)

    with pytest.raises(LoadError, match=f"also has {DOWN}.pre_quant_scale"):
        Engine(changed(quantized / "modelopt_fp8", tmp_path, smooth), **SMALL, model_impl=way)


@pytest.mark.parametrize("name", ["modelopt_mixed", HYBRID])
def test_mixed_precision_is_foreseen_layer_by_layer(name, quantized):
    """`despina plan` and random weights have only the config."""
    family = Harness(quantized / name).family
    weights = WeightFiles(family).weights(torch.device("cpu"))
    kinds = {path: one.kind for path, one in weights if isinstance(one, QuantizedWeight)}
    assert kinds.pop("lm_head.weight") == "fp4"
    assert set(kinds.values()) == {"fp4", "fp8"}
    assert kinds == {path: family.quantization.expected_scheme(path).kind for path in kinds}


def test_transformers_reads_compressed_tensors_as_we_do(quantized, monkeypatch):
    monkeypatch.setenv("DESPINA_OPS", "reference")
    harness = Harness(folder := quantized / "ct_w4a16_zeros")
    harness.check(harness.new_core(), [CASE], Oracle(folder), 4)


@both_ways
@pytest.mark.parametrize("name", ["gptq_act_order", "fp8"])
def test_lora_on_a_quantised_base(name, way, quantized, tmp_path, monkeypatch):
    monkeypatch.setenv("DESPINA_OPS", "reference")
    adapted = adapted_oracle(quantized / f"{name}_read", tmp_path, 0)
    harness = Harness(quantized / name, {"doll": tmp_path}, model_impl=way)
    (answer,) = run_prompts(harness.new_core(), [harness.prompt(CASE)], 4, adapters=[1])
    assert_matches(answer.token_ids, answer.logprobs, adapted.answer(CASE, 4))


@pytest.mark.parametrize("name", ["ct_w4a16_zeros", "ct_w8a8", "ct_fp8_block", "modelopt_nvfp4", "fp8"])
def test_the_ranks_shares_add_up(name, quantized, monkeypatch):
    """The MLP's width of 96 is cut inside a group."""
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda _: None)
    family, x, outputs = Harness(quantized / name).family, torch.randn(3, 64), []
    for shard in (Shard(), Shard(0, 2), Shard(1, 2)):
        model = load_model(family, REFERENCE_OPS, torch.device("cpu"), torch.float32, shard)
        model.process_weights_after_loading()
        outputs.append(model.decoder.layers[0].mlp(x))
    torch.testing.assert_close(outputs[0], outputs[1] + outputs[2])


DOWN = "model.layers.1.mlp.down_proj"


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("ct_w4a16", f"{DOWN}.weight_scale"),
        ("ct_w4a16_zeros", f"{DOWN}.weight_zero_point"),
        ("ct_w8a8", f"{DOWN}.weight_scale"),
        ("ct_fp8_block", f"{DOWN}.weight_scale"),
        ("ct_nvfp4", f"{DOWN}.weight_global_scale"),
        ("fp8", f"{DOWN}.weight_scale_inv"),
        ("awq", f"{DOWN}.scales"),
        ("gptq", f"{DOWN}.qzeros"),
        ("modelopt_fp8", f"{DOWN}.weight_scale"),
        ("modelopt_fp8_block", f"{DOWN}.weight_scale"),
        ("modelopt_mixed", f"{DOWN}.weight_scale_2"),
        ("modelopt_nvfp4", f"{DOWN}.weight_scale_2"),
        ("mxfp4", "model.layers.1.mlp.experts.down_proj_scales"),
    ],
)
def test_a_missing_or_misshapen_scale_is_named(name, tensor, quantized, tmp_path):
    """The last checkpoint runs in transformers' code, and the others in our families."""

    def doubled(weights):
        weights[tensor] = torch.cat([torch.atleast_1d(weights[tensor])] * 2)

    for change in (lambda weights: weights.pop(tensor), doubled):
        with pytest.raises(LoadError, match=f"{tensor} (is missing|has the shape)"):
            Engine(changed(quantized / name, tmp_path, change), **SMALL)


@both_ways
@pytest.mark.parametrize("name", ["ct_w8a8", "ct_w4a16", "fp8", "awq", "mxfp4"])
def test_codes_are_never_read_as_values(name, way, quantized, tmp_path):
    with pytest.raises(LoadError, match="but no `quantization_config` that we read covers it"):
        folder = edited_copy(quantized / name, tmp_path, "config.json", quantization_config=None)
        Engine(folder, **SMALL, model_impl=way)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes, unlike compressed-tensors, .* is not supported"),
        ({"quant_method": "awq", "version": "gemv"}, "AWQ's gemv of 4 bits is not supported"),
        ({"quant_method": "gptq", "bits": 3}, "GPTQ of 3 bits is not supported"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ is not supported"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "`transform_config` is not"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "GPTQ's `rotation` of hadamard is not"),
        ({"quant_method": "gptq"}, "is malformed: KeyError.'bits'"),
        ("awq", "is malformed"),
    ],
)
def test_any_other_format_is_refused_by_name(config, message, tiny, tmp_path):
    with pytest.raises(LoadError, match=message):
        Engine(edited_copy(tiny("llama"), tmp_path, "config.json", quantization_config=config), **SMALL)


def test_the_setting_may_only_repeat_the_checkpoints_format(quantized, tiny):
    assert Harness(quantized / "awq", quantization="awq_marlin").model.is_quantized
    with pytest.raises(LoadError, match=r"`quantization` is int8, but .* is in the format awq"):
        Harness(quantized / "awq", quantization="int8")
    with pytest.raises(LoadError, match=r"`quantization` is gptq, but .* is not quantised"):
        Harness(tiny("llama"), quantization="gptq")


def test_older_modelopt_has_its_config_in_a_file_of_its_own(quantized, reader, tmp_path, monkeypatch):
    monkeypatch.setenv("DESPINA_OPS", "reference")
    folder = edited_copy(quantized / "modelopt_nvfp4", tmp_path, "config.json", quantization_config=None)
    assert json.loads((folder / "hf_quant_config.json").read_text())["quantization"]["quant_algo"] == "NVFP4"
    (harness := Harness(folder)).check(harness.new_core(), [CASE], reader("modelopt_nvfp4"), 4)


def test_lists_of_ignored_modules_take_names_and_patterns():
    lists = Quantization("fp8", (), ("lm_head", r"re:.*mlp\.gate$", "model.layers.*.self_attn"))
    assert all(map(lists.ignores, ["lm_head", "model.layers.3.mlp.gate", "model.layers.3.self_attn.q_proj"]))
    assert not lists.ignores("model.layers.3.mlp.gate_proj")
