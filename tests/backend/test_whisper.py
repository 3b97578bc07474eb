"""whisper-tiny through the real server."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http as http
from tritonclient.utils import InferenceServerException

from despina.bench.load import run_load
from despina.bench.triton_client import TritonClient
from despina.bench.workload import Workload
from tests.backend.test_http_front import outputs_of, tensors
from tests.support.media import ROOT, SPEECH
from tests.support.oracle import Case
from tests.support.perf_analyzer import perf_analyzer
from tests.support.server import DESPINA, EVERY_OUTPUT, TIMEOUT, assert_responses_match, text_of
from tests.support.sound import FORMATS, RATE, at_level, encoded, filtered, hiss, hum, samples_of, wav_of

MODEL = "whisper"
WHISPER = "openai/whisper-tiny"
SENTENCE = samples_of(SPEECH)
# The model hears "leads" for "leaves", as it does in transformers.
HEARD = r" [Tt]he train to the city lea(?:d|ve)s at (?:7|seven) in the morning\."


def transcribe(server, *clips):
    responses = server.ask(MODEL, audio=list(clips), stream=True, return_finish_reason=True)
    assert responses[-1]["finish_reason"] == "stop"
    return text_of(responses)


def test_transformers_tokens_alone_and_among_clips_of_other_lengths(server, oracle):
    """With `min_tokens`, a window is decoded once and without timestamps, as in transformers' default."""
    shorter = wav_of(SENTENCE[: int(1.3 * RATE)])
    longer = wav_of(np.concatenate([SENTENCE[RATE:], np.zeros(4 * RATE), SENTENCE]))
    cases = [
        Case("", audio=(SPEECH,)),
        Case("The train leaves.", audio=(longer,), language="en"),
        Case("", audio=(shorter,), language="fr", task="translate"),
    ]
    answers = [server.ask_by("generate", MODEL, cases[0], min_tokens=1)]
    with ThreadPoolExecutor(len(cases)) as pool:
        answers += pool.map(lambda case: server.ask_by("grpc", MODEL, case, min_tokens=1), cases)
    for case, responses in zip([cases[0], *cases], answers, strict=True):
        expected = oracle(WHISPER).answer(case, 60, ignore_eos=False)
        assert_responses_match(responses, expected)
        assert text_of(responses) == expected.text


def test_the_default_is_what_whispers_own_generate_gives_with_timestamps(server, oracle):
    theirs, lead = oracle(WHISPER), RATE // 5  # which we add, as the clip starts with a word
    features = theirs.processor(
        np.pad(SENTENCE, (lead, 0)), sampling_rate=RATE, return_tensors="pt"
    ).input_features
    expected = theirs.tokenizer.decode(theirs.model.generate(features, return_timestamps=True)[0], True)
    for stream in (False, True):
        responses = server.ask(
            MODEL, audio=[SPEECH], stream=stream, return_segments=True, return_audio_seconds=True
        )
        (segment,) = [one for response in responses for one in json.loads(response["segments"])]
        assert text_of(responses) == segment["text"] == expected
        assert (segment["start"], segment["language"]) == (0, "english") and 2 < segment["end"] <= 2.6
        assert responses[-1]["audio_seconds"] == pytest.approx(len(SENTENCE) / RATE)
    assert server.ask(MODEL, audio=[SPEECH]) == [{"text_output": expected}]


# One format that is resampled and mixed down, and one that is lossy. tests/multimodal decodes them all.
@pytest.mark.parametrize("name", ["WAV, 96 kHz 5.1, 24 bits", "MP3"])
def test_the_sentence_is_heard_in_each_format(server, name):
    assert re.fullmatch(HEARD, transcribe(server, encoded(SENTENCE, *FORMATS[name])))


