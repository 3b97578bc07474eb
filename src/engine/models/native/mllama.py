"""Llama 3.2 Vision: an image is one token, and some layers cross-attend to its tiles."""

import numpy as np
from PIL import Image

from despina.engine.layers.pixels import RAW_PIXELS
from despina.engine.layers.spec import DecoderSpec, activation_named, shared_fields
from despina.engine.models.media_family import VisionFamily
from despina.engine.models.native.mllama_tower import MLLAMA_TOWER_RENAMES, MllamaEncoder, mllama_tower_spec
from despina.engine.models.processed_media import Options, PlacedMedia, ProcessedMedia
from despina.engine.ops.interface import NormStyle, Ops
from despina.engine.request import CrossAttention, CrossView, MediaItem, Prompt
from despina.engine.tokenization.tokenizer import Tokenizer


class Mllama(VisionFamily):
    weight_renames = VisionFamily.weight_renames + MLLAMA_TOWER_RENAMES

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
        """Tokenize `text`. A missing BOS goes after any leading images, as in the base model's format."""
        if tokenizer.bos not in text:
            at = 0
            while text.startswith(self.placeholder, at):
                at += len(self.placeholder)
            text = text[:at] + tokenizer.bos + text[at:]
        return tokenizer.encode(text, add_special_tokens=False)

    def process(self, image: Image.Image, options: Options) -> ProcessedMedia:
        output = self.processor.image_processor([[image]], return_tensors="pt", **RAW_PIXELS)
        inputs = self.pixel_inputs(output["pixel_values"][0, 0])
        inputs |= {name: np.asarray(output[name])[0] for name in ("aspect_ratio_ids", "aspect_ratio_mask")}
        return ProcessedMedia([self.processor.image_token_id], np.arange(0), inputs)

    def assemble(self, token_ids: list[int], placed: list[PlacedMedia]) -> Prompt:
        """Build the Prompt with all real tiles before all padding tiles, so each token sees one key range."""
        if not placed:
            return Prompt(token_ids)
        vision = self.config.vision_config
        keys_per_tile = (vision.image_size // vision.patch_size) ** 2 + 1
        tile_masks = [media.inputs["aspect_ratio_mask"].ravel() for _, _, media in placed]
        is_real = np.stack([mask.repeat(keys_per_tile) for mask in tile_masks])
        key_indices = np.argsort(1 - is_real.ravel(), kind="stable").argsort().reshape(is_real.shape)
        items = []
        # transformers, like the training code, lets the tokens before the first image see every tile.
        views = [CrossView(0, 0, is_real.size, runs_mlp=False)]
        for (key, position, media), row, count in zip(placed, key_indices, is_real.sum(axis=1), strict=True):
            items.append(MediaItem(key, media.inputs, row))
            # A token sees the latest image, or the latest run of adjacent ones.
            is_adjacent = len(views) > 1 and views[-1].position == position - 1
            key_start = views[-1].key_start if is_adjacent else int(row[0])
            views.append(CrossView(position, key_start, int(row[0] + count)))
        return Prompt(token_ids, cross=CrossAttention(items, views))

    def tower_spec(self) -> DecoderSpec:
        return mllama_tower_spec(self.config.vision_config)

    def build_encoder(self, ops: Ops) -> MllamaEncoder:
        return MllamaEncoder(self.config, ops)
