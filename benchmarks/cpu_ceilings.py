"""Measures what this CPU can do at most: the memory's bandwidth, and the rate of matrix products."""

import re
import time
import timeit
from functools import partial
from pathlib import Path

import torch

from despina.engine.ops.cpu.native import PackedProduct
from despina.engine.quantization.rounding import quantize
from despina.engine.quantization.schemes import AT_LOAD

_SETS = ("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16", "amx_int8")


def processor() -> tuple[str, list[str]]:
    """Return its name, and the instruction sets that matter here."""
    info = Path("/proc/cpuinfo").read_text()
    facts = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", info, re.MULTILINE))
    name = "{} (family {}, model {})".format(*map(facts.get, ("model name", "cpu family", "model")))
    return name, [one for one in _SETS if one in info.split()]


def _least_seconds(*ways) -> float:
    """Try each way for a second, and at least five times: a neighbour may hold the core for a while."""
    seconds = []
    for way in ways:
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline:
            seconds += timeit.repeat(way, number=1, repeat=5)
    return min(seconds)


def bandwidth() -> float:
    """Return the bytes a second of the fastest way found to read 1 GiB: a sum, or one row's product."""
    data = torch.ones(1 << 16, 1 << 12)
    multiply = PackedProduct(data / 3, None)  # thirds do not fit 16 bits
    return data.nbytes / _least_seconds(
        data.sum, partial(torch.mv, data, data[0]), partial(multiply, data[:1])
    )


def arithmetic_rates() -> dict[str, float]:
    """Return the operations a second, by precision, of torch's product or of ours, whichever is faster."""
    x, weight = torch.randn(384, 1024), torch.randn(2048, 1024)
    codes = quantize(weight, AT_LOAD["int8"])
    narrow_x, narrow_weight, byte_x = x.bfloat16(), weight.bfloat16(), x.char()
    ways = {
        "float32": (PackedProduct(weight, None), partial(torch.mm, mat2=weight.T)),
        "bfloat16": (
            PackedProduct(weight, None, True),
            lambda _: narrow_x @ narrow_weight.T,
        ),
        "int8": (PackedProduct(codes, None), lambda _: torch._int_mm(byte_x, codes.codes.T)),
    }
    operations = 2 * len(x) * weight.numel()
    return {
        name: operations / _least_seconds(*(partial(way, x) for way in own)) for name, own in ways.items()
    }
