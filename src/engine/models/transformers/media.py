"""Vision and audio models in transformers' code, whose embeddings replace placeholder tokens."""

from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from despina.engine.layers.tower import Encoder
from despina.engine.models.media_family import AudioFamily, MediaFamily, VisionFamily
from despina.engine.models.processed_media import Options, ProcessedMedia
from despina.engine.models.transformers.family import HfFamily
from despina.engine.models.video import VideoInput, video_metadata
from despina.engine.ops.interface import Ops
from despina.errors import InvalidRequest, describe
from despina.multimodal.video import VideoInfo

_TEXTS = ("One ", " two ", " three")  # around the placeholders, in the check of the processor
_NOT_INPUTS = ("labels", "video_metadata")
# The runner takes uint8 for raw pixels, and NumPy has no bfloat16.
_WIDER = {torch.uint8: torch.int32, torch.bfloat16: torch.float32}


class HfMediaFamily(HfFamily, MediaFamily):
    @property
    def media_token_id(self) -> int:
        return int(getattr(self.config, f"{self.modality}_token_id"))

    @property
    def media_token_ids(self) -> list[int]:
        token_ids = (
            getattr(self.config, f"{modality}_token_id", None) for modality in (*self.modalities, "video")
        )
        return [token_id for token_id in token_ids if token_id is not None]

    def handles(self, name: str, value: Any, input_ids: torch.Tensor) -> bool:
        """Return whether the engine does what the language model's argument `name` asks for one item."""
        return False

    def tower_spec(self) -> None:
        return None

    def build_encoder(self, ops: Ops) -> Encoder:
        raise NotImplementedError("the tower comes with the model")

    def convert_weight(self, name: str, weight: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
        return [(name, weight)]

    def samples(self) -> list[Any]:
        """Return two small items of different shapes, decoded."""
        raise NotImplementedError

    def run_processor(self, text: str, items: list[Any], **options: Any) -> Any:
        raise NotImplementedError

    def process(self, media: Any, options: Options) -> ProcessedMedia:
        return self.from_output(self.run_processor(self.placeholder, [media], add_special_tokens=False))

    def from_output(self, output: Any) -> ProcessedMedia:
        """Keep all that the processor has made of one item, since the model will get it back."""
        tensors = {name: torch.as_tensor(value) for name, value in output.items() if name not in _NOT_INPUTS}
        inputs = {name: one.to(_WIDER.get(one.dtype, one.dtype)).numpy() for name, one in tensors.items()}
        token_ids = inputs["input_ids"][0]
        return ProcessedMedia(
            token_ids.tolist(), np.flatnonzero(np.isin(token_ids, self.media_token_ids)), inputs
        )

    def _is_by_item(self, items: list[Any]) -> bool:
        """Return whether the processor expands each placeholder in a text as it does a lone one."""
        text = self.placeholder.join(_TEXTS[: len(items) + 1])
        placeholder_id = self.processor.tokenizer.convert_tokens_to_ids(self.placeholder)
        expansions = iter([self.process(item, {}).token_ids for item in items])
        expected = list[int]()
        for token_id in self.processor.tokenizer(text)["input_ids"]:
            expected += next(expansions) if token_id == placeholder_id else [token_id]
        return self.run_processor(text, items)["input_ids"][0].tolist() == expected

    @cached_property
    def max_items(self) -> int | None:  # type: ignore[override]
        """Items are processed and cached one by one. A processor that treats several otherwise gets one."""
        try:
            is_by_item = self._is_by_item(self.samples()[:1])
        except Exception as error:
            raise self.refusal(f"its processor fails on a sample: {describe(error)}") from error
        if not is_by_item:
            raise self.refusal(f"its processor does more to a text than to expand {self.placeholder}")
        try:
            return None if self._is_by_item(self.samples()) else 1
        except Exception:
            return 1


class _HfVideo(VideoInput):
    family: "HfVisionFamily"

    def process(self, frames: np.ndarray, metadata: Any, options: Options) -> ProcessedMedia:
        if not self._expands_in_place:
            raise InvalidRequest(
                f"this model's processor does more to a text than to expand {self.placeholder}"
            )
        return self.family.from_output(self.run_processor(frames, metadata))

    @cached_property
    def _expands_in_place(self) -> bool:
        frames = np.zeros((4, 64, 64, 3), np.uint8)
        metadata = video_metadata(VideoInfo(4, Fraction(1), 64, 64))
        metadata.frames_indices = [0, 1, 2, 3]
        decode = self.family.processor.tokenizer.decode
        alone, inside = (
            decode(self.run_processor(frames, metadata, text)["input_ids"][0])
            for text in (None, self.placeholder.join(_TEXTS[:2]))
        )
        return "".join(inside.split()) == "".join(alone.join(_TEXTS[:2]).split())


class HfVisionFamily(HfMediaFamily, VisionFamily):
    @cached_property
    def video(self) -> VideoInput | None:
        takes_video = all(getattr(self.processor, name, None) for name in ("video_processor", "video_token"))
        return _HfVideo(self) if takes_video and "image" in self.modalities else None

    def samples(self) -> list[Any]:
        return [Image.new("RGB", size) for size in ((64, 64), (150, 70))]

    def run_processor(self, text: str, items: list[Any], **options: Any) -> Any:
        return self.processor(text=[text], images=[items], return_tensors="pt", **options)

    def largest_item(self, defaults: Options) -> ProcessedMedia:
        sizes = ((2048, 2048), (2560, 1920), (3072, 1024))  # a grid of tiles may fit a wide image better
        items = (self.process(Image.new("RGB", size), {}) for size in sizes)
        return max(items, key=lambda item: len(item.token_ids))


class HfAudioFamily(HfMediaFamily, AudioFamily):
    @property
    def max_samples(self) -> int:
        return int(getattr(self.processor.feature_extractor, "n_samples", 30 * self.sample_rate))

    def samples(self) -> list[Any]:
        return [np.zeros(self.sample_rate * halves // 2, np.float32) for halves in (1, 2)]

    def small_item(self, defaults: Options) -> ProcessedMedia:
        return self.process(self.samples()[0], defaults)

    def run_processor(self, text: str, items: list[Any], **options: Any) -> Any:
        return self.processor(
            text=text, audio=items, sampling_rate=self.sample_rate, return_tensors="pt", **options
        )
