"""Opens audio and video files with FFmpeg, from memory."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

from despina.errors import InvalidRequest

# FFmpeg also reads playlists and scripts, which name other files. It gets these demuxers and no protocol.
_DEMUXERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dts,dv,eac3,flac,flv,gif,ivf,loas,matroska,mov,mp3,mpeg,mpegts,mxf,"
    "nistsphere,nut,ogg,rm,tta,w64,wav,wv"
)
_OPTIONS = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none", "fflags": "+genpts"}


@contextmanager
def open_track(data: bytes, kind: Literal["audio", "video"]) -> Iterator[Any]:
    """Open `data`, and yield the stream of this `kind` that a player would choose."""
    import av

    # Before PyAV 19, a tag that is not UTF-8 fails the whole file unless this is set.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        container = av.open(io.BytesIO(data), "r", container_options=dict(_OPTIONS), **lenient)
    except (av.FFmpegError, OSError, ValueError) as error:
        raise InvalidRequest(f"this is not a whole {kind} file in a format that Despina reads") from error
    try:
        stream = container.streams.best(kind)
        is_cover = stream and stream.disposition & av.stream.Disposition.attached_pic
        if stream is None or stream.codec_context is None or is_cover:
            raise InvalidRequest(f"the file has no {kind} track that can be decoded")
        yield stream
    except (av.FFmpegError, OSError, ValueError) as error:
        raise InvalidRequest(f"the {kind} is broken ({getattr(error, 'strerror', error)})") from error
    finally:
        container.close()


def packets_of(stream: Any) -> Iterator[Any]:
    """Yield the packets of `stream`, up to the file's end or to where it is cut off."""
    import av

    with suppress(av.FFmpegError):
        yield from (packet for packet in stream.container.demux(stream) if packet.size)


def frames_in(stream: Any, packet: Any) -> list[Any]:
    """Decode `packet`, or with None what the decoder still holds. Skip a bad packet, as players do."""
    import av

    try:
        return stream.codec_context.decode(packet)
    except av.FFmpegError:
        return []


def check_seconds(kind: str, seconds: float, max_seconds: float, slack: float = 0.0, bound: str = "") -> None:
    if seconds > max_seconds + slack:
        shown = max(seconds, max_seconds + 0.01)  # so that rounding never makes the two look equal
        raise InvalidRequest(f"the {kind} lasts {bound}{shown:.2f} s, over the limit of {max_seconds:g} s")
