"""Which steps' outputs a server on a CPU sends together."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from despina.engine.config.settings import parse_settings
from despina.engine.executor import core_server, held_steps
from despina.engine.executor.core_client import InprocClient
from despina.engine.executor.held_steps import HeldSteps
from despina.engine.executor.messages import Steps
from despina.engine.executor.supervisor import Supervisor
from despina.engine.frontend.frontend import Frontend
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.outputs.joining import join_outputs
from despina.engine.request import EngineCoreOutputs
from despina.engine.startup.engine_core import load_requested_core
from despina.errors import EngineError
from tests.support.cases import CASES
from tests.support.harness import SMALL
from tests.support.oracle import assert_output_matches
from tests.support.server import wait_for

TOKEN = EngineCoreOutputs([(0, 7, None, None, None)], {})
LAST_TOKEN = EngineCoreOutputs([(0, 7, None, "stop", None)], {})
FAILURE = EngineCoreOutputs([], {1: EngineError("lost")})
NOTHING = EngineCoreOutputs([], {})


def num_steps_in(message):
    return len(message.outputs) if isinstance(message, Steps) else 1


@pytest.mark.parametrize(
    ("step_seconds", "hold_seconds", "outputs", "expected"),
    [
        (3, 10, [TOKEN] * 9, [4, 4]),
        (10, 10, [TOKEN] * 3, [1, 1, 1]),
        (0, 0, [TOKEN] * 3, [1, 1, 1]),
        (1, 10, [TOKEN, LAST_TOKEN, TOKEN, TOKEN, FAILURE], [2, 3]),
        (3, 10, [TOKEN, NOTHING, NOTHING, NOTHING], [1]),
    ],
)
def test_no_token_waits_past_the_limit(monkeypatch, step_seconds, hold_seconds, outputs, expected):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(held_steps, "time", clock)
    sent = []
    held = HeldSteps(sent.append, hold_seconds)
    for output in outputs:
        clock.now += step_seconds
        held.add(output, step_seconds)
    assert list(map(num_steps_in, sent)) == expected


@pytest.mark.parametrize("for_server", [True, False])
def test_only_a_server_holds_steps_and_never_a_first_token(tiny, oracle, monkeypatch, for_server):
    monkeypatch.setattr(core_server, "HOLD_SECONDS", 3600)
    no_speculation = {"speculative_config": {"num_speculative_tokens": 0}}
    settings = parse_settings({"model": str(tiny("llama")), **SMALL, **no_speculation})
    client = InprocClient(load_requested_core)
    messages = []
    receive = client.receive
    client.receive = lambda: messages.append(receive()) or messages[-1]
    supervisor = Supervisor(client)
    supervisor.begin(settings, "cpu", {}, 1, for_server=for_server)
    seen = []
    supervisor.on_message = seen.append
    case = CASES["llama"][0]
    params = SamplingParams(max_tokens=6, ignore_eos=True, temperature=0, logprobs=5)
    deltas = []
    with closing(Frontend(supervisor)) as frontend:
        frontend.submit(RawInput(case.text), params, deltas.append)
        wait_for(lambda: deltas and deltas[-1].finish_reason)
    sizes = [num_steps_in(message) for message in messages if isinstance(message, Steps | EngineCoreOutputs)]
    assert sizes == ([1, 5] if for_server else [1] * 6)
    assert sum(isinstance(message, EngineCoreOutputs) for message in seen) == 6  # the metrics count steps
    assert_output_matches(join_outputs(deltas), oracle("llama").answer(case, 6))
