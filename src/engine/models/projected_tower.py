"""An image encoder of transformers' parts: a vision tower, and a projector of its last hidden state."""

from typing import Any

from torch import Tensor, nn
from transformers import AutoModel


class ProjectedTower(nn.Module):
    stacks = True

    def __init__(self, config: Any, projector: nn.Module) -> None:
        super().__init__()
        self.vision_tower = AutoModel.from_config(config.vision_config, dtype=None)
        self.multi_modal_projector = projector

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.multi_modal_projector(self.vision_tower(pixel_values).last_hidden_state).flatten(0, 1)
