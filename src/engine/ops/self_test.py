"""Kernel self-tests: small seeded workloads, one for each op, that show whether two implementations agree."""

from collections.abc import Callable
from itertools import accumulate, product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops.interface import (
    SAMPLING_OPTIONS,
    AttentionBatch,
    ExpertWeights,
    KeyRanges,
    Ops,
    OpShapes,
    PagedKV,
    PagedState,
    StateBatch,
)
from despina.engine.ops.quantized_weight import FP8
from despina.engine.ops.reference import REFERENCE_OPS

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
_NUM_TOKENS = 5


class _Inputs:
    def __init__(self, shapes: OpShapes) -> None:
        self.shapes = shapes
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return self.rounded(torch.randn(shape, generator=self._generator))

    def rounded(self, x: Tensor) -> Tensor:
        return x.to(self.shapes.precision or self.shapes.dtype).to(self.shapes.device, self.shapes.dtype)

    def integers(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.shapes.device)

    def upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.shapes.device)

    def shuffled(self, count: int) -> list[int]:
        return torch.randperm(count, generator=self._generator).tolist()

    def cache(self, num_blocks: int) -> PagedKV:
        shape = (num_blocks, self.shapes.block_size, self.shapes.num_kv_heads, self.shapes.head_size)
        dtype = self.shapes.kv_dtype or self.shapes.precision or self.shapes.dtype
        return PagedKV(self.normal(*shape).to(dtype), self.normal(*shape).to(dtype))

    def projections(self) -> tuple[Tensor, ...]:
        heads = [self.shapes.num_heads, self.shapes.num_kv_heads, self.shapes.num_kv_heads]
        return self.normal(_NUM_TOKENS, sum(heads), self.shapes.head_size).split(heads, dim=1)

    def recurrent_step(self, sizes: tuple[int, ...], has_prompts: bool) -> tuple[PagedState, StateBatch]:
        """Make sequences that start anew, update their state in place, or save several states."""
        # Each one's source, and the length and target of each of its segments.
        sequences = [(0, [(1, 1)]), (3, [(1, 3)]), (5, [(1, 7)])]
        sequences += [(0, [(2, 9)]), (11, [(1, 11), (37, 13), (2, 15)])] * has_prompts
        lengths = [sum(length for length, _ in segments) for _, segments in sequences]
        rows = [
            (source, target, left)
            for source, segments in sequences
            for length, target in segments
            for left in reversed(range(length))
        ]
        arrays = ([0, *accumulate(lengths)], [*lengths, 0], *zip(*rows, strict=True), self.shuffled(16))
        first_rows, counts, sources, targets, rows_left, block_ids = (self.integers([*one]) for one in arrays)
        state = PagedState(self.normal(16, 2, *sizes).float()[:, 1], 1)
        return state, StateBatch(first_rows, counts, sources, targets, rows_left, block_ids, max(lengths))


