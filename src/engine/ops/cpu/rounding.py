"""The calls of the kernels in rounding.c that quantise weights at load."""

import torch
from torch import Tensor

from despina.engine.ops.cpu.bindings import Kernels
from despina.engine.ops.cpu.packing import STORAGES
from despina.engine.ops.quantized_weight import QuantizedWeight, Scheme, nested_super_size, nested_weight


def round_weights(kernels: Kernels, matrix: Tensor, scheme: Scheme) -> QuantizedWeight:
    """Do what `quantize` does with a `scheme` that is rotated or nested."""
    if matrix.dtype != torch.bfloat16:
        matrix = matrix.float()
    if matrix.stride(1) != 1:
        matrix = matrix.contiguous()
    height, width = matrix.shape
    source = (matrix.data_ptr(), width, matrix.stride(0))
    storage = STORAGES.index(matrix.dtype)
    if scheme.is_rotated:
        codes = matrix.new_empty((height, width), dtype=torch.int8)
        scales = matrix.new_empty((height, 1), dtype=torch.float32)
        kernels.round_to_int8(height, codes.data_ptr(), scales.data_ptr(), *source, storage)
        return QuantizedWeight.of(scheme, codes, scales)

    super_size = nested_super_size(width)
    codes = matrix.new_empty((height, width // 8), dtype=torch.int32)
    scales = matrix.new_empty((height, width // scheme.group_size), dtype=torch.int8)
    zeros = torch.empty_like(scales)
    super_scales = matrix.new_empty((height, width // super_size), dtype=torch.bfloat16)
    targets = [tensor.data_ptr() for tensor in (codes, scales, zeros, super_scales)]
    kernels.round_to_nested(height, *targets, *source, super_size, storage)
    return nested_weight(codes=codes, scales=scales, zeros=zeros, super_scales=super_scales)
