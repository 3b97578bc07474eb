"""The MLP's activation, fused with its gate."""

import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.interface import Activation

_TILE = 1024


@triton.jit
def activated(value: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Apply the activation of this name to float32 `value`."""
    if ACTIVATION == "silu":
        value *= tl.sigmoid(value)
    elif ACTIVATION == "quick_gelu":
        value *= tl.sigmoid(1.702 * value)
    elif ACTIVATION == "gelu":
        value *= 0.5 + 0.5 * tl.erf(value * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 = sigmoid(2y), and 2 sqrt(2 / pi) = 1.5957...
        value *= tl.sigmoid(1.5957691216057308 * (value + 0.044715 * value * value * value))
    else:
        value = tl.maximum(value, 0.0)
        if ACTIVATION == "relu2":
            value *= value
    return value


@triton.jit
def activation_kernel(
    output: tl.tensor,
    x: tl.tensor,
    rest: tl.tensor,  # or None
    x_stride: tl.tensor,
    rest_stride: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Activate one tile of one token's row, and multiply the result by the same tile of `rest`."""
    token = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * TILE + tl.arange(0, TILE)
    is_dim = dims < SIZE
    value = tl.load(x + token * x_stride + dims, mask=is_dim, other=0.0)
    value = activated(value.to(tl.float32), ACTIVATION)
    if rest is not None:
        up = tl.load(rest + token * rest_stride + dims, mask=is_dim, other=0.0)
        value *= up.to(tl.float32)
    targets = output + token * SIZE + dims
    tl.store(targets, value.to(output.dtype.element_ty), mask=is_dim)


def activate(x: Tensor, activation: Activation, gated: bool, rest: Tensor | None = None) -> Tensor:
    """Launch a program for each tile of each token's row."""
    if gated and rest is None:
        x, rest = x.chunk(2, dim=1)
    num_tokens, size = x.shape
    rest_stride = 0 if rest is None else rest.stride(0)
    output = x.new_empty((num_tokens, size))
    grid = (num_tokens, triton.cdiv(size, _TILE))
    activation_kernel[grid](
        output, x, rest, x.stride(0), rest_stride, SIZE=size, TILE=_TILE, ACTIVATION=activation
    )
    return output
