"""Recurrent states in the engine: a chat's next turn, padded graphs, and what transformers keeps."""

import random
from dataclasses import replace

import pytest
import torch

from despina.engine.ops import selection
from despina.engine.request import Prompt
from despina.engine.runner.recorder import cuda_recorder
from tests.support.cases import MIXER_CASES
from tests.support.harness import Harness, run_prompts
from tests.support.replays import run_again
from tests.support.shapes import DEVICE
from tests.support.sweep import own_logprobs

pytestmark = pytest.mark.device
RECURRENT = ["qwen3_next", "nemotron_h", "lfm2"]


@pytest.mark.parametrize("name", RECURRENT)
@pytest.mark.parametrize("num_kept", [70, 64, 45], ids=["whole", "part of the output", "part of the prompt"])
def test_a_second_turn_recomputes_at_most_one_saving_interval(name, num_kept, tiny, oracle):
    """A chat template may drop the end of the first turn, such as its reasoning."""
    core, rng = Harness(tiny(name)).new_core(block_size=4), random.Random(0)
    states = core.scheduler.limits.groups[-1]
    assert states.kind.num_blocks and states.save_interval <= 16
    first = rng.choices(range(250), k=50)
    first += run_prompts(core, [Prompt(first)], 20)[0].token_ids
    second = first[:num_kept] + rng.choices(range(250), k=9)
    (answer,) = run_prompts(core, [Prompt(second)], 1)
    assert 0 <= num_kept - core.scheduler.counts.num_cached_tokens <= states.save_interval
    expected = own_logprobs(oracle(name).model, second)[-1]
    assert all(abs(expected[token_id] - ours) < 1e-3 for token_id, ours in answer.logprobs[0].items())


@pytest.mark.parametrize("name", RECURRENT)
def test_turns_and_system_prompts_are_reused_between_the_regular_saves(name, tiny, oracle, monkeypatch):
    monkeypatch.setattr("despina.engine.kv_cache.pool._STATE_TO_KV", 0.02)
    core = Harness(tiny(name)).new_core(512, block_size=4, token_budget=32)
    states = core.scheduler.limits.groups[-1]
    assert states.save_interval >= 200
    rng = random.Random(0)
    system = rng.choices(range(250), k=41)
    first = system + rng.choices(range(250), k=40)
    first += run_prompts(core, [Prompt(first, num_shared_tokens=41)], 20)[0].token_ids
    for start, num_computed in [(first, len(first) - 1), (system, 41)]:
        before = core.scheduler.counts.num_cached_tokens
        token_ids = start + rng.choices(range(250), k=9)
        (answer,) = run_prompts(core, [Prompt(token_ids)], 1)
        assert 0 <= num_computed - (core.scheduler.counts.num_cached_tokens - before) < states.block_tokens
        expected = own_logprobs(oracle(name).model, token_ids)[-1]
        assert all(abs(expected[token_id] - ours) < 1e-3 for token_id, ours in answer.logprobs[0].items())


@pytest.mark.parametrize("name", RECURRENT)
def test_a_lost_state_would_show(name, tiny, oracle):
    harness = Harness(tiny(name), model_impl="transformers")
    step, ops = harness.model.decoder._step, harness.model.ops
    op = "convolve" if name == "lfm2" else "scan"

    def forget(*arguments):
        *inputs, batch = arguments
        return getattr(ops, op)(*inputs, batch._replace(sources=torch.zeros_like(batch.sources)))

    step.ops = replace(ops, **{op: forget})
    with pytest.raises(AssertionError):
        harness.check(harness.new_core(), MIXER_CASES[name][:1], oracle(name), 2)


def test_padded_graphs_on_the_kernels(tiny, oracle, kernels, monkeypatch):
    monkeypatch.setattr(selection, "compare_with_reference", lambda *_: None)  # the ops' own tests do this
    monkeypatch.setattr("despina.engine.runner.graphs.MIXED_SIZES", (16,))
    monkeypatch.setattr("despina.engine.runner.graphs._SIZES", {DEVICE.type: (3,)})
    harness = Harness(tiny("qwen3_5"))
    core = harness.new_core(block_size=4, max_num_reqs=3, token_budget=14)
    core.runner.capture_graphs(cuda_recorder() if DEVICE.type == "cuda" else run_again)
    harness.check(core, MIXER_CASES["qwen3_5"][-2:], oracle("qwen3_5"), 3)
