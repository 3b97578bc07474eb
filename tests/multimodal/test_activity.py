import numpy as np
import pytest

from despina.multimodal.activity import FRAMES_PER_SECOND, audible_frames, is_silent
from tests.support.media import SPEECH
from tests.support.sound import RATE, at_level, filtered, hiss, hum, samples_of

LENGTH = 8 * RATE
SENTENCE = samples_of(SPEECH)
FILTERS = {
    "none": lambda hertz: 1,
    "under 500 Hz": lambda hertz: hertz < 500,
    "under 2 kHz": lambda hertz: hertz < 2000,
    "over 2 kHz": lambda hertz: hertz > 2000,
    "telephone": lambda hertz: (hertz > 300) & (hertz < 3400),
}
NOISES = {
    "hiss": hiss(LENGTH, 0),
    "rumble": filtered(hiss(LENGTH, 0), lambda hertz: 1 / (hertz + 20)),
    "muffled hiss": filtered(hiss(LENGTH, 0), FILTERS["under 2 kHz"]),
    "hum": hum(LENGTH, 0, 60),
    "buzz": np.arange(LENGTH) * 50 / RATE % 1 - 0.5,
    "a fan that starts": hiss(LENGTH, 0) * np.where(np.arange(LENGTH) < 3 * RATE, 0.1, 1),
}


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("level", [-15, -47, -85])
def test_at_any_level_steady_noise_is_silence_and_a_voice_as_loud_is_not(noise, level):
    background = at_level(NOISES[noise], level)
    assert is_silent(background, RATE)
    for name, gain in FILTERS.items():
        voice = np.pad(at_level(filtered(SENTENCE, gain), level), (LENGTH - len(SENTENCE), 0))
        assert not is_silent(background + voice, RATE), name


def test_a_flickering_last_bit_is_silence():
    assert is_silent(np.round(hiss(LENGTH, -15)) / 32768, RATE)


def test_a_click_is_shorter_than_a_syllable():
    sound = hiss(LENGTH, -60)
    sound[RATE + 100] = 0.5
    assert set(audible_frames(sound, RATE)) == {49, 50}


@pytest.mark.parametrize("seconds", [0.1, 0.3, 0.5])
def test_a_part_of_a_word_is_not_silence(seconds):
    assert not is_silent(SENTENCE[RATE // 4 :][: int(seconds * RATE)], RATE)


@pytest.mark.parametrize("zeros", [(RATE // 5, 0), (0, RATE // 5), (3 * RATE, 3 * RATE)])
def test_zeros_round_a_short_recording_change_nothing(zeros):
    assert is_silent(np.pad(hiss(RATE, -60), zeros), RATE)
    word = SENTENCE[RATE // 4 :][:RATE]
    sounds = audible_frames(np.pad(word, zeros), RATE) - zeros[0] * FRAMES_PER_SECOND // RATE
    assert list(sounds) == list(audible_frames(word, RATE)) != []
