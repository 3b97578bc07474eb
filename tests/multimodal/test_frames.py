"""A video's frames are those that FFmpeg's command line gives, tone-mapped and on white."""

import io
import math

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from despina import InvalidRequest
from despina.multimodal.image import decode_image
from despina.multimodal.video import check_video, decode_video
from tests.support.footage import (
    TONE_MAP,
    as_hdr,
    ffmpeg,
    moving,
    numbered,
    numbers_in,
    shown_by_ffmpeg,
    turned,
)
from tests.support.media import file_of

COLOURS = [(255, 128, 0), (255, 255, 0), (200, 30, 30), (30, 160, 60), (40, 60, 220), (224, 172, 140)]
COLOURS += [(grey,) * 3 for grey in (0, 20, 128, 255)]
BARS = Image.fromarray(np.array([COLOURS], np.uint8).repeat(16, 1).repeat(32, 0))
EXACT = "scale=flags=accurate_rnd+full_chroma_int"
ON_WHITE = "format=rgba,split[a][b];[a]lutrgb=255:255:255:255[white];[white][b]overlay=format=rgb"


def frames_of(data):
    info = check_video(data, 7200, 10**6)
    return decode_video(data, list(range(info.num_frames)), (info.width, info.height), 10**6)


def assert_close(frames, wanted):
    assert frames.shape == wanted.shape and np.abs(frames - wanted.astype(int)).mean() < 2.5


def assert_same_bars(picture, wanted, tolerance):
    """Compare the bars' light. One step of an 8-bit PQ signal is 4% of it, and mixes into dark channels."""
    ours, theirs = ((np.asarray(one)[16, 8::16] / 255) ** 2.4 for one in (picture, wanted))
    np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=0.08)


def test_all_eight_display_matrices_are_applied():
    seen = set()
    for data in (
        turned(moving(2), "mp4", 90 * turns, hflip) for turns in range(4) for hflip in (False, True)
    ):
        assert_close(frames_of(data), wanted := shown_by_ffmpeg(data))
        seen.add(wanted.tobytes())
    assert len(seen) == 8


@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084"], ids=["HLG", "PQ"])
@pytest.mark.parametrize("gain", [1, 4], ids=["paper", "highlights"])
def test_hdr_video_is_tone_mapped(transfer, gain):
    data = as_hdr(file_of(BARS), transfer, gain=gain)
    assert_same_bars(frames_of(data)[0], shown_by_ffmpeg(data, TONE_MAP)[0], 0.01)


@pytest.mark.parametrize(("transfer", "number"), [("arib-std-b67", 18), ("smpte2084", 16)], ids=["HLG", "PQ"])
def test_an_hdr_photo_is_tone_mapped(transfer, number):
    import pillow_heif

    avif = as_hdr(file_of(BARS), transfer, "-c:v libaom-av1 -crf 0 -cpu-used 8", "avif")
    wanted, signal = shown_by_ffmpeg(avif, TONE_MAP)[0], Image.fromarray(shown_by_ffmpeg(avif, EXACT)[0])
    (chunks := PngImagePlugin.PngInfo()).add(b"cICP", bytes([9, number, 0, 1]))
    tags = {"color_primaries": 9, "transfer_characteristics": number, "matrix_coefficients": 9}
    pillow_heif.from_pillow(signal).save(heic := io.BytesIO(), quality=100, chroma=444, **tags)
    for data in (avif, heic.getvalue(), file_of(signal, "PNG", pnginfo=chunks)):
        assert_same_bars(decode_image(data), wanted, 0.02)


def translucent():
    image = BARS.copy()
    image.putalpha(Image.linear_gradient("L").resize(BARS.size).point(lambda value: 2 * value - 128))
    return file_of(image, "PNG")


@pytest.mark.parametrize(
    ("encoder", "suffix"),
    [
        ("libvpx-vp9", "webm"),
        ("libvpx -auto-alt-ref 0", "webm"),
        ("prores_ks -pix_fmt yuva444p10le", "mov"),
        ("qtrle", "mov"),
        ("apng", "apng"),
        ("gif -vf split[a][b];[a]palettegen[p];[b][p]paletteuse", "gif"),
    ],
    ids=["VP9", "VP8", "ProRes", "QuickTime Animation", "APNG", "GIF"],
)
def test_alpha_is_put_on_white(encoder, suffix):
    data = ffmpeg(translucent(), f"-c:v {encoder}", suffix, before="-stream_loop 2")
    wanted = shown_by_ffmpeg(data, ON_WHITE, f"-c:v {encoder.split()[0]}" if suffix == "webm" else "")
    assert wanted[:, :4].min() > 250 > wanted[:, -4:].mean()
    assert_close(frames_of(data), wanted)
    if encoder == "libvpx-vp9":
        assert_close(frames_of(turned(data, "webm", 90, False)), np.rot90(wanted, axes=(1, 2)))


