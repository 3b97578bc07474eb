"""Fuyu: a Persimmon decoder that reads an image's patches through one linear layer."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from despina.engine.layers.linear import Linear
from despina.engine.layers.pixels import RAW_PIXELS
from despina.engine.layers.spec import DecoderSpec
from despina.engine.layers.tower import Encoder, Inputs, Layers, TowerLayout, patch_counts
from despina.engine.models.media_family import VisionFamily
from despina.engine.models.native.persimmon import (
    DECODER_RENAMES,
    persimmon_spec,
    restore_rope_theta,
    split_qkv,
)
from despina.engine.models.processed_media import Options, PlacedMedia, ProcessedMedia
from despina.engine.ops.interface import Ops
from despina.engine.request import Prompt
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import InvalidRequest

_START_OF_ANSWER = "<0x04>"
_COORDINATES = re.compile(r"<(box|point)>[-\d\s.,]+</\1>")


class _Encoder(Encoder):
    def __init__(self, config: Any) -> None:
        super().__init__(None)
        patch_size = config.patch_size**2 * config.num_channels
        hidden_size = config.text_config.hidden_size
        self.vision_embed_tokens = Linear(patch_size, hidden_size, bias=True)

    def layout(self, inputs: Inputs) -> TowerLayout:
        return TowerLayout(patch_counts(inputs))

    def forward(self, attention: None, pixel_values: Tensor) -> Layers:
        yield from ()  # it has no layers to pause after
        channels_last = pixel_values.mT  # as its weights have them
        return self.vision_embed_tokens(channels_last.flatten(1))


class Fuyu(VisionFamily):
    """A prompt has one image, and no chat template. The answer may hold coordinates in that image."""

    weight_renames = VisionFamily.weight_renames + DECODER_RENAMES
    needs_template = False
    max_items = 1

    def load_config(self) -> Any:
        config = super().load_config()
        stored = self.checkpoint.read_config()
        stored_text = stored.get("text_config") or {}
        restore_rope_theta(config.text_config, stored_text, stored)
        return config

    def decoder_spec(self) -> DecoderSpec:
        return persimmon_spec(self.config.text_config)

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        return split_qkv(name, weight, self.config.text_config.num_attention_heads)

    def tokenize(self, text: str, tokenizer: Tokenizer) -> list[int]:
        """Tokenize the parts of `text` around the image separately, so that each gets a leading space."""
        if self.placeholder not in text:
            return super().tokenize(text, tokenizer)
        tag = _COORDINATES.search(text)
        if tag:
            raise InvalidRequest(f"the prompt has a <{tag[1]}> tag, and Despina cannot give Fuyu coordinates")
        first, *others = (text + _START_OF_ANSWER).split(self.placeholder)
        token_ids = list(tokenizer.encode(first, add_special_tokens=False))
        for part in others:
            token_ids.append(self.processor.image_token_id)
            token_ids += tokenizer.encode(part, add_special_tokens=False)
        return token_ids

    def process(self, image: Image.Image, options: Options) -> ProcessedMedia:
        output = self.processor(text="", images=[image], return_tensors="pt", **RAW_PIXELS)
        token_ids = output["input_ids"][0].numpy()
        offsets = np.flatnonzero(token_ids == self.processor.image_token_id)
        name = "pixel_values" if "pixel_values" in output else "image_patches"  # by transformers' version
        patches = output[name].flatten(0, -2)
        channels_first = patches.unflatten(1, (-1, 3)).mT
        inputs = self.pixel_inputs(channels_first)
        size = self.processor.image_processor.size
        height_scale = size["height"] / image.height
        width_scale = size["width"] / image.width
        scale = min(1.0, height_scale, width_scale)
        # The image's own tokens end with its last patch, that row's newline, and <s>.
        end = offsets[-1] + 3
        own_ids = token_ids[:end].tolist()
        return ProcessedMedia(own_ids, offsets, inputs, scale=scale)

    def assemble(self, token_ids: list[int], placed: list[PlacedMedia]) -> Prompt:
        prompt = super().assemble(token_ids, placed)
        if not placed:
            return prompt
        image = placed[0].media
        return replace(prompt, coordinate_scale=image.scale)

    def largest_item(self, defaults: Options) -> ProcessedMedia:
        size = self.processor.image_processor.size
        image = Image.new("RGB", (size["width"], size["height"]))
        return self.process(image, {})

    def tower_spec(self) -> None:
        return None

    def build_encoder(self, ops: Ops) -> Encoder:
        return _Encoder(self.config)
