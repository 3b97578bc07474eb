"""A transcription's decisions, with a script in place of the engine core."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

from despina.engine.inputs.input_processor import ChildInput
from despina.engine.inputs.job import InputJob
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.outputs.joining import join_outputs
from despina.engine.outputs.writer import OutputWriter
from despina.engine.request import (
    Abort,
    CrossAttention,
    MediaItem,
    NewToken,
    Prompt,
    PromptResult,
    RankedToken,
    Request,
    Sampling,
)
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.engine.transcription.request import TranscriptionRequest
from despina.engine.transcription.speech_window import SpeechWindow, TranscriptionPlan
from tests.support.tokenizers import byte_level

TOKENIZER = Tokenizer(byte_level())
END, START, NO_SPEECH, FIRST_TIME = TOKENIZER.eos_id, 300, 310, 400
LANGUAGES = {301: "en", 302: "de", 303: "ru"}
SOUNDS = np.arange(951) / 50
LOOP = "Hello. " * 30


def said(*parts, logprob=-0.2, no_speech=0.01, ends="stop"):
    """A reply of texts and times."""
    pieces = [
        TOKENIZER.encode(part, False) if isinstance(part, str) else [FIRST_TIME + round(50 * part)]
        for part in parts
    ]
    return [one for piece in pieces for one in piece] + [END] * (ends == "stop"), logprob, no_speech, ends


def new_parent(windows, num_choices=1, detects=False, **params):
    """`windows` has each one's name and clip. It lasts 20 s, and its sound ends at 19 s."""
    plan = TranscriptionPlan(START, END, NO_SPEECH, FIRST_TIME, LANGUAGES, 1 if detects else None, True)
    writers = list(map(OutputWriter(TOKENIZER, SamplingParams(**params)).for_choice, range(num_choices)))
    parent, inputs = TranscriptionRequest(InputJob(0, "media", None), writers, print, is_whisper=True), []
    for at, (name, clip) in enumerate(windows):
        item = MediaItem(name.encode(), {"input_features": np.zeros((1, 1, 3000))}, np.arange(1))
        prompt = Prompt([START, 301, 320], cross=CrossAttention([item], []))
        requests = [Request(10 * at + choice, prompt, 224) for choice in range(num_choices)]
        inputs.append(ChildInput(requests, origin=SpeechWindow(plan, clip, 20 * at, 20, SOUNDS)))
    return parent, [*inputs, None]


def answer(parent, request, script, languages):
    name, id_ = request.prompt.cross.media[0].key.decode(), request.id
    if len(request.prompt.token_ids) == 1:
        code, probability = languages[name]
        token_id = next(one for one in LANGUAGES if LANGUAGES[one] == code)
        shares = [
            (token_id, probability),
            *((one, (1 - probability) / 2) for one in LANGUAGES if one != token_id),
        ]
        ranked = [RankedToken(one, math.log(0.7 * share), 1) for one, share in shares]
        return [NewToken(id_, token_id, [*ranked, RankedToken(NO_SPEECH, math.log(0.3), 2)], "length")]
    replies = script[name] if isinstance(script[name], list) else [script[name]]
    token_ids, logprob, no_speech, reason = replies[
        min(round(5 * request.sampling.temperature), len(replies) - 1)
    ]
    scores = [[RankedToken(NO_SPEECH, math.log(no_speech), 1)], []] if request.num_prompt_logprobs else []
    parent.add_prompt(PromptResult(id_, 0, scores))
    reasons = [None] * (len(token_ids) - 1) + [reason]
    return [
        NewToken(id_, one, [RankedToken(one, logprob, 1)], end)
        for one, end in zip(token_ids, reasons, strict=True)
    ]


