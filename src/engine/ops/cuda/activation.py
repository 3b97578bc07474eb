"""The MLP's activation, fused with its gate."""

import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops.interface import Activation

_TILE = 1024


@triton.jit
def activated(value: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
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
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * TILE + tl.arange(0, TILE)
    is_dim = dims < SIZE
    x += token * (2 * SIZE if GATED else SIZE)
    value = activated(tl.load(x + dims, mask=is_dim, other=0.0).to(tl.float32), ACTIVATION)
    if GATED:
        value *= tl.load(x + SIZE + dims, mask=is_dim, other=0.0).to(tl.float32)
    tl.store(output + token * SIZE + dims, value.to(output.dtype.element_ty), mask=is_dim)


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    num_tokens, size = x.shape[0], x.shape[1] // 2 if gated else x.shape[1]
    output = x.new_empty((num_tokens, size))
    activation_kernel[(num_tokens, triton.cdiv(size, _TILE))](
        output, x, SIZE=size, TILE=_TILE, ACTIVATION=activation, GATED=gated
    )
    return output
