"""Videos and documents for the tests, written by FFmpeg and by Pillow."""

import base64
import io
import re
import subprocess
import tempfile
from fractions import Fraction
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.media import file_of, picture
from tests.support.sound import RATE

TONE_MAP = "zscale=t=linear:npl=203:agamma=0,format=gbrpf32le,zscale=p=bt709,tonemap=mobius:desat=0:peak=10"
TONE_MAP += ",zscale=t=bt709,format=gbrp"


def video_of(
    frames, fps=10, container="mp4", codec="libx264", *, times=None, rotation=0, sound=None, **options
):
    """`frames` are RGB arrays, at `times` in seconds or else at `fps`. `options` are the encoder's."""
    import av

    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container) as file:
        stream = file.add_stream(codec, rate=fps, options=options)
        (stream.height, stream.width), stream.codec_context.thread_count = frames[0].shape[:2], 1
        stream.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        base = stream.codec_context.time_base = 1 / Fraction(fps) if times is None else Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        track = None if sound is None else file.add_stream("aac", rate=RATE, layout="mono")
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = index if times is None else round(1000 * times[index]), base
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
        if track:
            frame = av.AudioFrame.from_ndarray(sound[None].astype(np.float32), "flt", "mono")
            frame.sample_rate, frame.pts = RATE, 0
            file.mux([*track.encode(frame), *track.encode(None)])
    return buffer.getvalue()


def numbered(count):
    """Frames that show their index, as eight black or white stripes."""
    bits = np.unpackbits(np.arange(count, dtype=np.uint8)[:, None], axis=1) * 255
    return np.broadcast_to(bits.repeat(16, 1)[:, None, :, None], (count, 32, 128, 3))


def numbers_in(frames):
    return np.packbits(frames[:, 16, 8::16, 1] > 127, axis=1)[:, 0].tolist()


@cache
def moving(count=20, width=96, height=64, fps=10, seed=0):
    """An MP4 of coloured blotches that slide sideways."""
    pixels = np.asarray(Image.open(io.BytesIO(picture(width, height, seed))))
    return video_of([np.roll(pixels, 3 * index, axis=1) for index in range(count)], fps)


def read_by_transformers(data, processor, **sampling):
    """The frames and the metadata, as transformers' own reader and the model's processor choose them."""
    from transformers.video_utils import read_video_pyav

    return read_video_pyav(io.BytesIO(data), lambda metadata: processor.sample_frames(metadata, **sampling))


def document_of(files, format, **options):
    first, *later = (Image.open(io.BytesIO(data)) for data in files)
    return file_of(first, format, save_all=True, append_images=later, **options)


def video_part(data):
    return {
        "type": "video_url",
        "video_url": {"url": f"data:video/mp4;base64,{base64.b64encode(data).decode()}"},
    }


def file_part(data):
    content = f"data:application/pdf;base64,{base64.b64encode(data).decode()}"
    return {"type": "file", "file": {"filename": "scan.pdf", "file_data": content}}


def turned(data, container, degrees, hflip):
    """Copy the video, with a display matrix."""
    import av

    buffer = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(buffer, "w", format=container) as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        stream.metadata.update(source.streams.video[0].metadata)
        stream.set_display_rotation(degrees, hflip=hflip)
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            copy.mux(packet)
    return buffer.getvalue()


def ffmpeg(data, arguments, suffix="rgb", before=""):
    """Run FFmpeg's command line on the file `data`, and return the file that it writes."""
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in"), Path(folder, f"out.{suffix}")
        source.write_bytes(data)
        command = [
            "ffmpeg",
            "-v",
            "error",
            "-nostdin",
            *before.split(),
            "-i",
            source,
            *arguments.split(),
            target,
        ]
        subprocess.run(command, check=True)
        return target.read_bytes()


def shown_by_ffmpeg(data, filters="null", before=""):
    """The frames as FFmpeg's command line gives them, as [frames, height, width, 3]."""
    output = ffmpeg(data, f"-vf {filters} -pix_fmt rgb24 -c:v ppm -f image2pipe", before=before)
    header = re.match(rb"P6\n(\d+) (\d+)\n255\n", output)
    width, height = map(int, header.groups())
    rows = np.frombuffer(output, np.uint8).reshape(-1, header.end() + width * height * 3)
    return rows[:, header.end() :].reshape(-1, height, width, 3)


def as_hdr(
    data, transfer, encoder="-c:v libx265 -x265-params log-level=none:qp=4:pools=none", suffix="mov", gain=1
):
    """Convert a picture or a video to BT.2020 with this `transfer`. White becomes `gain` * 203 nits."""
    filters = f"format=gbrp,zscale=tin=bt709:pin=bt709:t={transfer}:p=bt2020:m=bt2020nc:r=tv:agamma=0"
    filters += f":npl={203 * gain}"
    tags = f"-color_trc {transfer} -color_primaries bt2020 -colorspace bt2020nc"
    return ffmpeg(data, f"-vf {filters},format=yuv420p10le {tags} {encoder}", suffix)
