"""From a file's bytes to mono samples, a piece at a time, so that hours of sound need little memory."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from despina.errors import InvalidRequest

MAX_SECONDS = 2 * 3600

# FFmpeg also reads playlists and scripts, which name other files. It gets these demuxers and no protocol.
_OPTIONS = {"format_whitelist": "wav,flac,mp3,ogg,mov,matroska", "protocol_whitelist": "none"}
_RATES = range(1000, 768_001)
_HEADER_SLACK = 0.25  # seconds by which a whole file's header may overstate its length


@contextmanager
def _opened(data: bytes) -> Iterator[tuple[Any, Any]]:
    """The container and its first audio stream."""
    import av

    try:
        container = av.open(io.BytesIO(data), "r", container_options=dict(_OPTIONS), metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError) as error:
        raise InvalidRequest("this is not a whole audio file in WAV, FLAC, MP3, Ogg, M4A or WebM") from error
    try:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise InvalidRequest("the file has no audio track that can be decoded")
        yield container, container.streams.audio[0]
    except (av.FFmpegError, OSError, ValueError) as error:
        raise InvalidRequest(
            f"the audio is broken or cut off ({getattr(error, 'strerror', error)})"
        ) from error
    finally:
        container.close()


def _check_length(seconds: float, max_seconds: float, bound: str = "") -> None:
    if seconds > max_seconds:
        raise InvalidRequest(f"the audio lasts {bound}{seconds:.2f} s, over the limit of {max_seconds:g} s")


def _lacks_its_end(data: bytes) -> bool:
    """For the two formats whose length FFmpeg takes from what is there, and so cannot find cut off."""
    if data.startswith(b"RIFF") and (at := data.find(b"data", 12, 1 << 16)) >= 0 and len(data) >= at + 8:
        (size,) = struct.unpack_from("<I", data, at + 4)
        return len(data) < at + 8 + size and size < 0x7FFF_0000  # a recorder that streams writes a huge size
    if data.startswith(b"OggS"):
        page = data[data.rfind(b"OggS") :]
        return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    return False


def check_audio(data: bytes, max_seconds: float = MAX_SECONDS) -> None:
    """Refuse an empty, cut-off or over-long file from its header and its packets, without decoding them."""
    with _opened(data) as (container, stream):
        # An MP3 without this tag has no length in its header, and FFmpeg guesses one.
        is_guess = container.format.name == "mp3" and b"Xing" not in data and b"Info" not in data
        declared = 0.0 if is_guess else _declared_seconds(container, stream)
        if declared > max_seconds + _HEADER_SLACK:
            _check_length(declared, max_seconds)
        first = end = None
        for packet in container.demux(stream):
            if packet.pts is not None:
                first = packet.pts if first is None else first
                end = packet.pts + (packet.duration or 0)
        if first is None or end is None:
            raise InvalidRequest("the audio is empty")
        seconds = float((end - first) * stream.time_base)
        if _lacks_its_end(data) or seconds < declared - _HEADER_SLACK:
            raise InvalidRequest(f"the audio is cut off, after {seconds:.2f} s")
        if seconds > max_seconds + _HEADER_SLACK:  # closer than that, only decoding can tell
            _check_length(seconds, max_seconds)


def _declared_seconds(container: Any, stream: Any) -> float:
    if stream.duration:
        return float(stream.duration * stream.time_base)
    # The container's length may be that of a video track, and counts from zero, not from the first packet.
    return (
        (container.duration - (container.start_time or 0)) / 1e6
        if container.duration and len(container.streams) == 1
        else 0.0
    )


def _mono_frames(container: Any, stream: Any) -> Iterator[tuple[int, np.ndarray]]:
    """(rate, samples). Rate and channels may change within a file."""
    import av

    converter, converts = None, None
    for frame in container.decode(stream):
        if frame.sample_rate not in _RATES:
            raise InvalidRequest(f"the audio has a sample rate of {frame.sample_rate} Hz")
        if converts != (kind := (frame.format.name, frame.layout.name, frame.sample_rate)):
            converter, converts = av.AudioResampler("flt"), kind
        assert converter is not None
        for packed in converter.resample(frame):
            # Not FFmpeg's downmix, which drops channels and changes the level.
            samples = packed.to_ndarray().reshape(packed.samples, -1)
            yield frame.sample_rate, np.nan_to_num(samples.mean(axis=1), posinf=0, neginf=0)


def stream_audio(data: bytes, rate: int, max_seconds: float = MAX_SECONDS) -> Iterator[np.ndarray]:
    """Float32 pieces at `rate`."""
    num_samples = 0
    with _opened(data) as (container, stream):
        for piece in _resampled(_mono_frames(container, stream), rate):
            num_samples += len(piece)
            _check_length(num_samples / rate, max_seconds, "at least ")  # timestamps can lie
            yield piece
    if not num_samples:
        raise InvalidRequest("the audio is empty")


def _resampled(frames: Iterator[tuple[int, np.ndarray]], rate: int) -> Iterator[np.ndarray]:
    import soxr

    for source_rate, run in groupby(frames, key=itemgetter(0)):
        if source_rate == rate:
            yield from (samples for _, samples in run)
        else:
            resampler = soxr.ResampleStream(source_rate, rate, 1)
            yield from (resampler.resample_chunk(samples) for _, samples in run)
            yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def decode_audio(data: bytes, rate: int, max_seconds: float) -> np.ndarray:
    check_audio(data, max_seconds)
    return np.concatenate(list(stream_audio(data, rate, max_seconds)))
