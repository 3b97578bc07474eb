"""Turns a video file into its part of a prompt: samples frames within the limits, and processes them."""

from dataclasses import replace
from typing import Any, NamedTuple

from despina.engine.config.settings import Settings
from despina.engine.inputs.media_decoder import MediaReader
from despina.engine.models.media_family import FRAME_OPTIONS, Options, ProcessedMedia
from despina.engine.models.video import VideoInput, video_metadata
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import InvalidRequest, describe


class VideoInText(NamedTuple):
    """A processed video, with the words at both of its ends as text."""

    before: str
    media: ProcessedMedia
    after: str


def read_video(
    video: VideoInput, data: bytes, options: Options, settings: Settings, files: MediaReader
) -> ProcessedMedia:
    """Decode the frames that the model wants from the file `data`, and run its processor on them."""
    info = files.call("check_video", data, settings.max_video_seconds, settings.max_video_pixels)
    metadata = video_metadata(info)
    try:
        indices = _frame_indices(video, metadata, options, settings.max_video_frames)
        metadata.frames_indices = indices

        # All the frames together get the pixels of one image. Models shrink so many much further anyway.
        max_pixels = settings.max_image_pixels
        full_pixels = len(indices) * info.width * info.height
        scale = min(1, max_pixels / full_pixels) ** 0.5
        width = max(1, int(info.width * scale))
        height = max(1, int(info.height * scale))
        num_pixels = min(len(indices) * width * height, max_pixels)

        with files.reserve(num_pixels):
            frames = files.call("decode_video", data, indices, (width, height), settings.max_video_pixels)
            if min(frames.strides) < 0:  # torch takes no such array
                frames = frames.copy()
            return video.process(frames, metadata, options)
    except InvalidRequest:
        raise
    except Exception as error:
        raise InvalidRequest(f"the model's processor cannot take it: {describe(error)}") from error


def _frame_indices(video: VideoInput, metadata: Any, options: Options, limit: int) -> list[int]:
    """Choose the frames. Too many are refused if they were asked for, and thinned out if by default."""
    indices = video.frame_indices(metadata, options)
    if len(indices) <= limit:
        return indices
    if options.keys() & FRAME_OPTIONS:
        raise InvalidRequest(
            f"`fps` and `num_frames` give {len(indices)} frames, over the limit of {limit} "
            "(`max_video_frames`)"
        )
    even_limit = limit - limit % 2  # some models take frames in pairs
    return video.frame_indices(metadata, {"num_frames": even_limit})[:limit]


def split_text_off(media: ProcessedMedia, tokenizer: Tokenizer) -> VideoInText:
    """Take the words off both ends of a video's tokens. What is left starts and ends with a control token."""
    token_ids = media.token_ids
    offsets = media.embedding_offsets
    controls = [index for index, token_id in enumerate(token_ids) if token_id in tokenizer.control_ids]
    start = min([offsets[0], *controls])
    end = max([offsets[-1], *controls]) + 1
    before = tokenizer.decode(token_ids[:start])
    after = tokenizer.decode(token_ids[end:])
    inner = replace(media, token_ids=token_ids[start:end], embedding_offsets=offsets - start)
    return VideoInText(before, inner, after)
