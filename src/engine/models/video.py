"""The base class of a vision family's video input."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np
from torch import Tensor

from despina.engine.models.processed_media import Options, ProcessedMedia, raw_pixel_inputs

if TYPE_CHECKING:  # every model imports this file, and most need no video decoder
    from despina.multimodal.video import VideoInfo

_DEFAULT_NUM_FRAMES = 32  # vLLM's, for a processor that has none


def video_metadata(info: "VideoInfo") -> Any:
    """Describe a video as transformers' processors expect."""
    from transformers.video_utils import VideoMetadata

    seconds = float(info.num_frames / info.fps)
    return VideoMetadata(
        total_num_frames=info.num_frames,
        fps=float(info.fps),
        width=info.width,
        height=info.height,
        duration=seconds,
    )


class ImageFamily(Protocol):
    """What a video input needs of the family whose tower encodes its frames."""

    config: Any

    @property
    def processor(self) -> Any: ...

    @property
    def placeholder(self) -> str: ...

    def placeholders(self, count: int) -> str: ...


class VideoInput(ABC):
    """Chooses a video's frames, and turns them into tokens and inputs for the tower."""

    replaces_marks: ClassVar[bool] = False  # its tokens also stand for the marks around a placeholder
    takes_several: ClassVar[bool] = True  # in one prompt

    def __init__(self, family: ImageFamily) -> None:
        self.family = family
        self.processor = family.processor.video_processor
        self.placeholder = str(family.processor.video_token)

    def placeholders(self, count: int) -> str:
        for_images = self.family.placeholders(count)
        return for_images.replace(self.family.placeholder, self.placeholder)

    def sampling(self, metadata: Any, options: Options) -> Options:
        """Return the arguments of the processor's `sample_frames`. Beside `fps`, `num_frames` is a cap."""
        if "fps" in options or "num_frames" in options:
            fps = options.get("fps")
            num_frames = options.get("num_frames")
        else:
            fps = self.processor.fps
            num_frames = self.processor.num_frames
        caps = [metadata.total_num_frames]
        if fps:
            seconds = metadata.total_num_frames / metadata.fps
            caps.append(max(1, int(seconds * fps)))
        if num_frames:
            caps.append(num_frames)
        if not (fps or num_frames):
            caps.append(_DEFAULT_NUM_FRAMES)
        return {"num_frames": min(caps)}

    def frame_indices(self, metadata: Any, options: Options) -> list[int]:
        indices = self.processor.sample_frames(metadata, **self.sampling(metadata, options))
        last = metadata.total_num_frames - 1
        return [min(int(index), last) for index in indices]

    @abstractmethod
    def process(self, frames: np.ndarray, metadata: Any, options: Options) -> ProcessedMedia:
        """Run the checkpoint's processor on the sampled `frames` [frames, height, width, 3]."""

    def run_processor(
        self, frames: np.ndarray, metadata: Any, text: str | None = None, count: int = 1, **options: Any
    ) -> Any:
        """Run the checkpoint's processor on a `text` that shows the video `count` times."""
        given = {
            "video_metadata": [metadata] * count,
            "do_sample_frames": False,
            "input_data_format": "channels_last",
        }
        return self.family.processor(
            text=[text or self.placeholder],
            videos=[frames] * count,
            videos_kwargs=given | options,
            add_special_tokens=False,
            return_tensors="pt",
        )

    def pixel_inputs(self, pixels: Tensor) -> dict[str, np.ndarray]:
        return raw_pixel_inputs(pixels, self.processor)
