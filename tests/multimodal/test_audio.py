import select
import socket
import struct

import numpy as np
import pytest

from despina import InvalidRequest
from despina.multimodal import audio
from despina.multimodal.audio import check_audio, decode_audio, stream_audio
from despina.multimodal.payload import file_bytes
from tests.support.media import CAT, SPEECH
from tests.support.sound import FORMATS, MISLEADING, RATE, encoded, samples_of, wav_of

SAMPLES = samples_of(SPEECH)


def tone(hertz, rate, seconds=1):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(rate * seconds) / rate)


def test_a_wav_at_the_models_rate_is_read_exactly():
    np.testing.assert_array_equal(decode_audio(SPEECH, RATE, 30), SAMPLES)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_sound_and_when_cut_off_its_start(name):
    data = encoded(SAMPLES, *FORMATS[name])
    decoded = decode_audio(file_bytes(data), RATE, 30)
    assert abs(len(decoded) - len(SAMPLES)) < (0.13 if name in ("AAC", "WMA") else 0.03) * RATE
    # AAC and WMA do not say how much the encoder has delayed them.
    lags = range(-800, 1100) if name in ("AAC", "WMA") else [0]
    assert (
        max(np.corrcoef(decoded[800 + lag :][: 2 * RATE], SAMPLES[800:][: 2 * RATE])[0, 1] for lag in lags)
        > 0.9
    )
    with pytest.raises(InvalidRequest, match=r"is empty|not a whole audio file|no audio track"):
        check_audio(data[:20])
    if name not in ("M4A", "CAF"):  # whose index is at the end
        start = decode_audio(data[: len(data) * 2 // 3], RATE, 30)
        assert 0.8 * RATE < len(start) < len(decoded)
        np.testing.assert_allclose(start[: RATE // 2], decoded[: RATE // 2], atol=1e-4)


@pytest.mark.parametrize("name", MISLEADING)
def test_a_misleading_file_gives_its_sound(name):
    decoded = decode_audio(MISLEADING[name](SAMPLES), RATE, 30)
    assert abs(len(decoded) - len(SAMPLES)) < 0.1 * RATE
    assert np.corrcoef(decoded[: 2 * RATE], SAMPLES[: 2 * RATE])[0, 1] > 0.9


def test_a_wav_whose_header_says_too_little_is_read_whole():
    crashed = SPEECH[:40] + struct.pack("<I", RATE) + SPEECH[44:]
    np.testing.assert_array_equal(decode_audio(crashed, RATE, 30), SAMPLES)
    tagged = SPEECH + b"LIST" + struct.pack("<I", 4000) + b"INFO".ljust(4000, b"x")
    np.testing.assert_array_equal(decode_audio(tagged, RATE, 30), SAMPLES)


@pytest.mark.parametrize("offset", ["0", "600", "9000"])
def test_joined_broadcast_streams_follow_each_other_whatever_their_clocks(offset):
    data = encoded(SAMPLES, "mpegts", "aac") + encoded(SAMPLES, "mpegts", "aac", output_ts_offset=offset)
    assert len(decode_audio(data, RATE, 30)) == pytest.approx(2 * len(SAMPLES), abs=0.3 * RATE)


def test_what_ffmpeg_cannot_read_past_is_refused_and_not_dropped():
    chained = encoded(SAMPLES, *FORMATS["Ogg Opus"]) + encoded(SAMPLES, *FORMATS["Ogg Opus"], "stereo")
    with pytest.raises(InvalidRequest, match="changes its form midway"):
        decode_audio(chained, RATE, 30)
    damaged = bytearray(encoded(np.tile(SAMPLES, 10), "wv", "wavpack"))
    damaged[len(damaged) // 2 : len(damaged) * 6 // 10] = bytes(len(damaged) // 10)
    with pytest.raises(InvalidRequest, match="is broken"):
        decode_audio(bytes(damaged), RATE, 30)


def test_amr_is_read():
    """FFmpeg has no encoder for it. After the signature, each 20 ms is a mode and its 31 bytes."""
    rng = np.random.default_rng(0)
    decoded = decode_audio(b"#!AMR\n" + b"".join(b"\x3c" + rng.bytes(31) for _ in range(100)), RATE, 30)
    assert len(decoded) == 2 * RATE and decoded.std() > 0.001


@pytest.mark.parametrize("title", ["Café au lait!!", "Q3 data review"])
def test_a_wavs_tags_do_no_harm(title):
    tag = b"INFOINAM" + struct.pack("<I", len(title)) + title.encode("cp1252")
    tagged = SPEECH[:36] + b"LIST" + struct.pack("<I", len(tag)) + tag + SPEECH[36:]
    np.testing.assert_array_equal(decode_audio(tagged, RATE, 30), SAMPLES)


def test_untidy_mp3s_are_read_whole():
    mp3, bare = (
        encoded(SAMPLES, *FORMATS["MP3"]),
        encoded(SAMPLES, *FORMATS["MP3"], write_xing="0", id3v2_version="0"),
    )
    title = b"TIT2" + struct.pack(">IH", 13, 0) + b"\0Info session"
    titled = b"ID3\3\0\0" + struct.pack(">I", len(title)) + title + bare
    for data, num_copies in [(mp3 + bytes(128), 1), (mp3 + mp3, 2), (titled, 1)]:
        assert len(decode_audio(data, RATE, 30)) == pytest.approx(num_copies * len(SAMPLES), abs=0.15 * RATE)


def test_what_follows_a_garbled_stretch_keeps_its_time():
    whole = decode_audio(encoded(SAMPLES, *FORMATS["M4A"]), RATE, 30)
    garbled = np.frombuffer(encoded(SAMPLES, *FORMATS["M4A"]), np.uint8).copy()
    garbled[2000:12000] = np.random.default_rng(0).integers(0, 256, 10000)
    decoded = decode_audio(garbled.tobytes(), RATE, 30)
    assert len(decoded) == pytest.approx(len(whole), abs=0.25 * RATE)
    np.testing.assert_allclose(decoded[-RATE // 2 :], whole[-RATE // 2 :], atol=0.01)


def test_a_piece_of_a_live_stream_need_not_start_at_time_zero():
    data = encoded(SAMPLES, *FORMATS["Ogg Opus"], output_ts_offset="100")
    assert len(decode_audio(data, RATE, 30)) == pytest.approx(len(SAMPLES), abs=0.03 * RATE)


# FFmpeg's Vorbis and WMA encoders really change a clip's length.
@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ("Ogg Vorbis", "WMA")])
def test_a_clip_of_just_the_limit_passes_and_a_longer_one_is_told_its_length(name):
    assert len(decode_audio(encoded(tone(440, RATE, 3), *FORMATS[name]), RATE, 3)) == 3 * RATE
    with pytest.raises(InvalidRequest, match=r"lasts (at least )?3\.2\d s, over the limit of 3 s"):
        decode_audio(encoded(tone(440, RATE, 3.2), *FORMATS[name]), RATE, 3)


def test_recordings_whose_header_has_no_length_are_whole():
    streamed_wav = SPEECH[:40] + struct.pack("<I", 0xFFFFFFFF) + SPEECH[44:]
    fragmented_m4a = encoded(SAMPLES, *FORMATS["M4A"], movflags="frag_keyframe+empty_moov")
    live_webm, bare_mp3 = (
        encoded(SAMPLES, *FORMATS["WebM"], live="1"),
        encoded(SAMPLES, *FORMATS["MP3"], write_xing="0"),
    )
    for data in (streamed_wav, fragmented_m4a, live_webm, bare_mp3):
        assert len(decode_audio(data, RATE, 30)) == pytest.approx(len(SAMPLES), abs=0.06 * RATE)
        with pytest.raises(InvalidRequest, match=r"lasts 2\.\d\d s, over the limit of 2 s"):
            check_audio(data, 2)


@pytest.mark.parametrize("rate", [8000, 22050, 44100, 96000])
def test_resampling_keeps_a_tone_and_folds_none_back(rate):
    too_high = 0.8 * tone(11000, rate) if rate > 22050 else 0  # plain decimation would make it 5 kHz
    decoded = decode_audio(wav_of(tone(1000, rate) + too_high, rate), RATE, 30)
    np.testing.assert_allclose(decoded[200:-200], tone(1000, RATE)[200:-200], atol=1e-3)


@pytest.mark.parametrize("num_channels", [2, 3, 6, 11])
def test_every_channel_counts_alike(num_channels):
    for channel in (0, num_channels // 2, num_channels - 1):
        frames = np.zeros((len(SAMPLES), num_channels))
        frames[:, channel] = SAMPLES
        np.testing.assert_allclose(decode_audio(wav_of(frames), RATE, 30), SAMPLES / num_channels, atol=1e-6)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (wav_of(np.zeros(0)), "is empty"),
        (CAT, "not a whole audio file"),
        (bytes(5000), "not a whole audio file"),
    ],
    ids=["no samples", "a photo", "zeros"],
)
def test_what_holds_no_audio_is_refused(data, message):
    with pytest.raises(InvalidRequest, match=message):
        check_audio(data)


def test_an_over_long_file_is_refused_without_decoding_it(monkeypatch):
    read, packets = [], audio.packets_of
    monkeypatch.setattr(
        audio, "packets_of", lambda stream: (read.append(1) or one for one in packets(stream))
    )
    with pytest.raises(InvalidRequest, match=r"lasts 7201\.00 s, over the limit of 7200 s"):
        check_audio(wav_of(np.zeros(7201 * 1000), rate=1000))
    assert len(read) < 100


def test_a_file_that_states_no_length_is_not_counted_far_past_the_limit():
    data = encoded(np.zeros(70 * RATE), "mp3", "libmp3lame", 8000, write_xing="0")
    with pytest.raises(InvalidRequest, match=r"lasts at least 61\.\d\d s, over the limit of 1 s"):
        check_audio(data, 1)


@pytest.mark.parametrize(
    ("kind", "options", "edit"),
    [
        (("mp3", "libmp3lame", 44100), {"write_xing": "0"}, bytes),
        (("webm", "libopus", 48000), {"live": "1"}, bytes),
        (("flac", "flac", 16000), {}, lambda data: data[:22] + bytes(4) + data[26:]),
        (("adts", "aac", 16000), {}, bytes),
    ],
    ids=["MP3", "WebM", "FLAC with no count of samples", "AAC"],
)
def test_a_file_that_states_no_length_is_held_to_the_limit(kind, options, edit):
    data = edit(encoded(np.zeros(31 * RATE), *kind, **options))
    with pytest.raises(InvalidRequest, match=r"lasts 31\.\d\d s, over the limit of 30 s"):
        check_audio(data, 30)
    with pytest.raises(InvalidRequest, match=r"lasts at least 10\.\d\d s, over the limit of 10 s"):
        list(stream_audio(data, RATE, 10))
    assert len(decode_audio(data, RATE, 31.2)) >= 31 * RATE


def test_one_sample_too_many_is_refused_and_never_dropped():
    assert len(decode_audio(wav_of(np.zeros(3 * RATE)), RATE, 3)) == 3 * RATE
    with pytest.raises(InvalidRequest, match=r"lasts 3\.01 s, over the limit of 3 s"):
        decode_audio(wav_of(np.zeros(3 * RATE + 1)), RATE, 3)


def test_a_long_file_comes_in_small_pieces():
    assert max(map(len, stream_audio(wav_of(np.zeros(600 * 8000), 8000), RATE))) < 5 * RATE


def test_nothing_that_the_bytes_name_is_opened(tmp_path, monkeypatch):
    (tmp_path / "secret.wav").write_bytes(SPEECH)
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/secret.wav"
        playlists = [
            f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{name}\n#EXT-X-ENDLIST\n"
            for name in (url, "secret.wav")
        ]
        for script in [*playlists, "ffconcat version 1.0\nfile secret.wav\n"]:
            with pytest.raises(InvalidRequest, match="not a whole audio file"):
                check_audio(script.encode())
        assert select.select([listener], [], [], 0)[0] == []
