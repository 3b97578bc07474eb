"""Published weights under each way of scheduling, and in less precision."""

import pytest

from despina import Engine
from tests.support.harness import SMALL, Harness
from tests.support.real_models import SMOLLM2, SMOLVLM, TEXT_CASES, VISION_CASES

NUM_TOKENS = 6


def test_the_same_tokens_however_they_are_scheduled(oracle):
    harness, cases = Harness(SMOLLM2), [*TEXT_CASES.values()]
    cached, tight = harness.new_core(256, block_size=4), harness.tight_core(cases, block_size=4)
    chunked = harness.new_core(64, token_budget=9, prefix_caching=False)
    for core in (cached, cached, tight, chunked):
        harness.check(core, cases, oracle(SMOLLM2), NUM_TOKENS)
    assert cached.scheduler.counts.num_cached_tokens > 0
    assert tight.scheduler.counts.num_preemptions > 0


def test_two_images_give_the_same_tokens_in_chunks_that_end_inside_them(oracle):
    harness = Harness(SMOLVLM)
    core = harness.new_core(64, token_budget=37)
    harness.check(core, [VISION_CASES["two images"]], oracle(SMOLVLM), NUM_TOKENS)


@pytest.mark.parametrize(("kind", "limit"), [(None, 0.15), ("int8", 0.6)])
def test_real_answers_hold_in_bfloat16_and_with_an_int8_tower(kind, limit, oracle):
    case = VISION_CASES["one image"]
    expected = oracle(SMOLVLM).answer(case, 3)
    with Engine(SMOLVLM, **SMALL | {"dtype": "bfloat16"}, quantization=kind) as engine:
        output = engine.generate(**case.request, max_tokens=3, logprobs=0)
    assert output.token_ids[:3] == expected.token_ids[:3]
    for step, token_id in enumerate(output.token_ids[:3]):
        assert output.logprobs[step][token_id].logprob == pytest.approx(
            expected.logprobs[step, token_id].item(), abs=limit
        )
