"""M-RoPE in transformers' code: positions on several axes, such as time, height and width.

A Prompt keeps shifts for three axes. A model with more, as HunyuanOCR has, counts tokens on its first ones.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

NUM_SHIFTED_AXES = 3


def num_position_axes(model: Any) -> int:
    """Return on how many axes `model` takes positions, or 0 if it takes plain ones."""
    if not any(hasattr(module, "get_rope_index") for module in model.modules()):
        return 0
    config = model.config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    sections = rope.get("mrope_section") or ()
    return max(len(sections), NUM_SHIFTED_AXES)


def on_axes(positions: Tensor, shifts: Tensor, num_axes: int) -> Tensor:
    """Turn `positions` [1, tokens] and `shifts` [3, tokens] into the model's `position_ids`."""
    if not num_axes:
        return positions
    num_unshifted = num_axes - NUM_SHIFTED_AXES
    if num_unshifted:
        shifts = F.pad(shifts, (0, 0, num_unshifted, 0))
    return positions + shifts[:, None]


def are_plain(position_ids: Tensor) -> bool:
    """Return whether `position_ids` count the tokens from 0, on every axis that they have."""
    in_order = torch.arange(position_ids.shape[-1], device=position_ids.device)
    return bool((position_ids == in_order).all())


def shifts_of(position_ids: Tensor) -> np.ndarray:
    """Return a Prompt's `position_shifts` for a model's `position_ids` [axes, 1, tokens]."""
    if position_ids.dim() != 3 or len(position_ids) < NUM_SHIFTED_AXES:
        raise ValueError(f"its positions have the unknown shape {list(position_ids.shape)}")
    if not are_plain(position_ids[:-NUM_SHIFTED_AXES]):
        raise ValueError(f"its positions differ on more than {NUM_SHIFTED_AXES} axes")
    positions = position_ids[-NUM_SHIFTED_AXES:, 0].cpu()
    if not torch.equal(positions, positions.long().to(positions.dtype)):
        raise ValueError("its positions are not whole numbers")
    shifts = positions - torch.arange(positions.shape[1])
    return shifts.to(torch.int32).numpy()
