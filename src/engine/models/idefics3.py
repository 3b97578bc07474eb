"""Idefics3 and SmolVLM: a Llama decoder, and an image cut into square tiles."""

from dataclasses import replace
from typing import ClassVar

from PIL import Image

from despina.engine.layers.spec import DecoderSpec
from despina.engine.models.llama import llama_spec
from despina.engine.models.media_family import LongestEdge, Options, ProcessedMedia, VisionFamily
from despina.engine.models.siglip import VIT_RENAMES, SiglipEncoder, vit_spec
from despina.engine.ops.interface import Ops


class Idefics3(VisionFamily):
    weight_renames = (
        (r"^model\.text_model\.", "decoder."),
        (r"^lm_head\.", "decoder.lm_head."),
        (r"^model\.connector\.", "encoder.multi_modal_projector."),
        (r"^model\.", "encoder."),
        *VIT_RENAMES,
    )
    processor_options: ClassVar = {"size": LongestEdge, "do_image_splitting": bool}

    def decoder_spec(self) -> DecoderSpec:
        return replace(llama_spec(self.config.text_config), tied_head=self.config.tie_word_embeddings)

    def longest_edge(self, defaults: Options) -> int:
        """Return the checkpoint's limit, or a higher one in `defaults`: a larger image is only more tiles."""
        own = self.processor.image_processor.size["longest_edge"]
        return max(own, defaults["size"]["longest_edge"]) if "size" in defaults else own

    def largest_item(self, defaults: Options) -> ProcessedMedia:
        edge = self.longest_edge(defaults)
        options = {"size": {"longest_edge": edge}, "do_image_splitting": True}
        return self.process(Image.new("RGB", (edge, edge)), options)

    def tower_spec(self) -> DecoderSpec:
        return vit_spec(self.config.vision_config)

    def build_encoder(self, ops: Ops) -> SiglipEncoder:
        """Build a plain SigLIP encoder. It needs no mask, as each tile is resized to the full square."""
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

        return SiglipEncoder(self.config.vision_config, ops, Idefics3Connector(self.config))
