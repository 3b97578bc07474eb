"""Pixtral: LLaVA's layout, with a tower that takes an image at its own size.

Each row of [IMG] tokens ends in [IMG_BREAK], and the last in [IMG_END]. Those two keep their text embeddings.
"""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from despina.engine.layers.linear import Linear
from despina.engine.layers.pixels import patchify
from despina.engine.layers.rotary import Rotary, RotaryEmbedding
from despina.engine.layers.spec import DecoderSpec
from despina.engine.layers.tower import Encoder, Inputs, Layers, Tower, TowerLayout, tower_spec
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
        self.patch_conv = Linear(3 * config.vision_config.patch_size**2, spec.hidden_size, bias=False)
        self.ln_pre = Norm(spec.hidden_size, spec, ops)
        self.rotation = RotaryEmbedding(spec.rotary)
        self.tower = Tower(spec, ops)
        self.multi_modal_projector = LlavaMultiModalProjector(config)
        self.depths = feature_depths(config)

    def layout(self, inputs: Inputs) -> TowerLayout:
        return TowerLayout(np.array([len(one["pixel_values"]) for one in inputs]))

    def forward(self, attention: AttentionInputs, pixel_values: Tensor, coordinates: Tensor) -> Layers:
        x = self.ln_pre(self.patch_conv(pixel_values.flatten(1)))[0]
        states = yield from self.tower(x, attention, self.rotation.of_coordinates(coordinates), self.depths)
        return self.multi_modal_projector(torch.cat(states, dim=-1))


class Pixtral(Llava):
    weight_renames = VisionFamily.weight_renames + TOWER_RENAMES
    processor_options: ClassVar = {"size": LongestEdge}

    def longest_edge(self, defaults: Options) -> int:
        return int(self.processor.image_processor.size["longest_edge"])

    def placeholders(self, count: int) -> str:
        return self.placeholder * count

    def pixel_inputs(self, pixels: Tensor) -> dict[str, np.ndarray]:
        """Cut the image into patches, so that images of any sizes can be concatenated."""
        size = self.config.vision_config.patch_size
        grid = [side // size for side in pixels.shape[2:]]
        coordinates = np.indices(grid, np.int32).reshape(2, -1).T.copy()
        return super().pixel_inputs(patchify(pixels, size)) | {"coordinates": coordinates}

    def tower_spec(self) -> DecoderSpec:
        config = self.config.vision_config
        head_size = config.hidden_size // config.num_attention_heads
        exponents = np.arange(0, head_size, 2) / head_size
        return tower_spec(
            config.num_hidden_layers,
            config.hidden_size,
            config.num_attention_heads,
            config.intermediate_size,
            config.hidden_act,
            norm_style=NormStyle(1e-5),
            rotary=Rotary.axial(config.rope_parameters["rope_theta"], exponents[::2], exponents[1::2]),
            gated_mlp=True,
            qkv_bias=False,
            output_bias=False,
            mlp_bias=False,
        )

    def build_encoder(self, ops: Ops) -> Encoder:
        return _Encoder(self.config, self.tower_spec(), ops)
