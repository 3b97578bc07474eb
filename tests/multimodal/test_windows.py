import numpy as np
import pytest

from despina.multimodal.activity import is_silent
from despina.multimodal.windows import windows
from tests.support.media import SPEECH
from tests.support.sound import RATE, hiss, samples_of

SENTENCE = samples_of(SPEECH)
WINDOW = 30 * RATE


def cut(recording, rng):
    found = list(windows(np.array_split(recording, rng.integers(1, 200)), RATE, WINDOW))
    for start, samples, sounds in found:
        np.testing.assert_array_equal(samples, recording[round(start * RATE) :][: len(samples)])
        assert bool(len(sounds)) != is_silent(samples, RATE)
    return [window.samples for window in found]


@pytest.mark.parametrize("length", [1, 300, WINDOW])
def test_a_recording_that_fits_is_left_as_it_is(length):
    recording = np.pad(SENTENCE, (WINDOW, 0))[-length:]
    (window,) = cut(recording, np.random.default_rng(0))
    np.testing.assert_array_equal(window, recording)


@pytest.mark.parametrize("hiss", [0, 0.003])
def test_each_sentence_lies_whole_in_exactly_one_window(hiss):
    rng = np.random.default_rng(0)
    for _ in range(10):
        pauses = rng.choice([0.5, 1.0, 7.3, 41.0], size=20, p=[0.5, 0.3, 0.15, 0.05])
        parts = [np.pad(SENTENCE, (int(pause * RATE), 0)) for pause in pauses]
        recording = np.concatenate(parts) + rng.normal(0, hiss, sum(map(len, parts))).astype(np.float32)
        pieces = cut(recording, rng)
        assert max(map(len, pieces)) <= WINDOW
        loud = [piece[np.abs(piece) > 0.05] for piece in pieces]
        np.testing.assert_array_equal(np.concatenate(loud), recording[np.abs(recording) > 0.05])
        num_sentences = np.array([len(samples) for samples in loud]) / (np.abs(SENTENCE) > 0.05).sum()
        np.testing.assert_allclose(num_sentences, num_sentences.round(), atol=0.04)


def test_sound_with_no_pause_loses_no_sample():
    rng = np.random.default_rng(0)
    recording = rng.normal(0, 0.2, 95 * RATE).astype(np.float32)
    np.testing.assert_array_equal(np.concatenate(cut(recording, rng)), recording)


def test_silence_is_faint_and_steady_and_faint_speech_is_not_silence():
    rng = np.random.default_rng(0)
    hiss, hum = rng.normal(0, 0.004, WINDOW), 0.01 * np.sin(np.arange(WINDOW) * 2 * np.pi * 50 / RATE)
    assert all(
        is_silent(sound, RATE) for sound in (np.zeros(WINDOW), np.zeros(1), np.full(RATE, 0.3), hiss, hum)
    )
    in_a_long_pause = np.pad(SENTENCE[:RATE], (0, WINDOW - RATE))
    assert not any(
        is_silent(sound, RATE) for sound in (SENTENCE, 0.01 * SENTENCE, 0.2 * in_a_long_pause + hiss)
    )
    assert is_silent(np.pad(hiss[: 4 * RATE] / 4, (RATE, 0)), RATE)  # a recorder that starts up
    assert not is_silent(0.03 * SENTENCE + hum[: len(SENTENCE)], RATE)


def test_a_soft_voice_ahead_of_a_loud_one_is_kept():
    recording = np.concatenate([0.004 * SENTENCE, np.tile(SENTENCE, 15)])
    np.testing.assert_array_equal(np.concatenate(cut(recording, np.random.default_rng(0))), recording)


def test_a_cut_falls_inside_a_short_pause_between_a_loud_word_and_a_soft_one():
    loud, pause, soft = hiss(25 * RATE, -20), np.zeros(RATE // 6), hiss(RATE // 3, -26)
    first, _ = windows([np.concatenate([loud, pause, soft, loud[: 10 * RATE]])], RATE, 30 * RATE)
    assert len(loud) < len(first.samples) < len(loud) + len(pause)
