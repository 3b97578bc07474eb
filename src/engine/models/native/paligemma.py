"""PaliGemma 1 and 2: a SigLIP tower, a Gemma decoder, and bidirectional attention over the prompt."""

from dataclasses import replace

import numpy as np
from PIL import Image

from despina.engine.layers.pixels import RAW_PIXELS
from despina.engine.layers.spec import DecoderSpec
from despina.engine.models.native.gemma import gemma_spec
from despina.engine.models.native.siglip import SiglipEncoder, SiglipFamily
from despina.engine.models.processed_media import Options, ProcessedMedia
from despina.engine.ops.interface import Ops
from despina.engine.tokenization.tokenizer import Tokenizer


class PaliGemma(SiglipFamily):
    """A prompt is images and a plain text. Only the answer is causal."""

    bidirectional_prompt = True
    needs_template = False

    def decoder_spec(self) -> DecoderSpec:
        config = self.config.text_config
        soft_cap = getattr(config, "final_logit_softcapping", None)  # here Gemma 1 may have one too
        return replace(gemma_spec(config), logit_soft_cap=soft_cap)

    def tokenize(self, text: str, tokenizer: Tokenizer) -> list[int]:
        """Tokenize `text` as images, BOS, text, newline. A prompt with its BOS gets only what it lacks."""
        bos = tokenizer.bos
        images, placeholder, rest = text.rpartition(self.placeholder)
        has_bos = rest.startswith(bos)
        if not placeholder:
            token_ids = tokenizer.encode(text, add_special_tokens=False)
            if has_bos:
                return token_ids
            return [tokenizer.token_id(bos), *token_ids]
        prompt = images + placeholder + bos + rest.removeprefix(bos)
        if not (has_bos and rest.endswith("\n")):
            prompt += "\n"
        return tokenizer.encode(prompt, add_special_tokens=False)

    def process(self, image: Image.Image, options: Options) -> ProcessedMedia:
        output = self.processor.image_processor(image, return_tensors="pt", **RAW_PIXELS)
        count = self.processor.image_seq_length
        token_ids = [self.processor.image_token_id] * count
        inputs = self.pixel_inputs(output["pixel_values"])
        return ProcessedMedia(token_ids, np.arange(count), inputs)

    def build_encoder(self, ops: Ops) -> SiglipEncoder:
        from transformers.models.paligemma.modeling_paligemma import PaliGemmaMultiModalProjector

        projector = PaliGemmaMultiModalProjector(self.config)
        return SiglipEncoder(self.config.vision_config, ops, projector)
