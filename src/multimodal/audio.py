"""Audio decoding to mono samples, a chunk at a time, so that hours of sound need little memory."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, groupby
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from despina.errors import InvalidRequest

MAX_SECONDS = 2 * 3600

# FFmpeg also reads playlists and scripts, which name other files. It gets these demuxers and no protocol.
_OPTIONS = {"format_whitelist": "wav,flac,mp3,ogg,mov,matroska", "protocol_whitelist": "none"}
_WEBM = "matroska,webm"
_WEBM_CLUSTER = b"\x1f\x43\xb6\x75"  # starts a few seconds of packets, with their time
_SCANNED_FORMATS = ("mp3", "flac", _WEBM)  # only their packets may tell their length
_RATES = range(1000, 768_001)
_HEADER_SLACK = 0.25  # seconds by which a whole file's header may overstate its length
_COUNT_MARGIN = 60  # seconds over the limit, past which the rest of a file is not even counted
_MAX_PADDING = 0.13  # seconds: an AAC frame at 8 kHz


@contextmanager
def _opened(data: bytes) -> Iterator[tuple[Any, Any]]:
    """Open `data`, and yield the container and its first audio stream."""
    import av

    # Before PyAV 19, a tag that is not UTF-8 fails the whole file unless this is set.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        container = av.open(io.BytesIO(data), "r", container_options=dict(_OPTIONS), **lenient)
    except (av.FFmpegError, OSError, ValueError) as error:
        raise InvalidRequest("this is not a whole audio file in WAV, FLAC, MP3, Ogg, M4A or WebM") from error
    try:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise InvalidRequest("the file has no audio track that can be decoded")
        yield container, container.streams.audio[0]
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InvalidRequest(f"the audio is broken or cut off ({cause})") from error
    finally:
        container.close()


def _check_length(seconds: float, max_seconds: float, slack: float = 0.0, bound: str = "") -> None:
    if seconds > max_seconds + slack:
        shown = max(seconds, max_seconds + 0.01)  # so that rounding never makes the two look equal
        raise InvalidRequest(f"the audio lasts {bound}{shown:.2f} s, over the limit of {max_seconds:g} s")


def _wav_is_truncated(data: bytes) -> bool:
    at = 12
    while at + 8 <= len(data):
        name, size = struct.unpack_from("<4sI", data, at)
        if name == b"data":
            # A recorder that streams writes a huge size, and a careless one counts the header in.
            return len(data) < size < 0x7FFF_0000
        at += 8 + size + size % 2
    return False


def _is_truncated(data: bytes) -> bool:
    """Return whether `data` is a cut-off Ogg or WAV. FFmpeg cannot tell: it measures what is there."""
    if data.startswith(b"OggS"):
        page = data[data.rfind(b"OggS") :]
        return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    return data.startswith(b"RIFF") and _wav_is_truncated(data)


def _mp3_states_its_length(data: bytes) -> bool:
    """Return whether the MP3 has a length tag in its first frame, which follows any ID3 block."""
    at = 10 + sum(byte << 7 * (3 - n) for n, byte in enumerate(data[6:10])) if data.startswith(b"ID3") else 0
    return any(tag in data[at : at + 64] for tag in (b"Xing", b"Info", b"VBRI"))


def _declared_seconds(data: bytes, container: Any, stream: Any) -> float:
    """Return the length in the header, or zero if FFmpeg would guess it or take Ogg's last timestamp."""
    format_name = container.format.name
    if format_name == "ogg" or (format_name == "mp3" and not _mp3_states_its_length(data)):
        return 0.0
    if stream.duration:
        return float(stream.duration * stream.time_base)
    if not container.duration or len(container.streams) > 1:  # it may be a video track's
        return 0.0
    return (container.duration - (container.start_time or 0)) / 1e6


def _timed_packets(container: Any, stream: Any) -> Iterator[Any]:
    return (packet for packet in container.demux(stream) if packet.pts is not None)


def _counted_seconds(container: Any, stream: Any, max_seconds: float, skips_to_limit: bool = False) -> float:
    """Return the length from the packets' timestamps, and refuse a file that is over `max_seconds`."""
    if (first := next(_timed_packets(container, stream), None)) is None:
        raise InvalidRequest("the audio is empty")
    if skips_to_limit:
        container.seek(first.pts + int(max_seconds / stream.time_base), stream=stream)
    max_counted = int((max_seconds + _COUNT_MARGIN) / stream.time_base)
    for packet in chain([first], _timed_packets(container, stream)):
        if (length := packet.pts + (packet.duration or 0) - first.pts) > max_counted:
            _check_length(float(length * stream.time_base), max_seconds, bound="at least ")
    _check_length(seconds := float(length * stream.time_base), max_seconds, _HEADER_SLACK)
    return seconds


