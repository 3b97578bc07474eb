"""A media item as a checkpoint's processor leaves it, and the options that a processor takes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor

from despina.engine.config.parsing import PositiveCount
from despina.engine.layers.pixels import PIXEL_TABLE, pixel_table
from despina.engine.request import MediaItem

Options = Mapping[str, Any]  # mm_processor_kwargs
# The value of the option `size`, for the families that have it.
LongestEdge = Annotated[dict[Literal["longest_edge"], PositiveCount], Meta(min_length=1)]
_FrameRate = Annotated[float, Meta(gt=0, le=1000)]
FRAME_OPTIONS: Options = {"fps": _FrameRate, "num_frames": PositiveCount}


@dataclass(frozen=True)
class ProcessedMedia:
    """One image, clip or video: its tokens for the prompt, and its inputs for the encoder."""

    token_ids: list[int]  # they replace the placeholder in the prompt
    embedding_offsets: np.ndarray  # into token_ids: the tokens that the encoder's rows replace
    inputs: dict[str, np.ndarray]  # keyword arguments of the encoder
    # A video's further frames, where each is encoded alone. Each has as many embeddings as `inputs`.
    later_frames: Sequence[dict[str, np.ndarray]] = ()
    frame_steps: Sequence[int] = (0,)  # for M-RoPE: the time positions of frames that form one block
    scale: float = 1.0  # by which the processor shrank the image, where the output needs it

    @property
    def num_bytes(self) -> int:
        total = 0
        for frame in [self.inputs, *self.later_frames]:
            total += sum(array.nbytes for array in frame.values())
        return total


class PlacedMedia(NamedTuple):
    """A processed item, and its place in a prompt."""

    key: bytes  # of its embeddings, in the encoder cache
    start: int  # of its tokens, in the prompt
    media: ProcessedMedia

    def items(self) -> Iterator[MediaItem]:
        """Yield what the encoder is given: the item itself, or each frame that is encoded alone."""
        frames = [self.media.inputs, *self.media.later_frames]
        all_positions = self.media.embedding_offsets + self.start
        for index, positions in enumerate(np.split(all_positions, len(frames))):
            key = self.key
            if index > 0:
                key += b"frame %d" % index
            yield MediaItem(key, frames[index], positions)


def raw_pixel_inputs(pixels: Tensor, processor: Any) -> dict[str, np.ndarray]:
    """Pack `processor`'s raw `pixels` [any, 3, ...] as uint8, with the table that normalises them."""
    raw = pixels.to(torch.uint8).contiguous().numpy()
    return {"pixel_values": raw, PIXEL_TABLE: pixel_table(processor)}
