"""A request with several choices, driven by hand."""

from despina.engine.inputs.input_processor import ChildInput
from despina.engine.inputs.job import InputJob
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.outputs.parent_request import GenerationRequest
from despina.engine.outputs.writer import OutputWriter
from despina.engine.request import Abort, NewToken, Prompt, Request
from despina.engine.tokenization.tokenizer import Tokenizer
from tests.support.tokenizers import byte_level

TOKENIZER = Tokenizer(byte_level())


def new_parent(num_choices, **params):
    writers = list(map(OutputWriter(TOKENIZER, SamplingParams(**params)).for_choice, range(num_choices)))
    parent = GenerationRequest(InputJob(0, "text", None), writers, print)
    parent.add_input(ChildInput([Request(choice, Prompt([5]), 9) for choice in range(num_choices)]))
    return parent


def sent(parent):
    messages, parent.to_core = parent.to_core, []
    return messages


def test_further_choices_start_at_the_first_token():
    parent = new_parent(3)
    assert [request.id for request in sent(parent)] == [0]
    parent.add_tokens(0, [NewToken(0, 40, None, None)])
    assert [request.id for request in sent(parent)] == [1, 2]


def test_an_abort_reaches_every_child():
    sent(parent := new_parent(2))
    parent.abort()
    assert sent(parent) == [Abort(0), Abort(1)]


def test_a_choice_that_a_stop_string_ends_is_aborted_and_can_fail_without_failing_the_others():
    parent = new_parent(2, stop=TOKENIZER.decode([40]))
    parent.add_tokens(0, [NewToken(0, 40, None, None), NewToken(0, 41, None, None)])
    sent(parent)
    assert [delta.finish_reason for delta in parent.take_deltas(joins_tokens=False)] == ["stop"]
    assert sent(parent) == [Abort(0)] and [parent.waits_for(id_) for id_ in (0, 1)] == [False, True]
