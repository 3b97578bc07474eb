"""Quantises a 16-bit checkpoint as it loads: which layers get which scheme.

Both back ends list their model's layers as `ModelParts`, and round what `choose_schemes` names with
`quantize`. So a checkpoint gets the same codes in either, as long as the model's dtype holds its values:
transformers converts the weights to that dtype before they are quantised.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from despina.engine.ops.quantized_weight import Scheme
from despina.engine.quantization.schemes import AT_LOAD, HEAD_SCHEME

# The last matrix of a layer's MLP, under our name and under those of Persimmon and OPT in transformers.
_DOWN_PROJECTION = re.compile(r"\blayers\.(\d+)\.(?:mlp\.down_proj|mlp\.dense_4h_to_h|fc2)$")
# A CPU rounds the inputs to 8 bits too, and is fastest when long runs of int8 weights share a scale.
_ON_A_CPU = {
    AT_LOAD["int8"]: Scheme("int8", is_rotated=True),
    AT_LOAD["int4"]: Scheme("int4", group_size=32, has_zeros=True, is_nested=True),
}


@dataclass(frozen=True, kw_only=True)
class ModelParts:
    """The layers of a model that may be quantised. Embeddings, routers and projectors are not among them."""

    num_layers: int = 0  # of the decoder
    decoder: Mapping[str, nn.Module] = field(default_factory=dict)  # its linear layers, by path
    experts: Sequence[nn.Module] = ()
    head: nn.Module | None = None
    towers: Sequence[nn.Module] = ()  # the linear layers in the towers' transformer layers


def _is_outer_down_projection(path: str, num_layers: int) -> bool:
    match = _DOWN_PROJECTION.search(path)
    if match is None:
        return False
    layer = int(match[1])
    return layer in (0, num_layers - 1)


def on_device(scheme: Scheme, device: torch.device) -> Scheme:
    """Return the form of a `scheme` from AT_LOAD that suits the kernels of `device`."""
    return _ON_A_CPU.get(scheme, scheme) if device.type == "cpu" else scheme


def choose_schemes(parts: ModelParts, scheme: Scheme, device: torch.device) -> dict[nn.Module, Scheme]:
    """Return the scheme of each layer that is quantised, where the user has asked for `scheme`."""
    schemes = dict.fromkeys(parts.experts, scheme)
    for path, layer in parts.decoder.items():
        schemes[layer] = scheme
        # The first and the last layer's down projection lose the most in 4 bits.
        if scheme is AT_LOAD["int4"] and _is_outer_down_projection(path, parts.num_layers):
            schemes[layer] = AT_LOAD["int8"]
    if parts.head is not None:
        schemes[parts.head] = HEAD_SCHEME
    # A tower's time goes on arithmetic, which only a CPU does faster in integers.
    if device.type == "cpu" and scheme.kind != "fp8":
        schemes |= dict.fromkeys(parts.towers, AT_LOAD["int8"])
    return {layer: on_device(own, device) for layer, own in schemes.items()}
