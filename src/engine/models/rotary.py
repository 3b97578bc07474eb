"""Rotary position frequencies."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from despina.errors import LoadError

# The others change with the sequence's length, which would spoil the keys already stored.
# "dynamic" starts to do so only past the context that we serve.
_SCALED_TYPES = ("linear", "llama3", "yarn")
_PLAIN_TYPES = ("default", "dynamic")


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # one for each pair of rotated dimensions
    amplitude: float = 1.0

    @classmethod
    def from_config(cls, config: Any, head_size: int) -> "Rotary":
        parameters = config.rope_parameters
        rope_type = parameters["rope_type"]
        if rope_type in _SCALED_TYPES:
            frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope_type](config)
            return cls(tuple(frequencies.tolist()), amplitude)
        if rope_type not in _PLAIN_TYPES:
            supported = ", ".join(_PLAIN_TYPES + _SCALED_TYPES)
            raise LoadError(f"rope type {rope_type!r} is not supported; supported: {supported}")
        size = int(head_size * parameters.get("partial_rotary_factor", 1.0))
        exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
        return cls(tuple((1.0 / parameters["rope_theta"] ** exponents).tolist()))


def cos_sin(positions: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
    """[tokens, rotary_size]. Made once a step: a table for a million positions would cost more."""
    angles = positions[:, None].float() * frequencies
    table = torch.cat([angles.cos(), angles.sin()], dim=-1)
    return table if amplitude == 1 else table * amplitude
