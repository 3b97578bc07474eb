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
from tests.support.sound import FORMATS, RATE, encoded, samples_of, wav_of

SAMPLES = samples_of(SPEECH)


def tone(hertz, rate, seconds=1):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(rate * seconds) / rate)


def test_a_wav_at_the_models_rate_is_read_exactly():
    np.testing.assert_array_equal(decode_audio(SPEECH, RATE, 30), SAMPLES)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_sound_and_is_refused_when_cut_off(name):
    data = encoded(SAMPLES, *FORMATS[name])
    decoded = decode_audio(file_bytes(data), RATE, 30)
    assert abs(len(decoded) - len(SAMPLES)) < 0.03 * RATE
    length = min(len(decoded), len(SAMPLES))
    assert np.corrcoef(decoded[:length], SAMPLES[:length])[0, 1] > 0.9
    for size in (40, len(data) // 2):
        with pytest.raises(InvalidRequest, match=r"cut off|not a whole audio file"):
            check_audio(data[:size])


@pytest.mark.parametrize("title", ["Café au lait!!", "Q3 data review"])
def test_a_wavs_tags_do_no_harm(title):
    tag = b"INFOINAM" + struct.pack("<I", len(title)) + title.encode("cp1252")
    tagged = SPEECH[:36] + b"LIST" + struct.pack("<I", len(tag)) + tag + SPEECH[36:]
    np.testing.assert_array_equal(decode_audio(tagged, RATE, 30), SAMPLES)


def test_untidy_mp3s_are_read_whole_and_garbled_ones_refused():
    mp3, bare = (
        encoded(SAMPLES, *FORMATS["MP3"]),
        encoded(SAMPLES, *FORMATS["MP3"], write_xing="0", id3v2_version="0"),
    )
    title = b"TIT2" + struct.pack(">IH", 13, 0) + b"\0Info session"
    titled = b"ID3\3\0\0" + struct.pack(">I", len(title)) + title + bare
    assert check_audio(titled) == 0 and check_audio(mp3) > 2.5
    for data, num_copies in [(mp3 + bytes(128), 1), (mp3 + mp3, 2), (titled, 1)]:
        assert len(decode_audio(data, RATE, 30)) == pytest.approx(num_copies * len(SAMPLES), abs=0.15 * RATE)
    garbled = np.frombuffer(encoded(SAMPLES, *FORMATS["M4A"]), np.uint8).copy()
    garbled[2000:12000] = np.random.default_rng(0).integers(0, 256, 10000)
    with pytest.raises(InvalidRequest, match="is broken"):
        decode_audio(garbled.tobytes(), RATE, 30)


def test_a_piece_of_a_live_stream_need_not_start_at_time_zero():
    data = encoded(SAMPLES, *FORMATS["Ogg Opus"], output_ts_offset="100")
    assert len(decode_audio(data, RATE, 30)) == pytest.approx(len(SAMPLES), abs=0.03 * RATE)


def test_channels_that_cancel_are_not_silence():
    np.testing.assert_array_equal(
        decode_audio(wav_of(np.stack([SAMPLES, -SAMPLES], 1) / 2), RATE, 30), samples_of(wav_of(SAMPLES / 2))
    )


# FFmpeg's Vorbis encoder really lengthens a clip, and its file says so.
@pytest.mark.parametrize("name", [name for name in FORMATS if name != "Ogg Vorbis"])
def test_a_clip_of_just_the_limit_passes_and_a_longer_one_is_told_its_length(name):
    assert len(decode_audio(encoded(tone(440, RATE, 3), *FORMATS[name]), RATE, 3)) == 3 * RATE
    with pytest.raises(InvalidRequest, match=r"lasts 3\.2\d s, over the limit of 3 s"):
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


def test_an_over_long_file_is_refused_without_decoding(monkeypatch):
    monkeypatch.setattr(audio, "_mono_frames", None)
    with pytest.raises(InvalidRequest, match=r"lasts 7201\.00 s, over the limit of 7200 s"):
        check_audio(wav_of(np.zeros(7201 * 1000), rate=1000))


def test_a_file_that_states_no_length_is_not_counted_far_past_the_limit():
    data = encoded(np.zeros(70 * RATE), "mp3", "libmp3lame", 8000, write_xing="0")
    with pytest.raises(InvalidRequest, match=r"lasts at least 61\.\d\d s, over the limit of 1 s"):
        check_audio(data, 1)


@pytest.mark.parametrize(
    ("kind", "options", "edit"),
    [
        (("mp3", "libmp3lame", 44100), {"write_xing": "0"}, bytes),
        (("webm", "libopus", 48000), {"live": "1"}, bytes),
        (("webm", "libopus", 48000), {"live": "1"}, lambda data: data + 2 * audio._WEBM_CLUSTER),
        (("flac", "flac", 16000), {}, lambda data: data[:22] + bytes(4) + data[26:]),
    ],
    ids=["MP3", "WebM", "WebM with a junk end", "FLAC with no count of samples"],
)
def test_a_file_that_states_no_length_is_refused_without_reading_each_packet(
    kind, options, edit, monkeypatch
):
    data, read, packets = edit(encoded(np.zeros(31 * RATE), *kind, **options)), [], audio._timed_packets
    monkeypatch.setattr(audio, "_timed_packets", lambda *both: (read.append(1) or p for p in packets(*both)))
    with pytest.raises(InvalidRequest, match=r"lasts 31\.0\d s, over the limit of 30 s"):
        check_audio(data, 30)
    assert len(read) < 100
    assert check_audio(data, 31) == check_audio(data, 7200) == 0


def test_a_live_webm_is_refused_from_its_ends_wherever_it_is_cut(monkeypatch):
    rng = np.random.default_rng(0)
    data = encoded(rng.normal(0, 0.1, 40 * RATE), *FORMATS["WebM"], live="1", cluster_time_limit="1000")
    last_cluster = data.rfind(audio._WEBM_CLUSTER)
    monkeypatch.setattr(audio, "_refuse_early_if_too_long", None)
    for end in [*rng.integers(len(data) // 2, len(data), 20), *range(last_cluster, last_cluster + 20)]:
        with audio._opened(data[:end]) as (container, stream):
            seconds = audio._counted_seconds(container, stream, 7200)
        with pytest.raises(InvalidRequest, match=f"lasts {seconds:.2f} s, over the limit of 10 s"):
            check_audio(data[:end], 10)


def test_sound_that_looks_like_a_webm_cluster_is_not_refused():
    rng = np.random.default_rng(0)
    pcm = bytearray(rng.bytes(2 * 8 * RATE))
    for at in rng.integers(0, len(pcm) - 4, 200):
        pcm[at : at + 4] = audio._WEBM_CLUSTER
    samples = np.frombuffer(pcm, "<i2") / 32768
    data = encoded(samples, "matroska", "pcm_s16le", live="1")
    assert data.count(audio._WEBM_CLUSTER) > 150
    np.testing.assert_array_equal(decode_audio(data, RATE, 8), samples)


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
