import io

import av
import numpy as np
import pytest

from despina.multimodal.audio import decode_audio
from tests.support.media import SPEECH
from tests.support.sound import RATE, at_level, filtered, hiss, hum, samples_of, spoken, wav_of

VOICE = at_level(samples_of(SPEECH), -26)
LENGTH = len(VOICE)
OTHER_VOICE = at_level(spoken("Please bring your ticket and a warm coat for the journey.")[:LENGTH], -26)
HUM, NOTHING = hum(LENGTH, -42), np.zeros(LENGTH)
FOR_A_WHILE = np.where(abs(np.arange(LENGTH) - 1.2 * RATE) < 0.3 * RATE, -1, 1)


def mixed(channels):
    return decode_audio(wav_of(np.stack(channels, 1)), RATE, 30)


def weakest_share(samples):
    """The least amplitude that a loud tenth of a second of the voice has in `samples`, over its own."""
    size = RATE // 10
    found, wanted = (
        filtered(one[:LENGTH], lambda hertz: hertz > 150)[: LENGTH // size * size]
        .reshape(-1, size)
        .std(axis=1)
        for one in (samples, VOICE)
    )
    return (found / wanted)[wanted > wanted.max() / 4].min()


def test_an_inverted_channel_is_inverted_back():
    np.testing.assert_array_equal(mixed([VOICE, -VOICE]), samples_of(wav_of(VOICE)))


@pytest.mark.parametrize(
    "channels",
    [
        [VOICE + HUM, VOICE + HUM],
        [NOTHING, VOICE],
        [VOICE, OTHER_VOICE],
        [VOICE + hiss(LENGTH, -30), VOICE + hiss(LENGTH, -30, seed=1)],
        [OTHER_VOICE, OTHER_VOICE / 2, VOICE, HUM, hiss(LENGTH, -40), NOTHING],
    ],
    ids=["twice the same", "one silent", "two speakers", "two microphones", "5.1"],
)
def test_ordinary_channels_give_exactly_their_mean(channels):
    expected = np.stack([samples_of(wav_of(one)) for one in channels], 1).mean(axis=1)
    np.testing.assert_array_equal(mixed(channels), expected)


@pytest.mark.parametrize(
    ("channels", "least"),
    [
        ([HUM + VOICE, HUM - VOICE], 0.65),
        ([30 * HUM + VOICE, 30 * HUM - VOICE], 0.65),
        ([VOICE + 30 * HUM, VOICE - 30 * HUM], 0.65),
        ([30 * HUM, VOICE - 30 * HUM], 0.45),
        ([hiss(LENGTH, -42) + VOICE, hiss(LENGTH, -42) - VOICE], 0.65),
        ([VOICE, -0.7 * VOICE], 0.55),
        ([HUM + VOICE, HUM + FOR_A_WHILE * VOICE], 0.55),
        ([VOICE, -VOICE, NOTHING, HUM, VOICE, -VOICE], 0.35),
    ],
    ids=["hum", "loud hum", "inverted hum", "beside inverted hum", "hiss", "unequal", "for a while", "5.1"],
)
def test_no_part_of_a_voice_cancels_out(channels, least):
    assert weakest_share(mixed(channels)) > least


def test_a_videos_inverted_sound_track_is_kept():
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as file:
        picture = file.add_stream("mpeg4", rate=1, width=16, height=16)
        sound = file.add_stream("aac", rate=48000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.float32([HUM + VOICE, HUM - VOICE]), "fltp", "stereo")
        frame.sample_rate, frame.pts = RATE, 0
        file.mux([*picture.encode(av.VideoFrame(16, 16, "yuv420p")), *picture.encode(None)])
        file.mux([*sound.encode(frame), *sound.encode(None)])
    assert weakest_share(decode_audio(buffer.getvalue(), RATE, 30)) > 0.6
