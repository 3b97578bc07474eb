"""LoRA against PEFT."""

import json

import pytest

from despina import LoadError
from despina.engine.runner.recorder import cuda_recorder
from tests.support.adapters import adapted_oracle
from tests.support.cases import CASES
from tests.support.harness import Harness, run_prompts
from tests.support.oracle import assert_matches
from tests.support.replays import counting
from tests.support.shapes import DEVICE

pytestmark = [pytest.mark.device, pytest.mark.filterwarnings("ignore:The following .*_pattern keys")]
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


@pytest.mark.parametrize("name", ["qwen2", "opt", "paligemma", "fuyu", "mllama", "qwen2_vl", "whisper"])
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


@pytest.mark.parametrize(
    ("config", "edit", "settings", "message"),
    [
        ({"target_modules": ["q_proj"]}, {}, {}, "holds .*vision_model"),
        ({"modules_to_save": ["lm_head"]}, {}, {}, "holds .*lm_head"),
        ({"use_dora": True}, {}, {}, "`use_dora` is not supported"),
        ({}, {"init_lora_weights": "pissa"}, {}, "changes the base weights"),
        ({}, {"peft_type": "IA3"}, {}, "only LORA"),
        ({}, {}, {"max_lora_rank": 2}, "rank is 4, over `max_lora_rank` of 2"),
    ],
)
def test_an_adapter_that_cannot_be_applied_fails_the_load(config, edit, settings, message, tiny, tmp_path):
    adapted_oracle(tiny("idefics3"), tmp_path, 0, **config)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    with pytest.raises(LoadError, match=f"adapter 'odd' cannot be used.*{message}"):
        Harness(tiny("idefics3"), {"odd": tmp_path}, **settings)


def test_another_models_adapter_or_none_fails_the_load(tiny, tmp_path):
    with pytest.raises(LoadError, match=r"has no adapter_config\.json"):
        Harness(tiny("llama"), {"odd": tmp_path})
    adapted_oracle(tiny("gemma"), tmp_path, 0)
    with pytest.raises(LoadError, match="do not have this model's shape"):
        Harness(tiny("llama"), {"odd": tmp_path})
