"""Gives a model in transformers' code its encoder: the model's own tower, or one of ours in its place."""

from typing import Any

import torch
from torch import Tensor, nn

from despina.engine.layers.tower import Encoder
from despina.engine.models.media_family import MediaFamily
from despina.engine.models.native.loader import load_encoder
from despina.engine.models.transformers.encoder import HfEncoder
from despina.engine.models.transformers.family import HfFamily
from despina.engine.models.transformers.media import HfMediaFamily
from despina.engine.ops.interface import Ops


def take_tower(family: HfFamily, source: nn.Module) -> dict[str, Tensor]:
    """Remove the tower from `source` if `family` has one of its own, and return its weights."""
    path = family.replaced_tower
    if not path:
        return {}
    tower = source.get_submodule(path)
    weights = tower.state_dict(prefix=f"{path}.")
    for name, module in tower.named_modules(prefix=path):
        if hasattr(module, "stored"):
            weights[f"{name}.weight"] = module.stored
    source.set_submodule(path, nn.Identity())
    return weights


def build_encoder(family: HfFamily, source: Any, tower: dict[str, Tensor], ops: Ops) -> Encoder | None:
    """Return the model's encoder, if it takes media. `tower` has the weights that `take_tower` took."""
    if isinstance(family, HfMediaFamily):
        return HfEncoder(source, family)
    if not isinstance(family, MediaFamily):
        return None
    like = torch.empty(0, dtype=source.dtype, device=source.device)
    return load_encoder(family, ops, like, tower.items())
