"""Qwen2.5-VL: Qwen2-VL with RMSNorm, a gated MLP and attention windows in its tower."""

from collections.abc import Iterable

import torch.nn.functional as F
from torch import Tensor

from despina.engine.layers.spec import DecoderSpec
from despina.engine.layers.tower import tower_spec
from despina.engine.models.native.qwen2_vl import Qwen2VL
from despina.engine.models.native.qwen_tower import qwen_rotary
from despina.engine.ops.interface import NormStyle

# The published MLP is 3,420 wide, and cuBLAS has its fast kernels only for aligned rows. Zeros pad it.
_MLP_ALIGNMENT = 64


class Qwen25VL(Qwen2VL):
    """It differs from Qwen2-VL only in its tower, and in a video's time positions."""

    @property
    def window_size(self) -> int:
        return int(self.config.vision_config.window_size // self._token_side)

    @property
    def _mlp_padding(self) -> int:
        return int(-self.config.vision_config.intermediate_size % _MLP_ALIGNMENT)

    def tower_spec(self) -> DecoderSpec:
        config = self.config.vision_config
        layers = frozenset(range(config.depth))
        return tower_spec(
            num_layers=config.depth,
            hidden_size=config.hidden_size,
            num_heads=config.num_heads,
            mlp_size=config.intermediate_size + self._mlp_padding,
            activation=config.hidden_act,
            norm_style=NormStyle(1e-6),
            rotary=qwen_rotary(config, config.hidden_size),
            gated_mlp=True,
            sliding_layers=layers.difference(config.fullatt_block_indexes),
        )

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        if name.startswith("encoder.tower."):
            if name.endswith(".down_proj.weight"):
                weight = F.pad(weight, (0, self._mlp_padding))
            elif ".gate_proj." in name or ".up_proj." in name:
                # F.pad counts from the last axis, and this pads the first, of a matrix or a bias.
                later_axes = (0, 0) * (weight.dim() - 1)
                weight = F.pad(weight, [*later_axes, 0, self._mlp_padding])
        return super().convert_weight(name, weight)
