"""Random matrices in a checkpoint's quantised form, made as codes with no 16-bit matrix behind them."""

import math
from functools import partial

import torch
from torch import Tensor

from despina.engine.ops.quantized_weight import QuantizedWeight, Scheme, to_fp8

STANDARD_DEVIATION = 0.02  # of the values, roughly
# The standard deviation of the codes that are drawn here, read as numbers.
_CODE_DEVIATIONS = {"int4": 4.3, "fp4": 2.9, "int8": 73.0, "fp8": 100.0}


def _random_codes(scheme: Scheme, shape: tuple[int, int], generator: torch.Generator) -> Tensor:
    """Draw unpacked codes whose values have a mean of zero."""
    device = generator.device
    if scheme.kind == "fp8":
        values = torch.randn(shape, generator=generator, device=device)
        return to_fp8(_CODE_DEVIATIONS["fp8"] * values)
    draw = partial(torch.randint, size=shape, generator=generator, device=device)
    if scheme.kind == "int8":
        return draw(-127, 128, dtype=torch.int8)
    lowest = 1 if scheme.kind == "int4" else 0  # whose zero point is 8
    return draw(lowest, 16, dtype=torch.uint8)


def _random_scales(scheme: Scheme, shape: tuple[int, int], generator: torch.Generator) -> Tensor:
    """Draw a row of scales for each row. The rows of a block share theirs."""
    height, width = shape
    block_rows = scheme.block_rows or height
    group_size = scheme.group_size or width
    grid = (math.ceil(height / block_rows), width // group_size)
    uniform = torch.rand(grid, generator=generator, device=generator.device)
    factors = 0.5 + uniform
    mean_scale = STANDARD_DEVIATION / _CODE_DEVIATIONS[scheme.kind]
    scales = factors * mean_scale
    if scheme.kind == "fp4":  # MXFP4's are powers of two
        scales = scales.log2().round().exp2()
    if scheme.bits == 4:
        scales = scales.bfloat16()
    by_row = scales[:, None].expand(-1, block_rows, -1)
    return by_row.flatten(0, 1)[:height]


def random_weight(scheme: Scheme, shape: tuple[int, int], generator: torch.Generator) -> QuantizedWeight:
    """Make a matrix on the device of `generator`. Its rows must be whole groups."""
    codes = _random_codes(scheme, shape, generator)
    scales = _random_scales(scheme, shape, generator)
    zeros = None
    if scheme.has_zeros:
        middle = 8 if scheme.kind == "int4" else 0
        zeros = torch.full_like(scales, middle, dtype=torch.int8)
    return QuantizedWeight.of(scheme, codes, scales, zeros)
