"""Time Llama 3.1 8B with quantised weights, against the same in bfloat16."""

import gc
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.gpu.limits import decode_seconds, first_token_seconds, load_core
from benchmarks.gpu.report import Report

ONE_STREAM, MANY_STREAMS, _PREFILL = "one stream", "64 streams", "prefill of 4k"


class Form(NamedTuple):
    name: str
    settings: dict[str, object]
    targets: dict[str, float]  # for each kind of work, as times the speed of bfloat16


_BFLOAT16 = Form("bfloat16", settings={}, targets={})


def _quantized_forms(is_tiny: bool) -> list[Form]:
    group_size = 16 if is_tiny else 128  # a matrix whose rows are not whole groups would stay in 16 bits
    scheme = {"weights": {"num_bits": 4, "group_size": group_size, "strategy": "group"}}
    checkpoint = {"quant_method": "compressed-tensors", "config_groups": {"all": scheme}}
    w4a16 = {"hf_overrides": {"quantization_config": checkpoint}}
    return [
        Form("FP8", {"quantization": "fp8"}, {ONE_STREAM: 1.6, MANY_STREAMS: 1.3, _PREFILL: 1.4}),
        Form("W4A16", w4a16, {ONE_STREAM: 2.3, MANY_STREAMS: 1.3}),
    ]


def _measure(report: Report, form: Form, scratch: Path) -> dict[str, float]:
    """Load the model in `form`, report its speeds, and return the seconds for each kind of work."""
    gc.unfreeze()  # so that the model before this one is freed
    gc.collect()
    torch.cuda.empty_cache()
    num_tokens = 16 if report.is_tiny else 256
    length = 64 if report.is_tiny else 4096
    core = load_core("llama", scratch, report.is_tiny, num_blocks=2048, **form.settings)
    seconds = {
        ONE_STREAM: decode_seconds(core, [32], num_tokens),
        MANY_STREAMS: decode_seconds(core, [32] * 64, num_tokens),
        _PREFILL: first_token_seconds(core, [], length, 5),
    }
    report.figure(f"{form.name}, {ONE_STREAM}, speed", 1 / seconds[ONE_STREAM], "tok/s")
    report.figure(f"{form.name}, {MANY_STREAMS}, speed", 64 / seconds[MANY_STREAMS], "tok/s")
    report.figure(f"{form.name}, {_PREFILL}, time", 1000 * seconds[_PREFILL], "ms")
    return seconds


def compare_with_bfloat16(report: Report, forms: list[Form], scratch: Path) -> None:
    """Time the model in bfloat16, whose checkpoint is written to `scratch`, and then in these `forms`."""
    baseline = {}
    with report.attempt(_BFLOAT16.name):
        baseline = _measure(report, _BFLOAT16, scratch)
    for form in forms:
        with report.attempt(form.name):
            seconds = _measure(report, form, scratch)
            for work, baseline_seconds in baseline.items():
                ratio = baseline_seconds / seconds[work]
                report.figure(f"{form.name}, {work}", ratio, "x bfloat16", at_least=form.targets.get(work))


def run(report: Report, scratch: Path) -> None:
    compare_with_bfloat16(report, _quantized_forms(report.is_tiny), scratch)
