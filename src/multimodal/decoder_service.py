"""What a media decoder process does. Only here do Pillow's and FFmpeg's parsers see a client's file."""

import contextlib
import os
from collections.abc import Iterator

import numpy as np

from despina.multimodal.audio import check_audio, decode_audio, stream_audio
from despina.multimodal.image import allow_pixels, check_image, decode_image, image_formats
from despina.multimodal.windows import is_silent, windows


class DecoderService:
    check_image = staticmethod(check_image)
    check_audio = staticmethod(check_audio)
    decode_audio = staticmethod(decode_audio)

    def __init__(self, modalities: list[str], max_pixels: int) -> None:
        os.nice(10)  # yield to the engine core
        self._windows: Iterator[np.ndarray] = iter(())
        if "image" in modalities:  # import once, for all the forks
            image_formats()
            allow_pixels(max_pixels)
        if "audio" in modalities:
            with contextlib.suppress(ImportError):  # the `audio` input is then off
                import av, soxr  # noqa: E401, F401, I001

    def decode_image(self, data: bytes) -> np.ndarray:
        return np.asarray(decode_image(data))

    def open_windows(self, data: bytes, rate: int, max_seconds: float, max_samples: int) -> None:
        found = windows(stream_audio(data, rate, max_seconds), rate, max_samples)
        self._windows = (samples[:0] if is_silent(samples, rate) else samples for samples in found)

    def next_window(self) -> np.ndarray | None:
        """Return the next window's samples: none for a silent window, and None after the last."""
        return next(self._windows, None)
