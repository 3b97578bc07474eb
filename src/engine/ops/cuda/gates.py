"""The kernels by which one projection of a layer gates the result of another."""

import triton
import triton.language as tl
from torch import Tensor

_TILE = 1024


@triton.jit
def gated_norm_kernel(
    output: tl.tensor,
    x: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    gate_stride: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    """Normalise and gate some heads of one token."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    dims = tl.arange(0, PADDED_SIZE)[None, :]
    is_cell = (heads < HEADS) & (dims < SIZE)
    cells = heads * SIZE + dims
    packed = token * HEADS * SIZE + cells
    value = tl.load(x + packed, is_cell, 0.0).to(tl.float32)
    gate = tl.load(gates + token * gate_stride + cells, is_cell, 0.0).to(tl.float32)
    scale = tl.load(weight + dims, dims < SIZE, 0.0).to(tl.float32)

    mean_square = tl.sum(value * value, axis=1, keep_dims=True) / SIZE
    value *= tl.rsqrt(mean_square + eps) * scale
    value *= gate * tl.sigmoid(gate)
    tl.store(output + packed, value, is_cell)


def gated_norm(x: Tensor, gates: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Launch a program for each tile of each token's heads."""
    num_tokens, num_heads, size = x.shape
    padded_size = triton.next_power_of_2(size)
    tile_heads = max(1, _TILE // padded_size)
    output = x.new_empty(x.shape)
    grid = (num_tokens, triton.cdiv(num_heads, tile_heads))
    gated_norm_kernel[grid](
        output,
        x,
        gates,
        weight,
        gates.stride(0),
        eps,
        HEADS=num_heads,
        SIZE=size,
        TILE_HEADS=tile_heads,
        PADDED_SIZE=padded_size,
    )
    return output


@triton.jit
def sigmoid_gate_kernel(
    output: tl.tensor,
    x: tl.tensor,
    gates: tl.tensor,
    addend: tl.tensor,  # or None
    gate_stride: tl.tensor,
    SIZE: tl.constexpr,
    ONE_GATE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Gate one tile of one token's row."""
    token = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * TILE + tl.arange(0, TILE)
    is_dim = dims < SIZE
    cells = token * SIZE + dims
    gates += token * gate_stride
    gate = tl.load(gates) if ONE_GATE else tl.load(gates + dims, is_dim, 0.0)
    value = tl.load(x + cells, is_dim, 0.0).to(tl.float32)
    value *= tl.sigmoid(gate.to(tl.float32))
    if addend is not None:
        value += tl.load(addend + cells, is_dim, 0.0).to(tl.float32)
    tl.store(output + cells, value, is_dim)


def sigmoid_gate(x: Tensor, gates: Tensor, addend: Tensor | None) -> Tensor:
    """Launch a program for each tile of each token's row."""
    num_tokens, size = x.shape
    has_one_gate = gates.shape[1] == 1
    output = x.new_empty(x.shape)
    grid = (num_tokens, triton.cdiv(size, _TILE))
    sigmoid_gate_kernel[grid](
        output, x, gates, addend, gates.stride(0), SIZE=size, ONE_GATE=has_one_gate, TILE=_TILE
    )
    return output
