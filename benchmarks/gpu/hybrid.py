"""Time one stream of Qwen3.5-35B-A3B in bfloat16, against the device's bandwidth."""

from pathlib import Path

import torch

from benchmarks.gpu.limits import decode_seconds, start_core, step_bytes
from benchmarks.gpu.report import Report
from benchmarks.gpu.shapes import write_checkpoint
from benchmarks.gpu.timing import measure_ceilings
from despina.engine.config.settings import Settings


def settings_of(scratch: Path, is_tiny: bool) -> Settings:
    """The weights take 65 GiB, so the pool is only for a few streams."""
    return Settings(
        model=str(write_checkpoint("qwen3_5_moe", scratch, is_tiny)),
        model_impl="despina",
        load_format="dummy",
        limit_mm_per_prompt={"image": 0, "video": 0},
        max_model_len=1024,
        max_num_seqs=4,
        kv_cache_memory_bytes=16 << 20 if is_tiny else 2 << 30,
    )


def run(report: Report, scratch: Path) -> None:
    ceilings = measure_ceilings(report)
    torch.cuda.empty_cache()
    core = start_core(settings_of(scratch, report.is_tiny))
    name = "Qwen3.5-35B-A3B, one stream"
    with report.attempt(name):
        seconds = decode_seconds(core, [32], 16 if report.is_tiny else 256)
        share = 100 * step_bytes(core) / seconds / ceilings.bandwidth
        report.figure(name, share, "% of bandwidth", at_least=65)
        report.figure(f"{name}, speed", 1 / seconds, "tok/s")
