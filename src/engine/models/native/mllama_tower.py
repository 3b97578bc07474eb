"""Llama 3.2 Vision's encoder: a local tower and a gated global one, each over all of an image's tiles."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from despina.engine.layers.linear import Linear, empty_parameter
from despina.engine.layers.pixels import patchify
from despina.engine.layers.spec import DecoderSpec
from despina.engine.layers.tower import Encoder, Inputs, Layers, Tower, TowerLayout, tower_spec
from despina.engine.layers.transformer import AttentionInputs, DecoderLayer, LayerKV
from despina.engine.ops.interface import NormStyle, Ops

MLLAMA_TOWER_RENAMES = (
    (r"^encoder\.vision_model\.", "encoder."),
    (r"\.fc1\.", ".up_proj."),
    (r"\.fc2\.", ".down_proj."),
)
_TILE_ALIGNMENT = 8  # rows; real rows attend to the padding, so it is part of the model


def mllama_tower_spec(config: Any) -> DecoderSpec:
    """Build the local tower's spec. The global one differs only in its number of layers."""
    return tower_spec(
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        num_heads=config.attention_heads,
        mlp_size=config.intermediate_size,
        activation=config.hidden_act,
        norm_style=NormStyle(config.norm_eps, centred=True),
        qkv_bias=False,
        output_bias=False,
    )


def keys_per_tile(config: Any) -> int:
    """Count a tile's patches and its class token."""
    patches_a_side = config.image_size // config.patch_size
    return patches_a_side**2 + 1


def real_first(is_real: np.ndarray) -> np.ndarray:
    """Return each element's place along the last axis, once the real ones are moved before the padding."""
    order = np.argsort(~is_real, axis=-1, kind="stable")
    return order.argsort(axis=-1)


class _GatedLayer(DecoderLayer):
    def __init__(self, spec: DecoderSpec, ops: Ops, index: int) -> None:
        super().__init__(spec, ops, index)
        self.gate_attn = empty_parameter(1)
        self.gate_ffn = empty_parameter(1)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        cos_sin: Tensor,
        inputs: AttentionInputs,
        kv: LayerKV,
    ) -> tuple[Tensor, Tensor | None]:
        x, residual = self.input_layernorm(x, residual)
        x = self.self_attn(x, cos_sin, inputs, kv.text)
        x = x * self.gate_attn.tanh()
        x, residual = self.post_attention_layernorm(x, residual)
        x = self.mlp(x)
        return x * self.gate_ffn.tanh(), residual


class MllamaEncoder(Encoder):
    """Gives a row for each patch of each tile, padding tiles included."""

    def __init__(self, config: Any, ops: Ops) -> None:
        from transformers.models.mllama.modeling_mllama import (
            MllamaPrecomputedAspectRatioEmbedding,
            MllamaPrecomputedPositionEmbedding,
        )

        vision = config.vision_config
        text = config.text_config
        spec = mllama_tower_spec(vision)
        super().__init__(spec)
        self.patch_size = vision.patch_size
        self.num_patches = keys_per_tile(vision)
        self.padding = -self.num_patches % _TILE_ALIGNMENT
        self.tile_rows = self.num_patches + self.padding
        # These layers' inputs, as in Meta's code. transformers 5 takes their outputs.
        self.depths = [spec.num_layers, *vision.intermediate_layers_indices]
        patch_width = 3 * vision.patch_size**2
        self.patch_embedding = Linear(patch_width, spec.hidden_size, bias=False)
        self.class_embedding = empty_parameter(spec.hidden_size)
        self.pre_tile_positional_embedding = MllamaPrecomputedAspectRatioEmbedding(vision, is_gated=True)
        self.gated_positional_embedding = MllamaPrecomputedPositionEmbedding(vision)
        self.layernorm_pre = nn.LayerNorm(spec.hidden_size)
        self.transformer = Tower(spec, ops)
        self.layernorm_post = nn.LayerNorm(spec.hidden_size)
        self.post_tile_positional_embedding = MllamaPrecomputedAspectRatioEmbedding(vision, is_gated=True)
        global_spec = replace(spec, num_layers=vision.num_global_layers)
        self.global_transformer = Tower(global_spec, ops, _GatedLayer)
        self.multi_modal_projector = Linear(vision.vision_output_dim, text.hidden_size, bias=True)

    @property
    def num_layers(self) -> int:
        return len(self.transformer.layers) + len(self.global_transformer.layers)

    def layout(self, inputs: Inputs) -> TowerLayout:
        """Put the real rows' keys first: real rows see all of their image, and padding only real rows."""
        num_images = len(inputs)
        tile_masks = [item["aspect_ratio_mask"] for item in inputs]
        is_real_tile = np.concatenate(tile_masks) > 0  # [images, tiles]
        is_real_row = np.arange(self.tile_rows) < self.num_patches
        is_real = is_real_tile[:, :, None] & is_real_row
        is_real = is_real.reshape(num_images, -1)
        length = is_real.shape[1]
        num_real = is_real.sum(axis=1, keepdims=True)
        starts = length * np.arange(num_images)[:, None]
        slots = starts + real_first(is_real)
        key_ends = starts + np.where(is_real, length, num_real)
        lengths = np.full(num_images, length)
        return TowerLayout(lengths, slots=slots.ravel(), key_ends=key_ends.ravel())

    def forward(
        self,
        attention: AttentionInputs,
        pixel_values: Tensor,
        aspect_ratio_ids: Tensor,
        aspect_ratio_mask: Tensor,
    ) -> Layers:
        """Encode `pixel_values` [images * tiles, 3, side, side]. An image's real tiles come first."""
        num_images, num_tiles = aspect_ratio_mask.shape
        by_tile = (num_images, num_tiles, -1)
        pixel_values = pixel_values * aspect_ratio_mask.view(-1, 1, 1, 1)  # padding is zero after normalising
        x = patchify(pixel_values, self.patch_size).flatten(1)
        x = self.patch_embedding(x).unflatten(0, by_tile)
        x = self.pre_tile_positional_embedding(x, aspect_ratio_ids)
        class_tokens = self.class_embedding.expand(num_images, num_tiles, 1, -1)
        x = torch.cat([class_tokens, x], dim=2)
        x = self.gated_positional_embedding(x, aspect_ratio_ids)
        x = self.layernorm_pre(x)
        x = F.pad(x, (0, 0, 0, self.padding))
        x = x.flatten(0, 2)

        x, *earlier = yield from self.transformer(x, attention, depths=self.depths)
        x = self.layernorm_post(x).unflatten(0, by_tile)
        x = self.post_tile_positional_embedding(x, aspect_ratio_ids)
        x = x.flatten(0, 2)
        (x,) = yield from self.global_transformer(x, attention)

        # A row's features are the global tower's output, and then the earlier states interleaved.
        features = torch.stack(earlier, dim=-1).flatten(1)
        features = torch.cat([x, features], dim=-1)
        tiles = features.unflatten(0, (-1, self.tile_rows))
        unpadded = tiles[:, : self.num_patches]
        return self.multi_modal_projector(unpadded.flatten(0, 1))
