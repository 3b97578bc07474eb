"""Pixel helpers. Pixels are sent as uint8, a quarter of float32's size, and normalised on the device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

# Makes transformers' image processors stop before they turn bytes into floats.
RAW_PIXELS = {"do_rescale": False, "do_normalize": False}
PIXEL_TABLE = "pixel_table"  # the name of the input that holds an item's lookup table
_NUM_CHANNELS = 3
_NUM_LEVELS = 256


def _hashable(setting: Any) -> Any:
    return tuple(setting) if isinstance(setting, list) else setting


def _pillow_table(processor: Any, levels: np.ndarray) -> np.ndarray:
    factor = processor.rescale_factor if processor.do_rescale else 1
    values = processor.rescale(levels, factor)
    if processor.do_normalize:
        values = processor.normalize(values, processor.image_mean, processor.image_std)
    return values.astype(np.float32)


def _torchvision_table(processor: Any, levels: Tensor) -> np.ndarray:
    values = processor.rescale_and_normalize(
        levels,
        processor.do_rescale,
        processor.rescale_factor,
        processor.do_normalize,
        _hashable(processor.image_mean),
        _hashable(processor.image_std),
    )
    return values.float().numpy()


def pixel_table(image_processor: Any) -> np.ndarray:
    """Return float32 [3, 256]: the value that `image_processor` gives each byte in each channel."""
    levels = torch.arange(_NUM_LEVELS).to(torch.uint8)
    images = levels.expand(1, _NUM_CHANNELS, 1, _NUM_LEVELS)  # one image, of one row
    if hasattr(image_processor, "rescale_and_normalize"):
        table = _torchvision_table(image_processor, images)
    else:  # with an older torchvision, transformers uses Pillow
        table = _pillow_table(image_processor, images[0].numpy())
    return table.reshape(_NUM_CHANNELS, _NUM_LEVELS)


def normalise(pixels: Tensor, table: Tensor) -> Tensor:
    """Look uint8 `pixels` [any, 3, ...] up in `table`.

    That gives exactly the processor's values, whereas arithmetic in the model's dtype would round otherwise.
    """
    table_size = _NUM_CHANNELS * _NUM_LEVELS
    channel_starts = torch.arange(
        start=0,
        end=table_size,
        step=_NUM_LEVELS,
        dtype=torch.int32,
        device=pixels.device,
    )
    indices = pixels.flatten(2) + channel_starts[:, None]
    values = table.flatten().index_select(0, indices.flatten())
    return values.view(pixels.shape)


def patchify(images: Tensor, patch_size: int) -> Tensor:
    """Cut [images, 3, height, width] into [patches, 3, patch_size ** 2], row by row."""
    strips = images.unfold(2, patch_size, patch_size)
    patches = strips.unfold(3, patch_size, patch_size)  # [images, 3, rows, columns, size, size]
    patches = patches.movedim(1, 3)
    return patches.reshape(-1, _NUM_CHANNELS, patch_size**2)


def grid_coordinates(rows: int, columns: int) -> np.ndarray:
    """Return int32 [rows * columns, 2]: the row and the column of each cell of a grid, row by row."""
    indices = np.indices((rows, columns), np.int32)
    return indices.reshape(2, -1).T.copy()
