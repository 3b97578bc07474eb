"""Audio models in transformers' code, whose embeddings replace placeholder tokens."""

from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.engine.config.settings import Modality
from despina.engine.models.media_family import AudioFamily, MediaFamily
from despina.engine.models.processed_media import Options, ProcessedMedia
from despina.engine.models.transformers.media import HfMediaFamily, HfVisionFamily

_DEFAULT_CLIP_SECONDS = 30


class HfAudioFamily(HfMediaFamily, AudioFamily):
    """A model in transformers' code that takes audio, or that part of one which also takes images."""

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


class HfVisionAudioFamily(HfVisionFamily):
    """A model in transformers' code that has towers for both images and audio."""

    audio_class: ClassVar[type[HfAudioFamily]] = HfAudioFamily

    @cached_property
    def modalities(self) -> dict[Modality, MediaFamily]:
        return {"image": self, "audio": self.audio_class(self.checkpoint)}


class ProcessorParts(NamedTuple):
    """Stands in for a processor of transformers' that we cannot call."""

    feature_extractor: Any
    tokenizer: Any
    audio_token: str
    chat_template: str | None


class PartwiseAudioFamily(HfAudioFamily):
    """A family whose `processor` is `ProcessorParts`, and which so does that one's work itself."""

    max_items = None

    @abstractmethod
    def clip_inputs(self, clip: np.ndarray) -> tuple[str, dict[str, Tensor]]:
        """Return the text that replaces the placeholder of `clip`, and the model's inputs for its sound."""

    def run_processor(self, text: str, items: list[Any], **options: Any) -> Any:
        (clip,) = items
        replacement, inputs = self.clip_inputs(clip)
        expanded = text.replace(self.placeholder, replacement)
        token_ids = self.processor.tokenizer.encode(expanded, **options)
        return {"input_ids": torch.tensor([token_ids]), **inputs}
