"""Time whole steps of Llama 3.1 8B, and say how near they come to the device's ceilings."""

import itertools
import random
import statistics
import time
from pathlib import Path

from benchmarks.gpu.report import Report
from benchmarks.gpu.shapes import write_checkpoint
from benchmarks.gpu.timing import measure_ceilings
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import Settings
from despina.engine.executor.core import EngineCore
from despina.engine.models.registry import load_family
from despina.engine.request import Prompt, Request, Sampling
from despina.engine.startup.engine_core import load_engine_core
from despina.engine.system.lifetime import freeze_gc

GREEDY, NUCLEUS = Sampling(), Sampling(temperature=0.6, top_p=0.9)
_request_ids, _random = itertools.count(), random.Random(0)


def random_tokens(core: EngineCore, count: int) -> list[int]:
    return _random.choices(range(core.runner.model.decoder.spec.vocab_size), k=count)


def run_requests(
    core: EngineCore, prompts: list[list[int]], max_tokens: int, sampling: Sampling = GREEDY
) -> list[tuple[float, int]]:
    """Run `prompts` to their end. Return when each step gave tokens, from the start, and how many."""
    if core.scheduler.has_work:
        raise RuntimeError("an earlier failure has left requests in the loop")
    start, steps = time.perf_counter(), []
    for token_ids in prompts:
        core.scheduler.add(Request(next(_request_ids), Prompt(token_ids), max_tokens, sampling))
    while core.scheduler.has_work:
        output = core.step()
        if output.failures:
            raise next(iter(output.failures.values()))
        if output.rows:
            steps.append((time.perf_counter() - start, len(output.rows)))
    return steps


def decode_seconds(
    core: EngineCore, lengths: list[int], max_tokens: int, sampling: Sampling = GREEDY
) -> float:
    """Return the mean time of a step in which requests with prompts of all these `lengths` decode."""
    steps = run_requests(core, [random_tokens(core, length) for length in lengths], max_tokens, sampling)
    times = [seconds for seconds, count in steps if count == len(lengths)]
    times = times[len(times) // 8 :]  # the first may compile
    return (times[-1] - times[0]) / (len(times) - 1)


def first_token_seconds(core: EngineCore, cached: list[int], num_new: int, repeats: int) -> float:
    """Return the median time to the first token, for `num_new` tokens after a `cached` prefix."""
    times, counts = [], core.scheduler.counts
    if cached:
        run_requests(core, [cached], max_tokens=1)
    for _ in range(1 + repeats):
        num_before = counts.num_cached_tokens
        ((seconds, _),) = run_requests(core, [cached + random_tokens(core, num_new)], max_tokens=1)
        if (num_reused := counts.num_cached_tokens - num_before) != len(cached):
            raise ValueError(f"{num_reused} tokens came from the prefix cache, not {len(cached)}")
        times.append(seconds)
    return statistics.median(times[1:])


def _num_weights(core: EngineCore) -> tuple[int, int]:
    """Count the weights of the layers that one token passes, and those of the head."""
    spec = core.runner.model.decoder.spec
    head = spec.vocab_size * spec.hidden_size
    return core.runner.model.flops_per_token // 2 - head * (1 if spec.tied_head else 2), head


def step_bytes(core: EngineCore) -> int:
    """Count the bytes of weights that one stream's step reads."""
    return sum(_num_weights(core)) * core.runner.model.dtype.itemsize


def prefill_operations(core: EngineCore, length: int) -> int:
    """Count the operations of the layers' products and of causal attention."""
    spec = core.runner.model.decoder.spec
    attention = 2 * length**2 * spec.num_heads * spec.head_size * spec.num_layers
    return 2 * _num_weights(core)[0] * length + attention


def start_core(settings: Settings) -> EngineCore:
    core = load_engine_core(load_family(Checkpoint.open(settings)), settings, "auto")
    freeze_gc()  # as the engine process does
    return core


def load_core(name: str, scratch: Path, is_tiny: bool, num_blocks: int, **more: object) -> EngineCore:
    usual = {
        "model": str(write_checkpoint(name, scratch, is_tiny)),
        "load_format": "dummy",
        "max_num_seqs": 64,
        "num_gpu_blocks_override": 512 if is_tiny else num_blocks,
    }
    return start_core(Settings(**usual | more))


def run(report: Report, scratch: Path) -> None:
    is_tiny = report.is_tiny
    k = 16 if is_tiny else 1024
    ceilings = measure_ceilings(report)
    core = load_core("llama", scratch, is_tiny, num_blocks=8192)  # the uneven batch fits with room to decode
    for label, sampling in (("greedy", GREEDY), ("top-p", NUCLEUS)):
        with report.attempt(name := f"One stream, {label}"):
            seconds = decode_seconds(core, [32], 16 if is_tiny else 256, sampling)
            share = 100 * step_bytes(core) / seconds / ceilings.bandwidth
            report.figure(name, share, "% of bandwidth", at_least=80)
            report.figure(f"{name}, speed", 1 / seconds, "tok/s")
    for size, repeats, target in ((4, 5, 70), (32, 3, 60)):
        with report.attempt(name := f"Prefill of {size}k"):
            seconds = first_token_seconds(core, [], size * k, repeats)
            share = 100 * prefill_operations(core, size * k) / seconds / ceilings.matrix_rate
            report.figure(name, share, "% of matrix rate", at_least=target)
            report.figure(f"{name}, time", 1000 * seconds, "ms")
    with report.attempt(name := "A step of 63 contexts of 1k and one of 32k"):
        # The long one goes first, so that the others do not decode while it is being read.
        report.figure(name, 1000 * decode_seconds(core, [32 * k] + [k] * 63, 16 if is_tiny else 256), "ms")
    with report.attempt(name := "First token for 30 new tokens on 32k cached"):
        report.figure(name, 1000 * first_token_seconds(core, random_tokens(core, 32 * k), 30, 9), "ms")
    with report.attempt(name := "First token for a prompt of 30 tokens"):
        report.figure(name, 1000 * first_token_seconds(core, [], 30, 9), "ms")
