"""Video decoding. Only the sampled frames are kept, and only they and the frames they build on are decoded.

A video is treated as if its rate were constant: frame i is the picture on screen at i / fps. So a frame's
index gives its true time, also in a recording whose rate varies.
"""

import math
from array import array
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from despina.errors import InvalidRequest
from despina.multimodal.containers import check_seconds, frames_in, may_reset_clock, open_track, packets_of
from despina.multimodal.frames import check_colours, display_matrix, to_rgb, upright

_JITTER = 0.02  # seconds by which a frame may be late: containers round times, and cameras waver
_MAX_FPS = 60  # that a varying rate is taken as, unless its average is higher
_GLIMPSE = 0.095  # seconds: a picture that stays for longer is one that a viewer takes in
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop the alpha channel
_NO_PICTURE = "the video is empty, or none of it can be decoded"


class VideoInfo(NamedTuple):
    """A video's measures, as if its rate were constant."""

    num_frames: int
    fps: Fraction
    width: int  # of square pixels, before any rotation
    height: int


class _Index(NamedTuple):
    """A video's packets, which are numbered in the file's order."""

    times: np.ndarray  # seconds from the first frame, for each packet
    shown: np.ndarray  # the packets that a player shows, in its order
    keyframes: np.ndarray  # the packets at which decoding can start
    fps: Fraction
    num_frames: int  # at that rate


def _needed_rate(durations: np.ndarray, average: Fraction) -> Fraction:
    """Return a rate that misses no picture that matters, where some stand still for longer than others."""
    rate = float(average)
    usual = float(np.median(durations))
    if durations.max() > 2.5 * usual > 0:
        rate = max(rate, min(1 / usual, _MAX_FPS))
    shortest = durations.min(where=durations > _GLIMPSE, initial=np.inf)
    if shortest + _JITTER < 1 / rate:
        rate = 1 / shortest
    return average if rate == float(average) else Fraction(rate).limit_denominator(1001)


def _read_index(stream: Any, max_seconds: float) -> _Index:
    """List the packets without decoding them. A header's count of frames is often missing or wrong."""
    stamps = array("q")
    hidden = array("q")
    keyframes = array("q")
    end = 0
    max_ticks = int((max_seconds + 1) / stream.time_base)
    first = None
    for number, packet in enumerate(packets_of(stream)):
        stamp = next(time for time in (packet.pts, packet.dts, end) if time is not None)
        stamps.append(stamp)
        if packet.is_keyframe or not number:
            keyframes.append(number)
        if packet.is_discard:  # an edit list has cut it
            hidden.append(number)
            continue
        if first is None:
            first = stamp
            end = stamp
        first = min(first, stamp)
        end = max(end, stamp + (packet.duration or 0))
        if end - first > max_ticks:
            check_seconds("video", float((end - first) * stream.time_base), max_seconds, bound="at least ")
    if first is None:
        raise InvalidRequest(_NO_PICTURE)
    times = (np.array(stamps) - first) * float(stream.time_base)
    shown = np.delete(np.arange(len(times)), hidden)
    seconds = (end - first) * stream.time_base
    fps = stream.average_rate
    check_seconds("video", float(seconds), max_seconds, _JITTER)
    if not (fps and abs(seconds * fps - len(shown)) <= 1):
        fps = len(shown) / seconds if seconds else Fraction(1)
    shown = shown[times[shown].argsort(kind="stable")]
    num_frames = len(shown)
    durations = np.diff(times[shown], append=float(seconds))
    needed = _needed_rate(durations, fps)
    if needed > fps:
        fps = needed
        num_frames = max(num_frames, math.ceil((seconds - _JITTER) * needed))
    return _Index(times, shown, np.array(keyframes), fps, num_frames)


def _refuse_if_it_goes_on(data: bytes, max_seconds: float) -> None:
    """Look for a packet past `max_seconds`, where a header says there is one. That spares counting to it."""
    import av

    with open_track(data, "video") as stream, suppress(av.FFmpegError):
        first = stream.start_time or 0
        stream.container.seek(first + int((max_seconds + 1) / stream.time_base), stream=stream)
        for packet in packets_of(stream):
            seconds = float(((packet.pts or 0) - first) * stream.time_base)
            check_seconds("video", seconds, max_seconds, _JITTER, "at least ")


