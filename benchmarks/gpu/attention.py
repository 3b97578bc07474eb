"""Time the paged attention kernel alone, at Llama 3.1 8B's shapes, beside other libraries' kernels."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.gpu.attention_inputs import AttentionInputs, Heads, require_close
from benchmarks.gpu.attention_peers import PeerCall, installed_peers
from benchmarks.gpu.report import Report
from benchmarks.gpu.timing import DEVICE, DTYPE, HAS_GPU, Ceilings, kernel_seconds, measure_ceilings
from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.interface import AttentionBatch, KeyRanges, Ops
from tests.support.emulated_gpu import emulated_kernels
from tests.support.shapes import real_shapes

K = 1024
_NUM_LAYERS = 8  # the smallest decode row then reads 1 GiB before it comes back to a key


class Row(NamedTuple):
    name: str
    sequences: list[tuple[int, int]]  # (queries, keys)
    tiny_sequences: list[tuple[int, int]]
    is_prefill: bool = False  # bound by arithmetic, not by memory


ROWS = [
    Row("64 contexts of 2k", [(1, 2 * K)] * 64, [(1, 32)] * 2),
    Row("63 contexts of 1k and one of 32k", [(1, K)] * 63 + [(1, 32 * K)], [(1, 16)] * 2 + [(1, 300)]),
    Row("30 new tokens on 32k cached", [(30, 32 * K + 30)], [(3, 303)]),
    Row("a prompt of 4k", [(4 * K, 4 * K)], [(40, 40)], is_prefill=True),
    Row("the last 8k of a prompt of 32k", [(8 * K, 32 * K)], [(20, 80)], is_prefill=True),
]


def our_attention(ops: Ops, inputs: AttentionInputs) -> Callable[[int], Tensor]:
    """Prepare a step's attention as the runner does, and return the call for a layer."""
    key_ends = np.array(
        [end + 1 for queries, keys in inputs.sequences for end in range(keys - queries, keys)]
    )
    table_starts = np.cumsum([0, *map(len, inputs.tables[:-1])])
    ranges = KeyRanges(np.cumsum([0, *inputs.query_counts]), 0 * key_ends, key_ends, table_starts)
    planner = ops.planner_for(replace(real_shapes(128, DTYPE, DEVICE), **inputs.heads._asdict()))
    block_ids = torch.cat(inputs.tables).cpu().numpy()
    batch = AttentionBatch.from_host(
        ranges, block_ids, planner, lambda array: torch.from_numpy(array).to(DEVICE)
    )
    return lambda layer: ops.attend(inputs.queries, inputs.layers[layer], batch, inputs.scale, None)


class Measured(NamedTuple):
    inputs: AttentionInputs
    output: Tensor
    seconds: float


def _seconds_of(call: Callable[[int], object], inputs: AttentionInputs) -> float:
    return kernel_seconds(lambda index: call(index % len(inputs.layers)))


def _measure_ours(
    report: Report, row: Row, inputs: AttentionInputs, ops: Ops, ceilings: Ceilings
) -> Measured:
    call, name = our_attention(ops, inputs), f"Attention, {row.name}"
    inputs.check(output := call(0))
    seconds = _seconds_of(call, inputs)
    if row.is_prefill:
        report.figure(name, 100 * inputs.num_operations / seconds / ceilings.matrix_rate, "% of matrix rate")
    else:
        report.figure(
            name, 100 * inputs.kv_bytes / seconds / ceilings.bandwidth, "% of bandwidth", at_least=80
        )
    report.figure(f"{name}, time", 1e6 * seconds, "us")
    return Measured(inputs, output, seconds)


def measure_peer(
    report: Report, name: str, prepare: Callable[[AttentionInputs], PeerCall], ours: Measured
) -> None:
    """Time a peer, once its output has been found to agree with ours."""
    with report.attempt_peer(name):
        call = prepare(ours.inputs)
        require_close(torch.cat(call(0)), ours.output, "ours")
        seconds = _seconds_of(call, ours.inputs)
        report.figure(f"{name}, time", 1e6 * seconds, "us")
        report.figure(name, seconds / ours.seconds, "times our time")


def run(report: Report, scratch: Path) -> None:
    with torch.inference_mode(), nullcontext() if HAS_GPU else emulated_kernels():
        _measure(report)


def _measure(report: Report) -> None:
    is_tiny = report.is_tiny
    ops, ceilings, measured = KERNEL_OPS, measure_ceilings(report), {}
    heads = Heads(4, 2, 16) if is_tiny else Heads(32, 8, 128)
    for row in ROWS:
        with report.attempt(f"Attention, {row.name}"):
            inputs = AttentionInputs(row.tiny_sequences if is_tiny else row.sequences, heads, _NUM_LAYERS)
            measured[row.name] = _measure_ours(report, row, inputs, ops, ceilings)
    # After all of ours, since a peer's fault can leave the GPU unusable for this process.
    for peer, prepare in installed_peers().items():
        for name, ours in measured.items():
            measure_peer(report, f"{peer}, {name}", prepare, ours)
