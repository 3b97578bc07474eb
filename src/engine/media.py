"""Decodes and processes a request's images, and remembers the results by content."""

import hashlib
import json
import os
import threading
from collections.abc import Mapping
from typing import Any

from cachetools import LRUCache, cached

from despina.engine.models.family import ProcessedMedia, VisionFamily
from despina.engine.settings import Settings
from despina.errors import InvalidRequest, describe
from despina.multimodal.image import decode_image
from despina.multimodal.payload import file_bytes


class MediaProcessor:
    def __init__(self, family: VisionFamily, settings: Settings) -> None:
        self._family = family
        self._defaults = family.default_options(settings)
        cache_bytes = int(settings.mm_processor_cache_gb * 2**30)
        # As in vLLM, with both of these off nothing is reused, the encoder's results included.
        self._reuses = cache_bytes > 0 or settings.enable_prefix_caching
        cache: LRUCache[bytes, ProcessedMedia] = LRUCache(cache_bytes, lambda media: media.num_bytes)
        self._process_once = cached(cache, key=lambda key, *_: key, lock=threading.Lock())(self._process)

    def options(self, requested: Mapping[str, Any]) -> dict[str, Any]:
        return self._defaults | self._family.parse_options(requested, self._defaults, InvalidRequest)

    def process(self, payload: bytes | str, options: Mapping[str, Any]) -> tuple[bytes, ProcessedMedia]:
        """The item's key, and what the processor makes of it. A known file is not decoded again."""
        data = file_bytes(payload)
        settings = json.dumps(options, sort_keys=True).encode()
        key = (
            hashlib.sha256(hashlib.sha256(data).digest() + settings).digest()
            if self._reuses
            else os.urandom(32)
        )
        return key, self._process_once(key, data, options)

    def _process(self, key: bytes, data: bytes, options: Mapping[str, Any]) -> ProcessedMedia:
        image = decode_image(data)
        try:
            return self._family.process(image, options)
        except Exception as error:
            size = f"{image.width}x{image.height}"
            raise InvalidRequest(
                f"the model's processor cannot take this {size} image: {describe(error)}"
            ) from error
