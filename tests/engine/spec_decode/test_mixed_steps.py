"""Other kinds of request come and go while proposals are in flight, and change no result."""

import random
from dataclasses import replace

import numpy as np
import pytest

from despina.engine.request import LogitsProcessors, Pooling, Prompt, Request, Sampling
from despina.engine.spec_decode.speculator import Speculator
from tests.support.adapters import adapted_oracle
from tests.support.cases import CASES, MIXER_CASES
from tests.support.harness import CONTEXT_LENGTH, Harness
from tests.support.speculation import FLAT, Scripted, assert_same, run

pytestmark = [pytest.mark.device, pytest.mark.filterwarnings("ignore:::peft")]
SCORED = Sampling(0.7, seed=1, num_logprobs=2)


def overlapping_core(harness, expected, **options):
    """Return a core that is given the `expected` tokens as proposals, and a list that collects its steps."""
    core = harness.new_core(overlaps=True, **options)
    core.speculator = Speculator(
        2, FLAT, [Scripted(expected)], None, 10**6, can_roll_back=core.runner.can_roll_back
    )
    steps = []
    launch = core.runner.launch
    core.runner.launch = lambda step: steps.append(step.scheduled) or launch(step)
    return core, steps


def noting_prompt_logprobs(core):
    """Return a dictionary that will get the logprobs of each scored prompt's tokens, by request id."""
    logprobs = {}
    step = core.step

    def noting_step():
        outputs = step()
        for prompt in outputs.prompts:
            logprobs[prompt.request_id] = [ranked[0].logprob for ranked in prompt.logprobs]
        return outputs

    core.step = noting_step
    return logprobs


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_images_embeddings_scored_prompts_and_adapters_join_a_step(name, tiny, tmp_path):
    """Gemma 3 has a window and bidirectional images, and Qwen3.5 is recurrent."""
    adapted_oracle(tiny(name), tmp_path, 0, target_modules=["q_proj", "v_proj", "down_proj", "lm_head"])
    harness = Harness(tiny(name), {"own": tmp_path}, enable_lora=True)
    part = next(harness.part(case) for case in (CASES | MIXER_CASES)[name] if case.images)
    text = Prompt(random.Random(0).choices(range(5, 250), k=11))
    requests = [
        Request(0, text, 70, SCORED),
        Request(1, text, 70, SCORED, adapter=1),
        Request(2, text, 1, pooling=Pooling(size=8)),
        Request(3, text, 3, SCORED, num_prompt_logprobs=1),
        Request(4, part.prompt, 5, SCORED, logits_processors=LogitsProcessors(part.filters)),
    ]
    plain = harness.new_core(overlaps=False)
    expected_scores = noting_prompt_logprobs(plain)
    expected = run(plain, requests)
    joined = set()
    for delay in (0, 1):
        core, steps = overlapping_core(harness, expected, block_size=4, token_budget=24)
        scores = noting_prompt_logprobs(core)

        answers = run(core, requests, arrivals=[0, 0, 3 + delay, 8 + delay, 14 + delay])

        for id_, answer in expected.items():
            assert_same(answers[id_], answer)
        np.testing.assert_allclose(answers[2][0].pooled, expected[2][0].pooled, atol=2e-3)
        np.testing.assert_allclose(scores[3], expected_scores[3], atol=2e-3)
        assert len(scores[3]) == 10
        joined |= {admission.request.id for step in steps if step.unsettled for admission in step.admissions}
    assert joined >= {2, 3, 4}


@pytest.mark.parametrize("name", ["qwen2", "qwen3_next"])
def test_proposals_run_up_to_the_models_last_position(name, tiny):
    harness = Harness(tiny(name))
    prompt = Prompt(random.Random(0).choices(range(5, 250), k=CONTEXT_LENGTH - 14))
    request = Request(0, prompt, 14, SCORED)
    expected = run(harness.new_core(overlaps=False), [request])
    core, steps = overlapping_core(harness, expected)
    assert_same(run(core, [request])[0], expected[0])
    assert any(step.proposals and step.unsettled for step in steps)
    # A stop token ends the answer wherever it stands among the proposals.
    for token in expected[0][5:9]:
        stopped = run(core, [replace(request, stop_token_ids=frozenset([token.token_id]))])[0]
        token_ids = [token.token_id for token in expected[0]]
        assert [token.token_id for token in stopped] == token_ids[: token_ids.index(token.token_id) + 1]
