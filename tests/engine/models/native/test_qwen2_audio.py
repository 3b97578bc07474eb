import pytest

from despina import InvalidRequest
from tests.support.cases import CASES, CLIPS
from tests.support.harness import Harness
from tests.support.oracle import Case
from tests.support.sound import melody


@pytest.fixture(scope="module")
def harness(tiny):
    return Harness(tiny("qwen2_audio"))


def test_a_clip_can_be_cut_at_every_token(harness, oracle):
    case = CASES["qwen2_audio"][0]
    (item,) = harness.prompt(case).media
    assert len(item.positions) == 25
    for token_budget in item.positions[1:].tolist():
        harness.check(harness.new_core(16, token_budget=token_budget), [case], oracle("qwen2_audio"), 2)


@pytest.mark.parametrize("seconds", [0.07, 0.08, 0.09, 0.1, 2.99])
def test_token_counts_round_as_the_processors_do(harness, oracle, seconds):
    case = Case("Why?", audio=(melody(seconds, 0),), is_bare=True)
    harness.check(harness.new_core(), [case], oracle("qwen2_audio"), 2)


@pytest.mark.parametrize(
    ("seconds", "message"),
    [
        (5, r"audio 1: the audio lasts 5\.00 s, over the limit of 3 s"),
        (3.01, "limit of 3 s"),
        (0.01, "too short"),
    ],
)
def test_a_clip_that_the_model_cannot_take_is_refused(harness, seconds, message):
    with pytest.raises(InvalidRequest, match=message):
        harness.prompt(Case("Why?", audio=(CLIPS[0], melody(seconds, 0))))


def test_placeholders_go_into_the_user_turn_as_the_template_would_put_them(harness):
    turns = "system\nYou are a helpful assistant.", "user\nWhy?"
    text = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns) + "<|im_start|>assistant\n"
    templated, bare = (
        harness.prompt(Case(question, audio=CLIPS[:2])).token_ids for question in (text, "Why?")
    )
    assert templated == bare
