"""LLaVA 1.5: some layers' output of a CLIP tower, projected into a Llama decoder."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

from despina.engine.models.llama import llama_spec
from despina.engine.models.media_family import VisionFamily
from despina.engine.models.spec import DecoderSpec, require_model_type


class _Encoder(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.vision_tower = AutoModel.from_config(config.vision_config, dtype=None)
        self.multi_modal_projector = LlavaMultiModalProjector(config)
        self.stacks = config.vision_config.model_type != "pixtral"  # which masks a batch as one dense whole
        layers = config.vision_feature_layer
        self.layers = [layers] if isinstance(layers, int) else layers
        self.first_row = (
            1 if config.vision_feature_select_strategy == "default" else 0
        )  # past the class token

    def forward(self, pixel_values: Tensor) -> Tensor:
        states = self.vision_tower(pixel_values, output_hidden_states=True).hidden_states
        return self.multi_modal_projector(
            torch.cat([states[layer][:, self.first_row :] for layer in self.layers], dim=-1).flatten(0, 1)
        )


class Llava(VisionFamily):
    def decoder_spec(self) -> DecoderSpec:
        require_model_type(self.config.vision_config, "clip_vision_model", "pixtral")
        spec = llama_spec(self.config.text_config)
        return replace(spec, tied_head=spec.tied_head or self.config.tie_word_embeddings)

    def markers(self, count: int) -> str:
        return f"{self.marker}\n" * count

    def build_encoder(self) -> nn.Module:
        return _Encoder(self.config)
