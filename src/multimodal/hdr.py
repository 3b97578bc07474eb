"""Tone mapping, from the HDR signals of ITU-R BT.2100 to what an ordinary display shows.

The result is that of FFmpeg's `zscale` and `tonemap=mobius` filters. PyAV's wheel lacks `zscale`, and its
`scale` filter takes seconds to build a table for each file.
"""

from functools import cache

import numpy as np
from PIL import Image, ImageFilter

# Transfer functions and primaries have their numbers from ITU-T H.273, in every format.
_PQ = 16
_HLG = 18
HDR_TRANSFERS = (_PQ, _HLG)
_BT2020_TO_BT709 = [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
_P3_TO_BT709 = [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]]
_OTHER_PRIMARIES = {1: np.eye(3).tolist(), 11: _P3_TO_BT709, 12: _P3_TO_BT709}
_LUMINANCE = [0.2627, 0.6780, 0.0593]
_WHITE_NITS = 203  # of paper, in an HDR picture
_KNEE, _PEAK = 0.3, 10  # in units of that white: light is kept up to the one, and the other becomes white
_DISPLAY_GAMMA = 2.4
_TABLE_EDGE = 65


def _pq_nits(signal: np.ndarray) -> np.ndarray:
    power = signal ** (1 / 78.84375)
    return 10_000 * ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)


def _hlg_nits(signal: np.ndarray) -> np.ndarray:
    upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, upper)
    return 1000 * scene * (scene @ _LUMINANCE)[..., None] ** 0.2


def _compress(light: np.ndarray) -> np.ndarray:
    """Bend the highlights down to 1. A pixel's channels share one factor, which keeps its hue."""
    brightest = light.max(axis=-1, keepdims=True).clip(_KNEE)
    excess = brightest - _KNEE
    bend = 1 / (1 - _KNEE) - 1 / (_PEAK - _KNEE)
    return light * (_KNEE + excess / (1 + bend * excess)).clip(max=1) / brightest


@cache
def _table(transfer: int, primaries: int) -> ImageFilter.Color3DLUT:
    blue, green, red = np.indices((_TABLE_EDGE,) * 3) / (_TABLE_EDGE - 1)
    nits = (_pq_nits if transfer == _PQ else _hlg_nits)(np.stack([red, green, blue], axis=-1))
    light = nits / _WHITE_NITS @ np.transpose(_OTHER_PRIMARIES.get(primaries, _BT2020_TO_BT709))
    shown = _compress(light).clip(0, 1) ** (1 / _DISPLAY_GAMMA)
    return ImageFilter.Color3DLUT(_TABLE_EDGE, shown.astype(np.float32))


def tone_map(image: Image.Image, transfer: int, primaries: int) -> Image.Image:
    """Convert an RGB `image` whose values are the signal of one of the `HDR_TRANSFERS`."""
    return image.filter(_table(transfer, primaries))
