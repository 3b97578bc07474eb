"""Published weights under each way of scheduling."""

import pytest

from tests.support.harness import Harness
from tests.support.real_models import SMOLLM2, SMOLVLM, TEXT_CASES, VISION_CASES

CASES = {
    SMOLVLM: [VISION_CASES[kind] for kind in ("one image", "no image", "two images")],
    SMOLLM2: [*TEXT_CASES.values()],
}


@pytest.mark.parametrize("model", CASES)
def test_the_same_tokens_however_they_are_scheduled(model, oracle):
    harness, cases = Harness(model), CASES[model]
    cached, tight = harness.new_core(256, block_size=4), harness.tight_core(cases, block_size=4)
    sweep = [harness.new_core(64, token_budget=budget, prefix_caching=False) for budget in (9, 37, 64)]
    for core in (cached, cached, tight, *sweep):
        core.runner.encoder_cache = cached.runner.encoder_cache  # the tower is slow, and not under test here
        harness.check(core, cases, oracle(model), 6)
    assert cached.scheduler.counts.num_cached_tokens > 0
    assert tight.scheduler.counts.num_preemptions > 0
