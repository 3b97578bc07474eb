"""SigLIP's vision tower, and what CLIP's shares with it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from despina.engine.layers.linear import Linear, empty_parameter
from despina.engine.layers.pixels import patchify
from despina.engine.layers.spec import DecoderSpec, require_model_type
from despina.engine.layers.tower import Encoder, Layers, Tower, tower_spec
from despina.engine.layers.transformer import AttentionInputs
from despina.engine.models.media_family import VisionFamily
from despina.engine.ops.interface import NormStyle, Ops

VIT_RENAMES = (
    (r"^encoder\.vision_(tower|model)\.encoder\.", "encoder.tower."),
    (r"^encoder\.vision_(tower|model)\.(embeddings\.)?", "encoder."),
    (r"^(encoder\.tower\..*)\.layer_norm1\.", r"\1.input_layernorm."),
    (r"^(encoder\.tower\..*)\.layer_norm2\.", r"\1.post_attention_layernorm."),
    (r"^(encoder\.tower\..*)\.out_proj\.", r"\1.o_proj."),
    (r"^(encoder\.tower\..*)\.fc1\.", r"\1.up_proj."),
    (r"^(encoder\.tower\..*)\.fc2\.", r"\1.down_proj."),
)


def vit_spec(config: Any) -> DecoderSpec:
    """Build the spec of SigLIP's or CLIP's tower."""
    return tower_spec(
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        num_heads=config.num_attention_heads,
        mlp_size=config.intermediate_size,
        activation=config.hidden_act,
        norm_style=NormStyle(config.layer_norm_eps, centred=True),
    )


class VitEncoder(Encoder):
    """The parts of a tower for square images of one size."""

    def __init__(self, config: Any, ops: Ops, has_class_token: bool) -> None:
        spec = vit_spec(config)
        super().__init__(spec)
        self.patch_size = config.patch_size
        side = config.image_size
        self.fixed_input = ("pixel_values", (3, side, side))
        self.fixed_rows = (side // config.patch_size) ** 2
        if has_class_token:
            self.fixed_rows += 1
        patch_width = 3 * config.patch_size**2
        self.patch_embedding = Linear(patch_width, spec.hidden_size, bias=not has_class_token)
        self.position_embedding = nn.Embedding(self.fixed_rows, spec.hidden_size)
        self.tower = Tower(spec, ops)
        self.post_layernorm = nn.LayerNorm(spec.hidden_size, config.layer_norm_eps)

    def embed_patches(self, pixel_values: Tensor) -> Tensor:
        """Embed `pixel_values` [images, 3, side, side] as [images, patches, hidden]."""
        patches = patchify(pixel_values, self.patch_size).flatten(1)
        x = self.patch_embedding(patches)
        return x.unflatten(0, (len(pixel_values), -1))


class ClipVitEncoder(VitEncoder):
    """The parts of CLIP's tower, which has a class token and a norm before its layers."""

    def __init__(self, config: Any, ops: Ops) -> None:
        super().__init__(config, ops, has_class_token=True)
        self.class_embedding = empty_parameter(config.hidden_size)
        self.pre_layrnorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def embed(self, pixel_values: Tensor) -> Tensor:
        """Return the first layer's input: each image's class token and then its patches, as rows."""
        class_tokens = self.class_embedding.expand(len(pixel_values), 1, -1)
        x = self.embed_patches(pixel_values)
        x = torch.cat([class_tokens, x], dim=1)
        x = x + self.position_embedding.weight
        return self.pre_layrnorm(x).flatten(0, 1)


class SiglipEncoder(VitEncoder):
    """SigLIP's tower, and a family's own projector after it."""

    def __init__(self, config: Any, ops: Ops, projector: nn.Module) -> None:
        """Build the tower, followed by `projector`, which takes [images, patches, hidden]."""
        super().__init__(config, ops, has_class_token=False)
        self.multi_modal_projector = projector

    def forward(self, attention: AttentionInputs, pixel_values: Tensor) -> Layers:
        x = self.embed_patches(pixel_values) + self.position_embedding.weight
        x = x.flatten(0, 1)
        (x,) = yield from self.tower(x, attention)
        num_images = len(pixel_values)
        features = self.post_layernorm(x)
        features = features.unflatten(0, (num_images, -1))
        return self.multi_modal_projector(features).flatten(0, 1)


class SiglipFamily(VisionFamily):
    """What Gemma 3 and PaliGemma share: a SigLIP tower under transformers' usual names."""

    weight_renames = VisionFamily.weight_renames + VIT_RENAMES

    def tower_spec(self) -> DecoderSpec:
        require_model_type(self.config.vision_config, "siglip_vision_model")
        return vit_spec(self.config.vision_config)

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        """Drop the tower's pooling head, which some checkpoints keep and none uses."""
        if name.startswith("encoder.head."):
            return []
        return super().convert_weight(name, weight)
