"""Matrices in each internal form of quantised weights."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from despina.engine.ops.quantized_weight import FP8, QuantizedWeight, Scheme
from tests.support.gguf_forms import GGUF_FORMS, SUPER_SIZE, random_gguf_weight


class Form(NamedTuple):
    scheme: Scheme
    scale_dtype: torch.dtype


FORMS = {
    "w4a16": Form(Scheme("int4", 128), torch.bfloat16),
    "awq": Form(Scheme("int4", 32, has_zeros=True), torch.float16),
    "w8a16": Form(Scheme("int8", 64, has_zeros=True), torch.float16),
    "w8a8": Form(Scheme("int8", rounds_inputs=True), torch.float32),
    "fp8": Form(Scheme("fp8", rounds_inputs=True), torch.float32),
    "fp8_block": Form(Scheme("fp8", 128, rounds_inputs=True), torch.float32),
    "nvfp4": Form(Scheme("fp4", 16), torch.bfloat16),
    "mxfp4": Form(Scheme("fp4", 32), torch.bfloat16),
}
# Fewer checkpoints have these, but each has its own layout of scales and zero points.
RARE_FORMS = {
    "int4 in small groups": Form(Scheme("int4", 32), torch.float16),
    "int4 by row": Form(Scheme("int4"), torch.bfloat16),
    "int4 with float32 scales": Form(Scheme("int4", 128), torch.float32),
    "int4 with float32 scales and zeros": Form(Scheme("int4", 64, has_zeros=True), torch.float32),
    "int8 without zeros": Form(Scheme("int8", 128), torch.bfloat16),
    "w8a8 in groups": Form(Scheme("int8", 128, rounds_inputs=True), torch.bfloat16),
    "fp8 with 16-bit scales": Form(Scheme("fp8", 128, rounds_inputs=True), torch.bfloat16),
}


def random_weight(form, height, width):
    """Draw a matrix of `form`, which is a Form or the name of one. Its last group may be cut short.

    The name may be that of a GGUF type. A width that is not whole super-groups is then a rank's share.
    """
    if form in GGUF_FORMS:
        whole_width = math.ceil(width / SUPER_SIZE) * SUPER_SIZE
        return random_gguf_weight(form, height, whole_width).columns(0, width)
    scheme, scale_dtype = FORMS.get(form, form)
    generator = torch.Generator().manual_seed(0)
    grid = (height, math.ceil(width / (scheme.group_size or width)))

    def draw(shape):
        codes = torch.randint(1 << scheme.bits, shape, dtype=torch.uint8, generator=generator)
        if scheme.kind == "fp8":
            return codes.masked_fill(codes & 127 == 127, 1).view(FP8)  # the two that are NaN
        return codes.view(torch.int8) if scheme.bits == 8 else codes

    scales = (0.5 + torch.rand(grid, generator=generator)) / (2**scheme.bits * width**0.5 / 4)
    zeros = draw(grid).view(torch.int8) if scheme.has_zeros else None
    weight = QuantizedWeight.of(scheme, draw((height, width)), scales.to(scale_dtype), zeros)
    if form == "nvfp4":
        return replace(weight, row_scales=0.5 + torch.rand(height, generator=generator))
    return weight


def unfilled_weight(form, height, width):
    """Return a matrix of `form` on the meta device, where any size costs nothing."""
    one_row = random_weight(form, 1, width)
    return one_row.map_rows(lambda field: field.new_empty((height, *field.shape[1:]), device="meta"))
