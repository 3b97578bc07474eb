"""Decodes a request's media items and runs the model's processor on them, unless the results are cached."""

import hashlib
import json
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache
from PIL import Image

from despina.engine.config.settings import Settings
from despina.engine.inputs.media_decoder import MediaReader
from despina.engine.inputs.video_prompt import read_video
from despina.engine.models.media_family import MediaFamily, Options, ProcessedMedia
from despina.engine.models.video import VideoInput
from despina.errors import InvalidRequest, describe
from despina.multimodal.documents import Page
from despina.multimodal.image import widen_thin_image

_FEW_SAMPLES = 1024  # a spectrogram's frame may need more than a clip of this length has


class KeyedMedia(NamedTuple):
    """A processed item, and the key by which every cache knows it."""

    key: bytes
    media: ProcessedMedia


class ProcessorCache:
    """The most recently used results of the model's processor, for all requests and threads."""

    def __init__(self, max_bytes: int) -> None:
        self._recent: LRUCache[bytes, ProcessedMedia] = LRUCache(max_bytes, lambda media: media.num_bytes)
        self._lock = threading.Lock()

    def get(self, key: bytes, make: Callable[[], ProcessedMedia]) -> KeyedMedia:
        """Return the result under `key`, and `make` it if there is none. Other threads go on meanwhile."""
        with self._lock:
            media = self._recent.get(key)
        if media is None:
            media = make()
            with self._lock, suppress(ValueError):  # raised for a result that is larger than the cache
                media = self._recent.setdefault(key, media)
        return KeyedMedia(key, media)


class MediaProcessor:
    """Processes the files of one request, with that request's options and within its limits."""

    def __init__(
        self,
        settings: Settings,
        cache: ProcessorCache,
        files: MediaReader,
        options: Options,
        private_key: Callable[[bytes], bytes],
    ) -> None:
        """`private_key` turns a hash of the content into a key that only this request's scope finds."""
        self.files = files
        self._settings = settings
        self._cache = cache
        self._options = options
        self._private_key = private_key

    def key_of(self, modality: str, data: bytes) -> bytes:
        """Return the key of a file, which also covers the options that it is processed with."""
        # These thin out a video and shrink its frames, and may differ between a model's workers.
        limits = [self._settings.max_video_frames, self._settings.max_image_pixels]
        options = json.dumps([modality, self._options, limits], sort_keys=True)
        file_hash = hashlib.sha256(data).digest()
        content_hash = hashlib.sha256(file_hash + options.encode()).digest()
        return self._private_key(content_hash)

    def process(self, family: MediaFamily, key: bytes, data: bytes | Page) -> KeyedMedia:
        """Process an image, a document's page or an audio clip."""
        return self._cache.get(key, partial(self._decode_and_process, family, data))

    def process_video(self, video: VideoInput, data: bytes) -> KeyedMedia:
        key = self.key_of("video", data)
        make = partial(read_video, video, data, self._options, self._settings, self.files)
        return self._cache.get(key, make)

    def _decode_and_process(self, family: MediaFamily, data: bytes | Page) -> ProcessedMedia:
        num_pixels = family.check(data, self._settings, self.files.call)
        with self.files.reserve(num_pixels):
            # The decoded item gets no name, so that it is freed before its pixels are given back.
            return self._run_processor(family, family.decode(data, self.files.call))

    def _run_processor(self, family: MediaFamily, decoded: Any) -> ProcessedMedia:
        try:
            return family.process(decoded, self._options)
        except InvalidRequest:
            raise
        except Exception as error:
            # Some processors scale a thin image's short edge to zero, and some refuse its aspect ratio.
            if isinstance(decoded, Image.Image):
                thicker = widen_thin_image(decoded)
                if thicker:
                    return self._run_processor(family, thicker)
            if isinstance(decoded, np.ndarray) and len(decoded) < _FEW_SAMPLES:
                raise InvalidRequest(f"it is too short for this model: {len(decoded)} samples") from error
            raise InvalidRequest(f"the model's processor cannot take it: {describe(error)}") from error
