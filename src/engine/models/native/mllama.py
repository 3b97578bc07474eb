"""Llama 3.2 Vision: an image is one token, and some layers cross-attend to its tiles."""

import numpy as np
from PIL import Image

from despina.engine.layers.pixels import RAW_PIXELS
from despina.engine.layers.spec import DecoderSpec, activation_named, shared_fields
from despina.engine.models.media_family import VisionFamily
from despina.engine.models.native.mllama_tower import (
    MLLAMA_TOWER_RENAMES,
    MllamaEncoder,
    keys_per_tile,
    mllama_tower_spec,
    real_first,
)
from despina.engine.models.processed_media import Options, PlacedMedia, ProcessedMedia
from despina.engine.ops.interface import NormStyle, Ops
from despina.engine.request import CrossAttention, CrossView, MediaItem, Prompt
from despina.engine.tokenization.tokenizer import Tokenizer


class Mllama(VisionFamily):
    """An image's rows never enter the prompt. They are the keys of the gated cross-attention layers."""

    weight_renames = VisionFamily.weight_renames + MLLAMA_TOWER_RENAMES

    def decoder_spec(self) -> DecoderSpec:
        config = self.config.text_config
        layers = frozenset(range(config.num_hidden_layers))
        return DecoderSpec(
            **shared_fields(config),
            norm_style=NormStyle(config.rms_norm_eps),
            activation=activation_named(config.hidden_act),
            extra_embeddings=8,
            gated_cross_layers=layers.intersection(config.cross_attention_layers),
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
        processor = self.processor.image_processor
        output = processor([[image]], return_tensors="pt", **RAW_PIXELS)
        inputs = self.pixel_inputs(output["pixel_values"][0, 0])
        for name in ("aspect_ratio_ids", "aspect_ratio_mask"):
            inputs[name] = np.asarray(output[name])[0]
        no_offsets = np.arange(0)
        return ProcessedMedia([self.processor.image_token_id], no_offsets, inputs)

    def assemble(self, token_ids: list[int], placed: list[PlacedMedia]) -> Prompt:
        """Build the Prompt with all real tiles before all padding tiles, so each token sees one key range."""
        if not placed:
            return Prompt(token_ids)
        masks = [self._real_keys(image.media) for image in placed]
        is_real = np.stack(masks)
        key_indices = real_first(is_real.ravel()).reshape(is_real.shape)
        items = []
        # transformers, like the training code, lets the tokens before the first image see every tile.
        num_keys = is_real.size
        first_view = CrossView(position=0, key_start=0, key_end=num_keys, runs_mlp=False)
        views = [first_view]
        for index, image in enumerate(placed):
            own_keys = key_indices[index]
            item = MediaItem(image.key, image.media.inputs, own_keys)
            items.append(item)
            key_start = int(own_keys[0])
            key_end = key_start + int(is_real[index].sum())
            # A token sees the latest image, or the latest run of adjacent ones.
            previous = views[-1]
            if index > 0 and previous.position == image.start - 1:
                key_start = previous.key_start
            views.append(CrossView(image.start, key_start, key_end))
        return Prompt(token_ids, cross=CrossAttention(items, views))

    def _real_keys(self, media: ProcessedMedia) -> np.ndarray:
        """Return, for each of an image's keys, whether it comes from a real tile and not from padding."""
        is_real_tile = media.inputs["aspect_ratio_mask"].ravel() > 0
        return is_real_tile.repeat(keys_per_tile(self.config.vision_config))

    def tower_spec(self) -> DecoderSpec:
        return mllama_tower_spec(self.config.vision_config)

    def build_encoder(self, ops: Ops) -> MllamaEncoder:
        return MllamaEncoder(self.config, ops)
