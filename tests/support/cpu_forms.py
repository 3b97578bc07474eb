"""Every form of quantised matrix that the CPU's kernels multiply, and rows that they do not round."""

from functools import partial

import torch

from despina.engine.ops.quantized_weight import rotate
from despina.engine.quantization.at_load import on_device
from despina.engine.quantization.rounding import quantize
from despina.engine.quantization.schemes import AT_LOAD
from tests.support.gguf_forms import GGUF_FORMS, SUPER_SIZE, random_gguf_weight
from tests.support.quantized_forms import FORMS, random_weight

SCHEMES_AT_LOAD = {kind: on_device(AT_LOAD[kind], torch.device("cpu")) for kind in ("int8", "int4")}


def _cut_from_whole_groups(make, height, width):
    """Make a wider matrix, and keep its first columns, as a rank does."""
    return make(height, width + -width % SUPER_SIZE).columns(0, width)


def _at_load(scheme, height, width):
    matrix = torch.randn(height, width, generator=torch.Generator().manual_seed(0))
    return quantize(matrix / width**0.5, scheme)


# Each makes a matrix of a height and a width.
CPU_FORMS = {name: partial(random_weight, name) for name in FORMS}
for name in GGUF_FORMS:
    CPU_FORMS[name] = partial(_cut_from_whole_groups, partial(random_gguf_weight, name))
for name, scheme in SCHEMES_AT_LOAD.items():
    CPU_FORMS[f"{name} at load"] = partial(_cut_from_whole_groups, partial(_at_load, scheme))


def exact_rows(count, weight):
    """Draw inputs for `weight`, a tensor or a quantised matrix, that no kernel changes by rounding them."""
    width = weight.shape[1]
    x = torch.randint(-127, 128, (count, width)).float().index_fill(1, torch.arange(0, width, 16), 127)
    return rotate(x) if getattr(weight, "is_rotated", False) else x
