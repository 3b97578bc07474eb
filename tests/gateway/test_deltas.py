import json
import struct
from types import SimpleNamespace

from despina.gateway.deltas import Delta, WholeChoice, read_deltas


def strings(*elements):
    return b"".join(struct.pack("<I", len(element)) + element for element in elements)


def test_a_fact_of_the_request_reaches_every_choice_and_its_prompts_scores_only_the_first():
    contents = {
        "text_output": strings("é".encode(), b""),
        "finish_reason": strings(b"None", b"stop"),
        "num_input_tokens": struct.pack("<I", 7),
        "num_output_tokens": struct.pack("<2I", 1, 0),
        "tool_calls": strings(b'[{"id": "a"}]', b"[]"),
        "prompt_logprobs": strings(b"[null]"),
        "audio_seconds": struct.pack("<f", 1.5),
    }
    tensors = [SimpleNamespace(name=name) for name in contents]
    response = SimpleNamespace(outputs=tensors, raw_output_contents=list(contents.values()))
    assert list(read_deltas(response, prompt_index=3)) == [
        Delta(3, 6, "é", None, 7, 1, tool_calls=[{"id": "a"}], prompt_logprobs=b"[null]", audio_seconds=1.5),
        Delta(3, 7, "", "stop", 7, 0, tool_calls=[], audio_seconds=1.5),
    ]


def test_a_whole_choice_keeps_its_deltas_in_order():
    choice = WholeChoice()
    for number in range(100):
        logprobs = json.dumps([number] * (number % 3)).encode()
        delta = Delta(0, 0, f"{number},", "stop" if number == 99 else None, 5, number % 3, logprobs=logprobs)
        choice.add(delta._replace(prompt_logprobs=b"[null]") if number == 0 else delta)
    whole = choice.as_delta()
    assert whole.text == "".join(f"{number}," for number in range(100))
    assert json.loads(whole.logprobs) == [number for number in range(100) for _ in range(number % 3)]
    assert (whole.finish_reason, whole.num_input_tokens, whole.num_output_tokens) == ("stop", 5, 99)
    assert whole.prompt_logprobs == b"[null]"
