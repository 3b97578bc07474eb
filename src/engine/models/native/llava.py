"""LLaVA 1.5: hidden states of a CLIP tower, projected into a Llama decoder."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from despina.engine.layers.spec import DecoderSpec, require_model_type
from despina.engine.layers.tower import Encoder, Layers
from despina.engine.layers.transformer import AttentionInputs
from despina.engine.models.media_family import VisionFamily
from despina.engine.models.native.llama import llama_spec
from despina.engine.models.native.siglip import VIT_RENAMES, ClipVitEncoder, vit_spec
from despina.engine.ops.interface import Ops


def feature_depths(config: Any) -> list[int]:
    """Return the depths, in tower layers, at which the projector takes its features."""
    layers = config.vision_feature_layer
    if isinstance(layers, int):
        layers = [layers]
    depths = range(config.vision_config.num_hidden_layers + 1)
    return [depths[layer] for layer in layers]  # a negative one counts from the end


class _ClipEncoder(ClipVitEncoder):
    def __init__(self, config: Any, ops: Ops) -> None:
        from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

        super().__init__(config.vision_config, ops)
        self.multi_modal_projector = LlavaMultiModalProjector(config)
        self.depths = feature_depths(config)
        # The "default" strategy drops the class token.
        self.first_row = 1 if config.vision_feature_select_strategy == "default" else 0

    def forward(self, attention: AttentionInputs, pixel_values: Tensor) -> Layers:
        num_images = len(pixel_values)
        x = self.embed(pixel_values)
        states = yield from self.tower(x, attention, depths=self.depths)
        features = torch.cat(states, dim=-1)
        by_image = features.unflatten(0, (num_images, -1))
        kept = by_image[:, self.first_row :]
        return self.multi_modal_projector(kept.flatten(0, 1))


class Llava(VisionFamily):
    """LLaVA 1.5, in which an image is a fixed number of tokens. Pixtral builds on it."""

    weight_renames = VisionFamily.weight_renames + VIT_RENAMES

    def decoder_spec(self) -> DecoderSpec:
        require_model_type(self.config.vision_config, "clip_vision_model", "pixtral")
        spec = llama_spec(self.config.text_config)
        return replace(spec, tied_head=spec.tied_head or self.config.tie_word_embeddings)

    def placeholders(self, count: int) -> str:
        return f"{self.placeholder}\n" * count

    def tower_spec(self) -> DecoderSpec:
        return vit_spec(self.config.vision_config)

    def build_encoder(self, ops: Ops) -> Encoder:
        return _ClipEncoder(self.config, ops)
