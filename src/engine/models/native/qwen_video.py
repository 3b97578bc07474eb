"""Video for the Qwen VL families. Their towers take each pair of frames as they take one image."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from despina.engine.layers.pixels import RAW_PIXELS
from despina.engine.models.media_family import VisionFamily
from despina.engine.models.native.qwen_tower import arrange_patches
from despina.engine.models.processed_media import Options, ProcessedMedia
from despina.engine.models.video import VideoInput

_DEFAULT_FPS = 2  # that of Qwen's own utilities


class QwenVideo(VideoInput):
    """Encodes a video in groups of frames, usually pairs. A group has as many tokens as one image."""

    def __init__(self, family: VisionFamily, window_size: int | None) -> None:
        super().__init__(family)
        self._window_size = window_size
        self._group_size = self.processor.temporal_patch_size

    def sampling(self, metadata: Any, options: Options) -> Options:
        if "num_frames" not in options:
            default_fps = self.processor.fps or _DEFAULT_FPS
            return {"fps": options.get("fps") or default_fps}
        count = super().sampling(metadata, options)["num_frames"]
        # The processor may round up to whole groups. Where the video is too short for that, round down.
        rounded_up = math.ceil(count / self._group_size) * self._group_size
        if rounded_up > metadata.total_num_frames:
            count -= count % self._group_size
        return {"num_frames": max(self._group_size, count)}

    def frame_indices(self, metadata: Any, options: Options) -> list[int]:
        if metadata.total_num_frames < self._group_size:
            return [0] * self._group_size
        return super().frame_indices(metadata, options)

    def pixel_range(self, num_groups: int, options: Options) -> tuple[int, int]:
        """Return the least and the most pixels, as the processor counts them: those of one frame."""
        size = self.processor.size
        least = options.get("min_pixels", size["shortest_edge"])
        share_of_total = options["total_pixels"] // num_groups
        most = min(size["longest_edge"], options["max_pixels"], share_of_total)
        return least, most

    def frame_steps(self, output: Any, num_groups: int) -> Sequence[int]:
        """Return each group's time position. Qwen2-VL counts them, and Qwen2.5-VL follows the clock."""
        if "second_per_grid_ts" not in output:
            return range(num_groups)
        tokens_per_second = self.family.config.vision_config.tokens_per_second
        interval = tokens_per_second * output["second_per_grid_ts"][0]
        steps = torch.arange(num_groups) * interval
        return steps.long().tolist()

    def process(self, frames: np.ndarray, metadata: Any, options: Options) -> ProcessedMedia:
        num_groups = math.ceil(len(frames) / self._group_size)
        least, most = self.pixel_range(num_groups, options)
        size = {
            "shortest_edge": max(1, min(least, most)),
            "longest_edge": max(1, most),
        }
        output = self.run_processor(frames, metadata, text=None, size=size, **RAW_PIXELS)

        merge_size = self.processor.merge_size
        num_groups, patch_rows, patch_columns = output["video_grid_thw"][0].tolist()
        order, layout = arrange_patches(patch_rows, patch_columns, merge_size, self._window_size)
        # [groups, tokens, patches, 3, frames, pixels]
        num_tokens = len(order)
        patches_per_token = merge_size**2
        shape = (num_groups, num_tokens, patches_per_token, 3, self._group_size, -1)
        inputs = []
        for group in output["pixel_values_videos"].view(shape):
            sorted_tokens = group[torch.from_numpy(order)]
            patches = sorted_tokens.flatten(0, 1)
            inputs.append(layout | self.pixel_inputs(patches))

        token_ids = output["input_ids"][0].numpy()
        return ProcessedMedia(
            token_ids=token_ids.tolist(),
            embedding_offsets=np.flatnonzero(token_ids == self.family.config.video_token_id),
            inputs=inputs[0],
            later_frames=inputs[1:],
            frame_steps=self.frame_steps(output, num_groups),
        )


class Qwen3Video(QwenVideo):
    """Qwen3-VL's video, in which each group of frames follows a text that gives its time."""

    replaces_marks = True

    def pixel_range(self, num_groups: int, options: Options) -> tuple[int, int]:
        """Return the least and the most pixels, as this processor counts them: those of all frames."""
        size = self.processor.size
        num_frames = num_groups * self._group_size
        least = size["shortest_edge"]
        if options.get("min_pixels"):
            least = options["min_pixels"] * num_frames
        most = min(
            size["longest_edge"],
            options["max_pixels"] * num_frames,
            options["total_pixels"] * self._group_size,
        )
        return least, most

    def frame_steps(self, output: Any, num_groups: int) -> Sequence[int]:
        return (0,)  # each group is an image, after its time in words
