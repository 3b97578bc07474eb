"""Time latent and indexed attention alone, as on one of eight ranks of DeepSeek-V3 and V3.2."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.gpu.attention_inputs import BLOCK_SIZE, require_close
from benchmarks.gpu.report import Report
from benchmarks.gpu.timing import DEVICE, DTYPE, HAS_GPU, Ceilings, kernel_seconds, measure_ceilings
from despina.engine.kv_cache.inputs import StepCache
from despina.engine.kv_cache.kinds.latent import LatentAttention
from despina.engine.kv_cache.spec import AttentionLayer, AttentionSpec
from despina.engine.layers import latent_attention
from despina.engine.layers.linear import Linear, frozen_parameter
from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.interface import MAX_SHORT_CHUNK, AttentionBatch, KeyRanges, Ops, PagedKV, Selection
from despina.engine.ops.reference import REFERENCE_OPS
from tests.support.emulated_gpu import emulated_kernels
from tests.support.shapes import real_shapes

K = 1024
_NUM_LAYERS = 8  # so that no call finds its keys still in the L2 cache
_LATENT_TARGET = 70  # percent of the bandwidth


class Sizes(NamedTuple):
    spec: AttentionSpec
    index_heads: int
    index_size: int
    top_k: int
    decodes: dict[str, list[int]]  # the keys of each sequence, by the row's name
    prompt_length: int


_REAL = Sizes(
    spec=AttentionSpec(16, 1, 576, LatentAttention(512, 128, 128)),
    index_heads=64,
    index_size=128,
    top_k=2 * K,
    decodes={
        "64 contexts of 8k": [8 * K] * 64,
        "63 contexts of 2k and one of 128k": [2 * K] * 63 + [128 * K],
    },
    prompt_length=8 * K,
)
_TINY = Sizes(
    spec=AttentionSpec(2, 1, 48, LatentAttention(32, 16, 16)),
    index_heads=2,
    index_size=16,
    top_k=16,
    decodes=dict(zip(_REAL.decodes, [[40] * 2, [20, 300]], strict=True)),
    prompt_length=MAX_SHORT_CHUNK + 1,
)


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


class Step:
    """A step's batch, for `sequences` of (queries, keys), and several layers' latents in shuffled blocks."""

    def __init__(self, spec: AttentionSpec, sequences: list[tuple[int, int]]) -> None:
        widths = [-(-num_keys // BLOCK_SIZE) for _, num_keys in sequences]
        key_ends = np.concatenate([np.arange(keys - queries, keys) + 1 for queries, keys in sequences])
        query_starts = np.cumsum([0, *(queries for queries, _ in sequences)])
        ranges = KeyRanges(query_starts, 0 * key_ends, key_ends, np.cumsum([0, *widths[:-1]]))
        self.num_blocks = sum(widths)
        self.num_tokens = len(key_ends)
        self.num_pairs = int(key_ends.sum())  # of a query and a key that it sees
        self.scale = spec.head_size**-0.5
        planner = KERNEL_OPS.planner_for(spec.fit(real_shapes(128, DTYPE, DEVICE)))
        block_ids = np.random.default_rng(0).permutation(self.num_blocks)
        self.batch = AttentionBatch.from_host(
            ranges, block_ids, planner, lambda array: torch.from_numpy(array).to(DEVICE)
        )
        self.pools = self.pages(spec.head_size)

    def pages(self, width: int) -> Tensor:
        return _normal(_NUM_LAYERS, self.num_blocks, BLOCK_SIZE, 1, width)


def _checked_seconds(call: Callable[[Ops, int], Tensor]) -> float:
    """Time a call for a layer, once its output has been found to agree with the reference ops'."""
    require_close(call(KERNEL_OPS, 0), call(REFERENCE_OPS, 0), "the reference")
    return kernel_seconds(lambda index: call(KERNEL_OPS, index % _NUM_LAYERS))


