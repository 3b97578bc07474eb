"""Opens audio and video files with FFmpeg, from memory."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from despina.errors import InvalidRequest

# FFmpeg also reads playlists and scripts, which name other files. It gets these demuxers and no protocol.
_DEMUXERS = (
    "aac,ac3,aiff,amr,ape,apng,asf,au,avi,caf,dts,dv,eac3,flac,flv,gif,ivf,loas,matroska,mov,mp3,mpeg,mpegts,"
    "mxf,nistsphere,nut,ogg,rm,tta,w64,wav,wv"
)
_OPTIONS = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none", "fflags": "+genpts"}
_MAX_READ_ERRORS = 100  # in a row
_MAX_JUMP_SECONDS = 10  # in a broadcast format, where a longer one is a new clock and not a gap


def _open(data: bytes, kind: str, **options: str) -> Any:
    import av

    # Before PyAV 19, a tag that is not UTF-8 fails the whole file unless this is set.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        return av.open(io.BytesIO(data), "r", container_options=_OPTIONS | options, **lenient)
    except (av.FFmpegError, OSError, ValueError) as error:
        raise InvalidRequest(f"this is not a whole {kind} file in a format that Despina reads") from error


def _understates_length(container: Any) -> bool:
    """Return whether a WAV holds over a second more than it says, as when its recorder has crashed."""
    if container.format.name != "wav" or len(container.streams) != 1:  # a second stream is a cover
        return False
    seconds = (container.duration or 0) / 1e6
    bit_rate = container.streams[0].bit_rate
    return bool(bit_rate) and 8 * container.size / bit_rate > seconds + 1


@contextmanager
def open_track(data: bytes, kind: Literal["audio", "video"]) -> Iterator[Any]:
    """Open `data`, and yield the stream of this `kind` that a player would choose."""
    import av

    container = _open(data, kind)
    if _understates_length(container):
        container.close()
        container = _open(data, kind, ignore_length="1")
    try:
        stream = container.streams.best(kind)
        is_cover = kind == "video" and stream and stream.disposition & av.stream.Disposition.attached_pic
        if stream is None or stream.codec_context is None or is_cover:
            raise InvalidRequest(f"the file has no {kind} track that can be decoded")
        yield stream
    except (av.FFmpegError, OSError, ValueError) as error:
        raise InvalidRequest(f"the {kind} is broken ({getattr(error, 'strerror', error)})") from error
    finally:
        container.close()


def may_reset_clock(stream: Any) -> bool:
    """Return whether `stream` is in a broadcast format, whose timestamps may start again midway."""
    return stream.container.format.name in ("mpeg", "mpegts")


def _read_packets(stream: Any) -> Iterator[Any]:
    """Read on after damage. If FFmpeg cannot, raise: the rest must not be dropped without a word."""
    import av

    num_errors = 0
    while True:
        try:
            for packet in stream.container.demux(stream):
                if packet.size:
                    num_errors = 0
                    yield packet
            return
        except av.PatchWelcomeError as error:
            raise InvalidRequest(
                f"the {stream.type} changes its form midway; send its parts one by one"
            ) from error
        except av.FFmpegError:
            num_errors += 1
            if num_errors > _MAX_READ_ERRORS:
                raise


def _on_one_clock(packets: Iterator[Any], ticks_per_second: float) -> Iterator[Any]:
    offset = 0
    due = None
    for packet in packets:
        if packet.dts is not None and packet.pts is not None:
            if (
                due is not None
                and not -0.5 < (packet.dts + offset - due) / ticks_per_second < _MAX_JUMP_SECONDS
            ):
                offset = due - packet.dts
            packet.dts += offset
            packet.pts += offset
            due = packet.dts + (packet.duration or 0)
        yield packet


def packets_of(stream: Any) -> Iterator[Any]:
    """Yield the packets of `stream`, up to the file's end or to where it is cut off."""
    packets = _read_packets(stream)
    return _on_one_clock(packets, float(1 / stream.time_base)) if may_reset_clock(stream) else packets


def frames_in(stream: Any, packet: Any, decoder: Any = None) -> list[Any]:
    """Decode `packet`, or with None what the decoder still holds. Skip a bad packet, as players do."""
    import av

    try:
        return (decoder or stream.codec_context).decode(packet)
    except av.FFmpegError:
        return []


def check_seconds(kind: str, seconds: float, max_seconds: float, slack: float = 0.0, bound: str = "") -> None:
    """Refuse media that last over `max_seconds` and `slack`. `bound` goes before the length in the error."""
    if seconds > max_seconds + slack:
        shown = max(seconds, max_seconds + 0.01)  # so that rounding never makes the two look equal
        raise InvalidRequest(f"the {kind} lasts {bound}{shown:.2f} s, over the limit of {max_seconds:g} s")
