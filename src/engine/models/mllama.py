"""Llama 3.2 Vision: an image is one token, and some layers attend to its tiles."""

from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn
from transformers import MllamaVisionModel

from despina.engine.core.request import CrossAttention, CrossView, MediaItem, Prompt
from despina.engine.models.media_family import Options, PlacedMedia, ProcessedMedia, VisionFamily
from despina.engine.models.spec import DecoderSpec, activation_named, shared_fields
from despina.engine.ops.interface import NormStyle
from despina.engine.tokenizer import Tokenizer

_INPUTS = ("pixel_values", "aspect_ratio_ids", "aspect_ratio_mask")


class _Encoder(nn.Module):
    stacks = True

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.vision_model = MllamaVisionModel(config.vision_config)
        self.multi_modal_projector = nn.Linear(
            config.vision_config.vision_output_dim, config.text_config.hidden_size
        )

    def forward(self, **inputs: Tensor) -> Tensor:
        # [images, 1, tiles, patches, size]; the real tiles come first, then the padding ones.
        return self.multi_modal_projector(self.vision_model(**inputs).last_hidden_state.flatten(0, 3))


class Mllama(VisionFamily):
    def decoder_spec(self) -> DecoderSpec:
        config = self.config.text_config
        return DecoderSpec(
            **shared_fields(config),
            norm_style=NormStyle(config.rms_norm_eps),
            activation=activation_named(config.hidden_act),
            extra_embeddings=8,
            gated_cross_layers=frozenset(config.cross_attention_layers)
            & set(range(config.num_hidden_layers)),
        )

    def tokenize(self, text: str, tokenizer: Tokenizer) -> list[int]:
        """As in the base model's format, BOS follows the images that start a prompt."""
        if tokenizer.bos not in text:
            at = 0
            while text.startswith(self.marker, at):
                at += len(self.marker)
            text = text[:at] + tokenizer.bos + text[at:]
        return tokenizer.encode(text, add_special_tokens=False)

    def process(self, image: Image.Image, options: Options) -> ProcessedMedia:
        output = self.processor.image_processor([[image]], return_tensors="pt")
        inputs = {name: np.asarray(output[name]) for name in _INPUTS}
        return ProcessedMedia([self.processor.image_token_id], np.arange(0), inputs)

    def assemble(self, token_ids: list[int], placed: list[PlacedMedia]) -> Prompt:
        """All real tiles stand before all padding tiles, so that each token sees one range of keys."""
        if not placed:
            return Prompt(token_ids)
        vision = self.config.vision_config
        keys_per_tile = (vision.image_size // vision.patch_size) ** 2 + 1
        is_real = np.stack(
            [media.inputs["aspect_ratio_mask"].ravel().repeat(keys_per_tile) for _, _, media in placed]
        )
        key_indices = np.argsort(1 - is_real.ravel(), kind="stable").argsort().reshape(is_real.shape)
        items = [
            MediaItem(key, media.inputs, row)
            for (key, _, media), row in zip(placed, key_indices, strict=True)
        ]

        # transformers, like the training code, lets the tokens before the first image see every tile.
        views = [CrossView(0, 0, is_real.size, runs_mlp=False)]
        for (_, position, _), row, num_real in zip(placed, key_indices, is_real.sum(axis=1), strict=True):
            # A token sees the latest image, or the latest run of adjacent ones.
            is_adjacent = len(views) > 1 and views[-1].position == position - 1
            views.append(
                CrossView(
                    position, views[-1].key_start if is_adjacent else int(row[0]), int(row[0] + num_real)
                )
            )
        return Prompt(token_ids, cross=CrossAttention(items, views))

    def build_encoder(self) -> nn.Module:
        return _Encoder(self.config)