def _latent_decodes(report: Report, name: str, sizes: Sizes, step: Step, ceilings: Ceilings) -> None:
    spec = sizes.spec
    latent_queries = _normal(step.num_tokens, spec.num_heads, spec.kind.latent_size)
    rotary_queries = _normal(step.num_tokens, spec.num_heads, spec.head_size - spec.kind.latent_size)

    def call(ops: Ops, layer: int) -> Tensor:
        return ops.attend_latents(latent_queries, rotary_queries, step.pools[layer], step.batch, step.scale)

    seconds = _checked_seconds(call)
    rate = step.num_pairs * spec.head_size * DTYPE.itemsize / seconds
    report.figure(name, 100 * rate / ceilings.bandwidth, "% of bandwidth", at_least=_LATENT_TARGET)
    report.figure(f"{name}, time", 1e6 * seconds, "us")


def _latent_prompt(report: Report, name: str, sizes: Sizes, step: Step, ceilings: Ceilings) -> None:
    """The time includes the expansion of the latents, and the operations do not."""
    spec = sizes.spec
    kind = spec.kind
    up = Linear(kind.latent_size, spec.num_heads * (kind.key_size + kind.value_size), bias=False)
    up.weight = frozen_parameter(_normal(*up.weight.shape) * kind.latent_size**-0.5)
    projection = latent_attention.UpProjection(up, kind)
    plain = _normal(step.num_tokens, spec.num_heads, kind.key_size)
    rotary = _normal(step.num_tokens, spec.num_heads, spec.head_size - kind.latent_size)
    queries = latent_attention.LatentQueries(plain, rotary, step.scale)
    batch = replace(step.batch, long_chunks=(range(step.num_tokens),))

    def call(ops: Ops, layer: int) -> Tensor:
        pages = PagedKV(step.pools[layer], step.pools[layer])
        cache = StepCache(pages, slots=None, batch=batch, arrays=None, scales=(1.0, 1.0))
        return latent_attention.attend(ops, projection, queries, cache)

    seconds = _checked_seconds(call)
    rate = step.num_pairs * AttentionLayer(spec).flops_per_key / seconds
    report.figure(name, 100 * rate / ceilings.matrix_rate, "% of matrix rate")


def _indexed(report: Report, name: str, sizes: Sizes, step: Step, ceilings: Ceilings) -> None:
    spec = sizes.spec
    selection = Selection(sizes.top_k)
    # Small integers have exact scores, so that both implementations choose the same keys.
    index_pages = step.pages(sizes.index_size).round()
    index_queries = _normal(step.num_tokens, sizes.index_heads, sizes.index_size).round()
    weights = _normal(step.num_tokens, sizes.index_heads).round()
    queries = _normal(step.num_tokens, spec.num_heads, spec.head_size)

    def call(ops: Ops, layer: int) -> Tensor:
        chosen = ops.choose_keys(index_queries, weights, index_pages[layer], step.batch, selection)
        pages = PagedKV(step.pools[layer], step.pools[layer])
        return ops.attend_chosen(queries, pages, chosen, step.scale, spec.kind.latent_size)

    seconds = _checked_seconds(call)
    report.figure(f"{name}, time", 1e6 * seconds, "us")
    if step.batch.max_queries == 1:
        key_ends = step.batch.key_ends
        num_scored = int(key_ends[key_ends > sizes.top_k].sum())
        num_chosen = int(key_ends.clamp(max=sizes.top_k).sum())
        num_bytes = (num_scored * sizes.index_size + num_chosen * spec.head_size) * DTYPE.itemsize
        report.figure(name, 100 * num_bytes / seconds / ceilings.bandwidth, "% of bandwidth")


def run(report: Report, scratch: Path) -> None:
    sizes = _TINY if report.is_tiny else _REAL
    rows = []
    for name, contexts in sizes.decodes.items():
        sequences = [(1, num_keys) for num_keys in contexts]
        rows.append((f"Latent attention, {name}", _latent_decodes, sequences))
        rows.append((f"Indexed attention, {name}", _indexed, sequences))
    prompt = [(sizes.prompt_length, sizes.prompt_length)]
    rows.append(("Latent attention, a prompt of 8k", _latent_prompt, prompt))
    rows.append(("Indexed attention, a prompt of 8k", _indexed, [(20, 40)] if report.is_tiny else prompt))
    with torch.inference_mode(), nullcontext() if HAS_GPU else emulated_kernels():
        ceilings = measure_ceilings(report)
        for name, measure, sequences in rows:
            with report.attempt(name):
                measure(report, name, sizes, Step(sizes.spec, sequences), ceilings)
