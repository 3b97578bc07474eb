"""Audio models in transformers' code, whose embeddings replace placeholder tokens."""

from typing import Any

import numpy as np

from despina.engine.models.media_family import AudioFamily
from despina.engine.models.processed_media import Options, ProcessedMedia
from despina.engine.models.transformers.media import HfMediaFamily

_DEFAULT_CLIP_SECONDS = 30


class HfAudioFamily(HfMediaFamily, AudioFamily):
    """A model in transformers' code that takes audio."""

    @property
    def max_samples(self) -> int:
        default = _DEFAULT_CLIP_SECONDS * self.sample_rate
        return int(getattr(self.processor.feature_extractor, "n_samples", default))

    def samples(self) -> list[Any]:
        lengths = (self.sample_rate // 2, self.sample_rate)
        return [np.zeros(length, np.float32) for length in lengths]

    def small_item(self, defaults: Options) -> ProcessedMedia:
        return self.process(self.samples()[0], defaults)

    def run_processor(self, text: str, items: list[Any], **options: Any) -> Any:
        return self.processor(
            text=text, audio=items, sampling_rate=self.sample_rate, return_tensors="pt", **options
        )