def _refuse_early_if_too_long(data: bytes, max_seconds: float) -> None:
    """Seek to `max_seconds`, and refuse a file that goes on past it."""
    import av

    # FFmpeg seeks five times as fast as we count packets. If it fails, the full count decides.
    with _opened(data) as (container, stream), suppress(av.FFmpegError):
        _counted_seconds(container, stream, max_seconds, skips_to_limit=True)


def _webm_seconds_from_its_ends(data: bytes) -> float:
    """Return a WebM's length from its first packet and last clusters, or zero if that fails."""
    seconds = 0.0
    with suppress(InvalidRequest, StopIteration):
        with _opened(data) as (container, stream):
            first = next(_timed_packets(container, stream))
        header_end = data.rfind(_WEBM_CLUSTER, 0, first.pos)
        last_but_one = data.rfind(_WEBM_CLUSTER, 0, data.rfind(_WEBM_CLUSTER))  # the last may be cut off
        if 0 < header_end < last_but_one:  # cut out the middle: even FFmpeg's seek is slow on tiny packets
            with _opened(data[:header_end] + data[last_but_one:]) as (container, stream):
                for packet in _timed_packets(container, stream):
                    seconds = float((packet.pts + (packet.duration or 0) - first.pts) * stream.time_base)
    return seconds


def check_audio(data: bytes, max_seconds: float = MAX_SECONDS) -> float:
    """Refuse an empty, cut-off or over-long file from its header and its packets, without decoding them.

    Returns the length that the header gives, or zero.
    """
    with _opened(data) as (container, stream):
        declared = _declared_seconds(data, container, stream)
        _check_length(declared, max_seconds, _HEADER_SLACK)
        if container.format.name == "ogg" and stream.duration:  # its last timestamp spares the counting
            span = (stream.duration - max(stream.start_time or 0, 0)) * stream.time_base
            _check_length(float(span), max_seconds, _HEADER_SLACK)
        if container.format.name == _WEBM:
            _check_length(_webm_seconds_from_its_ends(data), max_seconds, _HEADER_SLACK)
        if container.format.name in _SCANNED_FORMATS:
            _refuse_early_if_too_long(data, max_seconds)
        seconds = _counted_seconds(container, stream, max_seconds)
        if _is_truncated(data) or seconds < declared - _HEADER_SLACK:
            raise InvalidRequest(f"the audio is cut off, after {seconds:.2f} s")
        return declared


def _frames(container: Any, stream: Any) -> Iterator[Any]:
    """Yield decoded frames. Skip a few invalid packets, as players do: MP3s often hold tags or padding."""
    import av

    num_skipped = 0
    for index, packet in enumerate(container.demux(stream)):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            num_skipped += 1
            if num_skipped > 2 + index // 100:
                raise


def _to_mono(samples: np.ndarray) -> np.ndarray:
    """Mix [samples, channels] down to mono. FFmpeg's own downmix drops channels and changes the level."""
    samples = np.nan_to_num(samples, posinf=0, neginf=0)
    if samples.shape[1] == 1:
        return samples[:, 0]
    mean = samples.mean(axis=1)
    # A balanced microphone on a stereo input gives two channels that cancel.
    cancels = samples.shape[1] == 2 and 100 * (mean @ mean) < samples[:, 0] @ samples[:, 0]
    return samples[:, 0].copy() if cancels else mean


def _mono_frames(container: Any, stream: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (sample rate, mono samples) for each frame. Rate and channels may change within a file."""
    import av

    kind_of = attrgetter("sample_rate", "format.name", "layout.name")
    for (rate, *_), frames in groupby(_frames(container, stream), key=kind_of):
        if rate not in _RATES:
            raise InvalidRequest(f"the audio has a sample rate of {rate} Hz")
        converter = av.AudioResampler("flt")
        for packed in chain.from_iterable(map(converter.resample, frames)):
            yield rate, _to_mono(packed.to_ndarray().reshape(packed.samples, -1))


def stream_audio(data: bytes, rate: int, max_seconds: float = MAX_SECONDS) -> Iterator[np.ndarray]:
    """Decode `data`, and yield mono float32 chunks resampled to `rate`."""
    num_samples = 0
    with _opened(data) as (container, stream):
        for chunk in _resampled(_mono_frames(container, stream), rate):
            num_samples += len(chunk)
            _check_length(num_samples / rate, max_seconds, _HEADER_SLACK, "at least ")  # timestamps can lie
            yield chunk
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
    declared = check_audio(data, max_seconds)
    samples = np.concatenate(list(stream_audio(data, rate, max_seconds)))
    # Where the header says that the sound fits, what is over is the codec's padding of its last frame.
    _check_length(len(samples) / rate, max_seconds, _MAX_PADDING if 0 < declared <= max_seconds else 0.0)
    return samples[: round(max_seconds * rate)]
