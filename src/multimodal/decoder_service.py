"""What a media decoder process does. Only here do Pillow, FFmpeg and PDFium see a client's file."""

import contextlib
import importlib
import os
from collections.abc import Iterator

import numpy as np

from despina.multimodal.audio import check_audio, decode_audio, stream_audio
from despina.multimodal.documents import Page, check_page, decode_page, page_numbers
from despina.multimodal.image import allow_pixels, check_image, decode_image, image_formats
from despina.multimodal.video import check_video, decode_video
from despina.multimodal.windows import Window, windows

# Each needs an extra.
_LIBRARIES = {"image": ["despina.multimodal.pdf.pages"], "audio": ["av", "soxr"], "video": ["av"]}


class DecoderService:
    """The calls that a decoder's worker process answers."""

    check_audio = staticmethod(check_audio)
    decode_audio = staticmethod(decode_audio)
    check_video = staticmethod(check_video)
    decode_video = staticmethod(decode_video)
    page_numbers = staticmethod(page_numbers)

    def __init__(self, modalities: list[str], max_pixels: int) -> None:
        os.nice(10)  # yield to the engine core
        self._windows: Iterator[Window] = iter(())
        if "image" in modalities:  # import once, for all the forks
            image_formats()
            allow_pixels(max_pixels)
        for name in (name for modality in modalities for name in _LIBRARIES[modality]):
            with contextlib.suppress(ImportError):
                importlib.import_module(name)

    def check_image(self, data: bytes | Page, max_pixels: int) -> tuple[int, int]:
        return check_page(data, max_pixels) if isinstance(data, Page) else check_image(data, max_pixels)

    def decode_image(self, data: bytes | Page) -> np.ndarray:
        return np.asarray(decode_page(data) if isinstance(data, Page) else decode_image(data))

    def open_windows(self, data: bytes, rate: int, max_seconds: float, max_samples: int) -> None:
        self._windows = windows(stream_audio(data, rate, max_seconds), rate, max_samples)

    def next_window(self) -> Window | None:
        return next(self._windows, None)
