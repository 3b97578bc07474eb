"""A language model's transcript, from scripted windows."""

import pytest

from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.outputs.writer import OutputWriter
from despina.engine.request import NewToken, Prompt, Request
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.engine.transcription.plain_transcript import PlainTranscript, WindowMarks
from tests.support.tokenizers import byte_level


@pytest.fixture(scope="module")
def tokenizer():
    source = byte_level()
    source.add_tokens(["<asr_text>"])
    return Tokenizer(source, [])


def transcribed(tokenizer, outputs):
    """Give each window its output, the last one first. Return the text and the finish reasons."""
    marks = WindowMarks(tokenizer.token_id("</s>"), tokenizer.token_id("<asr_text>"))
    transcript = PlainTranscript(OutputWriter(tokenizer, SamplingParams()), send=lambda _: None)
    for number in range(len(outputs)):
        transcript.add_window(Request(number, Prompt([0]), 99), marks)
    deltas = []
    for number, output in reversed(list(enumerate(outputs))):
        *token_ids, last_id = tokenizer.encode(output, add_special_tokens=False)
        tokens = [NewToken(number, token_id, None, None) for token_id in token_ids]
        tokens.append(NewToken(number, last_id, None, "stop" if last_id == marks.end_id else "length"))
        for token in tokens:
            transcript.add_tokens(number, [token])
            deltas += transcript.take_deltas(joins_tokens=False)
    assert not any(delta.finish_reason for delta in deltas), "it ended while a window might still come"
    transcript.has_all_windows = True
    deltas += transcript.take_deltas(joins_tokens=False)
    return "".join(delta.text for delta in deltas), [delta.finish_reason for delta in deltas]


@pytest.mark.parametrize(
    ("outputs", "text", "finish_reason"),
    [
        (["language English<asr_text>One.</s>", "language English<asr_text>Two.</s>"], "One. Two.", "stop"),
        (["language Chinese<asr_text>一。</s>", "language Chinese<asr_text>二。</s>"], "一。二。", "stop"),
        (["No header</s>", "language None<asr_text></s>", " here</s>"], "No header here", "stop"),
        (["language None<asr_text></s>", "One</s>"], "One", "stop"),
        (["Cut of", "language English<asr_text>"], "Cut of", "length"),
    ],
)
def test_windows_lose_their_headers_and_are_joined_in_order(tokenizer, outputs, text, finish_reason):
    joined, finish_reasons = transcribed(tokenizer, outputs)
    assert joined == text
    assert finish_reasons == [None] * (len(finish_reasons) - 1) + [finish_reason]
