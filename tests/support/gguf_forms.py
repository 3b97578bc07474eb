"""Random matrices in the internal form of each of GGUF's quantised types."""

from typing import NamedTuple

import torch

from despina.engine.ops.quantized_weight import QuantizedWeight, stored_codes

SUPER_SIZE = 256


class GgufForm(NamedTuple):
    kind: str
    group_size: int
    has_offsets: bool = False
    scale_range: tuple[int, int] | None = None  # of a K type's integer scales and offsets


GGUF_FORMS = {
    "Q8_0": GgufForm("int8", 32),
    "Q4_0": GgufForm("int4", 32),
    "Q4_1": GgufForm("int4", 32, has_offsets=True),
    "Q5_0": GgufForm("int5", 32),
    "Q5_1": GgufForm("int5", 32, has_offsets=True),
    "IQ4_NL": GgufForm("nl4", 32),
    "Q2_K": GgufForm("int2", 16, has_offsets=True, scale_range=(0, 16)),
    "Q3_K": GgufForm("int3", 16, scale_range=(-32, 32)),
    "Q4_K": GgufForm("int4", 32, has_offsets=True, scale_range=(0, 64)),
    "Q5_K": GgufForm("int5", 32, has_offsets=True, scale_range=(0, 64)),
    "Q6_K": GgufForm("int6", 16, scale_range=(-128, 128)),
}


def random_gguf_weight(name, height, width):
    """Draw a matrix of the type `name`. A K type's `width` is a multiple of SUPER_SIZE."""
    form = GGUF_FORMS[name]
    generator = torch.Generator().manual_seed(0)
    num_codes = 1 << int(form.kind[-1])
    codes = torch.randint(num_codes, (height, width), dtype=torch.uint8, generator=generator)
    if form.kind == "int8":
        codes = codes.view(torch.int8)
    step = 4 / (256 if form.kind == "nl4" else num_codes) / width**0.5

    def floats(span, size):
        return (size * (0.5 + torch.rand((height, width // span), generator=generator))).half()

    def integers():
        grid = (height, width // form.group_size)
        return torch.randint(*form.scale_range, grid, dtype=torch.int8, generator=generator)

    fields = {}
    sizes = {"scales": step, "offsets": step * num_codes / 2} if form.has_offsets else {"scales": step}
    for field, size in sizes.items():
        if form.scale_range:
            fields[field] = integers()
            fields[f"super_{field}"] = floats(SUPER_SIZE, 2 * size / form.scale_range[1])
        else:
            fields[field] = floats(form.group_size, size)
    return QuantizedWeight(form.kind, stored_codes(form.kind, codes), zeros=None, row_scales=None, **fields)
