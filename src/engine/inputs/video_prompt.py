"""Turns a video file into its part of a prompt: samples frames within the limits, and processes them."""

from dataclasses import replace
from typing import NamedTuple

from despina.engine.config.settings import Settings
from despina.engine.inputs.media_decoder import MediaReader
from despina.engine.models.processed_media import FRAME_OPTIONS, Options, ProcessedMedia
from despina.engine.models.video import VideoInput, video_metadata
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import InvalidRequest, describe


class VideoInText(NamedTuple):
    before: str
    media: ProcessedMedia
    after: str


def read_video(
    video: VideoInput, data: bytes, options: Options, settings: Settings, files: MediaReader
) -> ProcessedMedia:
    info = files.call("check_video", data, settings.max_video_seconds, settings.max_video_pixels)
    metadata = video_metadata(info)
    limit = settings.max_video_frames
    try:
        if len(indices := video.frame_indices(metadata, options)) > limit:
            if options.keys() & FRAME_OPTIONS:
                raise InvalidRequest(
                    f"`fps` and `num_frames` give {len(indices)} frames, over the limit of {limit} "
                    "(`max_video_frames`)"
                )
            indices = video.frame_indices(metadata, {"num_frames": limit - limit % 2})[:limit]
        metadata.frames_indices = indices
        # Models shrink so many frames much further anyway.
        scale = min(1, settings.max_image_pixels / (len(indices) * info.width * info.height)) ** 0.5
        size = max(1, int(info.width * scale)), max(1, int(info.height * scale))
        with files.reserve(min(len(indices) * size[0] * size[1], settings.max_image_pixels)):
            frames = files.call("decode_video", data, indices, size, settings.max_video_pixels)
            return video.process(frames.copy() if min(frames.strides) < 0 else frames, metadata, options)
    except InvalidRequest:
        raise
    except Exception as error:
        raise InvalidRequest(f"the model's processor cannot take it: {describe(error)}") from error


def split_text_off(media: ProcessedMedia, tokenizer: Tokenizer) -> VideoInText:
    """Take the words off both ends of a video's tokens. What is left starts and ends with a control token."""
    token_ids = media.token_ids
    offsets = media.embedding_offsets
    controls = [at for at, token_id in enumerate(token_ids) if token_id in tokenizer.control_ids]
    start = min([offsets[0], *controls])
    end = max([offsets[-1], *controls]) + 1
    inner = replace(media, token_ids=token_ids[start:end], embedding_offsets=offsets - start)
    return VideoInText(tokenizer.decode(token_ids[:start]), inner, tokenizer.decode(token_ids[end:]))
