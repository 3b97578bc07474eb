"""The reference ops by which one projection of a layer gates the result of another."""

import torch
import torch.nn.functional as F
from torch import Tensor


def gated_norm(x: Tensor, gates: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise each head in float32, and multiply it by the SiLU of its `gates`."""
    normed = F.rms_norm(x.float(), weight.shape, weight.float(), eps)
    gated = normed * F.silu(gates.float())
    return gated.to(x.dtype)


def sigmoid_gate(x: Tensor, gates: Tensor, addend: Tensor | None) -> Tensor:
    """Multiply `x` by the sigmoid of `gates` in float32, and add the `addend`."""
    gated = x * torch.sigmoid(gates.float())
    if addend is not None:
        gated += addend
    return gated.to(x.dtype)