def test_an_alpha_channel_that_was_never_filled_hides_nothing():
    data = ffmpeg(file_of(BARS), "-vf format=bgra,lutrgb=a=0 -c:v rawvideo", "avi")
    assert_close(frames_of(data), np.asarray(BARS)[None])


@pytest.mark.parametrize("format", ["GIF", "PNG"])
@pytest.mark.parametrize(
    "tenths", [[10, 10, 10, 10, 60], [24, 10, 10, 10], [50, 50, 50, 10, 10], [5, 30]], ids=str
)
def test_each_slide_of_an_animation_is_shown_for_its_own_time(format, tenths):
    first, *later = (Image.fromarray(slide) for slide in numbered(len(tenths)))
    data = file_of(first, format, save_all=True, append_images=later, duration=[100 * one for one in tenths])
    info, numbers = check_video(data, 60, 10**6), numbers_in(frames_of(data))
    on_screen = numbers_in(shown_by_ffmpeg(data, "tpad=stop=-1:stop_mode=clone,fps=10,trim=end=20"))
    assert numbers == [on_screen[int(10 * at / info.fps)] for at in range(info.num_frames)]
    assert set(numbers) == set(range(len(tenths)))
    assert info.num_frames == math.ceil(info.fps * sum(tenths) / 10)


def test_dolby_vision_is_refused_unless_it_has_an_ordinary_signal():
    # The NAL unit with a frame's Dolby Vision metadata, of a type whose fields FFmpeg does not check.
    metadata = bytes.fromhex("000001 7c01 1910 1111111111 80")
    encoder = "-pix_fmt yuv420p10le -c:v libx265 -x265-params log-level=none:pools=none"
    untagged = ffmpeg(file_of(BARS), encoder, "hevc")
    tagged = as_hdr(file_of(BARS), "smpte2084", suffix="hevc")
    profile_5, profile_8, sdr, hdr = (
        ffmpeg(hevc, "-c copy", "mp4") for hevc in (untagged + metadata, tagged + metadata, untagged, tagged)
    )
    for data in (profile_5, ffmpeg(profile_5, "-c copy", "mkv")):
        with pytest.raises(InvalidRequest, match="Dolby Vision"):
            frames_of(data)
    assert len(frames_of(sdr)) == 1
    assert_close(frames_of(profile_8), frames_of(hdr))


def test_an_animated_webp_is_refused():
    data = file_of(BARS, "WEBP", save_all=True, append_images=[BARS.rotate(180)])
    with pytest.raises(InvalidRequest, match="not a whole video file in a format that Despina reads"):
        frames_of(data)


@pytest.mark.parametrize(
    "arguments",
    [
        "-vf scale=out_color_matrix=bt709 -colorspace bt709",
        "-vf scale=out_color_matrix=bt2020 -colorspace bt2020nc -pix_fmt yuv420p10le",
        "-vf scale=out_range=pc -color_range pc -c:v libvpx-vp9",
        "-pix_fmt yuvj420p",
    ],
    ids=["BT.709", "BT.2020", "full range", "JPEG's range"],
)
def test_the_colour_matrix_and_range_are_honoured(arguments):
    data = ffmpeg(file_of(BARS), f"-pix_fmt yuv420p {arguments}", "mkv")
    assert_same_bars(frames_of(data)[0], shown_by_ffmpeg(data)[0], 0.005)


@pytest.mark.parametrize(
    ("arguments", "filters"),
    [
        ("-vf setsar=2", "scale=iw*sar:ih:flags=bilinear"),
        ("-c copy -aspect 3", "scale=iw*sar:ih:flags=bilinear"),
        ("-flags +ildct+ilme -top 1", "scale=interl=1"),
        ("-c copy -bsf:v h264_metadata=crop_left=32:crop_top=8", "null"),
        ("-c copy -output_ts_offset 100", "setpts=PTS-STARTPTS"),
    ],
    ids=["wide pixels", "wide pixels in the container", "interlaced", "cropped", "a late start"],
)
def test_geometry_and_time_are_ffmpegs(arguments, filters):
    data = ffmpeg(moving(4), arguments, "mkv")
    wanted = shown_by_ffmpeg(data, filters, before="-flags +unaligned")
    luma = [0.299, 0.587, 0.114]  # versions of FFmpeg place the chroma samples differently
    assert_close(frames_of(data) @ luma, wanted @ luma)
