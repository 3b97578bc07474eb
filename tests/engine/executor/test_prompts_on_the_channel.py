"""Each family's media reach the engine's process whole, also when the other end has their pixels cached."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from despina.engine.executor.core_channel import CoreChannel
from despina.engine.request import Request
from tests.support.cases import CASES, MIXER_CASES
from tests.support.checkpoints import MEDIA_MODELS
from tests.support.harness import Harness, run_prompts
from tests.support.oracle import assert_matches

STEPS = 12


def as_received(prompts):
    ours, theirs = socket.socketpair()
    with ours, theirs, ThreadPoolExecutor(1) as writer:
        sending = CoreChannel(ours)
        receiving = CoreChannel(theirs)
        for prompt in prompts:
            sent = writer.submit(sending.send, Request(0, prompt, STEPS))
            sent.add_done_callback(lambda done: done.exception() and ours.close())  # or the reader would hang
            yield receiving.receive().prompt


# Whisper's prompts cross a real socket in tests/backend/test_whisper.py.
@pytest.mark.parametrize("name", [*sorted(MEDIA_MODELS.keys() - {"whisper"}), "qwen3_vl", "qwen3_5"])
def test_a_received_prompt_gives_transformers_answer(name, tiny, oracle):
    harness = Harness(tiny(name))
    every_case = (CASES | MIXER_CASES)[name]
    cases = [every_case[0], *every_case[-2:], every_case[0]]
    prompts = list(as_received(map(harness.prompt, cases)))
    answers = run_prompts(harness.new_core(token_budget=13), prompts, STEPS)
    for case, answer in zip(cases, answers, strict=True):
        assert_matches(answer.token_ids, answer.logprobs, oracle(name).answer(case, STEPS))