def transcribe(script, languages=None, clips=None, **params):
    """Play `script` in many orders, with two choices. Every one must give the same output."""
    windows, results = [(name, (clips or {}).get(name, 0)) for name in script if " from " not in name], []
    for seed in range(15):
        rng, running, deltas = random.Random(seed), {}, []
        parent, inputs = new_parent(windows, 2, bool(languages), **params)
        while not parent.is_finished:
            if inputs and (not running or rng.random() < 0.3):
                parent.add_input(inputs.pop(0))
            else:
                id_, count = rng.choice(list(running)), rng.randint(1, 40)
                parent.add_tokens(id_, running[id_][:count])
                del running[id_][:count]
            deltas += parent.take_deltas(joins_tokens=rng.random() < 0.5)
            for message in parent.to_core:
                if isinstance(message, Abort):
                    running.pop(message.request_id, None)
                elif parent.waits_for(message.id):
                    running[message.id] = answer(parent, message, script, languages)
            parent.to_core.clear()
            running = {id_: tokens for id_, tokens in running.items() if tokens}
        assert not running
        for choice in (0, 1):
            own = [delta for delta in deltas if delta.index == choice]
            assert not any(delta.finish_reason for delta in own[:-1])
            results.append(join_outputs(own))
    assert len({repr((one.text, one.token_ids, one.segments, one.finish_reason)) for one in results}) == 1
    return results[0]


def timed(output):
    return [(segment.start, segment.end, segment.text) for segment in output.segments]


def test_segments_come_in_order_with_the_recordings_times_and_no_timestamp_tokens():
    output = transcribe({"a": said(0, " One.", 8, 9, " Two.", 19), "b": said(1, " Three.", 25)})
    assert timed(output) == [(0, 8, " One."), (9, 19, " Two."), (21, 40, " Three.")]
    assert (output.text, output.finish_reason, output.logprobs) == (" One. Two. Three.", "stop", None)
    assert output.token_ids == [
        *TOKENIZER.encode(" One. Two.", False),
        END,
        *TOKENIZER.encode(" Three.", False),
        END,
    ]


@pytest.mark.parametrize(
    "bad",
    [
        said(0, LOOP, 19),
        said(0, LOOP, ends="length"),
        said(0, " Eh", 19, logprob=-2),
        said(0, " a a", ends="repetition"),
    ],
    ids=["a loop", "a loop without end", "unlikely", "a loop that the engine has found"],
)
def test_a_bad_attempt_is_tried_again_warmer_and_never_shown(bad):
    output = transcribe({"a": [bad, bad, said(0, " Fine.", 19)], "b": said(0, " Next.", 19)})
    assert output.text == " Fine. Next." and [one.temperature for one in output.segments] == [0.4, 0]


@pytest.mark.parametrize(("temperature", "num_ways"), [(0, 1), (0.1, 2)])
def test_only_a_greedy_requests_retries_are_the_same_whatever_its_seed(temperature, num_ways):
    retries = set()
    for seed in (11, 22):
        parent, (window, _) = new_parent([("a", 0)])
        window.requests[0] = replace(window.requests[0], sampling=Sampling(temperature, seed=seed))
        parent.add_input(window)
        request = parent.to_core.pop()
        parent.add_tokens(request.id, answer(parent, request, {"a": said(0, LOOP, 19)}, None))
        (retry,) = parent.to_core
        assert retry.sampling.temperature > temperature
        retries.add(retry.sampling)
    assert len(retries) == num_ways


def test_if_every_attempt_fails_the_likeliest_that_does_not_loop_is_taken():
    attempts = [said(0, LOOP, 19), said(0, " Hm.", 19, logprob=-3), said(0, " Best.", 19, logprob=-1.5)]
    assert transcribe({"a": [*attempts, *attempts[:2], attempts[1]]}).text == " Best."


def test_a_window_is_dropped_if_it_is_unlikely_and_probably_no_speech():
    noise, quiet_word = (
        said(0, " Thanks.", 19, logprob=-1.5, no_speech=0.9),
        said(0, " Yes.", 19, no_speech=0.9),
    )
    output = transcribe({"a": noise, "b": quiet_word, "c": noise})
    assert timed(output) == [(20, 39, " Yes.")] and output.segments[0].no_speech_prob == pytest.approx(0.9)
    assert (output.text, output.finish_reason) == (" Yes.", "stop")


