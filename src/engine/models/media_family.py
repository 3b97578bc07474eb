"""The base classes of the model families that take images, audio or video."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from PIL import Image
from torch import Tensor

from despina.engine.config.parsing import parse_fields
from despina.engine.config.settings import Modality, Settings
from despina.engine.layers.pixels import RAW_PIXELS
from despina.engine.layers.spec import DecoderSpec
from despina.engine.layers.tower import Encoder
from despina.engine.models.family import LOADING_OPTIONS, Family, Renames
from despina.engine.models.processed_media import (
    FRAME_OPTIONS,
    Options,
    PlacedMedia,
    ProcessedMedia,
    raw_pixel_inputs,
)
from despina.engine.models.video import VideoInput
from despina.engine.ops.interface import Ops
from despina.engine.request import MediaItem, Prompt, Span
from despina.errors import DespinaError, LoadError
from despina.multimodal.documents import Page
from despina.multimodal.image import check_pixels

DecoderCall = Callable[..., Any]  # calls a method of DecoderService, by its name, in another process


class MediaFamily(Family):
    """A family whose prompts hold media, which a processor prepares and an encoder turns into embeddings."""

    modality: ClassVar[Modality]
    # Published checkpoints, and those that transformers saves, differ in the optional parts.
    weight_renames: ClassVar[Renames] = (
        (r"^(model\.)?language_model\.(model\.)*", "decoder."),
        (r"^lm_head\.", "decoder.lm_head."),
        (r"^(model\.)?(?!decoder\.)", "encoder."),
        (r"\.vision_tower\.vision_model\.", ".vision_tower."),
    )
    processor_options: ClassVar[Options] = {}  # each that may be set, with a msgspec type for its value
    needs_template: ClassVar[bool] = True  # if not, placeholders and plain text are a whole prompt
    max_items: ClassVar[int | None] = None  # in one prompt
    user_prefix: ClassVar[str | None] = None  # a user message's opening, if not the text before a placeholder

    @property
    def media_family(self) -> "MediaFamily":
        return self

    @cached_property
    def processor(self) -> Any:
        # It imports torchvision and torch's compiler, which takes seconds.
        from transformers import AutoProcessor

        options: dict[str, Any] = dict(LOADING_OPTIONS)
        if self.checkpoint.gguf:  # its folder has no tokenizer if the settings name another
            options["tokenizer"] = super().load_tokenizer()
        return AutoProcessor.from_pretrained(self.checkpoint.folder, **options)

    @cached_property
    def modalities(self) -> dict[Modality, "MediaFamily"]:
        """Each kind of media that the model takes, and the family that processes it."""
        return {self.modality: self}

    @cached_property
    def video(self) -> VideoInput | None:
        """How the model takes video, if it does. The frames go through the tower of its images."""
        return None

    @property
    def needs_adapter(self) -> bool:
        """Whether it understands its items only through a LoRA adapter in the checkpoint's folder."""
        return False

    @property
    def placeholder(self) -> str:
        """The token that stands for one item in a prompt."""
        return str(getattr(self.processor, f"{self.modality}_token"))

    @property
    def lone_image_prompt(self) -> str | None:
        """The fixed text around an image's placeholder, if the model embeds an image only by itself."""
        return None

    def load_tokenizer(self) -> Any:
        if self.checkpoint.tokenizer_folder == self.checkpoint.folder:
            return self.processor.tokenizer  # the processor may have added tokens to it
        return super().load_tokenizer()

    @abstractmethod
    def tower_spec(self) -> DecoderSpec | None:
        """Return the spec of the encoder's transformer layers, if it has any."""

    @abstractmethod
    def build_encoder(self, ops: Ops) -> Encoder:
        """Build the encoder. Import transformers' model code only here: the frontend has no use for it."""

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        """Flatten the encoder's convolutions. They run as matrix products, which need no cuDNN plans."""
        if name.startswith("encoder.") and weight.dim() > 2:
            weight = weight.flatten(1)
        return [(name, weight)]

    @abstractmethod
    def check(self, data: Any, settings: Settings, call: DecoderCall) -> int:
        """Check the file `data` against the limits, without decoding it. Return the pixels it will need."""

    @abstractmethod
    def decode(self, data: Any, call: DecoderCall) -> Any:
        """Decode the file `data` into what `process` takes."""

    @abstractmethod
    def process(self, media: Any, options: Options) -> ProcessedMedia:
        """Run the checkpoint's processor on one item."""

    @abstractmethod
    def largest_item(self, defaults: Options) -> ProcessedMedia:
        """Make the most expensive item that is allowed. `defaults` are the options from `model.json`."""

    def small_item(self, defaults: Options) -> ProcessedMedia:
        """Make an item to warm the encoder up with. It must fit where the largest may not."""
        return self.largest_item(defaults)

    def assemble(self, token_ids: list[int], placed: list[PlacedMedia]) -> Prompt:
        """Build the Prompt from `token_ids` and `placed`. It says how the decoder reads the media."""
        items: list[MediaItem] = []
        for media in placed:
            items += media.items()
        spans = [Span(0, len(token_ids))] if self.bidirectional_prompt else []
        return Prompt(token_ids, items, spans)

    def placeholders(self, count: int) -> str:
        """Return the text to insert for `count` items into a chat-formatted prompt without placeholders."""
        return self.placeholder * count

    def placeholders_of(self, modality: Modality, count: int) -> str:
        if modality == "video" and self.video:
            return self.video.placeholders(count)
        return self.modalities[modality].placeholders(count)

    def default_options(self, settings: Settings) -> dict[str, Any]:
        return self.parse_options(settings.mm_processor_kwargs, None, LoadError)

    def parse_options(
        self, values: Options, defaults: Options | None, error_type: type[DespinaError]
    ) -> dict[str, Any]:
        """Check `values`, which are a request's, or with no `defaults` those from `model.json`."""
        types = dict(self.processor_options)
        if values and self.video:  # asking for `video` loads the processor, which no values need
            types.update(FRAME_OPTIONS)
        return parse_fields(values, types, "mm_processor_kwargs", error_type)


