"""whisper-tiny on speech that is made here, and on which decoding without timestamps goes wrong."""

import re

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download

from despina import Engine
from tests.support.checkpoints import edited_copy
from tests.support.footage import numbered, video_of
from tests.support.media import SPEECH
from tests.support.sound import FORMATS, MISLEADING, RATE, encoded, samples_of, spoken, wav_of

WHISPER = "openai/whisper-tiny"
UNTIMED = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
SENTENCE = samples_of(SPEECH)
HEARD = r" [Tt]he train to the city lea(?:d|ve)s at (?:7|seven) in the morning\.?"
ENGLISH = (
    "The train to the city leaves at seven in the morning. Please bring your ticket and a warm coat. "
    "We will have breakfast on the way. My brother is waiting for us at the station. "
    "After lunch we can visit the old museum. In the evening there is a concert in the park. "
    "Tomorrow the weather will be cold and wet. I hope that you enjoy the journey."
)
FRENCH = "Bonjour, comment allez-vous ? Je suis très content de vous voir aujourd'hui."


@pytest.fixture(scope="module")
def engine():
    with Engine(WHISPER, dtype="float32") as engine:
        yield engine


def joined(*parts):
    """A WAV of samples, and of pauses in seconds."""
    return wav_of(
        np.concatenate([np.zeros(part * RATE) if isinstance(part, int) else part for part in parts])
    )


def test_segments_are_transformers(engine, oracle):
    theirs, samples = oracle(WHISPER), samples_of(clip := joined(np.zeros(RATE // 4), spoken(ENGLISH)))
    features = theirs.processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    (expected,) = theirs.model.generate(features, return_timestamps=True, return_segments=True)["segments"]
    output = engine.generate(audio=[clip])
    assert len(expected) > 5 and output.audio_seconds == len(samples) / RATE
    for segment, wanted in zip(output.segments, expected, strict=True):
        assert (
            segment.token_ids == wanted["tokens"][wanted["tokens"] < theirs.tokenizer.eos_token_id].tolist()
        )
        times = np.minimum([wanted["start"], wanted["end"]], output.audio_seconds)
        assert (segment.start, segment.end) == pytest.approx(times, abs=0.01)
    assert "".join(segment.text for segment in output.segments) == output.text


def test_words_at_the_very_start_are_not_lost(engine):
    output = engine.generate(audio=[encoded(SENTENCE, *FORMATS["WAV, 8 kHz mu-law"])])
    assert re.fullmatch(HEARD, output.text) and output.segments[0].start == 0


def test_a_loop_is_decoded_again_and_never_streamed(engine):
    clip = joined(*[SENTENCE[::-1]] * 3, SENTENCE)
    assert engine.generate(UNTIMED, audio=[clip], max_tokens=120).finish_reason == "length"
    deltas = list(engine.stream(audio=[clip], language="en"))
    text = "".join(delta.text for delta in deltas)
    assert len(text.split()) < 50 and deltas[-1].finish_reason == "stop"


def test_a_sentence_after_the_models_end_is_not_lost(engine):
    clip = joined(SENTENCE, 12, 0.3 * spoken("Please bring your ticket."))
    assert re.fullmatch(HEARD, engine.generate(UNTIMED, audio=[clip]).text)
    output = engine.generate(audio=[clip])
    assert (
        re.fullmatch(HEARD + r" Please bring your ticket\.?", output.text) and output.finish_reason == "stop"
    )
    assert output.segments[-1].start == pytest.approx(14.6, abs=0.5)


def test_the_language_changes_within_a_recording(engine):
    more = " Nous allons visiter le musée demain matin. Mon frère nous attend à la gare."
    output = engine.generate(audio=[joined(spoken(ENGLISH), 2, spoken(FRENCH + more, "fr"))])
    assert {(segment.start > 23, segment.language) for segment in output.segments} == {
        (False, "english"),
        (True, "french"),
    }
    assert "enjoy the journey" in output.text and "très content de vous voir" in output.text


def test_a_fine_tunes_forced_ids_translate_from_french_as_in_transformers(engine, tmp_path):
    stock = snapshot_download(WHISPER, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    forced = [[1, 50265], [2, 50358], [3, 50363]]
    folder = edited_copy(stock, tmp_path, "generation_config.json", forced_decoder_ids=forced)
    clip = joined(spoken(FRENCH, "fr"))
    assert "très content" in engine.generate(audio=[clip]).text  # its config.json forces English
    with Engine(folder, dtype="float32") as tuned:
        output = tuned.generate(audio=[clip])
    assert "how are you" in output.text.lower() and output.segments[0].language == "french"
    assert output.text == engine.generate(audio=[clip], language="fr", task="translate").text


def test_a_context_of_any_length_is_taken(engine):
    output = engine.generate("We talked about trains, tickets and times. " * 40, audio=[SPEECH])
    assert output.num_input_tokens == 224 + 3 and re.fullmatch(HEARD, output.text)


@pytest.mark.parametrize("context", ["", "A train."])
def test_the_probability_of_no_speech_is_the_models(engine, oracle, context):
    theirs, samples = oracle(WHISPER), samples_of(clip := joined(1, spoken(FRENCH, "fr")))
    features = theirs.processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    token_ids = [*(theirs.tokenizer.get_prompt_ids(context) if context else ()), 50258]
    logits = theirs.model(features, decoder_input_ids=torch.tensor([token_ids])).logits[0, -1]
    expected = logits.softmax(0)[theirs.tokenizer.convert_tokens_to_ids("<|nocaptions|>")].item()
    assert engine.generate(context, audio=[clip]).segments[0].no_speech_prob == pytest.approx(
        expected, rel=1e-3
    )


@pytest.mark.parametrize("name", MISLEADING)
def test_a_misleading_file_is_transcribed(engine, name):
    assert re.fullmatch(HEARD, engine.generate(audio=[MISLEADING[name](SENTENCE)]).text)


def test_times_count_from_the_start_of_each_clip_or_video(engine):
    film = video_of(numbered(30), sound=SENTENCE)
    late = encoded(samples_of(joined(40, SENTENCE)), *FORMATS["MP3"])
    output = engine.generate(audio=[late], videos=[film])
    assert re.fullmatch(HEARD * 2, output.text) and output.audio_seconds == pytest.approx(45.2, abs=0.2)
    assert [(one.clip, round(one.start)) for one in output.segments] == [(0, 40), (1, 0)]
