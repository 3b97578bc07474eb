"""Pixtral: LLaVA's layout, with a tower that takes an image at its own size.

Each row of [IMG] tokens ends in [IMG_BREAK], and the last in [IMG_END]. Those two keep their text embeddings.
"""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from despina.engine.layers.linear import Linear
from despina.engine.layers.pixels import grid_coordinates, patchify
from despina.engine.layers.rotary import Rotary, RotaryEmbedding
from despina.engine.layers.spec import DecoderSpec
from despina.engine.layers.tower import Encoder, Inputs, Layers, Tower, TowerLayout, patch_counts, tower_spec
from despina.engine.layers.transformer import AttentionInputs, Norm
from despina.engine.models.media_family import VisionFamily
from despina.engine.models.native.llava import Llava, feature_depths
from despina.engine.models.processed_media import LongestEdge, Options
from despina.engine.ops.interface import NormStyle, Ops

TOWER_RENAMES = (
    (r"^encoder\.vision_tower\.transformer\.", "encoder.tower."),
    (r"^encoder\.vision_tower\.", "encoder."),
    (r"\.attention\.", ".self_attn."),
    (r"\.feed_forward\.", ".mlp."),
    (r"\.attention_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
)


class _Encoder(Encoder):
    def __init__(self, config: Any, spec: DecoderSpec, ops: Ops) -> None:
        from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

        super().__init__(spec)
        patch_width = 3 * config.vision_config.patch_size**2
        self.patch_conv = Linear(patch_width, spec.hidden_size, bias=False)
        self.ln_pre = Norm(spec.hidden_size, spec, ops)
        self.rotation = RotaryEmbedding(spec.rotary)
        self.tower = Tower(spec, ops)
        self.multi_modal_projector = LlavaMultiModalProjector(config)
        self.depths = feature_depths(config)

    def layout(self, inputs: Inputs) -> TowerLayout:
        return TowerLayout(patch_counts(inputs))

    def forward(self, attention: AttentionInputs, pixel_values: Tensor, coordinates: Tensor) -> Layers:
        x = self.patch_conv(pixel_values.flatten(1))
        x = self.ln_pre(x)[0]
        cos_sin = self.rotation.of_coordinates(coordinates)
        states = yield from self.tower(x, attention, cos_sin, self.depths)
        features = torch.cat(states, dim=-1)
        return self.multi_modal_projector(features)


class Pixtral(Llava):
    """Pixtral in transformers' format, where only its tower's `model_type` tells it from LLaVA."""

    weight_renames = VisionFamily.weight_renames + TOWER_RENAMES
    processor_options: ClassVar = {"size": LongestEdge}

    def longest_edge(self, defaults: Options) -> int:
        return int(self.processor.image_processor.size["longest_edge"])

    def placeholders(self, count: int) -> str:
        return self.placeholder * count

    def pixel_inputs(self, pixels: Tensor) -> dict[str, np.ndarray]:
        """Cut the image into patches, so that images of any sizes can be concatenated."""
        size = self.config.vision_config.patch_size
        height, width = pixels.shape[2:]
        inputs = super().pixel_inputs(patchify(pixels, size))
        inputs["coordinates"] = grid_coordinates(height // size, width // size)
        return inputs

    def tower_spec(self) -> DecoderSpec:
        config = self.config.vision_config
        head_size = config.hidden_size // config.num_attention_heads
        exponents = np.arange(0, head_size, 2) / head_size
        theta = config.rope_parameters["rope_theta"]
        row_exponents = exponents[::2]
        column_exponents = exponents[1::2]
        rotary = Rotary.axial(theta, row_exponents, column_exponents)
        return tower_spec(
            num_layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            num_heads=config.num_attention_heads,
            mlp_size=config.intermediate_size,
            activation=config.hidden_act,
            norm_style=NormStyle(1e-5),
            rotary=rotary,
            gated_mlp=True,
            qkv_bias=False,
            output_bias=False,
            mlp_bias=False,
        )

    def build_encoder(self, ops: Ops) -> Encoder:
        return _Encoder(self.config, self.tower_spec(), ops)
