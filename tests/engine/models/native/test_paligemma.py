from dataclasses import replace

import pytest

from despina import Engine
from tests.support.cases import CASES, SQUARE
from tests.support.checkpoints import edited_copy
from tests.support.harness import SMALL, Harness, run_prompts
from tests.support.oracle import Case, assert_matches

IMAGE = "<image>" * 16


@pytest.fixture(scope="module")
def harness(tiny):
    return Harness(tiny("paligemma"))


def test_a_causal_prompt_would_not_pass_for_right(harness, oracle):
    case = CASES["paligemma"][0]
    prompt = harness.prompt(case)
    assert prompt.bidirectional_spans == [(0, len(prompt.token_ids))]
    (causal,) = run_prompts(harness.new_core(), [replace(prompt, bidirectional_spans=[])], 12)
    with pytest.raises(AssertionError):
        assert_matches(causal.token_ids, causal.logprobs, oracle("paligemma").answer(case, 12))


def test_another_question_about_a_cached_image_reuses_none_of_its_kv(harness, oracle):
    core = harness.new_core(block_size=4)
    for text in ("caption en", "caption es", "caption en please"):
        harness.check(core, [Case(text, (SQUARE,), is_bare=True)], oracle("paligemma"), 8)
    assert (core.scheduler.counts.num_cached_tokens, core.runner.encoder_cache.num_encoded) == (0, 1)


def test_an_answer_sent_back_as_prompt_attends_both_ways_in_its_turn(harness):
    prompt, core = harness.prompt(CASES["paligemma"][0]), harness.new_core(block_size=4)
    (answer,) = run_prompts(core, [prompt], 8)
    token_ids = prompt.token_ids + answer.token_ids
    run_prompts(core, [replace(prompt, token_ids=token_ids, bidirectional_spans=[(0, len(token_ids))])], 1)
    assert core.scheduler.counts.num_cached_tokens == 0


@pytest.mark.parametrize(
    "text", ["caption", "<image>caption", "<image><bos>caption", "<image><bos>caption\n"]
)
def test_the_prompt_is_its_own_format_with_one_bos_and_no_template(harness, text):
    token_ids = harness.prompt(Case(text, (SQUARE,))).token_ids
    assert harness.builder.tokenizer.decode(token_ids) == f"{IMAGE}<bos>caption\n"


def test_with_no_parameters_it_decodes_as_its_generation_config_says(tiny, oracle, tmp_path):
    case = CASES["paligemma"][0]
    greedy = oracle("paligemma").answer(case, 12).token_ids

    def answers(folder):
        with Engine(folder, **SMALL) as engine:
            return [engine.generate(case.text, images=case.images, max_tokens=12).token_ids for _ in range(2)]

    assert answers(tiny("paligemma")) == [greedy, greedy]
    first, second = answers(
        edited_copy(tiny("paligemma"), tmp_path, "generation_config.json", do_sample=True)
    )
    assert greedy != first != second
