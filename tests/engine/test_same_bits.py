"""On a CPU, a request gets the same bits whatever its batch, its chunks, the caches and the proposals."""

import logging
import random

import numpy as np
import pytest
import torch
import transformers as hf

from despina import Engine
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.models.registry import load_family
from despina.engine.request import LogitsProcessors, Prompt, Request, Sampling, TokenFilter
from despina.engine.startup.engine_core import load_engine_core
from tests.support import checkpoints
from tests.support.adapters import adapted_oracle
from tests.support.cases import QWEN_VL_CASES, WHISPER_CASES
from tests.support.harness import SMALL, Harness
from tests.support.mixer_models import DEEPSTACK, DELTA_NET, GROUPED
from tests.support.same_bits import PRECISIONS, check_same_bits
from tests.support.speculation import load_core, run
from tests.support.text_encoders import TinyEncoder, random_inputs

# Wide enough for every precision to quantise them, and for the MLPs to be fused.
WIDE = {"hidden_size": 128, "intermediate_size": 256}
# Its states are small beside its keys, so that the prefix cache saves one every few dozen tokens.
DELTA_HEADS = {"linear_key_head_dim": 16, "linear_value_head_dim": 32, "num_key_value_heads": 4}
MODELS = {
    "dense": lambda: checkpoints.text_model(hf.Gemma2Config, **WIDE, **checkpoints.GEMMA2, head_dim=64),
    "experts": lambda: checkpoints.text_model(
        hf.Glm4MoeConfig, **WIDE, **GROUPED | {"moe_intermediate_size": 128}, head_dim=32
    ),
    "recurrent": lambda: checkpoints.text_model(hf.Qwen3_5TextConfig, **WIDE, **DELTA_NET | DELTA_HEADS),
    "vision": lambda: checkpoints.qwen_vl(
        "Qwen3VL", DEEPSTACK | {"out_hidden_size": 128}, WIDE | {"head_dim": 16}
    ),
}


@pytest.fixture(scope="module", autouse=True)
def on_the_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        yield


@pytest.fixture(scope="module", params=MODELS)
def wide(request, tmp_path_factory):
    """A model's folder, and its cases with media."""
    torch.manual_seed(0)
    model, processor = MODELS[request.param]()
    checkpoints.randomise(model)
    folder = tmp_path_factory.mktemp(request.param)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder, QWEN_VL_CASES if request.param == "vision" else []


@pytest.mark.parametrize("precision", PRECISIONS)
def test_no_bit_differs(wide, precision):
    folder, cases = wide
    check_same_bits(Harness(folder, **PRECISIONS[precision]), cases, seed=precision)


def test_no_bit_differs_with_cross_attention(tiny):
    check_same_bits(Harness(tiny("whisper")), WHISPER_CASES, seed=0)


def test_no_bit_differs_with_adapters_in_any_slot(tiny, tmp_path):
    """One of them has a head of its own."""
    configs = {"plain": {"r": 12}, "with_head": {"modules_to_save": ["lm_head"]}}
    for seed, (name, config) in enumerate(configs.items()):
        adapted_oracle(tiny("qwen3"), tmp_path / name, seed, **config)
    adapters = {name: tmp_path / name for name in configs}
    check_same_bits(Harness(tiny("qwen3"), adapters, enable_lora=True), [], seed=0)


@pytest.mark.parametrize(("name", "task"), [("modernbert", "embed"), ("bert pairs", "classify")])
def test_no_bit_of_a_vector_or_a_score_differs(name, task, tmp_path):
    inputs = random_inputs([40, 1, 17, 33, 5, 2, 29, 16, 9])
    with Engine(TinyEncoder(name, tmp_path).folder, device="cpu", dtype="float32") as engine:
        compute = getattr(engine, task)
        alone = [compute([token_ids])[0] for token_ids in inputs]
        np.testing.assert_array_equal(compute(inputs), alone)


def repeating_request():
    return Request(0, Prompt(random.Random(0).choices(range(250), k=9) * 4), 200)


def test_a_cpu_speculates_by_default_and_measures_nothing_for_it(tiny, monkeypatch):
    monkeypatch.setattr("despina.engine.startup.speculation.measure_step_cost", None)
    default = load_core(tiny("llama"), None)
    turned_off = load_core(tiny("llama"), {"num_speculative_tokens": 0})
    assert turned_off.speculator is None
    few_tokens = TokenFilter((70, 71), keep=True)
    sampling = Sampling(0.8, seed=1, num_logprobs=2)
    request = Request(0, Prompt([1, 2]), 60, sampling, logits_processors=LogitsProcessors((few_tokens,) * 2))
    assert run(default, [request]) == run(turned_off, [request])
    assert default.stats().num_accepted_tokens > 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"model_impl": "transformers"}, "transformers' code"), ({"dtype": "float16"}, "PyTorch's ops")],
)
def test_the_default_stays_off_where_bits_could_change(settings, cause, tiny, caplog):
    caplog.set_level(logging.INFO, "despina")
    assert load_core(tiny("llama"), None, **settings).speculator is None
    assert any("may depend on its batch" in line and cause in line for line in caplog.messages)
    assert "the same bits" not in caplog.text


@pytest.mark.parametrize("limits", [{"max_num_batched_tokens": 1}, {"max_num_seqs": 1, "max_model_len": 240}])
def test_the_default_serves_within_any_limits(limits, tiny):
    settings = parse_settings({"model": str(tiny("llama")), **SMALL, **limits})
    core = load_engine_core(load_family(Checkpoint.open(settings)), settings, "cpu")
    answers = run(core, [repeating_request()])
    core.speculator = None
    assert answers == run(core, [repeating_request()])
