"""Time whole steps of Qwen3-30B-A3B against the device's ceilings, and Qwen3-Next's recurrent op."""

from pathlib import Path

import torch

from benchmarks.gpu.limits import (
    decode_seconds,
    first_token_seconds,
    load_core,
    prefill_operations,
    step_bytes,
)
from benchmarks.gpu.report import Report
from benchmarks.gpu.timing import DEVICE, DTYPE, HAS_GPU, kernel_seconds, measure_ceilings
from despina.engine.ops.interface import PagedState, StateBatch
from despina.engine.ops.reference import REFERENCE_OPS


def scan_seconds(num_seqs: int, length: int, size: int) -> float:
    """Time one layer's gated delta rule, with 32 heads of `size`, on `num_seqs` chunks of `length`."""
    ops = REFERENCE_OPS
    if HAS_GPU:
        from despina.engine.ops.cuda.kernels import KERNEL_OPS as ops
    rows = torch.arange(num_seqs * length, dtype=torch.int32, device=DEVICE)
    names, first_rows = rows // length + 1, rows[::length].contiguous()
    lengths, rows_left = torch.full_like(first_rows, length), length - 1 - rows % length
    batch = StateBatch(first_rows, lengths, names, names, rows_left, rows, length)
    state = PagedState(torch.zeros(num_seqs, 32, size, size, device=DEVICE), 0)
    heads = torch.randn(len(rows), 64, size, device=DEVICE, dtype=DTYPE).split([16, 16, 32], dim=1)
    rates = torch.rand(len(rows), 32, device=DEVICE)
    log_decays = -rates
    return kernel_seconds(lambda _: ops.scan(*heads, log_decays, rates, True, state, batch), num_calls=4)


def run(report: Report, scratch: Path) -> None:
    is_tiny, ceilings = report.is_tiny, measure_ceilings(report)
    length, size, num_tokens = (64, 8, 16) if is_tiny else (4096, 128, 256)
    with report.attempt(name := "Gated delta rule, one layer"):
        share = 100 * 2 * 64 * 32 * size**2 * 4 / scan_seconds(64, 1, size) / ceilings.bandwidth
        report.figure(f"{name}, 64 decodes", share, "% of bandwidth")
        report.figure(f"{name}, a prompt of 4k", 1000 * scan_seconds(1, length, size), "ms")
    core = load_core("qwen3_moe", scratch, is_tiny, num_blocks=2048)
    with report.attempt(name := "Qwen3-30B-A3B, one stream"):
        seconds = decode_seconds(core, [32], num_tokens)
        report.figure(
            name, 100 * step_bytes(core) / seconds / ceilings.bandwidth, "% of bandwidth", at_least=60
        )
        report.figure(f"{name}, speed", 1 / seconds, "tok/s")
    with report.attempt(name := "Qwen3-30B-A3B, 64 streams"):
        report.figure(name, 64 / decode_seconds(core, [32] * 64, num_tokens), "tok/s")
    with report.attempt(name := "Qwen3-30B-A3B, prefill of 4k"):
        seconds = first_token_seconds(core, [], length, 5)
        share = 100 * prefill_operations(core, length) / seconds / ceilings.matrix_rate
        report.figure(name, share, "% of matrix rate", at_least=50)
        report.figure(f"{name}, time", 1000 * seconds, "ms")
