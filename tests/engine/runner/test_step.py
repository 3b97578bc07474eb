"""A runner's one way in and out, driven by dummy steps."""

import pytest
import torch

from despina.engine.request import Prompt
from despina.engine.runner.dummy_steps import DummyBatch, all_logits, run_steps
from despina.engine.runner.step import Step
from tests.support.harness import Harness

pytestmark = pytest.mark.device
PROMPTS = [list(range(5, 45)), list(range(90, 110))]


@pytest.fixture(scope="module")
def harness(tiny):
    return Harness(tiny("llama"))


def batch_of_prompts(runner):
    batch = DummyBatch(runner.pool.layout, runner.pool.num_blocks)
    for token_ids in PROMPTS:
        batch.add(Prompt(token_ids), num_positions=64)
    return batch


@torch.no_grad()
def expected_logits(oracle, token_ids):
    return oracle("llama").model(input_ids=torch.tensor([token_ids])).logits[0]


def test_a_step_can_be_collected_after_later_ones_and_again(harness, oracle):
    runner = harness.new_core().runner
    batch = batch_of_prompts(runner)
    results = [runner.launch(Step(batch.prefill()))]
    for position in (40, 41):
        results.append(runner.launch(Step(batch.step([(0, position, position + 1)]))))

    token_ids = [result.collect().token_ids[0] for result in results]

    expected = expected_logits(oracle, PROMPTS[0] + token_ids[:2])
    assert token_ids == expected[-3:].argmax(dim=1).tolist()
    assert [result.collect().token_ids[0] for result in results] == token_ids
    assert all(result.hidden_states is None for result in results)


def test_dummy_requests_keep_apart_and_leave_the_runner_idle(harness, oracle):
    runner = harness.new_core().runner
    batch = batch_of_prompts(runner)

    logits = all_logits(runner, batch.prefill())
    run_steps(runner, [batch.release()])

    expected = torch.cat([expected_logits(oracle, token_ids) for token_ids in PROMPTS])
    torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)
    assert not runner.request_table.prompts
