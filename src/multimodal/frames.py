"""Turns a video's decoded frames into the RGB pictures that a player would show."""

from typing import Any

import numpy as np
from PIL import Image

from despina.errors import InvalidRequest
from despina.multimodal.colour import to_srgb
from despina.multimodal.hdr import HDR_TRANSFERS, tone_map

_UNSPECIFIED, _IPT = 2, 15  # numbers of ITU-T H.273: for any tag, and for Dolby Vision's own matrix


def check_colours(frame: Any) -> None:
    """Refuse Dolby Vision that has no ordinary signal beneath it, as its profile 5 has not."""
    has_own_signal = frame.color_trc == _UNSPECIFIED or frame.colorspace == _IPT
    if has_own_signal and frame.side_data.get("DOVI_RPU_BUFFER") is not None:
        raise InvalidRequest("the video has only Dolby Vision's own colours; convert it to HDR10 or SDR")


def _is_translucent(frame: Any) -> bool:
    if not (frame.format.has_palette or any(one.is_alpha for one in frame.format.components)):
        return False
    pixels = frame.to_ndarray(format="rgba")
    opacity = pixels[..., 3]
    if not opacity.any():  # behind a picture, that is a channel which the recorder never filled
        return bool((pixels == pixels[0, 0]).all())
    return bool(opacity.min() < 255)


def to_rgb(frame: Any, size: tuple[int, int]) -> np.ndarray:
    """Return `frame` at `size`, tone-mapped and on white."""
    from av.video.reformatter import Interpolation

    hdr = (frame.color_trc, frame.color_primaries) if frame.color_trc in HDR_TRANSFERS else None
    if _is_translucent(frame):  # it is scaled last, or the colours of hidden pixels would bleed
        return np.asarray(to_srgb(Image.fromarray(frame.to_ndarray(format="rgba")), hdr).resize(size))
    if hdr is None:
        return frame.to_ndarray(width=size[0], height=size[1], format="rgb24")
    # The quick conversion is off by a level or two, which tone mapping would magnify.
    exact = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    signal = frame.to_ndarray(width=size[0], height=size[1], format="rgb24", interpolation=exact)
    return np.asarray(tone_map(Image.fromarray(signal), *hdr))


def display_matrix(frame: Any) -> np.ndarray:
    """Return the matrix that takes a stored pixel's row vector (x, y) to its place on the screen."""
    stored = frame.side_data.get("DISPLAYMATRIX")
    return np.eye(2) if stored is None else np.frombuffer(bytes(stored), np.int32).reshape(3, 3)[:2, :2]


def upright(pictures: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Turn and mirror `pictures` [frames, height, width, 3] by their display `matrix`, in quarter turns."""
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pictures = pictures.swapaxes(1, 2)
        matrix = matrix[::-1]
    x_step, y_step = (-1 if factor < 0 else 1 for factor in matrix.diagonal())
    return pictures[:, ::y_step, ::x_step]
