"""The runner's shortcuts give what its general way would."""

import numpy as np
import pytest

from despina.engine.request import Sampling
from despina.engine.runner.layout import StepLayout
from tests.support.cases import CASES, MIXER_CASES
from tests.support.harness import Harness, run_prompts


@pytest.mark.parametrize("name", ["llama", "qwen2_5_vl", "mllama", "whisper", "gemma2", "qwen3_next"])
def test_an_advanced_layout_is_the_one_that_would_have_been_built(name, tiny, monkeypatch):
    harness, advance, num_advanced = Harness(tiny(name)), StepLayout.advance, 0
    core = harness.new_core(block_size=5, max_num_reqs=2, token_budget=24)

    def checked(ours, chunks, table):
        nonlocal num_advanced
        has_advanced = advance(ours, chunks, table)
        if has_advanced:
            built = StepLayout(chunks, table, core.runner.pool.layout.groups)
            assert all(map(np.array_equal, ours.arrays.flat, built.arrays.flat))
            assert ours.bounds == built.bounds
            for field in vars(built).keys() - {"arrays", "groups", "bounds"}:
                assert np.array_equal(getattr(ours, field), getattr(built, field)), field
            num_advanced += 1
        return has_advanced

    monkeypatch.setattr(StepLayout, "advance", checked)
    run_prompts(core, [harness.prompt(case) for case in (CASES | MIXER_CASES)[name]], 17)
    assert (num_advanced > 0) == (name not in ("gemma2", "qwen3_next"))  # a window, and recurrent states


def test_the_last_mlp_gets_only_the_rows_that_are_sampled(tiny, oracle):
    harness, case, heights = Harness(tiny("llama")), CASES["llama"][0], []
    harness.model.decoder.layers[-1].mlp.register_forward_pre_hook(lambda _, x: heights.append(len(x[0])))
    num_tokens = len(harness.prompt(case).token_ids)
    assert num_tokens > 3
    harness.check(harness.new_core(token_budget=num_tokens - 2), [case], oracle("llama"), 1)
    assert heights == [1, 1]  # the first chunk samples none, and keeps one so that no kernel is empty


def test_a_request_after_a_plain_greedy_one_in_the_same_row_has_its_own_sampling(tiny, oracle):
    harness, case = Harness(tiny("llama")), CASES["llama"][0]
    core, greedy_ids = harness.new_core(max_num_reqs=1), oracle("llama").answer(case, 12).token_ids

    def token_ids(sampling):
        return run_prompts(core, [harness.prompt(case)], 12, sampling, filters=None)[0].token_ids

    for other in (Sampling(5.0), Sampling(presence_penalty=-50.0)):
        assert token_ids(Sampling(top_p=0.5, seed=3)) == greedy_ids
        assert core.runner.request_table.plain_greedy == {0}
        assert token_ids(other) != greedy_ids
