"""What an output callback gets when the frontend has fallen behind the engine core."""

import threading
from contextlib import closing

import pytest

from despina.engine.config.settings import parse_settings
from despina.engine.executor.core_client import InprocClient
from despina.engine.executor.supervisor import Supervisor
from despina.engine.frontend.frontend import Frontend
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.outputs.joining import join_outputs
from despina.engine.request import EngineCoreOutputs
from despina.engine.startup.engine_core import load_requested_core
from tests.support.cases import CASES
from tests.support.harness import SMALL
from tests.support.oracle import assert_output_matches
from tests.support.server import wait_for


@pytest.mark.parametrize("joins_tokens", [True, False])
def test_waiting_tokens_are_joined_only_on_request(tiny, oracle, joins_tokens):
    deltas, is_made = [], threading.Event()

    def note_last_token(message):
        """When the supervisor reads the last token, it has posted all the others."""
        if isinstance(message, EngineCoreOutputs) and any(token.finish_reason for token in message.tokens):
            is_made.set()

    case, settings = CASES["llama"][0], parse_settings({"model": str(tiny("llama")), **SMALL})
    params = SamplingParams(max_tokens=12, ignore_eos=True, temperature=0, logprobs=5)
    (supervisor := Supervisor(InprocClient(load_requested_core))).begin(settings, "cpu", {}, 1)
    supervisor.on_message = note_last_token
    with closing(Frontend(supervisor, joins_tokens=joins_tokens)) as frontend:
        frontend.submit(RawInput(case.text), params, lambda delta: (is_made.wait(30), deltas.append(delta)))
        wait_for(lambda: deltas and deltas[-1].finish_reason)
    assert len(deltas) <= 3 if joins_tokens else len(deltas) == 12
    assert_output_matches(join_outputs(deltas), oracle("llama").answer(case, 12))
