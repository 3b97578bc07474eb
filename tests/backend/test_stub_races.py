"""The orders of events that keep Triton's stub from its races. The real server meets those only by chance."""

import importlib
import sys
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from despina.backend.bls import responses_to
from despina.engine.config.settings import parse_settings
from despina.engine.outputs.output import Output
from tests.support.server import EVERY_OUTPUT


def test_an_iterator_outlives_tritons_clean_up():
    iterators, lived = [], []

    def start(decoupled):
        iterator = (response for response in ("first", "last"))
        iterators.append(weakref.ref(iterator))
        return iterator

    sender = SimpleNamespace(is_cancelled=lambda: lived.append(list(iterators[0]())))
    assert responses_to(SimpleNamespace(exec=start), sender, nullcontext()) == ["first", "last"]
    assert lived == [[]]  # it was still held, and used up


def test_a_call_whose_error_another_took_is_made_again():
    outcomes = iter([[], ["error"]])
    call = SimpleNamespace(exec=lambda decoupled: iter(next(outcomes)))
    assert responses_to(call, SimpleNamespace(is_cancelled=bool), nullcontext()) == ["error"]


@pytest.fixture
def pb_utils(monkeypatch):
    fake = SimpleNamespace(
        get_input_tensor_by_name=lambda request, name: request.tensors.get(name),
        Tensor=lambda name, array: name,
        InferenceResponse=lambda output_tensors: output_tensors,
    )
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", fake)
    for name in ("requests", "responses"):  # another test may have imported them with a stand-in of its own
        monkeypatch.setattr(importlib.import_module(f"despina.backend.{name}"), "pb_utils", fake)


@pytest.mark.parametrize("chosen", [["text_output"], ["finish_reason", "logprobs"]])
def test_a_response_holds_no_tensor_that_triton_would_drop(pb_utils, chosen):
    requests, responses = (importlib.import_module(f"despina.backend.{x}") for x in ("requests", "responses"))
    request = SimpleNamespace(
        tensors=dict.fromkeys(EVERY_OUTPUT, SimpleNamespace(as_numpy=lambda: np.array([True]))),
        parameters=str,
        requested_output_names=lambda: set(chosen),
    )
    reply = requests.read_request(request, parse_settings({"model": "any"}), is_from_gateway=True).reply
    output = Output(
        text="a", token_ids=[1], finish_reason="stop", num_input_tokens=1, logprobs=None, cumulative_logprob=0
    )
    assert responses.data_response([output], reply) == chosen
