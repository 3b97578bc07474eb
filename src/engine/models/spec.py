"""Everything in which one decoder differs from another, as data."""

from dataclasses import dataclass
from typing import Any

import torch

from despina.engine.models.rotary import Rotary
from despina.engine.ops.interface import Activation, NormStyle
from despina.engine.ops.probes import OpShapes
from despina.errors import LoadError

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}


def activation_named(name: Any) -> Activation:
    if name not in _ACTIVATIONS:
        raise LoadError(f"activation {name!r} is not supported; supported: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    max_positions: int
    num_layers: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    rotary: Rotary
    norm_style: NormStyle
    activation: Activation
    tied_head: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # on each head's query and key
    window: int | None = None
    windowed_layers: frozenset[int] = frozenset()

    def op_shapes(self, device: torch.device, dtype: torch.dtype, block_size: int) -> OpShapes:
        return OpShapes(
            device=device,
            dtype=dtype,
            block_size=block_size,
            hidden_size=self.hidden_size,
            mlp_size=self.mlp_size,
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_size=self.head_size,
            rotary_size=2 * len(self.rotary.frequencies),
            norm_style=self.norm_style,
            head_norms=self.head_norms,
            activation=self.activation,
            gated=True,
            soft_cap=None,
        )
