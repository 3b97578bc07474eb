"""Gemma 4 and gpt-oss: launches, ranks and adapters. test_parity.py has their batches, chunks and caches."""

import json
import re

import pytest
import torch

from despina import Engine, LoadError
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.layers.spec import Shard
from despina.engine.models.native.building import build_model
from despina.engine.models.native.filling import fill_weights
from despina.engine.models.registry import load_family
from despina.engine.ops.reference import REFERENCE_OPS
from despina.engine.startup.sizing import Sizing
from tests.engine.models.native.test_qwen3_5 import collectives_of_a_prompt, replayed_torch_ops
from tests.support.adapters import adapted_oracle
from tests.support.cases import MIXER_CASES, TEXT_CASES
from tests.support.decode_launches import DecodeLaunches
from tests.support.harness import SMALL, Harness, run_prompts
from tests.support.oracle import assert_matches, assert_output_matches
from tests.support.published import PUBLISHED
from tests.support.ranks import engine_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
GREEDY = {"max_tokens": 6, "ignore_eos": True, "logprobs": 5}
CONFIGS = {name: PUBLISHED[name].config for name in ("gpt_oss", "gemma4_e2b", "gemma4_31b", "gemma4_moe")}
# transformers' own sizes for the unified layout, whose published config we do not have.
CONFIGS["gemma4_unified"] = {
    "architectures": ["Gemma4UnifiedForConditionalGeneration"],
    "model_type": "gemma4_unified",
    "text_config": {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
}


def opened(folder, **options):
    settings = parse_settings({"model": str(folder), "model_impl": "despina", **options})
    return load_family(Checkpoint.open(settings)), settings


@pytest.fixture
def published(tmp_path):
    def open_published(name, **options):
        (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
        return opened(tmp_path, **options)

    return open_published


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4", "gemma4_unified"])
def test_a_preempted_request_is_computed_again(name, tiny, oracle):
    harness = Harness(tiny(name), model_impl="despina")
    cases = MIXER_CASES[name]
    core = harness.tight_core(cases, block_size=2, spare_blocks=3, token_budget=24)
    harness.check(core, cases + cases[-1:] * 12, oracle(name), 36)
    assert core.scheduler.counts.num_preemptions > 0


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_text"])
def test_lora_on_every_matrix_and_norm_beside_the_base_model(name, tiny, oracle, tmp_path):
    changed = {"target_modules": r".*(proj|projection|input_gate)", "modules_to_save": ["layernorm"]}
    changed["exclude_modules"] = r".*experts.*"
    adapted = adapted_oracle(tiny(name), tmp_path, 0, **changed)
    harness = Harness(tiny(name), {"own": tmp_path}, model_impl="despina")
    case = TEXT_CASES[0]
    answers = run_prompts(harness.new_core(), [harness.prompt(case)] * 2, 4, adapters=[0, 1])
    for answer, expected in zip(answers, (oracle(name), adapted), strict=True):
        assert_matches(answer.token_ids, answer.logprobs, expected.answer(case, 4))


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_text"])
def test_a_draft_model_changes_no_answer(name, tiny, oracle):
    draft = {"model": str(tiny(name)), "num_speculative_tokens": 3}
    with Engine(tiny(name), **SMALL, model_impl="despina", speculative_config=draft) as engine:
        output = engine.generate(**TEXT_CASES[0].request, **GREEDY)
    assert_output_matches(output, oracle(name).answer(TEXT_CASES[0], 6))


@pytest.mark.parametrize(("name", "num_further"), [("gpt_oss", 0), ("gemma4_text", 8)])
def test_a_cpu_replays_the_layers_without_pytorchs_ops(name, num_further, tiny, oracle):
    """The further ops scale and mix Gemma's embeddings, before its first layer."""
    ours, llamas = (
        replayed_torch_ops(Harness(tiny(one), device="cpu"), TEXT_CASES, oracle(one))
        for one in (name, "llama")
    )
    assert ours == llamas + num_further


# Each table of embeddings makes one more all-reduce, and the sharded head makes the all-gather.
@pytest.mark.parametrize(
    ("name", "is_parallel", "num_all_reduces"),
    [("gpt_oss", True, 2 * 2 + 1), ("gemma4", True, 2 * 4 + 1), ("gemma4_text", False, 2 * 4 + 2)],
)
def test_two_ranks_make_two_all_reduces_a_layer(name, is_parallel, num_all_reduces, tiny, oracle, tmp_path):
    targets = r"(?!.*vision).*(self_attn\.\w_proj|mlp\.down_proj|per_layer_projection)"
    adapted = adapted_oracle(tiny(name), tmp_path, 0, target_modules=targets)
    settings = {"model_impl": "despina", "enable_lora": True, "enable_expert_parallel": is_parallel}
    cases = MIXER_CASES[name]
    with engine_on_ranks(tiny(name), adapters={"own": str(tmp_path)}, **settings) as engine:
        streams = [engine.stream(**case.request, **GREEDY) for case in cases]
        for case, stream in zip(cases, streams, strict=True):
            assert_output_matches(stream.result(), oracle(name).answer(case, 6))
        output = engine.generate(**cases[0].request, **GREEDY, lora_name="own")
        assert_output_matches(output, adapted.answer(cases[0], 6))
        assert collectives_of_a_prompt(engine) == {"all_reduce": num_all_reduces, "all_gather_into_tensor": 1}


def test_another_activation_of_gpt_oss_is_refused(tiny):
    with pytest.raises(LoadError, match="`swiglu_alpha`"):
        opened(tiny("gpt_oss"), hf_overrides={"swiglu_alpha": 1.0})


@pytest.mark.parametrize(
    ("name", "shard"),
    [
        ("gpt_oss", Shard(1, 2)),
        ("gemma4_e2b", Shard()),
        ("gemma4_31b", Shard()),
        ("gemma4_moe", Shard(7, 8, True)),
    ],
)
def test_the_published_weights_load_with_none_missing_or_left_over(name, shard, published):
    family, _ = published(name)
    weights = {key: torch.empty(shape, device="meta") for key, shape in PUBLISHED[name].listing().items()}
    stores_head = "lm_head.weight" in weights
    model = build_model(family, REFERENCE_OPS, torch.device("meta"), torch.bfloat16, stores_head, shard)
    fill_weights(model, family, weights.items())


# A token's KiB on each of two ranks, in the layers with no window and in those with one.
@pytest.mark.parametrize(
    ("name", "full", "sliding"), [("gpt_oss", 12, 12), ("gemma4_31b", 40, 400), ("gemma4_e2b", 6, 12)]
)
def test_the_plan_divides_weights_and_kv_between_two_ranks(name, full, sliding, published):
    """E2B has one KV head, which both ranks keep. Rank 0 has the towers."""
    sizing = Sizing.of(*published(name, tensor_parallel_size=2))
    assert [sizing.kv_per_token(in_window) >> 10 for in_window in (False, True)] == [full, sliding]
    assert sizing.weights == pytest.approx(2 * PUBLISHED[name].stored, rel=0.005)
    assert sizing.rank_weights < 0.56 * sizing.weights


def only(pattern, form):
    return lambda path: form if re.search(pattern, path) else None


PROJECTIONS = r"\.layers\.(?!.*(router|mlp\.gate$))"
FORMS = {
    "bfloat16": lambda path: None,
    "FP8": only(PROJECTIONS, "fp8"),
    "W4A16": only(PROJECTIONS, "awq"),
    "experts in MXFP4": only(r"\.experts\.", "mxfp4"),
    "experts in NVFP4": only(r"\.experts\.", "nvfp4"),
    "MLPs in NVFP4": only(r"\.mlp\.", "nvfp4"),
}
# These miss the target with many streams, as docs/performance.md says. Their many small products each
# take a launch to add up their splits, and another to round their inputs.
OVER_THE_TARGET = {("gemma4_e2b", "FP8"): 24.1, ("gemma4_moe", "FP8"): 23.9}


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((name, form) for name in CONFIGS for form in ("bfloat16", "FP8", "W4A16")),
        ("gpt_oss", "experts in MXFP4"),
        ("gemma4_moe", "experts in NVFP4"),
        ("gemma4_31b", "MLPs in NVFP4"),
    ],
)
def test_a_decode_step_makes_at_most_20_launches_a_layer_or_as_many_as_documented(name, form, published):
    family, _ = published(name)
    launches = DecodeLaunches(family, FORMS[form])
    assert launches.per_layer(num_streams=1) <= 20, launches.count(num_streams=1)
    limit = OVER_THE_TARGET.get((name, form), 20)
    for num_streams in (64, 256):
        assert launches.per_layer(num_streams) <= limit, launches.count(num_streams)
