"""Check and time the copies of KV blocks to and from host memory, against the rate of one plain copy."""

import random
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu.report import Report
from benchmarks.gpu.timing import DEVICE, DTYPE, HAS_GPU, median_seconds
from despina.engine.kv_cache.copy_jobs import BlockAndSlot, CopyJob, LoadFromHost, StoreToHost
from despina.engine.kv_cache.pool import KVLayout, KVPool
from despina.engine.kv_cache.spec import AttentionLayer, AttentionSpec
from despina.engine.runner.connector import OpenJobs
from despina.engine.runner.gpu_copier import GpuCopier
from despina.engine.runner.host_memory import CpuCopier, HostMemory

_TARGET = 80  # per cent of a plain copy's rate
_LLAMA_LAYERS = [AttentionLayer(AttentionSpec(num_heads=32, num_kv_heads=8, head_size=128))] * 32


def _plain_rates(num_bytes: int) -> tuple[float, float]:
    """Return the bytes a second of one copy to pinned memory, and of one from there."""
    on_host = torch.zeros(num_bytes, dtype=torch.uint8, pin_memory=HAS_GPU)
    on_device = torch.zeros(num_bytes, dtype=torch.uint8, device=DEVICE)
    seconds_out = median_seconds(lambda: on_host.copy_(on_device, non_blocking=True))
    seconds_in = median_seconds(lambda: on_device.copy_(on_host, non_blocking=True))
    return num_bytes / seconds_out, num_bytes / seconds_in


def _carry_out(jobs: OpenJobs, job: CopyJob) -> None:
    """Run `job` to its end, as an engine does that has no other work."""
    jobs.start([job])
    while jobs:
        jobs.take_ended(is_idle=True)


def _check_round_trip(jobs: OpenJobs, pool: KVPool, pairs: list[BlockAndSlot]) -> None:
    """Store in both ways, overwrite the pool, and load each slot into another block."""
    pool.cells.normal_()
    blocks = [pair.block for pair in pairs]
    expected = pool.block_bytes[:, blocks]
    half = len(pairs) // 2
    _carry_out(jobs, StoreToHost(0, urgent=pairs[:half], pairs=pairs[half:]))
    pool.cells.zero_()
    targets = blocks[::-1]
    _carry_out(jobs, LoadFromHost(0, list(map(BlockAndSlot, targets, (pair.slot for pair in pairs)))))
    if not torch.equal(pool.block_bytes[:, targets], expected):
        raise ValueError("the blocks that came back differ from those that were stored")


@torch.inference_mode()
def run(report: Report, scratch: Path) -> None:
    """Move 32k tokens of Llama 3.1 8B, whose blocks and slots are scattered as after long use."""
    num_moved = 4 if report.is_tiny else 2048
    layout = KVLayout(_LLAMA_LAYERS, block_size=16, dtype=DTYPE)
    num_bytes = num_moved * layout.bytes_per_block
    rate_out, rate_in = _plain_rates(num_bytes // 4)
    report.figure("A plain copy to the host", rate_out / 1e9, "GB/s")
    report.figure("A plain copy to the device", rate_in / 1e9, "GB/s")

    pool = KVPool(layout, 4 * num_moved, DEVICE)
    num_slots = 2 * num_moved
    rng = random.Random(0)
    blocks = rng.sample(range(pool.num_blocks), num_moved)
    pairs = list(map(BlockAndSlot, blocks, rng.sample(range(num_slots), num_moved)))
    timed = {
        "Blocks to the host, before a step": (StoreToHost(0, urgent=pairs, pairs=[]), rate_out),
        "Blocks to the host, before a load": (StoreToHost(0, urgent=[], pairs=pairs), rate_out),
        "Blocks from the host": (LoadFromHost(0, pairs), rate_in),
    }
    copier_type = GpuCopier if HAS_GPU else CpuCopier
    with closing(OpenJobs(num_ranks=1)) as jobs:
        jobs.connectors.append(HostMemory(copier_type(pool, num_slots)))
        with report.attempt("Blocks to the host and back"):
            _check_round_trip(jobs, pool, pairs)
        for name, (job, plain_rate) in timed.items():
            with report.attempt(name):
                rate = num_bytes / median_seconds(partial(_carry_out, jobs, job))
                report.figure(name, 100 * rate / plain_rate, "% of a plain copy", at_least=_TARGET)
