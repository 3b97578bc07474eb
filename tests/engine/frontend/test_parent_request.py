"""A parent request, driven by hand: its children's tokens come in any order, and several at once."""

import random

from despina.engine.executor.messages import Abort
from despina.engine.frontend.input_workers import InputJob
from despina.engine.frontend.output import OutputWriter, join_outputs
from despina.engine.frontend.parent_request import ParentRequest
from despina.engine.inputs.input_processor import ChildInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.scheduler.request import NewToken, Prompt, Request
from despina.engine.tokenization.tokenizer import Tokenizer
from tests.support.tokenizers import byte_level

TOKENIZER, DETECTION_ID, LANGUAGE = Tokenizer(byte_level()), 99, 7


def transcription(num_choices, num_windows):
    """A parent whose windows wait for a detected language. A child's id is 10 * window + choice."""
    writers = list(map(OutputWriter(TOKENIZER, SamplingParams()).for_choice, range(num_choices)))
    parent, prompt = ParentRequest(InputJob(0, "media", None), writers, print), Prompt([5, 0, 6])
    parent.add_input(ChildInput([Request(DETECTION_ID, prompt, 1)], True, None))
    for window in range(num_windows):
        children = [Request(10 * window + choice, prompt, 9) for choice in range(num_choices)]
        parent.add_input(ChildInput(children, False, 1))
    parent.add_input(None)
    return parent


def sent(parent):
    messages, parent.to_core = parent.to_core, []
    return messages


def test_each_choice_gets_its_windows_in_order_however_their_tokens_arrive():
    for seed in range(50):
        rng, parent, deltas = random.Random(seed), transcription(num_choices=2, num_windows=3), []
        assert [request.id for request in sent(parent)] == [DETECTION_ID]
        parent.add_tokens(DETECTION_ID, [NewToken(DETECTION_ID, LANGUAGE, None, "length")])
        running = {}
        while parent.choices:
            for request in sent(parent):
                assert request.prompt.token_ids == [5, LANGUAGE, 6]
                running[request.id] = [
                    NewToken(request.id, 40 + request.id, None, reason) for reason in [None] * 4 + ["stop"]
                ]
            child, count = rng.choice(list(running)), rng.randint(1, 3)
            parent.add_tokens(child, running[child][:count])
            del running[child][:count]
            running = {id_: tokens for id_, tokens in running.items() if tokens}
            deltas += parent.take_deltas(joins_tokens=rng.random() < 0.5)
        for choice in (0, 1):
            own = [delta for delta in deltas if delta.index == choice]
            assert join_outputs(own).token_ids == [40 + at + choice for at in (0, 10, 20) for _ in range(5)]
            assert [delta.finish_reason for delta in own] == [None] * (len(own) - 1) + ["stop"]


def test_further_choices_start_at_the_first_token():
    parent = transcription(num_choices=3, num_windows=1)
    parent.add_tokens(DETECTION_ID, [NewToken(DETECTION_ID, LANGUAGE, None, "length")])
    assert [request.id for request in sent(parent)] == [DETECTION_ID, 0]
    parent.add_tokens(0, [NewToken(0, 40, None, None)])
    assert [request.id for request in sent(parent)] == [1, 2]


def test_an_abort_reaches_every_child_that_holds_anything():
    parent = transcription(num_choices=1, num_windows=2)
    sent(parent)
    parent.abort()
    assert sorted(sent(parent)) == [Abort(0), Abort(10), Abort(DETECTION_ID)]


def test_a_child_of_a_finished_choice_can_fail_without_failing_the_others():
    parent = transcription(num_choices=2, num_windows=1)
    assert parent.waits_for(DETECTION_ID)
    parent.add_tokens(DETECTION_ID, [NewToken(DETECTION_ID, LANGUAGE, None, "length")])
    parent.add_tokens(0, [NewToken(0, 40, None, "stop")])
    parent.take_deltas(joins_tokens=True)
    assert [parent.waits_for(id_) for id_ in (0, 1, DETECTION_ID)] == [False, True, False]
