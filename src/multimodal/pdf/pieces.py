"""How a page is scaled, and where a long one is cut so that its text stays readable."""

import math
from typing import Any

import numpy as np
from PIL import Image

_SCALE = 2  # pixels to a point: 144 dpi
_MAX_EDGE = 3072  # pixels; some scanners write a point for each of theirs
_MAX_WHOLE_RATIO = 3  # of a page's sides. A longer page is cut, if it would otherwise be shrunk
_PIECE_RATIO = 2
_MIN_PIECE_POINTS = 1024
_MARGIN = 1 / 16  # of a piece's length: how far a cut may move to each side
_MIN_GAP = 4  # rows of pixels


class Pieces:
    """The pieces of a page of this size in points, from the top or from the left. Most pages are one."""

    def __init__(self, width: float, height: float, may_cut: bool = True) -> None:
        short, long = sorted((width, height))
        is_long = long > _MAX_WHOLE_RATIO * short and long * _SCALE > _MAX_EDGE
        self.count = 1
        reach = long  # the greatest length of a piece
        if is_long and may_cut:
            piece_length = max(_PIECE_RATIO * short, _MIN_PIECE_POINTS)
            self.count = math.ceil(long / piece_length)
            reach = long / self.count * (1 + 2 * _MARGIN)
        self._scale = min(_SCALE, _MAX_EDGE / reach)
        self._is_wide = width > height
        self._length = math.ceil(long * self._scale)
        largest = math.ceil(short * self._scale), math.ceil(reach * self._scale)
        self.max_size = largest[::-1] if self._is_wide else largest  # of a piece, in pixels

    def draw(self, page: Any, number: int) -> Image.Image:
        start = 0
        end = self._length
        if number > 0:
            _, start = self._cut(page, number)
        if number + 1 < self.count:
            end, _ = self._cut(page, number + 1)
        return self._draw_span(page, start, end)

    def _cut(self, page: Any, number: int) -> tuple[int, int]:
        """Return where the piece before `number` ends, and where that one starts.

        The cut goes through the widest gap between lines, so that no line is split or shown twice. Where
        there is no gap, the two pieces overlap.
        """
        step = self._length / self.count
        start = math.ceil((number - _MARGIN) * step)
        end = math.floor((number + _MARGIN) * step)
        rows = np.asarray(self._draw_span(page, start, end))
        rows = rows.swapaxes(0, 1) if self._is_wide else rows
        is_new = (rows[1:] != rows[:-1]).any(axis=(1, 2))  # a table's rules run through a gap unchanged
        edges = np.array([0, *np.flatnonzero(is_new) + 1, len(rows)])
        widest = np.diff(edges).argmax()
        first, last = edges[widest : widest + 2].tolist()
        middle = start + (first + last) // 2
        return (middle, middle) if last - first >= _MIN_GAP else (end, start)

    def _draw_span(self, page: Any, start: int, end: int) -> Image.Image:
        # pypdfium2 takes the crop in points, and rounds it up to pixels.
        before, after = ((pixels - 0.5) / self._scale for pixels in (start, self._length - end))
        crop = (before, 0, after, 0) if self._is_wide else (0, after, 0, before)
        return page.render(scale=self._scale, crop=crop).to_pil().convert("RGB")
