"""Pixel helpers. Pixels are sent as uint8, a quarter of float32's size, and normalised on the device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

# Makes transformers' image processors stop before they turn bytes into floats.
RAW_PIXELS = {"do_rescale": False, "do_normalize": False}
PIXEL_TABLE = "pixel_table"  # the name of the input that holds an item's lookup table


def pixel_table(image_processor: Any) -> np.ndarray:
    """Return float32 [3, 256]: the value that `image_processor` gives each byte in each channel."""
    names = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
    settings = (getattr(image_processor, name) for name in names)
    levels = torch.arange(256).to(torch.uint8).expand(1, 3, 1, 256)
    if not hasattr(image_processor, "rescale_and_normalize"):  # Pillow's, which older torchvisions get
        rescales, factor, normalises, mean, std = settings
        array = image_processor.rescale(levels[0].numpy(), factor if rescales else 1)
        array = image_processor.normalize(array, mean, std) if normalises else array
        return array.astype(np.float32).reshape(3, 256)
    hashable = (tuple(value) if isinstance(value, list) else value for value in settings)
    return image_processor.rescale_and_normalize(levels, *hashable).float().reshape(3, 256).numpy()


def normalise(pixels: Tensor, table: Tensor) -> Tensor:
    """Look uint8 `pixels` [any, 3, ...] up in `table`. Unlike arithmetic, that equals the processor."""
    channel_starts = torch.arange(0, 3 * 256, 256, dtype=torch.int32, device=pixels.device)
    indices = pixels.flatten(2) + channel_starts[:, None]
    return table.flatten().index_select(0, indices.flatten()).view(pixels.shape)


def patchify(images: Tensor, patch_size: int) -> Tensor:
    """Cut [images, 3, height, width] into [patches, 3, patch_size ** 2], row by row."""
    patches = images.unfold(2, patch_size, patch_size).unfold(3, patch_size, patch_size)
    return patches.permute(0, 2, 3, 1, 4, 5).reshape(-1, 3, patch_size**2)
