"""The settings `quantization` and `kv_cache_dtype`, on 16-bit checkpoints."""

import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from despina import LoadError
from despina.engine.layers import experts
from despina.engine.ops.cpu.native import NATIVE_OPS
from despina.engine.ops.quantized_weight import FP8, Scheme
from despina.engine.quantization import method
from despina.engine.quantization.at_load import on_device
from despina.engine.quantization.rounding import quantize
from despina.engine.quantization.schemes import AT_LOAD
from despina.engine.runner.recorder import cuda_recorder
from tests.support.cases import CASES, MIXER_CASES, TEXT_CASES
from tests.support.harness import Harness
from tests.support.oracle import Oracle, logprob_errors
from tests.support.shapes import DEVICE

pytestmark = pytest.mark.device
both_ways = pytest.mark.parametrize("way", ["auto", "transformers"])


def error_of(harness, oracle, case=TEXT_CASES[0], core=None, steps=8):
    (answer,) = harness.run(core or harness.new_core(token_budget=13), [case], steps)
    return logprob_errors(answer, oracle.score(case, answer.token_ids)).median()


def edited_weights(folder, target, change):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    change(weights := load_file(folder / "model.safetensors"))
    save_file(weights, target / "model.safetensors")
    return target


@pytest.mark.parametrize(("kind", "limit"), [("int8", 0.01), ("fp8", 0.03), ("int4", 0.085)])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_rounding_loses_what_the_bits_imply(kind, limit, device):
    matrix = torch.randn(70, 256, generator=torch.Generator().manual_seed(0))
    matrix *= torch.logspace(-4, 2, 70)[:, None]
    matrix[3] = 0
    values = quantize(matrix, on_device(AT_LOAD[kind], torch.device(device))).dequantize(torch.float32)
    errors = ((values - matrix).norm(dim=1) / matrix.norm(dim=1)).nan_to_num(0)
    assert limit / 3 < errors.mean() < limit and errors.max() < 1.5 * limit and not values[3].any()


def test_int8_on_a_cpu_loses_less_than_q8_0_where_inputs_have_outliers():
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(64, 1024, generator=generator)
    x = torch.randn(50, 1024, generator=generator)
    x[:, ::100] *= 50
    matrix[:, ::100] /= 50

    def error(scheme):
        return (NATIVE_OPS.pack_quantized(quantize(matrix, scheme), None)(x) - x @ matrix.T).norm()

    ours = error(on_device(AT_LOAD["int8"], torch.device("cpu")))
    assert ours < error(Scheme("int8", group_size=32)) < error(AT_LOAD["int8"])


