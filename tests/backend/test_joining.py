import importlib
import sys

import pytest

from despina.engine.chat.tool_call import ToolCall, ToolCallDelta
from despina.engine.outputs.declarations import OUTPUTS
from despina.engine.outputs.joining import join_outputs, join_values
from despina.engine.outputs.output import Logprob, Output, Segment
from tests.support import pb_utils


def delta(number):
    """Every output of one delta differs from that of the other."""
    scores = {number: Logprob(-number, 1, "é")}
    return Output(
        text=f"text {number}",
        token_ids=[number] * number,
        finish_reason="stop" if number == 2 else None,
        num_input_tokens=number,
        logprobs=[scores],
        cumulative_logprob=-number,
        reasoning=f"thought {number}",
        tool_calls=(ToolCall(f"call {number}", "clock", "{}"),),
        tool_call_deltas=(ToolCallDelta(number, "{}", f"call {number}", "clock"),),
        stop_string="." if number == 2 else "",
        num_cached_tokens=number,
        segments=(Segment(0, number, number + 1, "text", [number], None, 0, 0, 0, 0),),
        audio_seconds=number,
        prompt_token_ids=[1, 2] if number == 1 else None,
        prompt_logprobs=[None, scores] if number == 1 else None,
    )


@pytest.fixture
def element_of(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", pb_utils)
    responses = importlib.import_module("despina.backend.responses")
    monkeypatch.setattr(responses, "pb_utils", pb_utils)
    reply = responses.ReplyFormat(outputs=frozenset(OUTPUTS), shows_logprobs=True)

    def element_of(name, output):
        return responses.data_response([output], reply).first_of(name)

    return element_of


# An array comes whole, in a request's only response.
@pytest.mark.parametrize("name", [name for name, output in OUTPUTS.items() if not output.is_array])
def test_the_proxy_joins_each_output_as_the_model_does(element_of, name):
    deltas = [delta(1), delta(2)]
    first, second = (element_of(name, one) for one in deltas)
    assert first != second, "give this output a value in `delta`"
    assert join_values(OUTPUTS[name], [first, second]) == element_of(name, join_outputs(deltas))