@pytest.mark.parametrize("noise", [0, 0.002])
def test_a_62_second_recording_yields_each_sentence_once(server, noise):
    recording = np.random.default_rng(0).normal(0, noise, 62 * RATE)
    for start in (0, 30 * RATE - len(SENTENCE) // 2, len(recording) - len(SENTENCE)):
        recording[start : start + len(SENTENCE)] += SENTENCE
    assert re.fullmatch(HEARD * 3, transcribe(server, wav_of(recording)))


def test_silence_yields_no_text_and_clips_keep_their_order(server):
    silence, start = wav_of(np.zeros(5 * RATE)), wav_of(SENTENCE[: int(1.3 * RATE)])
    assert transcribe(server, silence) == ""
    assert transcribe(server, start, silence, SPEECH) == transcribe(server, start) + transcribe(
        server, SPEECH
    )


@pytest.mark.parametrize(
    ("gain", "hiss_level"),
    [(lambda hertz: hertz < 2000, -62), (lambda hertz: 1 / (1 + (hertz / 2000) ** 2), -58)],
    ids=["a steep filter", "a gentle filter and more hiss"],
)
def test_faint_muffled_speech_in_hiss_is_heard_as_by_transformers(server, oracle, gain, hiss_level):
    muffled = np.pad(at_level(filtered(SENTENCE, gain), -47), RATE // 2)
    theirs, clip = oracle(WHISPER), wav_of(muffled + hiss(len(muffled), hiss_level))
    features = theirs.processor(samples_of(clip), sampling_rate=RATE, return_tensors="pt").input_features
    expected = theirs.tokenizer.decode(theirs.model.generate(features, return_timestamps=True)[0], True)
    assert transcribe(server, clip) == expected and "in the morning" in expected


def test_the_level_matters_neither_to_speech_nor_to_noise(server):
    assert re.fullmatch(HEARD, transcribe(server, encoded(at_level(SENTENCE, -100), "wav", "pcm_f32le")))
    assert transcribe(server, *(wav_of(hiss(5 * RATE, level)) for level in (-15, -45, -75))) == ""


def test_a_voice_that_one_channel_inverts_is_heard_over_hum(server):
    voice, mains = at_level(SENTENCE, -20), hum(len(SENTENCE), -36)
    assert re.fullmatch(HEARD, transcribe(server, wav_of(np.stack([mains + voice, mains - voice], 1))))


def test_the_unary_proxy_gives_every_output_of_a_long_recording(server):
    recording = np.tile(np.pad(SENTENCE, (0, 25 * RATE - len(SENTENCE))), 3)
    inputs = {
        "audio": wav_of(recording),
        "return_segments": True,
        "return_audio_seconds": True,
    } | EVERY_OUTPUT
    server.load_proxy("whisper_http", MODEL)
    with http.InferenceServerClient(server.http_url, network_timeout=TIMEOUT) as client:
        found = {
            name: one for name, (one,) in outputs_of(client.infer("whisper_http", tensors(**inputs))).items()
        }
    server.client.unload_model("whisper_http")
    (expected,) = server.ask(MODEL, **inputs)
    segments, expected_segments = (json.loads(answer.pop("segments")) for answer in (found, expected))
    assert [round(one["start"] / 25) for one in segments] == [0, 1, 2]
    for one, wanted in zip(segments, expected_segments, strict=True):
        assert one.pop("token_ids") == wanted.pop("token_ids") and one == pytest.approx(wanted, abs=1e-3)
    assert found == pytest.approx(expected, abs=1e-3)


def test_a_bad_clip_is_refused_by_its_index(server):
    for clip, cause in [
        (b"", "the file is empty"),
        (SPEECH[:44], "the audio is empty"),
        (wav_of(np.zeros(7201 * 1000), rate=1000), "the audio lasts 7201.00 s, over the limit of 7200 s"),
    ]:
        with pytest.raises(InferenceServerException, match=f"audio 1: {cause}"):
            transcribe(server, SPEECH, clip)


def test_despina_ask_and_the_sample_client(server):
    ask = [DESPINA, "ask", "--model", MODEL, "--audio", "samples/media/speech.wav"]
    for command in (ask, [sys.executable, "samples/audio_client.py", "--language", "en"]):
        printed = subprocess.check_output([*command, "--url", server.grpc_url], cwd=ROOT, text=True)
        assert re.fullmatch(HEARD, " " + printed.strip())


def test_an_ensemble_feeds_a_transcript_to_a_language_model(server):
    words = text_of(server.ask(MODEL, audio=[SPEECH]))
    expected = text_of(server.ask("smollm2", text_input=words))
    replies = [response["reply"] for response in server.ask("pipeline", speech=[SPEECH]) if response]
    assert replies == [expected] and len(expected) > len(words) > 0


def test_perf_analyzer_streams_audio(server, tmp_path):
    flags = ["-m", MODEL, "-u", server.grpc_url, "-i", "grpc", "--async", "--streaming"]
    for answer in perf_analyzer("audio", flags, tmp_path):
        assert "train to the city" in answer


def test_the_bench_sends_audio_that_whisper_takes(server):
    jobs = Workload((0, 0), (6, 6), "audio", audio_seconds=1).jobs(1)
    (trace,) = run_load(TritonClient(server.grpc_url, MODEL), jobs).traces
    assert (trace.error, sum(trace.counts)) == (None, 6)
