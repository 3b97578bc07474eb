"""Builds a model of one of our families with random weights (`load_format` dummy)."""

import torch

from despina.engine.layers.linear import WeightSlot
from despina.engine.layers.model import Model
from despina.engine.layers.spec import Shard
from despina.engine.models.family import Family
from despina.engine.models.native.building import build_model_to_fill, expected_schemes
from despina.engine.models.native.filling import weight_slots
from despina.engine.models.native.loader import quantize_tied_head
from despina.engine.ops.interface import Ops
from despina.engine.quantization.random_codes import STANDARD_DEVIATION, random_weight


def _quantize_random_matrices(model: Model, generator: torch.Generator) -> None:
    """Give a random matrix to each layer that has no parameter for it, and quantises what it is given."""
    for slot in weight_slots(model).values():
        if not isinstance(slot, WeightSlot):
            matrix = model.like.new_empty(slot.stored_shape)
            slot.load(matrix.normal_(0, STANDARD_DEVIATION, generator=generator))


def _draw_codes(model: Model, family: Family, generator: torch.Generator) -> None:
    """Give random codes to each layer that the checkpoint would have as codes."""
    for layer, scheme in expected_schemes(model, family).items():
        for slot in layer.weight_slots("").values():
            if not isinstance(slot, WeightSlot):
                slot.load(random_weight(scheme, slot.stored_shape, generator))


def random_model(
    family: Family,
    ops: Ops,
    device: torch.device,
    dtype: torch.dtype,
    seed: int,
    shard: Shard = Shard(),
) -> Model:
    """Build this rank's share of the model, with weights small enough to keep its outputs finite."""
    model = build_model_to_fill(family, ops, device, dtype, shard, stores_head=False, is_random=True)
    generator = torch.Generator(device).manual_seed(seed)
    for name, parameter in model.named_parameters():
        is_norm_scale = parameter.dim() == 1 and name.endswith("weight")
        mean = 1.0 if is_norm_scale else 0.0
        parameter.normal_(mean, STANDARD_DEVIATION, generator=generator)
    if family.quantization and family.quantization.scheme_at_load:
        _quantize_random_matrices(model, generator)
    else:
        _draw_codes(model, family, generator)
    quantize_tied_head(model, family)
    return model
