import json
from dataclasses import replace

import pytest

from despina.errors import InvalidRequest, LoadError
from tests.support.cases import CASES, SQUARE, WIDE
from tests.support.checkpoints import edited_copy
from tests.support.harness import Harness, run_prompts
from tests.support.oracle import Case, Oracle, assert_matches


@pytest.fixture(scope="module")
def harness(tiny):
    return Harness(tiny("gemma3"))


def with_window(folder, target, window):
    text_config = json.loads((folder / "config.json").read_text())["text_config"]
    return edited_copy(folder, target, "config.json", text_config=text_config | {"sliding_window": window})


def test_a_causal_image_would_not_pass_for_right(harness, oracle):
    case = CASES["gemma3"][0]
    (causal,) = run_prompts(harness.new_core(), [replace(harness.prompt(case), bidirectional_spans=[])], 12)
    with pytest.raises(AssertionError):
        assert_matches(causal.token_ids, causal.logprobs, oracle("gemma3").answer(case, 12))


def test_the_window_may_be_as_short_as_an_image_and_no_shorter(tiny, tmp_path):
    harness = Harness(with_window(tiny("gemma3"), tmp_path, 9))
    harness.check(harness.new_core(token_budget=4), CASES["gemma3"][-1:], Oracle(tmp_path), 4)
    with pytest.raises(LoadError, match="`sliding_window` of 8, under an image's 9 tokens"):
        Harness(with_window(tiny("gemma3"), tmp_path, 8), model_impl="despina")


def test_the_newlines_around_an_image_merge_as_in_the_processor(harness, oracle):
    case = Case("a\n<start_of_image><start_of_image>\nb", (SQUARE, WIDE))
    token_ids = harness.prompt(case).token_ids
    assert token_ids == oracle("gemma3").inputs(case)["input_ids"][0].tolist()
    assert [token_ids.count(harness.builder.tokenizer.token_id("\n" * n)) for n in (2, 3, 4)] == [0, 2, 1]


def test_another_question_resumes_inside_a_cached_image(harness, oracle):
    core = harness.new_core(block_size=4)
    for text in ("Why?", "How?"):
        harness.check(core, [case := Case(text, (SQUARE,), is_bare=True)], oracle("gemma3"), 4)
    ((start, end),) = harness.prompt(case).bidirectional_spans
    assert start < core.scheduler.counts.num_cached_tokens < end


def test_what_we_lack_is_refused_by_name(harness, tiny, tmp_path):
    with pytest.raises(InvalidRequest, match="do_pan_and_scan"):
        harness.prompt(Case("Why?", (WIDE,), options={"do_pan_and_scan": True}))
    folder = edited_copy(tiny("gemma3_text"), tmp_path, "config.json", use_bidirectional_attention=True)
    with pytest.raises(LoadError, match="use_bidirectional_attention"):
        Harness(folder, model_impl="transformers")
    with pytest.raises(LoadError, match="use_bidirectional_attention"):
        Harness(tiny("gemma3"), hf_overrides={"text_config": {"use_bidirectional_attention": True}})
