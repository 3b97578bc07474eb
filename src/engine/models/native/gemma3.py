"""Gemma 3: sliding-window and global layers with a RoPE each, SigLIP, and bidirectional image tokens."""

from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from despina.engine.layers.pixels import RAW_PIXELS
from despina.engine.layers.rotary import Rotary
from despina.engine.layers.spec import DecoderSpec, activation_named, shared_fields, sliding_layers_of
from despina.engine.models.native.siglip import SiglipEncoder, SiglipFamily
from despina.engine.models.native.two_way_family import TwoWayFamily
from despina.engine.models.processed_media import Options, PlacedMedia, ProcessedMedia
from despina.engine.ops.interface import NormStyle, Ops
from despina.engine.request import Prompt, Span
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import LoadError


def _spec(config: Any) -> DecoderSpec:
    """Build the decoder's spec from `config`. As in transformers, `attn_logit_softcapping` has no effect."""
    return DecoderSpec(
        **shared_fields(config, "full_attention"),
        norm_style=NormStyle(config.rms_norm_eps, weight_offset=1.0),
        activation=activation_named(config.hidden_activation),
        embedding_scale=config.hidden_size**0.5,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=True,
        sandwich_norms=True,
        overflows_float16=True,
        attention_scale=config.query_pre_attn_scalar**-0.5,
        sliding_window=config.sliding_window,
        sliding_layers=sliding_layers_of(config),
        sliding_rotary=Rotary.from_config(config, config.head_dim, "sliding_attention"),
    )


class Gemma3Text(TwoWayFamily):
    """Gemma 3 without a tower, or EmbeddingGemma. In transformers, only this form caps its logits."""

    def causal_spec(self) -> DecoderSpec:
        spec = _spec(self.config)
        return replace(spec, logit_soft_cap=self.config.final_logit_softcapping)

    def decoder_spec(self) -> DecoderSpec:
        spec = super().decoder_spec()
        if not self.config.use_bidirectional_attention:
            return spec
        # The file's window spans both sides. The attribute is half of it, or in transformers 5.17 one more.
        both_sides = self.config.to_dict()["sliding_window"]
        return replace(spec, sliding_window=both_sides // 2)


class Gemma3(SiglipFamily):
    """Gemma 3 with images. An image's tokens all attend to each other."""

    def decoder_spec(self) -> DecoderSpec:
        spec = _spec(self.config.text_config)
        image_tokens = self.config.mm_tokens_per_image
        # transformers lets the window cut into an image, and a bidirectional span is never cut.
        if spec.sliding_window and spec.sliding_window < image_tokens:
            raise LoadError(
                f"a `sliding_window` of {spec.sliding_window}, under an image's {image_tokens} tokens, "
                "is not supported"
            )
        return replace(spec, tied_head=self.config.tie_word_embeddings)

    def tokenize(self, text: str, tokenizer: Tokenizer) -> list[int]:
        """Tokenize `text` with blank lines around each image.

        They are added as text, as the processor does, so that they form one token with any newlines there.
        """
        spaced = text.replace(self.placeholder, f"\n\n{self.placeholder}\n\n")
        return super().tokenize(spaced, tokenizer)

    def process(self, image: Image.Image, options: Options) -> ProcessedMedia:
        count = self.config.mm_tokens_per_image
        processor = self.processor.image_processor
        output = processor(image, do_pan_and_scan=False, return_tensors="pt", **RAW_PIXELS)
        tokenizer = self.processor.tokenizer  # whose ids transformers uses, whatever the config says
        image_ids = [self.config.image_token_id] * count
        token_ids = [tokenizer.boi_token_id, *image_ids, tokenizer.eoi_token_id]
        offsets = np.arange(1, count + 1)
        inputs = self.pixel_inputs(output["pixel_values"])
        return ProcessedMedia(token_ids, offsets, inputs)

    def assemble(self, token_ids: list[int], placed: list[PlacedMedia]) -> Prompt:
        prompt = super().assemble(token_ids, placed)
        spans = []
        for item in prompt.media:
            first = int(item.positions[0])
            last = int(item.positions[-1])
            spans.append(Span(first, last + 1))
        return replace(prompt, bidirectional_spans=spans)

    def build_encoder(self, ops: Ops) -> SiglipEncoder:
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        projector = Gemma3MultiModalProjector(self.config)
        return SiglipEncoder(self.config.vision_config, ops, projector)
