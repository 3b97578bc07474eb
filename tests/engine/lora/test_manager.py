"""LoRA against PEFT."""

import pytest
import torch

from despina.engine.request import Request
from despina.engine.runner.commands import RemoveAdapter
from despina.engine.runner.recorder import cuda_recorder
from tests.support.adapters import adapted_oracle, add_adapter
from tests.support.cases import CASES, SCALES, TEXT_CASES
from tests.support.harness import GREEDY, Harness, run_prompts
from tests.support.oracle import Oracle, assert_matches
from tests.support.replays import counting
from tests.support.shapes import DEVICE
from tests.support.sweep_models import save_tiny_model

pytestmark = [pytest.mark.device, pytest.mark.filterwarnings("ignore:::peft")]
VARIANTS = {
    "all": {},
    "scaled": {"r": 9, "use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"o_proj": 1}},
    "few": {"target_modules": r"(?!.*(vision|visual|encoder\.)).*layers\.0\..*(v_proj|up_proj|dense)"},
}


def check(harness, core, case, oracles, numbers, steps=6):
    part = harness.part(case)
    answers = run_prompts(core, [part.prompt] * len(numbers), steps, filters=part.filters, adapters=numbers)
    for number, answer in zip(numbers, answers, strict=True):
        assert_matches(answer.token_ids, answer.logprobs, oracles[number].answer(case, steps))


def adapt(name, tiny, oracle, folder, **settings):
    oracles = [oracle(name)]
    for seed, (variant, config) in enumerate(VARIANTS.items()):
        oracles.append(adapted_oracle(tiny(name), folder / variant, seed, **config))
    return Harness(tiny(name), {variant: folder / variant for variant in VARIANTS}, **settings), oracles


@pytest.mark.parametrize("name", ["qwen2", "paligemma", "fuyu", "mllama", "qwen2_vl", "whisper"])
def test_adapters_and_the_base_model_share_a_batch_but_no_blocks(name, tiny, oracle, tmp_path):
    harness, oracles = adapt(name, tiny, oracle, tmp_path)
    first_steps = [one.answer(CASES[name][0], 6).logprobs[0] for one in oracles]
    assert all((step - first_steps[0]).abs().max() > 0.01 for step in first_steps[1:])
    core = harness.new_core(1024, block_size=4)
    for numbers in ([0], [1, 0, 2, 3], [3, 2]):
        check(harness, core, CASES[name][0], oracles, numbers)


def test_more_adapters_than_slots_take_turns_inside_graphs(tiny, oracle, tmp_path):
    harness, oracles = adapt("llama", tiny, oracle, tmp_path, max_loras=2)
    core, replays = harness.new_core(max_num_reqs=4), []
    record = cuda_recorder() if DEVICE.type == "cuda" else harness.model.ops.record

    core.runner.capture_graphs(counting(record, replays))
    check(harness, core, CASES["llama"][2], oracles, [1, 0, 2, 3, 1], steps=3)
    check(harness, core, CASES["llama"][2], oracles, [0], steps=2)
    assert len(replays) >= 5


def beyond_the_layers(projector):
    return {
        "ends": {"target_modules": ["embed_tokens", "lm_head"]},
        "copies": {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens", "lm_head", "norm"]},
        "towers": {"target_modules": "all-linear", "bias": "all", "lora_bias": True},
        "projector": {"target_modules": r".*language_model.*v_proj", "modules_to_save": [projector]},
    }


def adapt_to(checkpoint, variants, folder, **settings):
    oracles = [Oracle(checkpoint)]
    for seed, (variant, config) in enumerate(variants.items()):
        oracles.append(adapted_oracle(checkpoint, folder / variant, seed, **config))
    return Harness(checkpoint, {variant: folder / variant for variant in variants}, **settings), oracles


def capture_graphs(harness, core):
    replays = []
    record = cuda_recorder() if DEVICE.type == "cuda" else harness.model.ops.record
    core.runner.capture_graphs(counting(record, replays))
    return replays


@pytest.mark.parametrize(
    ("name", "projector"),
    [
        ("gemma3", "multi_modal_projector"),  # tied and scaled embeddings, and a tower with graphs
        ("qwen2_5_vl", "merger"),  # the tower's matrices are split and padded
        ("internvl", "multi_modal_projector"),  # all in transformers' code
    ],
)
def test_embeddings_heads_norms_and_towers_are_each_adapters_own(name, projector, tiny, tmp_path):
    harness, oracles = adapt_to(tiny(name), beyond_the_layers(projector), tmp_path, max_loras=3)
    case, core = CASES.get(name, SCALES)[0], harness.new_core(1024, block_size=4, max_num_reqs=4)
    replays = capture_graphs(harness, core)
    check(harness, core, case, oracles, [3, 0, 1, 4, 2], steps=3)
    assert replays
    # The adapters that leave the towers alone share the base model's embeddings of the image.
    assert core.runner.encoder_cache.num_encoded == 3
    check(harness, core, case, oracles, [0, 4, 3], steps=3)
    assert core.runner.encoder_cache.num_encoded == 3


@pytest.mark.parametrize("name", ["qwen2_5_vl", "internvl"])
def test_an_adapter_that_is_added_after_the_graphs_takes_one_of_the_slots(name, tiny, tmp_path):
    """The first adapter has biases, in a table that has no row for the later ones' numbers."""
    first = {"first": {"target_modules": ["q_proj"], "lora_bias": True}}
    harness, oracles = adapt_to(tiny(name), first, tmp_path, max_loras=2, runtime_lora_dir=str(tmp_path))
    case = CASES.get(name, SCALES)[0]
    core = harness.new_core(1024, block_size=4, max_num_reqs=4)
    replays = capture_graphs(harness, core)
    for seed, targets in enumerate(["all-linear", ["embed_tokens", "lm_head"], ["v_proj"]], 2):
        oracles.append(adapted_oracle(tiny(name), tmp_path / str(seed), seed, target_modules=targets, r=16))
        add_adapter(core, seed, tmp_path / str(seed))
    check(harness, core, case, oracles, [0, 2, 1, 3], steps=3)
    core.carry_out(RemoveAdapter(3))
    check(harness, core, case, oracles, [4, 2], steps=3)
    assert replays


def test_an_unloaded_adapter_leaves_the_next_its_number_in_a_restart(tiny, tmp_path):
    oracles = {2: adapted_oracle(tiny("llama"), tmp_path, 0)}
    harness = Harness(tiny("llama"), {"unloaded": "", "kept": tmp_path}, runtime_lora_dir=str(tmp_path))
    check(harness, harness.new_core(), TEXT_CASES[0], oracles, [2], steps=2)


def test_a_paused_tower_keeps_its_adapter_and_lends_it_to_no_other(tiny, tmp_path):
    variants = {"plain": {"target_modules": ["q_proj", "v_proj", "patch_embedding"]}}
    harness, oracles = adapt_to(tiny("gemma3"), variants, tmp_path)
    case, core = CASES["gemma3"][0], harness.new_core()
    digest, cache = harness.adapters.identities[1].digest, core.runner.encoder_cache
    items = [item.for_adapter(1, digest) for item in harness.prompt(case).media]
    with torch.inference_mode():
        cache.advance(items, budget=0)
    assert 0 < cache.cost(items[0]) < cache.runner.cost(items[0])
    check(harness, core, case, oracles, [0], steps=2)
    check(harness, core, case, oracles, [1], steps=2)


def test_whispers_encoder_and_head(tiny, tmp_path):
    variants = {"plain": {"target_modules": ["q_proj", "k_proj", "v_proj", "proj_out"]}}
    harness, oracles = adapt_to(tiny("whisper"), variants, tmp_path)
    check(harness, harness.new_core(1024), CASES["whisper"][0], oracles, [0, 1], steps=3)


def test_gpt2_stores_whole_matrices_transposed(tmp_path):
    checkpoint = save_tiny_model("gpt2", tmp_path / "model")
    variants = {"own": {"target_modules": ["wte"], "modules_to_save": ["c_proj", "wpe", "ln_1"]}}
    harness, oracles = adapt_to(checkpoint, variants, tmp_path)
    check(harness, harness.new_core(), TEXT_CASES[0], oracles, [1, 0], steps=3)


def test_a_prompt_is_scored_by_its_adapters_head(tiny, tmp_path):
    variants = {
        "ends": {"target_modules": ["embed_tokens", "lm_head"]},
        "copies": {"modules_to_save": ["lm_head"]},
    }
    harness, oracles = adapt_to(tiny("llama"), variants, tmp_path)
    prompt, core, scores = harness.prompt(TEXT_CASES[0]), harness.new_core(token_budget=16), {}
    for number in range(3):
        core.scheduler.add(Request(number, prompt, 2, GREEDY, adapter=number, num_prompt_logprobs=1))
    while core.scheduler.has_work:
        scores |= {one.request_id: one.logprobs for one in core.step().prompts}
    token_ids = torch.tensor(prompt.token_ids)
    for number, oracle in enumerate(oracles):
        expected = oracle.model(token_ids[None]).logits[0, :-1].log_softmax(-1).gather(1, token_ids[1:, None])
        actual = torch.tensor([[ranked[0].logprob] for ranked in scores[number]])
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