@pytest.mark.parametrize(
    "first",
    [
        said(0, " One.", 8, 8),
        said(0, " One.", 8),
        said(0, " One.", 8, 8, " Tw"),
        said(0, " One.", 8, 8, " Tw", ends="length"),
    ],
    ids=["an open segment", "sound is left", "half a segment", "out of tokens"],
)
def test_the_rest_of_a_window_is_decoded_and_keeps_its_place(first):
    output = transcribe({"a": first, "a from 800": said(1, " Two.", 11), "b": said(0, " Three.", 19)})
    assert timed(output) == [(0, 8, " One."), (9, 19, " Two."), (20, 39, " Three.")]
    assert (output.text, output.finish_reason) == (" One. Two. Three.", "stop")


def test_words_in_mere_sound_after_the_text_must_be_sure():
    for doubt in ({"logprob": -1.5}, {"no_speech": 0.7}):
        assert (
            transcribe({"a": said(0, " One.", 8), "a from 800": said(0, " Bye.", 5, **doubt)}).text == " One."
        )


def test_text_that_no_rest_can_replace_is_kept():
    output = transcribe({"a": said(0, " One.", 18.9, 18.9, " Two.")})
    assert (output.text, output.finish_reason) == (" One. Two.", "stop")
    output = transcribe({"a": said(0, " One and", ends="length"), "b": said(0, " two.", 19)})
    assert (output.text, output.finish_reason) == (" One and two.", "length")


@pytest.mark.parametrize(
    ("heard", "clips", "expected"),
    [
        ([("en", 0.9), ("de", 0.9), ("en", 0.9)], {}, "en de en"),
        ([("en", 0.9), ("ru", 0.5), ("en", 0.4)], {}, "en en en"),
        ([("ru", 0.4), ("en", 0.35), ("de", 0.9)], {}, "de de de"),
        ([("ru", 0.4), ("en", 0.6)], {}, "en en"),
        ([("en", 0.9), ("de", 0.6), ("de", 0.6), ("ru", 0.6)], {}, "en de de de"),
        ([("en", 0.9), ("de", 0.4), ("de", 0.4)], {}, "en en en"),
        ([("ru", 0.4), ("de", 0.9), ("en", 0.35)], {"1": 1, "2": 2}, "ru de en"),
    ],
)
def test_the_language_may_change_but_not_for_a_doubtful_window(heard, clips, expected):
    languages = {str(at): one for at, one in enumerate(heard)}
    output = transcribe(dict.fromkeys(languages, said(0, " Words.", 19)), languages, clips)
    assert " ".join(segment.language for segment in output.segments) == expected


def test_limits_cut_the_text_and_its_last_segment_alike():
    script = {"a": said(0, " One.", 8, 8, " Two more.", 19), "b": said(0, " Three.", 19)}
    for params, reason in (({"max_tokens": 9}, "length"), ({"stop": " more"}, "stop")):
        output = transcribe(script, **params)
        assert (timed(output), output.finish_reason) == ([(0, 8, " One."), (8, 19, " Two")], reason)


def test_segments_add_up_to_the_text_where_a_stop_string_may_span_them():
    script = {"a": said(0, " One.", 8, 8, " Two.", 19), "b": said(0, " Three.", 19)}
    for stop, texts in (("ne. Tx", [" One.", " Two.", " Three."]), ("o. Th", [" One.", " Tw"])):
        output = transcribe(script, stop=stop)
        assert [segment.text for segment in output.segments] == texts and "".join(texts) == output.text


def test_an_abort_reaches_every_child():
    parent, inputs = new_parent([("a", 0), ("b", 0)], detects=True)
    for one in inputs:
        parent.add_input(one)
    parent.to_core.clear()
    parent.abort()
    assert parent.to_core == [Abort(0), Abort(10)] and not parent.waits_for(0)
