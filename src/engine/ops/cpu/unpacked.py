"""The kernels for float32 matrices that are not packed, such as a router's and LoRA's."""

import torch
from torch import Tensor

from despina.engine.ops.cpu.bindings import Kernels


def _require_float32(*tensors: Tensor | None) -> None:
    """Refuse a narrower dtype, with which C would read past a tensor's end."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype != torch.float32:
            raise ValueError(f"expected float32, got {tensor.dtype} {list(tensor.shape)}")


def multiply_unpacked(kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Do what `F.linear` does. PyTorch's own product sums in an order that depends on the number of rows."""
    _require_float32(x, weight, bias)
    out_size, in_size = weight.shape
    if x.shape[-1] != in_size:
        raise ValueError(f"expected rows of {in_size}, got {list(x.shape)}")
    x = x.contiguous()
    weight = weight.contiguous()
    num_rows = x.numel() // in_size
    output = x.new_empty((*x.shape[:-1], out_size))
    bias_pointer = None if bias is None else bias.data_ptr()
    kernels.multiply_unpacked(
        num_rows, output.data_ptr(), x.data_ptr(), weight.data_ptr(), bias_pointer, in_size, out_size
    )
    return output


def add_lora(kernels: Kernels, output: Tensor, low_rank: Tensor, b: Tensor, is_other_slot: Tensor) -> None:
    """Multiply each row by its own slot's B alone, so that it does not matter which slot that is."""
    _require_float32(output, low_rank, b)
    num_rows = len(output)
    num_slots, rank, out_size = b.shape
    low_rank = low_rank.contiguous()
    is_other_slot = is_other_slot.expand(num_rows, num_slots, 1)
    kernels.add_lora(
        num_rows,
        output.data_ptr(),
        low_rank.data_ptr(),
        b.data_ptr(),
        is_other_slot.data_ptr(),
        output.stride(0),
        is_other_slot.stride(0),
        num_slots,
        rank,
        out_size,
    )
