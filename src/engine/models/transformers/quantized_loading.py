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
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key
from transformers.pytorch_utils import Conv1D

from despina.engine.models.transformers.fusers.experts import expert_matrices, fusable_experts
from despina.engine.models.transformers.waits import ignoring_waits
from despina.engine.ops.quantized_weight import QuantizedWeight, quantize
from despina.engine.ops.slow_paths import report_unquantized
from despina.engine.quantization.schemes import Scheme, scheme_at_load
from despina.errors import LoadError

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")
_LAYER = re.compile(r"(.*\.layers)\.\d+")
_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_HOST = torch.device("cpu")


def with_stand_ins(
    meta_model: Any, weights: Iterator[tuple[str, Any]]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Split `weights` into a state dict for transformers, and the codes by the path of their module."""
    shapes = meta_model.state_dict()
    changes = get_model_conversion_mapping(meta_model)
    renames = [one for one in changes if not isinstance(one, WeightConverter)]
    converters = [change for change in changes if isinstance(change, WeightConverter)]
    modules = dict(meta_model.named_modules())
    experts = fusable_experts(meta_model)
    state_dict = {}
    codes = defaultdict[str, Any](dict)

    def own_path(name: str) -> str:
        renamed, _ = rename_source_key(name, renames, [], meta_model.base_model_prefix, shapes)
        return renamed.rpartition(".")[0]

    for name, weight in weights:
        match = _EXPERT.fullmatch(name)
        path = own_path(f"{match[1]}.down_proj" if match else name)
        if isinstance(weight, Tensor):
            state_dict[name] = weight
        elif match and path in experts:
            codes[path][f"{match[2]}.{_PROJECTIONS.get(match[3], match[3])}"] = weight.to(_HOST)
        elif type(modules.get(path)) is nn.Linear and shapes[f"{path}.weight"].shape == weight.shape:
            codes[path] = weight.to(_HOST)
        elif (layer := _LAYER.match(path)) and layer[1] in modules and layer[0] not in modules:
            continue  # a prediction layer, which the model does not have
        else:  # transformers converts it, has no use for it, or refuses it
            state_dict[name] = weight.dequantize(meta_model.dtype).to(_HOST)
            target, _ = rename_source_key(name, renames, converters, meta_model.base_model_prefix, shapes)
            if target in shapes:
                report_unquantized("transformers does not load them into a plain linear layer", name)
    if mixed := [
        name
        for name in state_dict
        if (match := _EXPERT.fullmatch(name)) and own_path(f"{match[1]}.down_proj") in codes
    ]:
        raise LoadError(
            f"{mixed[0]} is not quantised, unlike other experts of its layer, which is not supported"
        )
    for path in codes:
        for name, weight in modules[path].named_parameters(path):
            if "bias" not in name.rpartition(".")[2]:
                state_dict[name] = torch.zeros((), dtype=weight.dtype).expand(weight.shape)
    return state_dict, codes


def _dequantizing(module: Any, x: Tensor) -> Tensor:
    """Multiply by codes that are still on the host. Our layer replaces `module` before the first step."""
    with ignoring_waits():
        weight = module.quantized.to(x.device).dequantize(x.dtype)
    return F.linear(x, weight, module.bias)


def attach(
    model: nn.Module, path: str, codes: QuantizedWeight | Mapping[str, Any], dtype: torch.dtype
) -> None:
    """Give the module at `path` its `codes`. Its own weights become stand-ins, which `to` passes over."""
    module: Any = model.get_submodule(path)
    module.quantized = codes
    for name in [name for name in module._parameters if "bias" not in name]:
        weight = module._parameters.pop(name)
        module.__dict__[name] = torch.zeros((), dtype=dtype).expand(weight.shape)
    if isinstance(codes, QuantizedWeight):
        module.__dict__["forward"] = partial(_dequantizing, module)


def quantize_at_load(model: Any, scheme: Scheme, device: torch.device, dtype: torch.dtype) -> None:
    """Quantise the language model's linear layers and experts, one at a time. Routers stay as they are."""

    def codes_of(matrix: Tensor, path: str = "") -> Any:
        num_layers = model.config.get_text_config(decoder=True).num_hidden_layers
        return quantize(matrix.to(device), scheme_at_load(scheme, path, num_layers)).to(_HOST)

    experts = fusable_experts(model)
    in_decoder = set(model.get_decoder().modules())
    for path, module in model.named_modules():
        if path in experts:
            matrices = expert_matrices(module, experts[path])
            attach(model, path, {name: codes_of(matrix) for name, matrix in matrices.items()}, dtype)
        elif module not in in_decoder or path.endswith(("gate", "router", "head")):
            continue
        elif type(module) is nn.Linear:
            codes = codes_of(module.weight, path)
            if isinstance(codes, QuantizedWeight):
                attach(model, path, codes, dtype)
        elif isinstance(module, nn.Linear | Conv1D):
            report_unquantized(f"their layers are `{type(module).__name__}`, not plain linear layers", path)
