"""Whole loads on the emulated GPU, in bfloat16: the profile run, the graphs, and overlapped steps."""

import pytest

from despina.engine.ops import selection, self_test
from despina.engine.request import Prompt, Sampling
from tests.support.cases import CASES, MIXER_CASES
from tests.support.emulated_loads import Loaded
from tests.support.harness import run_prompts

pytestmark = pytest.mark.usefixtures("short_loads")


@pytest.mark.parametrize(
    ("name", "way"),
    [
        *[(name, way) for name in ("llama", "qwen3_moe", "smolvlm") for way in ("auto", "transformers")],
        ("qwen3_next", "auto"),
        ("qwen3_5_moe_text", "auto"),  # Its shared expert runs with the others.
        ("qwen3_next", "transformers"),
        ("gpt_oss", "auto"),
        ("gemma4_text", "auto"),
        ("nemotron_h", "transformers"),
    ],
)
def test_a_model_is_captured_and_gives_transformers_answers(name, way, gpu, tiny, oracle):
    loaded = Loaded(gpu, tiny(name), model_impl=way, gpu_memory_utilization=0.105)
    assert way == "transformers" or loaded.core.stats().num_fallbacks == 0
    cases = (CASES | MIXER_CASES)[name][:2]
    if way == "transformers":  # There a tower is a slow path, which waits. This fills the encoder cache.
        run_prompts(loaded.core, [loaded.prompt(case) for case in cases if case.images], 1)
    loaded.check_against(oracle(name), cases, 0.25)
    loaded.check_graphs_equal_eager_steps()


def test_serving_runs_only_kernels_that_its_own_load_has_run(gpu, tiny, monkeypatch):
    """This load repeats the self-test, so nothing that an earlier test has compiled counts for it."""
    monkeypatch.setattr(selection, "compare_with_reference", self_test.compare_with_reference)
    loaded = Loaded(gpu, tiny("llama"), num_gpu_blocks_override=128)
    at_load = set(gpu.variants)
    prompts = [Prompt(list(range(5, 5 + size))) for size in (1, 16, 90)]
    for sampling in (Sampling(), Sampling(0.5, top_k=3), Sampling(1.0, presence_penalty=1.0, num_logprobs=2)):
        run_prompts(loaded.core, prompts, 3, sampling)
    assert gpu.variants == at_load