def quantized_rows(folder, **settings):
    """Count the rows of codes that a load gives to the kernels. Only our families fuse their matrices."""
    rows = Counter()
    checked_product = method.checked_product
    checked_experts = experts.checked_experts

    def note(weight):
        for codes, values in zip(weight.codes, weight.dequantize(torch.float32), strict=True):
            rows[weight.kind, *codes.view(torch.uint8).tolist(), *values.tolist()] += 1

    def noting_product(ops, weight, *rest):
        note(weight)
        return checked_product(ops, weight, *rest)

    def noting_experts(ops, up, down, *rest):
        for projection in (up, down):
            if not isinstance(projection.weight, torch.Tensor):
                note(projection.weight)
        return checked_experts(ops, up, down, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(method, "checked_product", noting_product)
        patch.setattr(experts, "checked_experts", noting_experts)
        Harness(folder, **settings)
    return rows


@pytest.mark.parametrize(
    ("name", "kind", "kinds"),
    [
        ("llama", "fp8", {"fp8", "int8"}),  # a tied head
        ("persimmon", "int4", {"int4", "int8"}),  # other names for the layers
        ("glm4_moe", "fp8", {"fp8", "int8"}),  # experts, shared ones and a router
        ("llava", "int8", {"int8"}),  # a tower and a projector
    ],
)
def test_both_back_ends_make_the_same_codes_of_the_same_layers(name, kind, kinds, tiny):
    ours = quantized_rows(tiny(name), quantization=kind, model_impl="despina")
    theirs = quantized_rows(tiny(name), quantization=kind, model_impl="transformers")
    assert {row[0] for row in ours} == kinds
    assert ours.total() == theirs.total()
    assert not ours - theirs


@pytest.mark.parametrize(
    ("name", "kind", "way"),
    [
        *(("qwen2", kind, "auto") for kind in AT_LOAD),
        ("qwen3_moe", "int4", "auto"),
        ("qwen3_moe", "fp8", "auto"),
        ("qwen2", "int4", "transformers"),
        ("qwen3_moe", "int8", "transformers"),
    ],
)
def test_a_model_is_that_of_its_rounded_weights(name, kind, way, tiny, tmp_path, monkeypatch):
    last = AutoConfig.from_pretrained(tiny(name)).num_hidden_layers - 1
    ends = [f"model.layers.{index}.mlp.down_proj.weight" for index in (0, last)]

    def round_matrices(weights):
        for key, weight in weights.items():
            is_head = key == "lm_head.weight"
            if is_head or key.endswith("_proj.weight"):
                scheme = AT_LOAD["int8" if is_head or (kind == "int4" and key in ends) else kind]
                codes = quantize(weight, on_device(scheme, DEVICE))
                weights[key] = weight if codes is weight else codes.dequantize(torch.float32)

    rounded = Oracle(edited_weights(tiny(name), tmp_path, round_matrices))
    assert error_of(Harness(tiny(name), quantization=kind, model_impl=way), rounded) < 0.15
    monkeypatch.setenv("DESPINA_OPS", "reference")
    harness = Harness(tiny(name), quantization=kind, model_impl=way)
    harness.check(harness.new_core(), TEXT_CASES[:1], rounded, 4)


# Each of these has only layers and conversions of weights that another of CASES has.
RELATIVES = {"mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "persimmon"}
RELATIVES |= {"smolvlm", "paligemma", "pixtral", "qwen2_vl"}
DISTINCT_FAMILIES = [name for name in CASES if name not in RELATIVES]


@pytest.mark.parametrize(
    "name", [*DISTINCT_FAMILIES, "qwen3_vl_moe", "qwen3_5", "gpt_oss", "gemma4_audio", "nemotron_h"]
)
def test_every_family_replays_int8_steps(name, tiny, oracle):
    harness = Harness(tiny(name), quantization="int8")
    core = harness.new_core(max_num_reqs=2)
    if name in CASES:
        core.runner.capture_graphs(cuda_recorder() if DEVICE.type == "cuda" else harness.model.ops.record)
    assert 1e-4 < error_of(harness, oracle(name), (CASES | MIXER_CASES)[name][0], core) < 0.3


@pytest.mark.parametrize(
    ("name", "kind", "way"),
    [
        ("llava", "fp8", "auto"),
        ("llava", "int4", "auto"),
        ("llava", "int4", "transformers"),
        ("gemma4", "int4", "auto"),  # transformers' tower, before a decoder of ours
        ("qwen3_5", "int4", "transformers"),  # our tower, beside a decoder in transformers' code
    ],
)
def test_a_tower_stays_as_it_is_or_on_a_cpu_becomes_int8(name, kind, way, tiny):
    results = []
    for setting in (None, kind):
        harness = Harness(tiny(name), quantization=setting, model_impl=way)
        (item,) = harness.prompt((CASES | MIXER_CASES)[name][0]).media
        results += harness.new_core().runner.encoder_cache.fetch([(0, item)], {}).values()
    error = (results[0] - results[1]).norm() / results[0].norm()
    assert 0 < error < 0.05 if (kind, DEVICE.type) == ("int4", "cpu") else error == 0


def test_a_float32_router_stays_so_in_a_model_of_16_bits(tiny, oracle):
    assert error_of(Harness(tiny("glm4_moe"), quantization="int8", dtype="float16"), oracle("glm4_moe")) < 0.3


@both_ways
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_an_fp8_cache_is_half_the_size_and_close(name, way, tiny, oracle):
    harness = Harness(tiny(name), kv_cache_dtype="fp8", model_impl=way)
    assert (core := harness.new_core(token_budget=13)).runner.pool.cells.dtype == FP8
    assert 1e-3 < error_of(harness, oracle(name), core=core) < 0.4


@pytest.mark.parametrize("name", ["whisper", "mllama", "qwen3_next"])
def test_an_fp8_cache_beside_cross_attention_and_recurrent_state(name, tiny, oracle):
    case = (CASES | MIXER_CASES)[name][0]
    assert 1e-3 < error_of(Harness(tiny(name), kv_cache_dtype="fp8"), oracle(name), case) < 0.4


@both_ways
def test_an_fp8_cache_uses_the_checkpoints_scales(way, tiny, oracle, tmp_path):
    """Keys too large and values too small for FP8, which the queries and the output make up for."""

    def stretched(scales):
        def change(weights):
            for key in [key for key in weights if key.endswith("k_proj.weight")]:
                path = key.removesuffix("k_proj.weight")
                for part, factor in {"k": 4096, "q": 1 / 4096, "v": 1 / 4096, "o": 4096}.items():
                    weights[f"{path}{part}_proj.weight"] *= factor
                weights |= {f"{path}{part}_scale": torch.tensor(size) for part, size in scales.items()}

        return edited_weights(tiny("llama"), tmp_path, change)

    options = {"kv_cache_dtype": "fp8", "model_impl": way}
    assert error_of(Harness(stretched({}), **options), oracle("llama")) > 1
    assert (
        error_of(Harness(folder := stretched({"k": 4096.0, "v": 1 / 4096}), **options), oracle("llama")) < 0.4
    )
    assert error_of(Harness(folder, model_impl=way), oracle("llama")) < 1e-3  # 16 bits need no scales
    with pytest.raises(LoadError, match=r"self_attn.k_scale is 0.0, not a positive number"):
        Harness(stretched({"k": 0.0}), **options)


@pytest.mark.parametrize(("name", "kind"), [("llama", "int4"), ("qwen3_moe", "fp8")])
def test_on_the_kernels(name, kind, tiny, kernels, monkeypatch):
    options = {"quantization": kind, "kv_cache_dtype": "fp8"}
    answers = []
    for ops in ("reference", "kernels"):
        monkeypatch.setenv("DESPINA_OPS", ops)
        harness = Harness(tiny(name), **options)
        answers += harness.run(harness.new_core(), TEXT_CASES[2:], 2)
    assert answers[0].token_ids == answers[1].token_ids
    first = answers[0].token_ids[0]
    assert answers[1].logprobs[0][first] == pytest.approx(answers[0].logprobs[0][first], abs=0.05)


@both_ways
def test_random_weights_are_quantised_too(way, tiny):
    harness = Harness(tiny("qwen3_moe"), quantization="int8", load_format="dummy", model_impl=way)
    (answer,) = harness.run(harness.new_core(), TEXT_CASES[:1], 2)
    assert harness.model.is_quantized and -50 < answer.logprobs[1][answer.token_ids[1]] < 0
