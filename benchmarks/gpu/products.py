"""Time each quantised product alone: our kernel, the same in bfloat16, and other libraries' kernels.

A contender has packed a case's weights. Given inputs, it returns the call to time. Outside kernels are timed
for any number of rows, not only where they serve, so the figures show whether their thresholds are right.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu.product_inputs import GATE, SCHEMES, ExpertsCase, ExpertSizes, LinearCase, random_rows
from benchmarks.gpu.product_peers import Call, experts_peers, in_turn, linear_peers, routed_in_turn
from benchmarks.gpu.report import Report
from benchmarks.gpu.timing import DTYPE, HAS_GPU, kernel_seconds, measure_ceilings
from despina.engine.ops.interface import ExpertWeights, Ops
from despina.engine.ops.reference import REFERENCE_OPS

LLAMA_SHAPES = {"qkv": (6144, 4096), "o": (4096, 4096), "gate and up": (28672, 4096), "down": (4096, 14336)}
LINEAR_FORMS = ("FP8 by row", "FP8 by block", "W4A16")
EXPERTS = {
    ("Qwen3-30B-A3B", "FP8 by row"): ExpertSizes(count=128, top_k=8, hidden_size=2048, mlp_size=768),
    ("Qwen3.5-35B-A3B", "FP8 by block"): ExpertSizes(count=256, top_k=8, hidden_size=2048, mlp_size=512),
    ("gpt-oss-120b", "MXFP4"): ExpertSizes(count=128, top_k=4, hidden_size=2880, mlp_size=2880),
}
_TINY_EXPERTS = ExpertSizes(count=4, top_k=2, hidden_size=256, mlp_size=128)
PAST_THE_CACHE = 200 << 20  # bytes: four times an H100's L2
_TOLERANCE = 0.1  # experts round their inputs to FP8 twice, and lose about 3% each time


class Measured(NamedTuple):
    """One of our timings, with what a peer needs to repeat it."""

    name: str
    inputs: tuple[Any, ...]
    expected: Tensor  # of the first call, from bfloat16 weights
    seconds: float


class Race(NamedTuple):
    name: str
    case: LinearCase | ExpertsCase
    measured: list[Measured]


def _checked_seconds(call: Call, expected: Tensor) -> float:
    """Time `call`, once its first result has been found to agree with `expected`."""
    error = (call(0).float() - expected.float()).norm() / expected.float().norm()
    if not error <= _TOLERANCE:
        raise ValueError(f"it differs from the product in bfloat16 by {error:.2g}")
    return kernel_seconds(call)


def _measure(report: Report, name: str, ours: Callable, dense: Callable, inputs: tuple[Any, ...]) -> Measured:
    dense_call = dense(*inputs)
    expected = dense_call(0)
    seconds = _checked_seconds(ours(*inputs), expected)
    report.figure(f"{name}, time", 1e6 * seconds, "us")
    report.figure(name, kernel_seconds(dense_call) / seconds, "x bfloat16")
    return Measured(name, inputs, expected, seconds)


def measure_linear(report: Report, name: str, case: LinearCase, ops: Ops, row_counts: list[int]) -> Race:
    ours = in_turn([ops.pack_quantized(weight, None) for weight in case.weights])
    dense = in_turn([partial(F.linear, weight=weight.dequantize(DTYPE)) for weight in case.weights])
    measured = []
    for count in row_counts:
        x = random_rows(count, case.weights[0].shape[1])
        measured.append(_measure(report, f"{name}, batch of {count}", ours, dense, (x,)))
    return Race(name, case, measured)


def measure_experts(report: Report, name: str, case: ExpertsCase, ops: Ops, token_counts: list[int]) -> Race:
    def contender(up: ExpertWeights, down: ExpertWeights) -> Callable:
        packed = {"up": ops.pack_experts(up), "down": ops.pack_experts(down)}
        return routed_in_turn(partial(ops.experts, **packed, gate=GATE, first_expert=0))

    def widened(weights: ExpertWeights) -> ExpertWeights:
        return weights._replace(weight=weights.weight.dequantize(DTYPE))

    ours = contender(case.up, case.down)
    dense = contender(widened(case.up), widened(case.down))
    measured = []
    for count in token_counts:
        inputs = (random_rows(count, case.sizes.hidden_size), case.routings(count))
        measured.append(_measure(report, f"{name}, batch of {count}", ours, dense, inputs))
    return Race(name, case, measured)


def measure_peer(report: Report, peer: str, pack: Callable, race: Race) -> None:
    """Time a peer beside each of our timings in `race`, if it applies to those weights."""
    contender = None
    with report.attempt_peer(f"{peer}, {race.name}"):
        contender = pack(race.case)
    if contender is None:
        return
    for ours in race.measured:
        with report.attempt_peer(name := f"{peer}, {ours.name}"):
            seconds = _checked_seconds(contender(*ours.inputs), ours.expected)
            report.figure(name, seconds / ours.seconds, "times our time")


def _linear_races(report: Report, ops: Ops) -> list[Race]:
    shapes = {"qkv": (128, 256)} if report.is_tiny else LLAMA_SHAPES
    row_counts = [1, 20] if report.is_tiny else [1, 64, 256, 4096]
    total_bytes = 1 << 16 if report.is_tiny else PAST_THE_CACHE
    races = []
    for form in LINEAR_FORMS:
        for layer, shape in shapes.items():
            with report.attempt(name := f"Llama 8B's {layer} in {form}"):
                case = LinearCase.draw(SCHEMES[form], shape, total_bytes)
                races.append(measure_linear(report, name, case, ops, row_counts))
    return races


def _experts_races(report: Report, ops: Ops, bandwidth: float) -> list[Race]:
    token_counts = [1, 20] if report.is_tiny else [1, 64, 4096]
    races = []
    for (model, form), sizes in EXPERTS.items():
        with report.attempt(name := f"{model}'s experts in {form}"):
            case = ExpertsCase.draw(SCHEMES[form], _TINY_EXPERTS if report.is_tiny else sizes)
            race = measure_experts(report, name, case, ops, token_counts)
            share = 100 * case.bytes_per_token / race.measured[0].seconds / bandwidth
            report.figure(f"{name}, one stream", share, "% of bandwidth", at_least=60)
            races.append(race)
    return races


@torch.inference_mode()
def run(report: Report, scratch: Path) -> None:
    ops = REFERENCE_OPS
    if HAS_GPU:
        from despina.engine.ops.cuda.kernels import KERNEL_OPS as ops
    ceilings = measure_ceilings(report)
    linear_races = _linear_races(report, ops)
    experts_races = _experts_races(report, ops, ceilings.bandwidth)
    entries = [(*peer, race) for peer in linear_peers(ops).items() for race in linear_races]
    entries += [(*peer, race) for peer in experts_peers(ops).items() for race in experts_races]
    # After all of ours, since a peer's fault can leave the GPU unusable. Humming, which compiles, goes last.
    for peer, pack, race in sorted(entries, key=lambda entry: entry[0] == "Humming"):
        measure_peer(report, peer, pack, race)
