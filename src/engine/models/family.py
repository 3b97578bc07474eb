"""What a model family tells the engine. The engine knows families only through these classes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from msgspec import Meta
from PIL import Image
from torch import Tensor, nn
from transformers import AutoConfig, AutoProcessor, AutoTokenizer

from despina.engine.checkpoint import Checkpoint
from despina.engine.core.request import MediaItem, Prompt, Span
from despina.engine.models.spec import DecoderSpec
from despina.engine.parsing import PositiveCount, parse_fields
from despina.engine.settings import Settings
from despina.engine.tokenizer import Tokenizer
from despina.errors import DespinaError, LoadError

# With mistral-common installed, transformers would prefer a tokenizer that has no `tokenizers` backend.
_LOADING = {"trust_remote_code": False, "mistral_format": False}


class Family(ABC):
    # (pattern, replacement), applied in turn to each of the checkpoint's weight names. Ours start with
    # `decoder.` or `encoder.`.
    weight_renames: ClassVar[tuple[tuple[str, str], ...]] = (
        (r"^model\.", "decoder."),
        (r"^lm_head\.", "decoder.lm_head."),
    )
    two_way_prompt: ClassVar[bool] = False  # all the prompt's tokens see each other

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config = self.load_config()

    @abstractmethod
    def decoder_spec(self) -> DecoderSpec: ...

    def load_config(self) -> Any:
        return AutoConfig.from_pretrained(self.checkpoint.folder, trust_remote_code=False)

    def load_tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.checkpoint.tokenizer_folder, **_LOADING)

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        """Rearrange or split a weight, after its renaming."""
        return [(name, weight)]

    def tokenize(self, text: str, tokenizer: Tokenizer) -> list[int]:
        """A prompt's tokens, with what the family puts around any prompt. A marker stays one token."""
        has_bos = tokenizer.bos and text.startswith(tokenizer.bos)
        return tokenizer.encode(text, add_special_tokens=not has_bos)


@dataclass(frozen=True)
class ProcessedMedia:
    token_ids: list[int]  # they take the marker's place in the prompt
    embedding_offsets: np.ndarray  # into token_ids: the tokens that the encoder's rows replace
    inputs: dict[str, np.ndarray]  # keyword arguments of the encoder

    @property
    def num_bytes(self) -> int:
        return sum(array.nbytes for array in self.inputs.values())


class PlacedMedia(NamedTuple):
    key: bytes
    start: int  # of its tokens, in the prompt
    media: ProcessedMedia


# The value of the processor option `size`, for the families that have it.
LongestEdge = Annotated[dict[Literal["longest_edge"], PositiveCount], Meta(min_length=1)]


class VisionFamily(Family):
    # Published checkpoints, and those that transformers saves, differ in the optional parts.
    weight_renames: ClassVar[tuple[tuple[str, str], ...]] = (
        (r"^(model\.)?language_model\.(model\.)?", "decoder."),
        (r"^lm_head\.", "decoder.lm_head."),
        (r"^(model\.)?(?!decoder\.)", "encoder."),
        (r"\.vision_tower\.vision_model\.", ".vision_tower."),
    )
    # Each of `mm_processor_kwargs` that may be set, with a msgspec type for its value.
    processor_options: ClassVar[Mapping[str, Any]] = {}
    needs_template: ClassVar[bool] = True  # if not, markers and a question are a whole prompt
    max_images: ClassVar[int | None] = None

    @cached_property
    def processor(self) -> Any:
        return AutoProcessor.from_pretrained(self.checkpoint.folder, **_LOADING)

    @property
    def marker(self) -> str:
        """The token that stands for one image in a prompt."""
        return str(self.processor.image_token)

    def load_tokenizer(self) -> Any:
        # A processor may add tokens to its tokenizer.
        is_own = self.checkpoint.tokenizer_folder == self.checkpoint.folder
        return self.processor.tokenizer if is_own else super().load_tokenizer()

    @abstractmethod
    def build_encoder(self) -> nn.Module:
        """A module from the inputs of one image to its [embeddings, hidden]."""

    def process(self, image: Image.Image, options: Mapping[str, Any]) -> ProcessedMedia:
        """Run the checkpoint's processor on one image."""
        return self.expand_marker(image, ["pixel_values"], **options)

    def assemble(self, token_ids: list[int], placed: list[PlacedMedia]) -> Prompt:
        """Say how the decoder reads the media."""
        items = [
            MediaItem(key, media.inputs, media.embedding_offsets + start) for key, start, media in placed
        ]
        return Prompt(token_ids, items, [Span(0, len(token_ids))] if self.two_way_prompt else [])

    def largest_image(self, defaults: Mapping[str, Any]) -> tuple[Image.Image, Mapping[str, Any]]:
        """The image and options that cost the most, where `model.json` gives the options `defaults`."""
        edge = self.longest_edge(defaults)
        return Image.new("RGB", (edge, edge)), {}

    def longest_edge(self, defaults: Mapping[str, Any]) -> int:
        return int(self.config.vision_config.image_size)

    def default_options(self, settings: Settings) -> dict[str, Any]:
        return self.parse_options(settings.mm_processor_kwargs, None, LoadError)

    def parse_options(
        self, values: Mapping[str, Any], defaults: Mapping[str, Any] | None, error_type: type[DespinaError]
    ) -> dict[str, Any]:
        """Refuses options that could make an image cost more than the largest."""
        options = parse_fields(values, self.processor_options, "mm_processor_kwargs", error_type)
        if "size" in options:
            edge, limit = (
                options["size"]["longest_edge"],
                self.longest_edge(options if defaults is None else defaults),
            )
            if edge > limit:
                raise error_type(f"mm_processor_kwargs: `longest_edge` is {edge}, over this model's {limit}")
        return options

    def expand_marker(self, image: Image.Image, input_names: list[str], **options: Any) -> ProcessedMedia:
        """For a processor that turns a lone marker into just the image's tokens."""
        output = self.processor(
            text=self.marker, images=[image], add_special_tokens=False, return_tensors="pt", **options
        )
        token_ids = output["input_ids"][0].numpy()
        offsets = np.flatnonzero(token_ids == self.config.image_token_id)
        return ProcessedMedia(
            token_ids.tolist(), offsets, {name: output[name].numpy() for name in input_names}
        )
