import io
from fractions import Fraction

import av
import numpy as np
import pytest

from despina import InvalidRequest
from despina.multimodal import video
from despina.multimodal.video import check_video, decode_video
from tests.support.footage import numbered, numbers_in, video_of
from tests.support.media import CAT, SPEECH

KINDS = {
    "MP4, H.264": ("mp4", "libx264", {}),
    "MP4, H.264 in open GOPs": ("mp4", "libx264", {"x264-params": "open-gop=1:scenecut=0:b-adapt=0"}),
    "MP4, H.264 with intra-refresh": ("mp4", "libx264", {"x264-params": "intra-refresh=1:scenecut=0"}),
    "MOV, HEVC": ("mov", "libx265", {"x265-params": "log-level=none:pools=none"}),
    "WebM, VP9": ("webm", "libvpx-vp9", {"cpu-used": "8"}),
    "Matroska, AV1": ("matroska", "libsvtav1", {"preset": "12"}),
    "AVI, MPEG-4": ("avi", "mpeg4", {"bf": "2"}),
    "AVI, Motion JPEG": ("avi", "mjpeg", {}),
    "MPEG-TS, H.264": ("mpegts", "libx264", {}),
    "MPEG-PS, MPEG-2": (
        "mpeg",
        "mpeg2video",
        {"bf": "2", "qmin": "1", "qmax": "1"},
    ),
    "FLV, H.264": ("flv", "libx264", {}),
    "WMV": ("asf", "wmv2", {}),
    "GIF": ("gif", "gif", {}),
}


def frames_at(data, indices):
    info = check_video(data, 7200, 10**6)
    return decode_video(data, list(indices), (info.width, info.height), 10**6)


@pytest.mark.parametrize("name", KINDS)
def test_each_format_gives_just_the_frames_asked_for(name):
    container, codec, options = KINDS[name]
    rng, frames = np.random.default_rng(0), numbered(100)
    if container == "mpeg":  # where frames of a few bytes share a packet, and so have no times of their own
        frames = np.concatenate([frames, rng.integers(0, 256, frames.shape, np.uint8)], axis=1)
    data = video_of(frames, 25, container, codec, g="15", **options)
    assert check_video(data, 4, 128 * 64) == (100, 25, 128, frames.shape[1])
    for indices in [range(100), [0, 0, 99], *(sorted(rng.choice(100, 5)) for _ in range(10))]:
        assert numbers_in(frames_at(data, indices)) == list(indices)


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_rate_that_the_container_rounds_is_kept(container):
    data = video_of(numbered(200), Fraction(30000, 1001), container)
    assert check_video(data, 60, 10**6)[:2] == (200, Fraction(30000, 1001))
    assert numbers_in(frames_at(data, range(200))) == list(range(200))


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_where_the_rate_varies_an_index_still_gives_the_true_time(container):
    times = np.concatenate([np.arange(50) / 50, 1 + np.arange(10)])  # a burst, and then one a second
    data = video_of(numbered(60), 50, container, times=times, bf="0")
    info = check_video(data, 60, 10**6)
    assert 10 <= info.num_frames / info.fps <= 11.1
    on_screen = times.searchsorted(np.arange(info.num_frames) / float(info.fps) + 0.01, "right") - 1
    assert numbers_in(frames_at(data, range(info.num_frames))) == on_screen.tolist()


def test_a_picture_that_stands_still_does_not_hide_the_others():
    data = video_of(numbered(5), times=[0, 1, 2, 3, 60], bf="0")
    assert check_video(data, 99, 10**6)[:2] == (601, 10)  # the last picture lasts a tenth of a second
    assert numbers_in(frames_at(data, [0, 10, 20, 30, 599, 600])) == [0, 1, 2, 3, 3, 4]


def test_joined_broadcast_streams_follow_each_other():
    data = b"".join(video_of(half, container="mpegts") for half in np.split(numbered(100), 2))
    assert check_video(data, 60, 10**6)[:2] == (100, 10)
    assert numbers_in(frames_at(data, range(0, 100, 9))) == list(range(0, 100, 9))


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_phones_rotation_is_applied(degrees):
    stored = np.rot90(numbered(10), -degrees // 90, axes=(1, 2))
    frames = frames_at(video_of(stored, rotation=degrees), [1, 6])
    assert frames.shape == (2, 32, 128, 3) and numbers_in(frames) == [1, 6]


def test_frames_that_a_trim_has_hidden_do_not_count():
    buffer = io.BytesIO()
    with av.open(io.BytesIO(video_of(numbered(40)))) as source, av.open(buffer, "w", format="mp4") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            shift = round(Fraction(7, 10) / packet.time_base)
            packet.stream, packet.pts, packet.dts = stream, packet.pts - shift, packet.dts - shift
            copy.mux(packet)
    assert check_video(buffer.getvalue(), 60, 10**6)[:2] == (33, 10)
    assert numbers_in(frames_at(buffer.getvalue(), [0, 5, 32])) == [7, 12, 39]


def test_a_longer_video_costs_no_more_decoding(monkeypatch):
    decoded, decode = [], video.frames_in
    monkeypatch.setattr(video, "frames_in", lambda *both: decoded.append(1) or decode(*both))
    frames_at(video_of(numbered(250), g="10", sc_threshold="0"), range(5, 250, 60))
    assert len(decoded) <= 5 * 11


def test_a_video_that_is_cut_off_gives_what_it_has():
    data = video_of(numbered(100), container="matroska", g="10", bf="0")
    count = check_video(data[: len(data) * 2 // 3], 60, 10**6).num_frames
    assert 30 < count < 100 and numbers_in(frames_at(data[: len(data) * 2 // 3], [0, count - 1])) == [
        0,
        count - 1,
    ]


@pytest.mark.parametrize(
    ("data", "limits", "message"),
    [
        (SPEECH, (60, 10**6), "has no video track"),
        (CAT, (60, 10**6), "not a whole video file"),
        (video_of(numbered(30))[:900], (60, 10**6), "not a whole video file"),
        (video_of(numbered(30)), (2.95, 10**6), r"lasts 3\.00 s, over the limit of 2\.95 s"),
        (video_of(numbered(200)), (2, 10**6), r"lasts at least 2\.\d\d s, over the limit of 2 s"),
        (video_of(numbered(3)), (60, 4095), "a frame has 4096 pixels, over the limit of 4095"),
    ],
    ids=["sound", "a photo", "no index", "too long", "far too long", "too large"],
)
def test_refusals_decode_nothing(data, limits, message, monkeypatch):
    monkeypatch.setattr(video, "frames_in", None)
    with pytest.raises(InvalidRequest, match=message):
        check_video(data, *limits)