def check_video(data: bytes, max_seconds: float, max_pixels: int) -> VideoInfo:
    """Measure the video, and refuse one that is too long or has frames of over `max_pixels`."""
    with open_track(data, "video") as stream:
        width = stream.codec_context.width
        height = stream.codec_context.height
        width = round(width * (stream.sample_aspect_ratio or 1))
        if not width * height:
            raise InvalidRequest(_NO_PICTURE)
        if width * height > max_pixels:
            raise InvalidRequest(
                f"a frame has {width * height} pixels, over the limit of {max_pixels} (`max_video_pixels`)"
            )
        if (stream.container.duration or 0) / 1e6 > max_seconds and not may_reset_clock(stream):
            _refuse_if_it_goes_on(data, max_seconds)
        index = _read_index(stream, max_seconds)
    return VideoInfo(index.num_frames, index.fps, width, height)


def _decoder(stream: Any, max_pixels: int) -> Any:
    import av

    decoder = stream.codec_context
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if has_alpha and decoder.name in _ALPHA_DECODERS:
        decoder = av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
        decoder.color_trc = stream.color_trc
        decoder.color_primaries = stream.color_primaries
    for context in (decoder, stream.codec_context):
        context.thread_count = 1
        # A later frame may be larger. Without the flag, FFmpeg crops the left edge only where that is cheap.
        context.options = {"max_pixels": str(2 * max_pixels), "flags": "+unaligned"}
    return decoder


def _first_matrix(data: bytes, max_pixels: int) -> np.ndarray:
    """Return the display matrix of a video with alpha. Only the stream's own decoder is told of it."""
    with open_track(data, "video") as stream:
        _decoder(stream, max_pixels)
        frames = frames_in(stream, next(packets_of(stream))) + frames_in(stream, None)
        return display_matrix(frames[0]) if frames else np.eye(2)


def _decoded(stream: Any, decoder: Any, index: _Index, wanted: set[int], further_back: int) -> Iterator[Any]:
    """Yield the frames from each of the `wanted` packets' keyframes up to it. `pts` is a packet's number."""
    is_needed = np.zeros(len(index.times) + 1, bool)
    for number in wanted:
        starts = index.keyframes[index.keyframes <= number]
        # In an open GOP, frames that follow a keyframe but are shown before it also need the one before.
        is_leading = len(starts) > 1 and index.times[starts[-1]] > index.times[number]
        keyframes_back = further_back + 1 if is_leading else further_back
        start = starts[max(0, len(starts) - 1 - keyframes_back)]
        is_needed[start : number + 1] = True
    # Skipping packets is exact in every container, which a seek by time is not, and costs little more.
    for number, packet in zip(range(max(wanted) + 1), packets_of(stream), strict=False):
        if is_needed[number]:
            if decoder.name == "h264":  # where a frame's flag truly says that no other builds on it
                decoder.skip_frame = "DEFAULT" if number in wanted else "NONREF"
            packet.pts = number
            yield from frames_in(stream, packet, decoder)
            if not is_needed[number + 1]:
                yield from frames_in(stream, None, decoder)
                decoder.flush_buffers()


def decode_video(data: bytes, indices: list[int], size: tuple[int, int], max_pixels: int) -> np.ndarray:
    """Return the frames at `indices`, at `size` and as a player shows them, as [frames, height, width, 3]."""
    with open_track(data, "video") as stream:
        index = _read_index(stream, 1e9)
    moments = np.array(indices) / float(index.fps) + min(_JITTER, 0.5 / index.fps)
    numbers = index.shown[index.times[index.shown].searchsorted(moments, "right") - 1]
    pictures = np.empty((len(indices), *size[::-1], 3), np.uint8)
    matrix = None
    is_filled, is_exact = np.zeros((2, len(indices)), bool)
    for further_back in (0, 2):  # with intra-refresh, a picture is whole only some time after a keyframe
        if is_exact.all():
            break
        with open_track(data, "video") as stream:
            decoder = _decoder(stream, max_pixels)
            if decoder is not stream.codec_context:
                matrix = _first_matrix(data, max_pixels)
            for frame in _decoded(stream, decoder, index, set(numbers[~is_exact].tolist()), further_back):
                if matrix is None:  # the first frame speaks for all
                    check_colours(frame)
                    matrix = display_matrix(frame)
                # A packet that gives no frame, being broken or half of one, gets the one that is shown next.
                is_own = numbers == frame.pts
                is_past = index.times[numbers] <= index.times[frame.pts or 0]
                is_due = is_own | (is_past & ~is_filled)
                if is_due.any():
                    pictures[is_due] = to_rgb(frame, size)
                    is_filled = is_filled | is_due
                    is_exact = is_exact | is_own
    if matrix is None or not is_filled.any():
        raise InvalidRequest(_NO_PICTURE)
    pictures[~is_filled] = pictures[np.flatnonzero(is_filled)[-1]]
    return upright(pictures, matrix)
