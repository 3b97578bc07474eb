"""The base class of a vision family's video input."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from despina.engine.layers.pixels import PIXEL_TABLE, pixel_table
from despina.engine.models.media_family import Options, ProcessedMedia, VisionFamily
from despina.multimodal.video import VideoInfo

_DEFAULT_NUM_FRAMES = 32  # vLLM's, for a processor that has none


def video_metadata(info: VideoInfo) -> Any:
    from transformers.video_utils import VideoMetadata

    seconds = float(info.num_frames / info.fps)
    return VideoMetadata(info.num_frames, float(info.fps), info.width, info.height, seconds)


class VideoInput(ABC):
    replaces_marks: ClassVar[bool] = False  # its tokens also stand for the marks around a placeholder

    def __init__(self, family: VisionFamily) -> None:
        self.family = family
        self.processor = family.processor.video_processor
        self.placeholder = str(family.processor.video_token)

    def placeholders(self, count: int) -> str:
        return self.family.placeholders(count).replace(self.family.placeholder, self.placeholder)

    def sampling(self, metadata: Any, options: Options) -> Options:
        """Return the arguments of the processor's `sample_frames`. Beside `fps`, `num_frames` is a cap."""
        is_asked = "fps" in options or "num_frames" in options
        fps, count = (
            options.get(name) if is_asked else getattr(self.processor, name) for name in ("fps", "num_frames")
        )
        by_rate = fps and max(1, int(metadata.total_num_frames / metadata.fps * fps))
        counts = [one for one in (count, by_rate) if one] or [_DEFAULT_NUM_FRAMES]
        return {"num_frames": min(*counts, metadata.total_num_frames)}

    def frame_indices(self, metadata: Any, options: Options) -> list[int]:
        indices = self.processor.sample_frames(metadata, **self.sampling(metadata, options))
        return [min(int(index), metadata.total_num_frames - 1) for index in indices]

    @abstractmethod
    def process(self, frames: np.ndarray, metadata: Any, options: Options) -> ProcessedMedia:
        """Run the checkpoint's processor on the sampled `frames` [frames, height, width, 3]."""

    def run_processor(
        self, frames: np.ndarray, metadata: Any, text: str | None = None, **options: Any
    ) -> Any:
        given = {
            "video_metadata": [metadata],
            "do_sample_frames": False,
            "input_data_format": "channels_last",
        }
        return self.family.processor(
            text=[text or self.placeholder],
            videos=[frames],
            videos_kwargs=given | options,
            add_special_tokens=False,
            return_tensors="pt",
        )

    def pixel_inputs(self, pixels: Tensor) -> dict[str, np.ndarray]:
        """Pack the processor's raw `pixels` [any, 3, ...] as uint8, with the table that normalises them."""
        table = pixel_table(self.processor)
        return {"pixel_values": pixels.to(torch.uint8).contiguous().numpy(), PIXEL_TABLE: table}
