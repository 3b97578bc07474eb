"""The device's two ceilings, and how near the step loop and the attention kernel come to them."""

import itertools
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

from despina.engine.checkpoint import Checkpoint
from despina.engine.core.request import Prompt, Request, Sampling
from despina.engine.lifetime import settle_collector
from despina.engine.models.registry import load_family
from despina.engine.ops.interface import AttentionBatch, PagedKV
from despina.engine.runner.graphs import cuda_recorder
from despina.engine.settings import Settings
from despina.engine.step_loop import StepLoop, load_step_loop
from tests.support.replays import run_again

GREEDY, NUCLEUS = Sampling(), Sampling(temperature=0.6, top_p=0.9)
_request_ids = itertools.count()


def seconds_of(work: Callable[[], object], device: torch.device, repeats: int = 20) -> float:
    """The median. On a GPU the calls are one graph, as in a decode step, so launching them costs nothing."""

    def batch() -> None:
        for _ in range(repeats):
            work()

    record = cuda_recorder() if device.type == "cuda" else run_again
    replay, times = record(batch, 1), []
    for _ in range(6):
        start = time.perf_counter()
        replay(1)
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) / repeats


def ceilings(device: torch.device, dtype: torch.dtype, side: int) -> tuple[float, float]:
    """Bytes a second of a copy, read and written, and operations a second of a square product."""
    source, target = torch.empty(2, 8 * side * side, dtype=dtype, device=device)
    left, right, product = torch.randn(3, side, side, dtype=dtype, device=device)
    bandwidth = 2 * source.nbytes / seconds_of(lambda: target.copy_(source), device)
    return bandwidth, 2 * side**3 / seconds_of(lambda: torch.mm(left, right, out=product), device)


def add_request(loop: StepLoop, length: int, max_tokens: int, sampling: Sampling = GREEDY) -> None:
    request_id, vocabulary = next(_request_ids), range(loop.runner.model.decoder.spec.vocab_size)
    prompt = Prompt(random.Random(request_id).choices(vocabulary, k=length))
    loop.scheduler.add(Request(request_id, prompt, max_tokens, sampling))


def token_times(loop: StepLoop) -> list[float]:
    """Runs until nothing is left. Each time is from the start."""
    start, times = time.perf_counter(), []
    while loop.scheduler.has_work:
        count = len(loop.step().rows)
        times += [time.perf_counter() - start] * count
    return times


def one_stream(loop: StepLoop, num_tokens: int, sampling: Sampling) -> tuple[float, float]:
    """Tokens a second, and the bytes of weights that each reads."""
    add_request(loop, 32, num_tokens, sampling)
    times, model = token_times(loop)[num_tokens // 8 :], loop.runner.model
    unread = model.decoder.embed_tokens.weight.numel() if model.decoder.lm_head else 0
    return (len(times) - 1) / (times[-1] - times[0]), (
        model.num_decoder_weights - unread
    ) * model.dtype.itemsize


def prefill(loop: StepLoop, length: int) -> tuple[float, float]:
    """Seconds, and the operations of the layers' products and of causal attention."""
    times, decoder = [], loop.runner.model.decoder
    for _ in range(6):
        add_request(loop, length, max_tokens=1)
        times += token_times(loop)
    spec = decoder.spec
    num_weights = loop.runner.model.num_decoder_weights - spec.vocab_size * spec.hidden_size * (
        2 - spec.tied_head
    )
    attention = 2 * length**2 * spec.num_heads * spec.head_size * spec.num_layers
    return statistics.median(times[1:]), 2 * num_weights * length + attention


def decode_attention(loop: StepLoop, num_requests: int, length: int) -> float:
    """Bytes of KV a second, from blocks in random order."""
    model, block_size = loop.runner.model, loop.runner.pool.block_size
    spec, like = model.decoder.spec, {"device": model.device, "dtype": model.dtype}
    width = length // block_size
    cache = PagedKV(
        *torch.randn(2, num_requests * width, block_size, spec.num_kv_heads, spec.head_size, **like)
    )
    counting = torch.arange(num_requests + 1, dtype=torch.int32, device=model.device)
    zeros, blocks = 0 * counting[1:], torch.randperm(num_requests * width).to(counting)
    batch = AttentionBatch(
        counting, zeros, zeros + length, blocks, counting[:-1] * width, num_requests, 1, length
    )
    queries = torch.randn(num_requests, spec.num_heads, spec.head_size, **like)
    seconds = seconds_of(lambda: model.ops.attend(queries, cache, batch, 0.1, None), model.device)
    return 2 * cache.keys.nbytes / seconds


@torch.inference_mode()
def measure(folder: Path, is_tiny: bool) -> None:
    length, num_requests, context = (64, 4, 64) if is_tiny else (4096, 64, 2048)
    settings = Settings(
        model=str(folder), load_format="dummy", max_num_seqs=8, num_gpu_blocks_override=2 * length // 16
    )
    loop = load_step_loop(load_family(Checkpoint.open(settings)), settings, "auto")
    settle_collector()  # as the engine process does
    model = loop.runner.model
    bandwidth, rate = ceilings(model.device, model.dtype, 256 if is_tiny else 8192)
    print(f"Copy bandwidth: {bandwidth / 1e9:,.0f} GB/s. Matrix rate: {rate / 1e12:,.2f} TFLOP/s")
    for label, sampling, target in (("greedy", GREEDY, " (target 75%)"), ("top-p", NUCLEUS, "")):
        speed, num_bytes = one_stream(loop, 16 if is_tiny else 256, sampling)
        share = speed * num_bytes / bandwidth
        print(f"One stream, {label}: {speed:,.1f} tok/s, {share:.0%} of the bandwidth{target}")
    share = decode_attention(loop, num_requests, context) / bandwidth
    print(f"Decode attention, {num_requests} x {context} tokens: {share:.0%} of the bandwidth (target 80%)")
    seconds, operations = prefill(loop, length)
    share = operations / seconds / rate
    print(
        f"Prefill of {length} tokens: {1000 * seconds:,.1f} ms, {share:.0%} of the matrix rate (target 60%)"
    )
