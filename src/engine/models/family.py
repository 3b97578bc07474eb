"""What a model family tells the engine. The engine knows families only through these classes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from PIL import Image
from torch import nn
from transformers import AutoConfig, AutoProcessor, AutoTokenizer

from despina.engine.checkpoint import Checkpoint
from despina.engine.models.spec import DecoderSpec
from despina.engine.parsing import parse_fields
from despina.engine.settings import Settings
from despina.errors import LoadError


class Family(ABC):
    # (pattern, replacement), applied in turn to each of the checkpoint's weight names. Ours start with
    # `decoder.` or `encoder.`.
    weight_renames: ClassVar[tuple[tuple[str, str], ...]] = (
        (r"^model\.", "decoder."),
        (r"^lm_head\.", "decoder.lm_head."),
    )

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)

    @abstractmethod
    def decoder_spec(self) -> DecoderSpec: ...

    def load_tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.checkpoint.tokenizer_folder, trust_remote_code=False)


@dataclass(frozen=True)
class ProcessedMedia:
    token_ids: list[int]  # they take the marker's place in the prompt
    embedding_offsets: np.ndarray  # into token_ids: the tokens that the encoder's rows replace
    inputs: dict[str, np.ndarray]  # keyword arguments of the encoder

    @property
    def num_bytes(self) -> int:
        return sum(array.nbytes for array in self.inputs.values())


class VisionFamily(Family):
    # Each of `mm_processor_kwargs` that may be set, with a msgspec type for its value.
    processor_options: ClassVar[Mapping[str, Any]] = {}

    @cached_property
    def processor(self) -> Any:
        return AutoProcessor.from_pretrained(self.checkpoint.folder, trust_remote_code=False)

    @property
    def marker(self) -> str:
        """The token that stands for one image in a prompt."""
        return str(self.processor.image_token)

    def load_tokenizer(self) -> Any:
        # A processor may add tokens to its tokenizer.
        is_own = self.checkpoint.tokenizer_folder == self.checkpoint.folder
        return self.processor.tokenizer if is_own else super().load_tokenizer()

    def default_options(self, settings: Settings) -> dict[str, Any]:
        return parse_fields(
            settings.mm_processor_kwargs, self.processor_options, "mm_processor_kwargs", LoadError
        )

    @abstractmethod
    def process(self, image: Image.Image, options: Mapping[str, Any]) -> ProcessedMedia:
        """Run the checkpoint's processor on one image."""

    @abstractmethod
    def largest_image(self, defaults: Mapping[str, Any]) -> tuple[Image.Image, Mapping[str, Any]]:
        """The image and options that cost the most, where `model.json` gives the options `defaults`."""

    @abstractmethod
    def check_options(self, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        """Raise InvalidRequest if a request's options could make an image cost more than the largest."""

    @abstractmethod
    def build_encoder(self) -> nn.Module:
        """A module from the inputs of one image to its [embeddings, hidden]."""

    def expand_marker(self, image: Image.Image, input_names: list[str], **options: Any) -> ProcessedMedia:
        """`process`, for a processor that turns a lone marker into just the image's tokens."""
        output = self.processor(
            text=self.marker, images=[image], add_special_tokens=False, return_tensors="pt", **options
        )
        token_ids = output["input_ids"][0].numpy()
        offsets = np.flatnonzero(token_ids == self.config.image_token_id)
        return ProcessedMedia(
            token_ids.tolist(), offsets, {name: output[name].numpy() for name in input_names}
        )
