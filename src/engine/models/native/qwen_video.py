"""Video for the Qwen VL families. Their towers take each pair of frames as they take one image."""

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
    def __init__(self, family: VisionFamily, window_size: int | None) -> None:
        super().__init__(family)
        self._window_size, self._group = window_size, self.processor.temporal_patch_size

    def sampling(self, metadata: Any, options: Options) -> Options:
        if "num_frames" not in options:
            return {"fps": options.get("fps") or self.processor.fps or _DEFAULT_FPS}
        count = super().sampling(metadata, options)["num_frames"]
        is_too_many = count + -count % self._group > metadata.total_num_frames
        return {"num_frames": max(self._group, count - count % self._group * is_too_many)}

    def frame_indices(self, metadata: Any, options: Options) -> list[int]:
        if metadata.total_num_frames < self._group:
            return [0] * self._group
        return super().frame_indices(metadata, options)

    def pixel_range(self, num_groups: int, options: Options) -> tuple[int, int]:
        """Return the least and the most pixels, as the processor counts them: those of one frame."""
        size = self.processor.size
        most = min(size["longest_edge"], options["max_pixels"], options["total_pixels"] // num_groups)
        return options.get("min_pixels", size["shortest_edge"]), most

    def frame_steps(self, output: Any, num_groups: int) -> Sequence[int]:
        """Return each group's time position. Qwen2-VL counts them, and Qwen2.5-VL follows the clock."""
        if "second_per_grid_ts" not in output:
            return range(num_groups)
        interval = self.family.config.vision_config.tokens_per_second * output["second_per_grid_ts"][0]
        return (torch.arange(num_groups) * interval).long().tolist()

    def process(self, frames: np.ndarray, metadata: Any, options: Options) -> ProcessedMedia:
        least, most = self.pixel_range(-(-len(frames) // self._group), options)
        size = {"shortest_edge": max(1, min(least, most)), "longest_edge": max(1, most)}
        output = self.run_processor(frames, metadata, None, size=size, **RAW_PIXELS)
        merge_size = self.processor.merge_size
        num_groups, rows, columns = output["video_grid_thw"][0].tolist()
        rows = rows // merge_size
        columns = columns // merge_size
        order, layout = arrange_patches(rows, columns, merge_size, self._window_size or max(rows, columns))
        # [groups, tokens, patches, 3, frames, pixels]
        groups = output["pixel_values_videos"].view(num_groups, len(order), merge_size**2, 3, self._group, -1)
        first, *later = (
            layout | self.pixel_inputs(one[torch.from_numpy(order)].flatten(0, 1)) for one in groups
        )
        token_ids = output["input_ids"][0].numpy()
        offsets = np.flatnonzero(token_ids == self.family.config.video_token_id)
        return ProcessedMedia(token_ids.tolist(), offsets, first, later, self.frame_steps(output, num_groups))


class Qwen3Video(QwenVideo):
    replaces_marks = True

    def pixel_range(self, num_groups: int, options: Options) -> tuple[int, int]:
        """Return the least and the most pixels, as this processor counts them: those of all frames."""
        size = self.processor.size
        num_frames = num_groups * self._group
        most = min(
            size["longest_edge"], options["max_pixels"] * num_frames, options["total_pixels"] * self._group
        )
        return options.get("min_pixels", 0) * num_frames or size["shortest_edge"], most

    def frame_steps(self, output: Any, num_groups: int) -> Sequence[int]:
        return (0,)  # each group is an image, after its time in words
