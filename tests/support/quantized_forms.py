"""Random matrices in each internal form of quantised weights."""

from dataclasses import replace

import torch

from despina.engine.config.quantization import Scheme
from despina.engine.ops.quantized import FP8, QuantizedWeight

# A scheme, and the dtype of its scales.
FORMS = {
    "w4a16": (Scheme("int4", 128), torch.bfloat16),
    "awq": (Scheme("int4", 32, has_zeros=True), torch.float16),
    "w8a16": (Scheme("int8", 64, has_zeros=True), torch.float16),
    "w8a8": (Scheme("int8", rounds_inputs=True), torch.float32),
    "fp8": (Scheme("fp8", rounds_inputs=True), torch.float32),
    "fp8_block": (Scheme("fp8", 128, rounds_inputs=True), torch.float32),
    "nvfp4": (Scheme("fp4", 16), torch.bfloat16),
    "mxfp4": (Scheme("fp4", 32), torch.bfloat16),
}


def random_weight(form, height, width):
    (scheme, dtype), generator = FORMS[form], torch.Generator().manual_seed(0)
    grid = (height, width // (scheme.group_size or width))

    def draw(shape):
        codes = torch.randint(1 << scheme.bits, shape, dtype=torch.uint8, generator=generator)
        if scheme.kind == "fp8":
            return codes.masked_fill(codes & 127 == 127, 1).view(FP8)  # the two that are NaN
        return codes.view(torch.int8) if scheme.bits == 8 else codes

    scales = (0.5 + torch.rand(grid, generator=generator)) / (2**scheme.bits * width**0.5 / 4)
    zeros = draw(grid).view(torch.int8) if scheme.has_zeros else None
    weight = QuantizedWeight.of(scheme, draw((height, width)), scales.to(dtype), zeros)
    return (
        replace(weight, row_scales=0.5 + torch.rand(height, generator=generator))
        if form == "nvfp4"
        else weight
    )
