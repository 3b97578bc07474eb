"""Rotary position embeddings (RoPE): their frequencies, cosines and sines."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from despina.engine.ops.interface import RotaryTable
from despina.errors import LoadError

# Other rope types change with the sequence's length, which would invalidate the keys already cached.
# "dynamic" starts to do so only past the context that we serve.
_SCALED_TYPES = ("linear", "llama3", "yarn", "proportional")
_PLAIN_TYPES = ("default", "dynamic")


@dataclass(frozen=True)
class Rotary:
    """The frequencies of a RoPE. A model without one has none."""

    frequencies: tuple[float, ...]  # one for each pair of rotated dimensions
    amplitude: float = 1.0
    axes: tuple[int, ...] = ()  # for M-RoPE and 2-D RoPE: the position axis that each frequency follows

    @classmethod
    def axial(cls, theta: float, row_exponents: np.ndarray, column_exponents: np.ndarray) -> "Rotary":
        """Build a tower's 2-D RoPE: the first frequencies follow a patch's row, the others its column."""
        exponents = np.concatenate([row_exponents, column_exponents], dtype=np.float32)
        row_axes = (0,) * len(row_exponents)
        column_axes = (1,) * len(column_exponents)
        frequencies = 1 / np.float32(theta) ** exponents
        axes = row_axes + column_axes
        return cls(tuple(frequencies.tolist()), axes=axes)

    @classmethod
    def from_config(cls, config: Any, head_size: int, layer_type: str | None = None) -> "Rotary":
        """Read the RoPE parameters of `config`. Pass `layer_type` if it has a set for each type of layer."""
        parameters = config.rope_parameters
        if layer_type:
            parameters = parameters[layer_type]
        rope_type = parameters["rope_type"]
        is_fixed_longrope = (
            rope_type == "longrope" and parameters["short_factor"] == parameters["long_factor"]
        )
        if rope_type in _SCALED_TYPES or is_fixed_longrope:
            frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope_type](config, layer_type=layer_type)
            return cls(tuple(frequencies.tolist()), amplitude)
        if rope_type not in _PLAIN_TYPES:
            supported = ", ".join(_PLAIN_TYPES + _SCALED_TYPES)
            raise LoadError(f"rope type {rope_type!r} is not supported; supported: {supported}")
        size = int(head_size * parameters.get("partial_rotary_factor", 1.0))
        dimensions = torch.arange(0, size, 2, dtype=torch.float32)
        exponents = dimensions / size
        frequencies = 1.0 / parameters["rope_theta"] ** exponents
        return cls(tuple(frequencies.tolist()))


class RotaryEmbedding(nn.Module):
    """Computes the cosines and sines in each step. A table for a million positions would cost more."""

    frequencies: Tensor
    axes: Tensor | None

    def __init__(self, rotary: Rotary, kernel: RotaryTable | None = None) -> None:
        super().__init__()
        self.amplitude = rotary.amplitude
        self._kernel = kernel
        axes = None
        if rotary.axes:
            self._kernel = None  # it takes positions on one axis
            axes = torch.tensor(rotary.axes, dtype=torch.int64)
        frequencies = torch.tensor(rotary.frequencies, dtype=torch.float32)
        self.register_buffer("frequencies", frequencies, persistent=False)
        self.register_buffer("axes", axes, persistent=False)

    def forward(self, positions: Tensor, shifts: Tensor) -> Tensor:
        """Return cos and sin [tokens, rotary_size] for `positions` [tokens] and `shifts` [3, tokens]."""
        if self._kernel:
            return self._kernel(positions, self.frequencies, self.amplitude)
        positions = positions[:, None]
        if self.axes is not None:
            shift_of_frequency = shifts.T.index_select(1, self.axes)
            positions = positions + shift_of_frequency
        return self._table(positions)

    def of_coordinates(self, coordinates: Tensor) -> Tensor:
        """Return cos and sin [patches, rotary_size] for `coordinates` [patches, 2], as (row, column)."""
        assert self.axes is not None
        return self._table(coordinates.index_select(1, self.axes))

    def _table(self, positions: Tensor) -> Tensor:
        angles = positions * self.frequencies
        cos = angles.cos()
        sin = angles.sin()
        table = torch.cat([cos, sin], dim=-1)
        return table if self.amplitude == 1 else table * self.amplitude
