"""Brings quantised weights into a model that transformers loads, without its quantisers.

For each, transformers loads a stand-in that takes no memory. The module keeps the codes as `quantized`,
until our layer replaces it. For experts, that is a dict by names such as `0.gate_proj`.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from despina.engine.models.transformers.compat import WeightNames, replace_forward
from despina.engine.models.transformers.fusers.experts import expert_matrices, fusable_experts
from despina.engine.models.transformers.waits import ignoring_waits
from despina.engine.ops.quantized_weight import QuantizedWeight, Scheme
from despina.engine.ops.slow_paths import report_unquantized
from despina.engine.quantization.at_load import ModelParts, choose_schemes, quantize
from despina.errors import LoadError

HOST = torch.device("cpu")
ROUTER_AND_HEAD_NAMES = ("gate", "router", "head")  # the ends of their paths

_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<index>\d+)\.(?P<projection>\w+)\.weight")
_LAYER = re.compile(r"(?P<layers>.*\.layers)\.\d+")
_IN_A_TOWER_LAYER = re.compile(r"\.(layers?|blocks)\.\d+\.")
_MIXTRAL_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def _stand_in(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(shape)


class _Names:
    """Finds where transformers would put a checkpoint's tensors in a model."""

    def __init__(self, meta_model: Any) -> None:
        self.modules = dict(meta_model.named_modules())
        self._tensors = meta_model.state_dict()
        self._prefix = meta_model.base_model_prefix
        self._names = WeightNames(meta_model)

    def owner_of(self, name: str) -> str:
        """Return the path of the module that holds the tensor `name`. All a layer's experts have one."""
        expert = _EXPERT.fullmatch(name)
        if expert:
            name = f"{expert['experts']}.down_proj"
        renamed = self._names.renamed(name, self._prefix, self._tensors)
        return renamed.rpartition(".")[0]

    def is_used(self, name: str) -> bool:
        target = self._names.converted(name, self._prefix, self._tensors)
        return target in self._tensors

    def is_plain_linear(self, path: str, shape: torch.Size) -> bool:
        if type(self.modules.get(path)) is not nn.Linear:
            return False
        return self._tensors[f"{path}.weight"].shape == shape

    def is_in_a_further_layer(self, path: str) -> bool:
        """Return whether `path` is in a layer past the model's last, as those for MTP are."""
        layer = _LAYER.match(path)
        if not layer:
            return False
        has_the_list = layer["layers"] in self.modules
        has_the_layer = layer[0] in self.modules
        return has_the_list and not has_the_layer


def _refuse_mixed_experts(names: _Names, dense: Mapping[str, Tensor], codes: Mapping[str, Any]) -> None:
    for name in dense:
        if _EXPERT.fullmatch(name) and names.owner_of(name) in codes:
            raise LoadError(
                f"{name} is not quantised, unlike other experts of its layer, which is not supported"
            )


def with_stand_ins(
    meta_model: Any, weights: Iterator[tuple[str, Any]]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Split `weights` into a state dict for transformers, and the codes by the path of their module."""
    names = _Names(meta_model)
    experts = fusable_experts(meta_model)
    state_dict = {}
    codes: dict[str, Any] = defaultdict(dict)
    for name, weight in weights:
        expert = _EXPERT.fullmatch(name)
        path = names.owner_of(name)
        if isinstance(weight, Tensor):
            state_dict[name] = weight
        elif expert and path in experts:
            projection = _MIXTRAL_PROJECTIONS.get(expert["projection"], expert["projection"])
            codes[path][f"{expert['index']}.{projection}"] = weight.to(HOST)
        elif names.is_plain_linear(path, weight.shape):
            codes[path] = weight.to(HOST)
        elif not names.is_in_a_further_layer(path):
            # transformers converts it, has no use for it, or refuses it.
            values = weight.dequantize(meta_model.dtype)
            state_dict[name] = values.to(HOST)
            if names.is_used(name):
                report_unquantized("transformers does not load them into a plain linear layer", name)
    _refuse_mixed_experts(names, state_dict, codes)

    for path in codes:
        for name, weight in names.modules[path].named_parameters(path):
            last_part = name.rpartition(".")[2]
            if "bias" not in last_part:
                state_dict[name] = _stand_in(weight.shape, weight.dtype)
    return state_dict, codes


def _dequantizing_forward(module: Any, x: Tensor) -> Tensor:
    """Multiply by codes that are still on the host. Our layer replaces `module` before the first step."""
    with ignoring_waits():
        codes = module.quantized.to(x.device)
        weight = codes.dequantize(x.dtype)
    return F.linear(x, weight, module.bias)


def attach(
    model: nn.Module,
    path: str,
    codes: QuantizedWeight | Mapping[str, Any],
    dtype: torch.dtype,
) -> None:
    """Give the module at `path` its `codes`. Its own weights become stand-ins, which `to` passes over."""
    module: Any = model.get_submodule(path)
    module.quantized = codes
    for name in list(module._parameters):
        if "bias" not in name:
            weight = module._parameters.pop(name)
            module.__dict__[name] = _stand_in(weight.shape, dtype)
    if isinstance(codes, QuantizedWeight):
        replace_forward(module, partial(_dequantizing_forward, module))


def _parts_of(model: Any, expert_paths: Mapping[str, object], replaced_tower: str | None) -> ModelParts:
    """Sort the linear layers of `model` by the part that they belong to."""
    in_decoder = set(model.get_decoder().modules())
    head = model.get_output_embeddings()
    decoder = {}
    towers = []
    for path, module in model.named_modules():
        if not isinstance(module, nn.Linear | Conv1D):
            continue
        if module is head or path.endswith(ROUTER_AND_HEAD_NAMES):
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
    model: Any,
    scheme: Scheme,
    device: torch.device,
    dtype: torch.dtype,
    replaced_tower: str | None = None,
) -> None:
    """Quantise the layers of `model` on `device`, one matrix at a time, and keep the codes on the host.

    The tower at the path `replaced_tower` is left as it is, since its weights move to a tower of ours.
    """
    experts = fusable_experts(model)
    parts = _parts_of(model, experts, replaced_tower)
    schemes = choose_schemes(parts, scheme, device)

    def rounded(matrix: Tensor, module: nn.Module) -> QuantizedWeight | Tensor:
        on_device = matrix.to(device)
        codes = quantize(on_device, schemes[module])
        return codes.to(HOST)

    for path, module in model.named_modules():
        if path in experts:
            matrices = expert_matrices(module, experts[path])
            by_name = {}
            for name, matrix in matrices.items():
                by_name[name] = rounded(matrix, module)
            attach(model, path, by_name, dtype)
        elif module in schemes:
            codes = rounded(module.weight, module)
            if isinstance(codes, QuantizedWeight):
                attach(model, path, codes, dtype)
