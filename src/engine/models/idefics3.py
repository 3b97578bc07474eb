"""Idefics3 and SmolVLM: a Llama decoder, and an image cut into square tiles."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor, nn
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector, SmolVLMVisionTransformer

from despina.engine.models.llama import llama_spec
from despina.engine.models.media_family import LongestEdge, Options, ProcessedMedia, VisionFamily
from despina.engine.models.spec import DecoderSpec

_TOWERS = {
    "idefics3": (Idefics3VisionTransformer, Idefics3Connector),
    "smolvlm": (SmolVLMVisionTransformer, SmolVLMConnector),
}


def _in_order(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
    """A full tile's patch positions. transformers 5.17 derives them in 16 bits, and misplaces many."""
    (position_ids,) = arguments
    return torch.arange(position_ids.shape[1], device=position_ids.device).expand_as(position_ids)


class _Encoder(nn.Module):
    stacks = True

    def __init__(self, config: Any) -> None:
        super().__init__()
        tower, connector = _TOWERS[config.model_type]
        self.vision_model = tower(config.vision_config)
        self.connector = connector(config)
        self.vision_model.embeddings.position_embedding.register_forward_pre_hook(_in_order)

    def forward(self, pixel_values: Tensor) -> Tensor:
        # [images, tiles, 3, side, side]. Each tile is resized to the full square, so no pixel needs a mask.
        features = self.vision_model(pixel_values=pixel_values.flatten(0, 1)).last_hidden_state
        return self.connector(features).flatten(0, 1)


class Idefics3(VisionFamily):
    weight_renames = (
        (r"^model\.text_model\.", "decoder."),
        (r"^lm_head\.", "decoder.lm_head."),
        (r"^model\.", "encoder."),
    )
    processor_options: ClassVar = {"size": LongestEdge, "do_image_splitting": bool}

    def decoder_spec(self) -> DecoderSpec:
        return replace(llama_spec(self.config.text_config), tied_head=self.config.tie_word_embeddings)

    def longest_edge(self, defaults: Options) -> int:
        """A larger image is only more tiles, so `model.json` may raise the checkpoint's limit."""
        own = self.processor.image_processor.size["longest_edge"]
        return max(own, defaults["size"]["longest_edge"]) if "size" in defaults else own

    def largest_item(self, defaults: Options) -> ProcessedMedia:
        edge = self.longest_edge(defaults)
        return self.process(
            Image.new("RGB", (edge, edge)), {"size": {"longest_edge": edge}, "do_image_splitting": True}
        )

    def build_encoder(self) -> nn.Module:
        return _Encoder(self.config)
