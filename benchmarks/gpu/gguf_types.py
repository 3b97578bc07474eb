"""Time products in GGUF's commonest types, and Llama 3.1 8B from whole files, against bfloat16."""

import math
import os
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.gpu.gguf_file import LLAMA_8B, TINY_LLAMA, bits_per_weight, random_blocks, write_llama
from benchmarks.gpu.product_inputs import LinearCase
from benchmarks.gpu.products import LLAMA_SHAPES, PAST_THE_CACHE, measure_linear
from benchmarks.gpu.quantized import MANY_STREAMS, ONE_STREAM, Form, compare_with_bfloat16
from benchmarks.gpu.report import Report
from benchmarks.gpu.timing import DEVICE, HAS_GPU, measure_ceilings
from despina.engine.ops.interface import Ops
from despina.engine.ops.quantized_weight import Scheme
from despina.engine.ops.reference import REFERENCE_OPS
from despina.engine.quantization.gguf_blocks import read_blocks

_BANDWIDTH_TARGETS = {"Q8_0": 70, "Q4_K": 55, "Q6_K": 65}  # in percent, for one row
_FILE_TARGETS = {
    "Q8_0": {ONE_STREAM: 1.5, MANY_STREAMS: 1.0},
    "Q4_K_M": {ONE_STREAM: 1.9, MANY_STREAMS: 1.0},
}


def _measure_product(report: Report, type_name: str, layer: str, ops: Ops, bandwidth: float) -> None:
    shape = (128, 256) if report.is_tiny else LLAMA_SHAPES[layer]
    blocks = torch.from_numpy(random_blocks(type_name, shape))
    weight = read_blocks(layer, type_name, blocks, slice(0, shape[1]))
    num_bytes = math.prod(shape) * bits_per_weight(type_name) / 8
    num_copies = 2 if report.is_tiny else math.ceil(PAST_THE_CACHE / num_bytes)
    copies = [weight.map_rows(lambda field: field.to(DEVICE, copy=True)) for _ in range(num_copies)]
    case = LinearCase(Scheme(weight.kind, weight.group_size), copies)

    name = f"Llama 8B's {layer} in {type_name}"
    row_counts = [1, 20] if report.is_tiny else [1, 64, 256, 4096]
    one_row, *_ = measure_linear(report, name, case, ops, row_counts).measured
    share = 100 * num_bytes / one_row.seconds / bandwidth
    report.figure(f"{name}, one stream", share, "% of bandwidth", at_least=_BANDWIDTH_TARGETS[type_name])


@torch.inference_mode()
def _measure_products(report: Report) -> None:
    ops = REFERENCE_OPS
    if HAS_GPU:
        from despina.engine.ops.cuda.kernels import KERNEL_OPS as ops
    bandwidth = measure_ceilings(report).bandwidth
    for type_name in _BANDWIDTH_TARGETS:
        for layer in ("gate and up", "down"):
            with report.attempt(f"Llama 8B's {layer} in {type_name}"):
                _measure_product(report, type_name, layer, ops, bandwidth)


def run(report: Report, scratch: Path) -> None:
    _measure_products(report)
    checkpoint = scratch / "checkpoint"  # of the model in bfloat16, which lends the files its tokenizer
    forms = []
    for mixture, targets in _FILE_TARGETS.items():
        path = scratch / f"llama-{mixture}.gguf"
        write_llama(path, TINY_LLAMA if report.is_tiny else LLAMA_8B, mixture)
        settings = {"model": str(path), "tokenizer": str(checkpoint), "load_format": "gguf"}
        forms.append(Form(mixture, settings, targets))
    with patch.dict(os.environ, XDG_CACHE_HOME=str(scratch)):  # which gets each file's config
        compare_with_bfloat16(report, forms, checkpoint)