def served_media(family: Family, settings: Settings) -> list[MediaFamily]:
    """Return the family of each kind of media that `family` takes and `settings` allow."""
    if not isinstance(family, MediaFamily):
        return []
    served = []
    for modality, part in family.modalities.items():
        serves_video = modality == "image" and settings.media_limit("video")  # they share a tower
        if settings.media_limit(modality) or serves_video:
            served.append(part)
    return served


class VisionFamily(MediaFamily):
    """A family that takes images, and the pages of documents as images."""

    modality = "image"

    def check(self, data: bytes | Page, settings: Settings, call: DecoderCall) -> int:
        image_size = call("check_image", data, settings.max_image_pixels)
        short, long = sorted(image_size)
        # A processor that scales the short edge up before it crops, like CLIP's, makes a thin image huge.
        size = dict(getattr(self.processor.image_processor, "size", None) or {})
        edge = 0
        if not size.get("longest_edge"):
            edge = size.get("shortest_edge") or 0
        scaled = edge * edge * long // short
        check_pixels(scaled, settings.max_image_pixels, "is so thin that this model would scale it to")
        return max(short * long, scaled)

    def decode(self, data: bytes | Page, call: DecoderCall) -> Image.Image:
        return Image.fromarray(call("decode_image", data))

    def process(self, image: Image.Image, options: Options) -> ProcessedMedia:
        """Process `image`, for a processor that expands a lone placeholder into just the image's tokens."""
        image_options = {name: options[name] for name in options if name not in FRAME_OPTIONS}
        output = self.processor(
            text=self.placeholder,
            images=[image],
            add_special_tokens=False,
            return_tensors="pt",
            **RAW_PIXELS,
            **image_options,
        )
        token_ids = output["input_ids"][0].numpy()
        offsets = np.flatnonzero(token_ids == self.config.image_token_id)
        tiles = output["pixel_values"].flatten(0, -4)
        inputs = self.pixel_inputs(tiles)
        return ProcessedMedia(token_ids.tolist(), offsets, inputs)

    def pixel_inputs(self, pixels: Tensor) -> dict[str, np.ndarray]:
        return raw_pixel_inputs(pixels, self.processor.image_processor)

    def small_item(self, defaults: Options) -> ProcessedMedia:
        image = Image.new("RGB", (64, 64))
        return self.process(image, defaults)

    def longest_edge(self, defaults: Options) -> int:
        return int(self.config.vision_config.image_size)

    def largest_item(self, defaults: Options) -> ProcessedMedia:
        edge = self.longest_edge(defaults)
        image = Image.new("RGB", (edge, edge))
        return self.process(image, {})

    def parse_options(
        self, values: Options, defaults: Options | None, error_type: type[DespinaError]
    ) -> dict[str, Any]:
        """Parse `values`, and refuse a `size` that could make an image cost more than `largest_item`."""
        options = super().parse_options(values, defaults, error_type)
        if "size" in options:
            edge = options["size"]["longest_edge"]
            limit = self.longest_edge(options if defaults is None else defaults)
            if edge > limit:
                raise error_type(f"mm_processor_kwargs: `longest_edge` is {edge}, over this model's {limit}")
        return options


class AudioFamily(MediaFamily):
    """A family that takes clips of audio, up to a length that its encoder fixes."""

    modality = "audio"

    @property
    def sample_rate(self) -> int:
        return int(self.processor.feature_extractor.sampling_rate)

    @property
    def max_samples(self) -> int:
        """The most audio samples that the encoder takes at once."""
        return int(self.processor.feature_extractor.n_samples)

    @property
    def _max_seconds(self) -> float:
        return self.max_samples / self.sample_rate

    def check(self, data: bytes, settings: Settings, call: DecoderCall) -> int:
        if settings.max_audio_seconds < self._max_seconds:  # else `decode` is stricter
            call("check_audio", data, settings.max_audio_seconds)
        return 0

    def decode(self, data: bytes, call: DecoderCall) -> np.ndarray:
        return call("decode_audio", data, self.sample_rate, self._max_seconds)

    def largest_item(self, defaults: Options) -> ProcessedMedia:
        silence = np.zeros(self.max_samples, np.float32)
        return self.process(silence, {})
