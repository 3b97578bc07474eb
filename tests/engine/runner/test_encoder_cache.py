"""Encoder calls are batched, and one bad item fails alone."""

from dataclasses import replace

import pytest

from tests.support.cases import CASES
from tests.support.harness import Harness, run_prompts
from tests.support.media import picture
from tests.support.sound import melody

pytestmark = pytest.mark.device


def alike(name):
    first = CASES[name][0]
    return [
        replace(first, images=(picture(96, 96, seed),))
        if first.images
        else replace(first, audio=(melody(1, seed),))
        for seed in range(3)
    ]


@pytest.mark.parametrize("name", ["idefics3", "paligemma", "llava", "fuyu", "mllama", "gemma3", "whisper"])
def test_items_of_one_shape_share_a_call(name, tiny, oracle):
    harness, calls = Harness(tiny(name)), []
    harness.model.encoder.register_forward_hook(lambda *_: calls.append(1))
    loop = harness.new_loop()
    harness.check(loop, alike(name), oracle(name), 3)
    assert (len(calls), loop.runner.encoder_cache.num_encoded) == (1, 3)


def test_an_item_that_breaks_its_batch_fails_alone(tiny, oracle):
    harness, cases = Harness(tiny("paligemma")), alike("paligemma")
    prompts = [harness.prompt(case) for case in cases]
    prompts[1].media[0].inputs["pixel_values"][:] = 1234

    def refuse(_, __, inputs):
        assert not (inputs["pixel_values"] == 1234).any(), "bad pixels"

    harness.model.encoder.register_forward_pre_hook(refuse, with_kwargs=True)
    answers = run_prompts(harness.new_loop(), prompts, 3)
    assert "bad pixels" in answers[1].failure
    for index in (0, 2):
        assert answers[index].token_ids == oracle("paligemma").answer(cases[index], 3).token_ids
