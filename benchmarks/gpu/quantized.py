"""Time Llama 3.1 8B with quantised weights, against the same in bfloat16."""

import gc
from pathlib import Path

import torch

from benchmarks.gpu.limits import decode_seconds, first_token_seconds, load_core
from benchmarks.gpu.report import Report

_W4A16 = {"weights": {"num_bits": 4, "group_size": 128, "strategy": "group"}}
_CHECKPOINT = {"quant_method": "compressed-tensors", "config_groups": {"all": _W4A16}}
# Settings, and the targets for one stream and for prefill.
_WAYS = {
    "bfloat16": ({}, None, None),
    "FP8": ({"quantization": "fp8"}, 1.6, 1.4),
    "W4A16": ({"hf_overrides": {"quantization_config": _CHECKPOINT}}, 2.3, None),
}


def run(report: Report, scratch: Path) -> None:
    (num_tokens, length), seconds = (16, 64) if report.is_tiny else (256, 4096), {}
    for way, (settings, *targets) in _WAYS.items():
        with report.attempt(way):
            core = load_core("llama", scratch, report.is_tiny, num_blocks=1024, **settings)
            seconds[way] = decode_seconds(core, [32], num_tokens), first_token_seconds(core, [], length, 5)
            report.figure(f"{way}, one stream, speed", 1 / seconds[way][0], "tok/s")
            report.figure(f"{way}, prefill of 4k, time", 1000 * seconds[way][1], "ms")
            for at, work in enumerate(("one stream", "prefill of 4k") if settings else ()):
                ratio = seconds["bfloat16"][at] / seconds[way][at]
                report.figure(f"{way}, {work}", ratio, "x bfloat16", at_least=targets[at])
            del core
            gc.unfreeze(), gc.collect(), torch.cuda.empty_cache()