def _test_norm(ops: Ops, inputs: _Inputs) -> list[Tensor]:
    def run(x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        style = inputs.shapes.norm_style
        size = x.shape[-1]
        weight = inputs.normal(size)
        bias = inputs.normal(size) if style.centred else None
        return ops.norm(x, residual, weight, bias, style)

    x, residual = (inputs.normal(_NUM_TOKENS, inputs.shapes.hidden_size) + 0.5 for _ in range(2))
    heads = inputs.projections()[:2] if inputs.shapes.qk_norm else ()
    return [*run(x, None), *run(x, residual), *(run(part, None)[0] for part in heads)]


def _test_activate(ops: Ops, inputs: _Inputs) -> list[Tensor]:
    shapes = inputs.shapes
    x = inputs.normal(_NUM_TOKENS, shapes.mlp_size * (2 if shapes.gated else 1))
    return [ops.activate(2 * x, shapes.activation, shapes.gated)]


def _test_rotate_and_store(ops: Ops, inputs: _Inputs) -> list[Tensor]:
    cache = inputs.cache(_NUM_TOKENS)
    slots = inputs.integers(inputs.shuffled(_NUM_TOKENS * inputs.shapes.block_size)[:_NUM_TOKENS])
    angles = inputs.normal(_NUM_TOKENS, inputs.shapes.rotary_size // 2).float()
    queries, keys, values = inputs.projections()
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=-1)
    if inputs.shapes.kv_dtype == FP8:  # at most one of a cosine and its sine, so that only FP8 rounds
        cos_sin = cos_sin.round() * (cos_sin.abs() > 0.75)
        values.copy_(values.float().pow(7).clamp(-9999, 9999))  # from below FP8's range to above it
    rotated = ops.rotate_and_store(queries, keys, values, cos_sin, slots, cache)
    return [rotated, *(part.to(rotated.dtype) for part in cache)]


def _test_attend(ops: Ops, inputs: _Inputs) -> list[Tensor]:
    def run(sequences: list[list[tuple[int, int]]]) -> Tensor:
        shapes = inputs.shapes
        ranges = [key_range for sequence in sequences for key_range in sequence]
        table_sizes = [max(end for _, end in sequence) // shapes.block_size + 1 for sequence in sequences]
        query_starts = np.cumsum([0, *map(len, sequences)])
        starts, ends = np.array(ranges).T
        key_ranges = KeyRanges(query_starts, starts, ends, np.cumsum([0, *table_sizes[:-1]]))
        block_ids = np.array(inputs.shuffled(sum(table_sizes)))
        batch = AttentionBatch.from_host(key_ranges, block_ids, ops.planner_for(shapes), inputs.upload)
        # Sharp weights: flat ones average the values to about zero, whatever the mask.
        queries = inputs.rounded(3 * inputs.normal(len(ranges), shapes.num_heads, shapes.head_size))
        cache = inputs.cache(len(block_ids))
        sinks = [4 + 3 * inputs.normal(shapes.num_heads).float()] if shapes.has_sinks else []
        return ops.attend(queries, cache, batch, shapes.head_size**-0.5, shapes.soft_cap, *sinks)

    # The key range of each query of each sequence.
    decodes = [[(0, 1)], [(0, 0)], [(21, 90)]]
    causal_chunk = [(0, end) for end in range(20, 90)]
    sliding = [(max(0, end - 9), end) for end in range(1, 20)]
    bidirectional_span = [(0, 1), *[(0, 7)] * 6, (0, 8)]
    cross_attention = [(0, 0), (0, 75), (0, 25), (25, 50)]
    mixed = run([*decodes, causal_chunk, sliding, bidirectional_span, cross_attention])
    # A GPU splits these keys, and masks only their first and last tiles. One split reuses every buffer.
    long_prefix = [(5, end) for end in range(820, 837)]
    return [mixed, run([[(3, 530)]]), run([[(0, 0)], [(0, 257)], long_prefix])]


def _test_sample(ops: Ops, inputs: _Inputs) -> list[Tensor]:
    size = 4112
    # Temperature, min-p, top-p and top-k. The rows are so flat that a wrong cut-off gives another token.
    rows = [
        (0, 0, 1, size),
        (0.7, 0, 1, size),
        (9, 0, 1, 1),
        (9, 0, 0.8, 40),
        (9, 0, 0.1, size),
        (9, 0, 1e-9, size),
        (9, 0.6, 0.5, size),
        (9, 0, 1, 9),
    ]
    options = np.array([((n - 3) << 40, 1000 * n, *row) for n, row in enumerate(rows)], SAMPLING_OPTIONS)
    logits = (12 * inputs.normal(len(rows), size)).round() / 4  # with many ties
    logits[-1, 5:] = -torch.inf
    # Penalties and logprobs widen the logits to float32 first.
    dtypes = dict.fromkeys([inputs.shapes.dtype, torch.float32])
    return [ops.sample(logits.to(dtype), options, inputs.upload) for dtype in dtypes]


def _test_route(ops: Ops, inputs: _Inputs) -> list[Tensor]:
    if not (router := inputs.shapes.router):
        return []
    count = router.num_experts
    orders = inputs.integers([at for _ in range(_NUM_TOKENS + 1) for at in inputs.shuffled(count)])
    bias, *logits = (4 * orders.view(-1, count) / count - 2) ** 3 / 4  # without ties
    ids, scores = ops.route(torch.stack(logits), bias / 7 if router.is_sigmoid else None, router)
    is_chosen = ids[..., None] == torch.arange(count, device=ids.device)
    return [(is_chosen * scores[..., None]).sum(dim=1) * count]


def _test_experts(ops: Ops, inputs: _Inputs) -> list[Tensor]:
    if not (gate := inputs.shapes.gate):
        return []

    def weights(out_size: int, in_size: int) -> ExpertWeights:
        weight = (inputs.normal(3 * out_size, in_size) / in_size**0.5).bfloat16().to(inputs.shapes.dtype)
        return ops.pack_experts(
            ExpertWeights(weight, inputs.normal(3 * out_size) if gate.has_bias else None, 3)
        )

    results = []
    up = weights(48 * (1 + gate.gated), 80)
    down = weights(80, 48)
    for num_tokens in (1, 9, 40, 140):  # one for each of the GPU's tilings
        # The first and the last of these five are another rank's.
        ids = inputs.integers([at for _ in range(num_tokens) for at in inputs.shuffled(5)[:3]]).view(-1, 3)
        scores = inputs.normal(num_tokens, 3).float().softmax(dim=-1)
        results.append(ops.experts(inputs.normal(num_tokens, 80), ids, scores, up, down, gate, 1))
    return results


def _test_convolve(ops: Ops, inputs: _Inputs) -> list[Tensor]:
    results = []
    for (kind, sizes), has_prompts in product(inputs.shapes.states, (False, True)):
        if kind == "conv":
            (state, batch), (history, size) = inputs.recurrent_step(sizes, has_prompts), sizes
            state.blocks.copy_(state.blocks.to(inputs.shapes.dtype))  # it holds earlier inputs
            x = inputs.normal(len(batch.sources), size + 16)[:, :size]
            weight = inputs.normal(size, history + 1)
            bias = inputs.normal(size) if has_prompts else None
            results += [ops.convolve(x, weight, bias, has_prompts, state, batch), state.blocks]
    return results


def _test_scan(ops: Ops, inputs: _Inputs) -> list[Tensor]:
    results = []
    for (kind, sizes), has_prompts in product(inputs.shapes.states, (False, True)):
        if kind != "conv":
            state, batch = inputs.recurrent_step((4, *sizes[1:]), has_prompts)
            count = len(batch.sources)
            # Similar keys, as repeated tokens have, are the hard case for a chunk's triangular system.
            queries, keys = ((inputs.normal(count, 4, sizes[1]) + 1) / sizes[1] ** 0.5).chunk(2, dim=1)
            decays, rates = inputs.normal(2, count, 4).float().sigmoid()
            values = inputs.normal(count, 4, sizes[2])
            output = ops.scan(queries, keys, values, decays.log() / 4, rates, kind == "delta", state, batch)
            results += [output, state.blocks]
    return results


def _test_pack_linear(ops: Ops, inputs: _Inputs) -> list[Tensor]:
    results = []
    for storage in (torch.float32, torch.bfloat16, torch.float16):
        weight = inputs.normal(70, 64).to(storage).to(inputs.shapes.dtype)
        bias = inputs.normal(70)
        product = ops.pack_linear and ops.pack_linear(weight, bias)
        for x in map(inputs.normal, (*range(1, 8), 59), [64] * 8):
            results.append(product(x) if product else F.linear(x, weight, bias))
    width = 64 * torch.get_num_threads()  # a narrower MLP is not fused
    weights = inputs.normal(2 * width, 64) / 8, inputs.normal(70, width) / width**0.5
    up, down = (ops.pack_linear and ops.pack_linear(weight, None) for weight in weights)
    apart = [ops.pack_linear and ops.pack_linear(half, None) for half in weights[0].chunk(2)]
    for num_rows in (1, 59):
        for first, rest in ((up, None), apart):
            x = inputs.normal(num_rows, 64)
            fuse = ops.fused_mlp
            fused = fuse(x, first, down, "silu", True, rest) if fuse and first and down else None
            if fused is None:
                fused = F.linear(ops.activate(F.linear(x, weights[0]), "silu", True), weights[1])
            results.append(fused)
    return results


SELF_TESTS: dict[str, Callable[[Ops, _Inputs], list[Tensor]]] = {
    "norm": _test_norm,
    "activate": _test_activate,
    "rotate_and_store": _test_rotate_and_store,
    "attend": _test_attend,
    "sample": _test_sample,
    "route": _test_route,
    "experts": _test_experts,
    "convolve": _test_convolve,
    "scan": _test_scan,
}


def run_self_test(name: str, ops: Ops, shapes: OpShapes) -> list[Tensor]:
    return (SELF_TESTS | {"pack_linear": _test_pack_linear})[name](ops, _Inputs(shapes))


def compare_with_reference(name: str, ops: Ops, shapes: OpShapes) -> None:
    """Raise if the op called `name` fails, or differs from the reference by more than rounding."""
    tolerance = (
        0 if name == "sample" else _TOLERANCE[shapes.precision or shapes.dtype]
    )  # token ids are equal or wrong
    actual = run_self_test(name, ops, shapes)
    expected = run_self_test(name, REFERENCE_OPS, shapes)
    for ours, right in zip(actual, expected, strict=True):  # torch.testing takes half a second to import
        if (ours.shape, ours.dtype) != (right.shape, right.dtype):
            raise ValueError(
                f"it gives {ours.dtype} {list(ours.shape)}, not {right.dtype} {list(right.shape)}"
            )
        if not torch.allclose(ours, right, rtol=tolerance, atol=tolerance):
            raise ValueError(f"it differs from the reference by up to {(ours - right).abs().max():.3g}")
