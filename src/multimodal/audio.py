"""Audio decoding to mono samples, a chunk at a time, so that hours of sound need little memory."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from despina.errors import InvalidRequest
from despina.multimodal.containers import check_seconds, frames_in, may_reset_clock, open_track, packets_of
from despina.multimodal.downmix import downmix

MAX_SECONDS = 2 * 3600

_RATES = range(1000, 768_001)
_SLACK = 0.25  # seconds by which timestamps may differ from the count of samples
_COUNT_MARGIN = 60  # seconds over the limit, past which the rest of a file is not even counted
_MAX_PADDING = 0.13  # seconds: an AAC frame at 8 kHz
_NO_SOUND = "the audio is empty, or none of it can be decoded"


def _frames(stream: Any, packets: Iterator[Any]) -> Iterator[Any]:
    for packet in chain(packets, [None]):
        yield from frames_in(stream, packet)


def check_audio(data: bytes, max_seconds: float = MAX_SECONDS) -> None:
    """Refuse a file in which nothing decodes, or that has packets past `max_seconds`. Headers may lie."""
    import av

    with open_track(data, "audio") as stream:
        packets = packets_of(stream)
        if (frame := next(_frames(stream, packets), None)) is None:
            raise InvalidRequest(_NO_SOUND)
        first = frame.pts or 0
        seconds = 0.0
        with suppress(av.FFmpegError, OverflowError):  # it fails past the end; decoding counts anyway
            if not may_reset_clock(stream):
                stream.container.seek(first + int(max_seconds / stream.time_base), stream=stream)
                packets = packets_of(stream)
            for packet in packets:
                seconds = float(((packet.pts or 0) + (packet.duration or 0) - first) * stream.time_base)
                check_seconds("audio", seconds, max_seconds, _COUNT_MARGIN, "at least ")
        check_seconds("audio", seconds, max_seconds, _SLACK)


def _mono_frames(stream: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (sample rate, mono samples) in pieces. Rate and channels may change within a file."""
    frames = _timed_frames(stream)
    for (rate, num_channels), run in groupby(frames, key=lambda one: (one[0], one[1].shape[1])):
        for samples in downmix(map(itemgetter(1), run), rate, num_channels):
            yield rate, samples


def _timed_frames(stream: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (sample rate, [samples, channels]) for each frame.

    A gap in the timestamps becomes silence, so that what follows keeps its time.
    """
    import av

    due = None if stream.container.start_time is None else stream.container.start_time / av.time_base
    kind_of = attrgetter("sample_rate", "format.name", "layout.name")
    for (rate, *_), frames in groupby(_frames(stream, packets_of(stream)), key=kind_of):
        if rate not in _RATES:
            raise InvalidRequest(f"the audio has a sample rate of {rate} Hz")
        converter = av.AudioResampler("flt")
        for frame in frames:
            start = None if frame.pts is None else float(frame.pts * stream.time_base)
            if start is not None and due is not None and start - due > _SLACK:
                for left in range(round((start - due) * rate), 0, -rate):
                    yield rate, np.zeros((min(left, rate), frame.layout.nb_channels), np.float32)
            due = None if start is None else start + frame.samples / rate
            for packed in converter.resample(frame):
                samples = packed.to_ndarray().reshape(packed.samples, -1)
                yield rate, np.nan_to_num(samples, posinf=0, neginf=0)


def stream_audio(data: bytes, rate: int, max_seconds: float = MAX_SECONDS) -> Iterator[np.ndarray]:
    """Decode `data`, and yield mono float32 chunks resampled to `rate`."""
    num_samples = 0
    with open_track(data, "audio") as stream:
        for chunk in _resampled(_mono_frames(stream), rate):
            num_samples += len(chunk)
            check_seconds("audio", num_samples / rate, max_seconds, _SLACK, "at least ")
            yield chunk
    if not num_samples:
        raise InvalidRequest(_NO_SOUND)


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
    """Decode a whole clip. A lossy codec pads its last frame, and what that puts over the limit is cut."""
    check_audio(data, max_seconds)
    samples = np.concatenate(list(stream_audio(data, rate, max_seconds)))
    with open_track(data, "audio") as stream:
        pads = not (stream.codec_context.codec.lossless or stream.codec_context.name.startswith("pcm"))
    check_seconds("audio", len(samples) / rate, max_seconds, _MAX_PADDING * pads)
    return samples[: round(max_seconds * rate)]
