"""Vision and audio models in transformers' code, whose embeddings replace placeholder tokens."""

from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from despina.engine.layers.tower import Encoder
from despina.engine.models.media_family import MediaFamily, VisionFamily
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
_SAMPLE_SIZES = ((64, 64), (150, 70))
_LARGE_SIZES = ((2048, 2048), (2560, 1920), (3072, 1024))  # a grid of tiles may fit a wide image better


class HfMediaFamily(HfFamily, MediaFamily):
    """A model whose own tower encodes its media, with whatever inputs its processor makes."""

    @property
    def media_token_id(self) -> int:
        return int(getattr(self.config, f"{self.modality}_token_id"))

    @property
    def media_token_ids(self) -> list[int]:
        """The placeholder tokens of all the kinds of media that the model takes."""
        token_ids = []
        for modality in [*self.modalities, "video"]:
            token_id = getattr(self.config, f"{modality}_token_id", None)
            if token_id is not None:
                token_ids.append(token_id)
        return token_ids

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
        output = self.run_processor(self.placeholder, [media], add_special_tokens=False)
        return self.from_output(output)

    def from_output(self, output: Any) -> ProcessedMedia:
        """Keep all that the processor has made of one item, since the model will get it back."""
        inputs = {}
        for name, value in output.items():
            if name in _NOT_INPUTS:
                continue
            tensor = torch.as_tensor(value)
            dtype = _WIDER.get(tensor.dtype, tensor.dtype)
            inputs[name] = tensor.to(dtype).numpy()
        token_ids = inputs["input_ids"][0]
        is_media = np.isin(token_ids, self.media_token_ids)
        offsets = np.flatnonzero(is_media)
        return ProcessedMedia(token_ids.tolist(), offsets, inputs)

    @cached_property
    def max_items(self) -> int | None:  # type: ignore[override]
        """The most items that one prompt may have, or None for no limit.

        We process and cache each item alone. If the processor gives other tokens for several items together,
        a prompt may have only one.
        """
        try:
            expands_one = self._expands_in_place(self.samples()[:1])
        except Exception as error:
            raise self.refusal(f"its processor fails on a sample: {describe(error)}") from error
        if not expands_one:
            raise self.refusal(f"its processor does more to a text than to expand {self.placeholder}")
        try:
            expands_several = self._expands_in_place(self.samples())
        except Exception:
            return 1
        return None if expands_several else 1

    def _expands_in_place(self, items: list[Any]) -> bool:
        """Return whether the processor expands each placeholder in a text as it does a lone one."""
        tokenizer = self.processor.tokenizer
        around = _TEXTS[: len(items) + 1]
        text = self.placeholder.join(around)
        placeholder_id = tokenizer.convert_tokens_to_ids(self.placeholder)
        expansions = [self.process(item, {}).token_ids for item in items]
        expected = []
        for token_id in tokenizer(text)["input_ids"]:
            if token_id == placeholder_id:
                expected += expansions.pop(0)
            else:
                expected.append(token_id)
        output = self.run_processor(text, items)
        actual = output["input_ids"][0].tolist()
        return actual == expected


class HfVisionFamily(HfMediaFamily, VisionFamily):
    """A model in transformers' code that takes images, and video if its processor does."""

    @cached_property
    def video(self) -> VideoInput | None:
        for name in ("video_processor", "video_token"):
            if not getattr(self.processor, name, None):
                return None
        return _HfVideo(self) if "image" in self.modalities else None

    def samples(self) -> list[Any]:
        return [Image.new("RGB", size) for size in _SAMPLE_SIZES]

    def run_processor(self, text: str, items: list[Any], **options: Any) -> Any:
        return self.processor(text=[text], images=[items], return_tensors="pt", **options)

    def largest_item(self, defaults: Options) -> ProcessedMedia:
        images = (Image.new("RGB", size) for size in _LARGE_SIZES)
        items = (self.process(image, {}) for image in images)
        return max(items, key=lambda item: len(item.token_ids))


class _HfVideo(VideoInput):
    family: HfVisionFamily

    def process(self, frames: np.ndarray, metadata: Any, options: Options) -> ProcessedMedia:
        if not self._expands_in_place:
            raise InvalidRequest(
                f"this model's processor does more to a text than to expand {self.placeholder}"
            )
        output = self.run_processor(frames, metadata)
        return self.family.from_output(output)

    @cached_property
    def _expands_in_place(self) -> bool:
        """Whether the processor expands a placeholder in a text as it does a lone one, but for spaces."""
        frames = np.zeros((4, 64, 64, 3), np.uint8)
        info = VideoInfo(num_frames=4, fps=Fraction(1), width=64, height=64)
        metadata = video_metadata(info)
        metadata.frames_indices = [0, 1, 2, 3]

        def expanded(text: str) -> str:
            output = self.run_processor(frames, metadata, text)
            token_ids = output["input_ids"][0]
            return self.family.processor.tokenizer.decode(token_ids)

        before, after, _ = _TEXTS
        expected = before + expanded(self.placeholder) + after
        actual = expanded(before + self.placeholder + after)
        return _without_spaces(actual) == _without_spaces(expected)


def _without_spaces(text: str) -> str:
    return "".join(text.split())
