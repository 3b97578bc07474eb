"""A prompt's scores are transformers', however it is chunked, cached or preempted."""

import random

import pytest
import torch

from despina import Engine, InvalidRequest
from despina.engine.request import Prompt, Request
from tests.support.harness import SMALL, Harness

pytestmark = pytest.mark.device


@torch.no_grad()
def expected_scores(oracle, token_ids):
    return oracle.model(input_ids=torch.tensor([token_ids])).logits[0, :-1].log_softmax(dim=-1)


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_next"])
def test_chunked_cached_and_preempted(tiny, oracle, name):
    harness, rng, num_preemptions = Harness(tiny(name)), random.Random(0), 0
    shared = rng.choices(range(250), k=40)
    prompts = [
        shared[:length] + rng.choices(range(250), k=own)
        for length, own in [(40, 50), (40, 0), (1, 0), (33, 9)] * 2
    ]
    expected = [expected_scores(oracle(name), one) for one in prompts]
    for token_budget, num_blocks in ((7, 256), (2048, 256), (16, 9), (33, 9)):
        core, found = harness.new_core(num_blocks, token_budget=token_budget), {}
        for at, token_ids in enumerate(prompts):
            core.scheduler.add(Request(at, Prompt(token_ids), 30, num_prompt_logprobs=None if at == 3 else 2))
        while core.scheduler.has_work:
            for result in core.step().prompts:
                assert found.setdefault(result.request_id, result) is result
        assert found.pop(3).logprobs == [] and len(found) == 7
        for at, result in found.items():
            assert [step[0].token_id for step in result.logprobs] == prompts[at][1:]
            for step, row in zip(result.logprobs, expected[at], strict=True):
                assert len(step) >= 2 and all(abs(one.logprob - row[one.token_id]) < 1e-3 for one in step)
        num_preemptions += core.scheduler.counts.num_preemptions
    assert num_preemptions


def test_few_rows_of_logits_exist_at_once(tiny, monkeypatch):
    harness, rows = Harness(tiny("llama")), []
    logits = harness.model.decoder.logits
    monkeypatch.setattr(
        harness.model.decoder, "logits", lambda hidden: rows.append(len(hidden)) or logits(hidden)
    )
    core = harness.new_core(overlaps=False)
    core.scheduler.add(Request(0, Prompt([5] * 1000), 1, num_prompt_logprobs=0))
    assert len(core.step().prompts[0].logprobs) == 999 and max(rows) == 64


def test_through_the_library(tiny, oracle):
    token_ids = list(range(50))
    with Engine(tiny("llama"), **SMALL) as engine:
        plain = [engine.generate(prompt_token_ids=token_ids, max_tokens=2) for _ in range(2)]
        scored = engine.generate(prompt_token_ids=token_ids, max_tokens=2, prompt_logprobs=0)
        for bad in ([-1], [10**6], ["a"]):
            with pytest.raises(InvalidRequest, match=r"outside the vocabulary|list of integers"):
                engine.generate(prompt_token_ids=bad)
    assert [one.num_cached_tokens for one in (*plain, scored)] == [0, 48, 0]
    assert scored.token_ids == plain[0].token_ids and scored.prompt_token_ids == token_ids
    expected = expected_scores(oracle("llama"), token_ids)[range(49), token_ids[1:]].tolist()
    first, *steps = scored.prompt_logprobs
    assert first is None and [step[at].logprob for at, step in enumerate(steps, 1)] == pytest.approx(
        expected, abs=1e-3
    )
