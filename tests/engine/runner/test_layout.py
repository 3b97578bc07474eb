import numpy as np
import pytest

from despina.engine.runner.layout import StepLayout
from tests.support.cases import CASES, MIXER_CASES
from tests.support.harness import Harness, run_prompts


@pytest.mark.parametrize("name", ["llama", "qwen2_5_vl", "mllama", "whisper", "gemma2", "qwen3_next"])
def test_an_advanced_layout_is_the_one_that_would_have_been_built(name, tiny, monkeypatch):
    harness, advance, num_advanced = Harness(tiny(name)), StepLayout.advanced, 0
    core = harness.new_core(block_size=5, max_num_reqs=2, token_budget=24)

    def checked(previous, chunks, table):
        nonlocal num_advanced
        if ours := advance(previous, chunks, table):
            built = StepLayout(chunks, table, core.runner.pool.layout.groups, 5)
            assert all(map(np.array_equal, ours.arrays.flat, built.arrays.flat))
            for field in vars(built).keys() - {"arrays", "_groups"}:
                assert np.array_equal(getattr(ours, field), getattr(built, field)), field
            num_advanced += 1
        return ours

    monkeypatch.setattr(StepLayout, "advanced", checked)
    run_prompts(core, [harness.prompt(case) for case in (CASES | MIXER_CASES)[name]], 17)
    assert (num_advanced > 0) == (name not in ("gemma2", "qwen3_next"))  # a window, and recurrent states
