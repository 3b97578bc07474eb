"""Says which layers of a transformers model are quantised at load. Each is rounded only as it is read."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from despina.engine.models.transformers.fusers.attention import layers_not_to_round
from despina.engine.models.transformers.fusers.experts import fusable_experts
from despina.engine.models.transformers.stored_weights import keep_on_host
from despina.engine.ops.quantized_weight import Scheme
from despina.engine.ops.slow_paths import report_unquantized
from despina.engine.quantization.at_load import ModelParts, choose_schemes
from despina.engine.quantization.rounding import has_whole_groups

ROUTER_AND_HEAD_NAMES = ("gate", "router", "head")  # the ends of their paths
_IN_A_LIST = re.compile(r"\.\d+\.")
_IN_A_TOWER_LAYER = re.compile(r"\.(layers?|blocks)\.\d+\.")


def _parts_of(model: Any, expert_paths: Mapping[str, object], replaced_tower: str | None) -> ModelParts:
    """Sort the linear layers of `model` by the part that they belong to."""
    in_decoder = set(model.get_decoder().modules())
    head = model.get_output_embeddings()
    not_to_round = layers_not_to_round(model)
    decoder = {}
    towers = []
    for path, module in model.named_modules():
        if not isinstance(module, nn.Linear | Conv1D):
            continue
        if module is head or module in not_to_round or path.endswith(ROUTER_AND_HEAD_NAMES):
            continue
        if replaced_tower and path.startswith(f"{replaced_tower}."):
            continue
        is_plain = type(module) is nn.Linear
        if module in in_decoder and is_plain:
            decoder[path] = module
        elif module in in_decoder:
            report_unquantized(f"their layers are `{type(module).__name__}`, not plain linear layers", path)
        elif is_plain and _IN_A_TOWER_LAYER.search(path):
            towers.append(module)
    return ModelParts(
        num_layers=model.config.get_text_config(decoder=True).num_hidden_layers,
        decoder=decoder,
        experts=[model.get_submodule(path) for path in expert_paths],
        head=head if type(head) is nn.Linear else None,
        towers=towers,
    )


def quantize_at_load(
    model: Any, scheme: Scheme, device: torch.device, replaced_tower: str | None, is_encoder: bool
) -> None:
    """Have the layers of `model` give codes when they are read, which are rounded on `device`.

    The tower at the path `replaced_tower` is left as it is, since its weights move to a tower of ours.
    """
    experts = fusable_experts(model)
    parts = _parts_of(model, experts, replaced_tower)
    if is_encoder:  # ELECTRA and ALBERT project their embeddings, and every later number carries that error
        in_layers = {path: layer for path, layer in parts.decoder.items() if _IN_A_LIST.search(path)}
        parts = replace(parts, decoder=in_layers)
    schemes = choose_schemes(parts, scheme, device)
    for path, module in model.named_modules():
        if path in experts:
            keep_on_host(module, experts[path])
            matrices = module.stored.items()
            module.stored = {name: matrix.rounded(schemes[module], device) for name, matrix in matrices}
        elif module in schemes and has_whole_groups(module.in_features, schemes[module]):
            keep_on_host(module)
            module.stored = module.stored.rounded(schemes[module], device)
