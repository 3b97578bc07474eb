"""Kernel self-tests: small seeded workloads, one for each op, that show whether two implementations agree."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops.interface import (
    SAMPLING_OPTIONS,
    ExpertWeights,
    Gate,
    Ops,
    OpShapes,
    PagedKV,
    Product,
    RelativeBias,
)
from despina.engine.ops.quantized_weight import FP8
from despina.engine.ops.reference import REFERENCE_OPS
from despina.engine.ops.self_test_gates import run_delta_rule, run_gated_norm, run_sigmoid_gate
from despina.engine.ops.self_test_indexed import run_attend_chosen, run_choose_keys, run_store_index_keys
from despina.engine.ops.self_test_inputs import NUM_TOKENS, QueryRanges, SeededInputs
from despina.engine.ops.self_test_latent import run_attend_expanded, run_attend_latents, run_store_latents
from despina.engine.ops.self_test_norms import run_head_norms, run_sandwiches

_TOLERANCE = {
    torch.float32: 1e-4,
    torch.float16: 5e-3,
    torch.bfloat16: 4e-2,
}
_VOCAB_SIZE = 4112
_NUM_HELD_EXPERTS = 3
_BIAS_REACH = 20  # less than the longer sequences, whose far keys so share a column

_Workload = Callable[[Ops, SeededInputs], list[Tensor]]  # runs one op, and returns its results


def _run_norm(ops: Ops, inputs: SeededInputs, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    style = inputs.shapes.norm_style
    size = x.shape[-1]
    weight = inputs.normal(size)
    bias = inputs.normal(size) if style.centred else None
    return ops.norm(x, residual, weight, bias, style)


def _test_norm(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    shapes = inputs.shapes
    # The mean is not zero, so that LayerNorm and RMSNorm differ.
    x = inputs.normal(NUM_TOKENS, shapes.hidden_size) + 0.5
    residual = inputs.normal(NUM_TOKENS, shapes.hidden_size) + 0.5
    by_head = []
    if shapes.qk_norm:
        queries, keys, _ = inputs.projections()
        by_head = [queries, keys]

    results: list[Tensor] = []
    results += _run_norm(ops, inputs, x, None)
    results += _run_norm(ops, inputs, x, residual)
    for heads in by_head:
        normed, _ = _run_norm(ops, inputs, heads, None)
        results.append(normed)
    return results


def _test_activate(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    shapes = inputs.shapes
    width = shapes.mlp_size
    if shapes.gated:
        width *= 2
    x = 2 * inputs.normal(NUM_TOKENS, width)
    results = [ops.activate(x, shapes.activation, shapes.gated)]
    if shapes.gated:
        gate = inputs.normal(NUM_TOKENS, shapes.mlp_size)
        results.append(ops.activate(gate, shapes.activation, gated=True, rest=x[:, : shapes.mlp_size]))
    return results


def _test_rotate_and_store(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    shapes = inputs.shapes
    if shapes.latent:
        return []
    cache = inputs.cache(num_blocks=NUM_TOKENS)
    all_slots = inputs.shuffled(NUM_TOKENS * shapes.block_size)
    slots = inputs.integers(all_slots[:NUM_TOKENS])
    angles = inputs.normal(NUM_TOKENS, shapes.rotary_size // 2).float()
    cos = angles.cos()
    sin = angles.sin()
    cos_sin = torch.cat([cos, sin], dim=-1)
    queries, keys, values = inputs.projections()
    if shapes.kv_dtype == FP8:
        # At most one of a cosine and its sine stays, as 1 or -1, so that only FP8 rounds.
        cos_sin = cos_sin.round() * (cos_sin.abs() > 0.75)
        spread = values.float().pow(7)  # from below FP8's range to above it
        values.copy_(spread.clamp(-9999, 9999))

    rotated = ops.rotate_and_store(queries, keys, values, cos_sin, slots, cache)
    stored_keys = cache.keys.to(rotated.dtype)
    stored_values = cache.values.to(rotated.dtype)
    return [rotated, stored_keys, stored_values, *run_head_norms(ops, inputs, cos_sin, slots)]


def _draw_relative_bias(inputs: SeededInputs, sequences: list[QueryRanges]) -> RelativeBias:
    """Draw a table, and put each sequence's queries in the middle of its keys."""
    table = 3 * inputs.normal(inputs.shapes.num_heads, 2 * _BIAS_REACH + 1).float()
    positions: list[int] = []
    for ranges in sequences:
        num_keys = max(end for _, end in ranges)
        first = max(num_keys - len(ranges), 0) // 2
        positions += range(first, first + len(ranges))
    return RelativeBias(table, inputs.integers(positions))


def _run_attention(ops: Ops, inputs: SeededInputs, sequences: list[QueryRanges]) -> Tensor:
    shapes = inputs.shapes
    batch = inputs.attention_batch(ops, sequences)
    queries = inputs.normal(len(batch.key_ends), shapes.num_heads, shapes.head_size)
    # Large queries give sharp weights. Flat ones would average the values to about zero, whatever the mask.
    queries = inputs.rounded(3 * queries)
    cache = inputs.cache(len(batch.block_ids))
    scale = shapes.head_size**-0.5
    sinks = None
    if shapes.has_sinks:
        sinks = 4 + 3 * inputs.normal(shapes.num_heads).float()
    bias = None
    if shapes.has_relative_bias:
        bias = _draw_relative_bias(inputs, sequences)
    return ops.attend(queries, cache, batch, scale, shapes.soft_cap, sinks, bias=bias)


def _test_attend(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    if inputs.shapes.latent or inputs.shapes.indexer:
        return []
    first_token = [(0, 1)]
    sees_nothing = [(0, 0)]
    windowed_decode = [(21, 90)]
    causal_chunk = [(0, end) for end in range(20, 90)]
    sliding = []
    for end in range(1, 20):
        sliding.append((max(0, end - 9), end))
    span = [(0, 7)] * 6  # these queries see each other
    bidirectional_span = [(0, 1), *span, (0, 8)]
    cross_attention = [
        (0, 0),  # before any image
        (0, 75),  # all the images
        (0, 25),  # the first alone
        (25, 50),  # the second alone
    ]
    decodes = [first_token, sees_nothing, windowed_decode]
    prompts = [causal_chunk, sliding, bidirectional_span, cross_attention]

    # A GPU splits these keys, and masks only their first and last tiles. One split reuses every buffer.
    long_decode = [(3, 530)]
    shorter_decode = [(0, 257)]
    long_prefix = [(5, end) for end in range(820, 837)]
    return [
        _run_attention(ops, inputs, decodes + prompts),
        _run_attention(ops, inputs, [long_decode]),
        _run_attention(ops, inputs, [sees_nothing, shorter_decode, long_prefix]),
    ]


def _test_attend_in_place(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    """Ops that lack it attend to a copy of the same keys and values."""
    shapes = inputs.shapes
    if shapes.latent or shapes.indexer:
        return []
    sequences = [[(0, 1)], [(3, 40)] * 37]
    batch = inputs.attention_batch(ops, sequences)
    num_queries = len(batch.key_ends)
    num_slots = len(batch.block_ids) * shapes.block_size
    queries, keys, values = inputs.projections(num_slots)
    scale = shapes.head_size**-0.5
    bias = _draw_relative_bias(inputs, sequences) if shapes.has_relative_bias else None
    queries = queries[:num_queries]
    if ops.attend_in_place:
        return [ops.attend_in_place(queries, keys, values, shapes.block_size, batch, scale, bias=bias)]
    pages = [heads.contiguous().unflatten(0, (-1, shapes.block_size)) for heads in (keys, values)]
    return [ops.attend(queries.contiguous(), PagedKV(*pages), batch, scale, None, bias=bias)]


class _SamplingCase(NamedTuple):
    temperature: float
    min_p: float = 0
    top_p: float = 1
    top_k: int = _VOCAB_SIZE


# At a temperature of 9, the rows are so flat that a wrong cut-off gives another token.
_SAMPLING_CASES = [
    _SamplingCase(temperature=0),
    _SamplingCase(temperature=0.7),
    _SamplingCase(temperature=9, top_k=1),
    _SamplingCase(temperature=9, top_p=0.8, top_k=40),
    _SamplingCase(temperature=9, top_p=0.1),
    _SamplingCase(temperature=9, top_p=1e-9),
    _SamplingCase(temperature=9, min_p=0.6, top_p=0.5),
    _SamplingCase(temperature=9, top_k=9),
]


def _test_sample(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    rows = []
    for index, case in enumerate(_SAMPLING_CASES):
        seed = (index - 3) << 40  # of both signs, and wider than 32 bits
        step = 1000 * index
        rows.append((seed, step, *case))
    options = np.array(rows, SAMPLING_OPTIONS)
    logits = 12 * inputs.normal(len(rows), _VOCAB_SIZE)
    logits = logits.round() / 4  # with many ties
    logits[-1, 5:] = -torch.inf  # fewer tokens are left than the last row's top-k

    results = [ops.sample(logits, options, inputs.upload)]
    if logits.dtype != torch.float32:  # penalties and logprobs widen the logits first
        results.append(ops.sample(logits.float(), options, inputs.upload))
    return results


def _test_route(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    router = inputs.shapes.router
    if not router:
        return []
    num_experts = router.num_experts
    # Each row is a permutation of the same values, so it has no ties. The first row is for the bias.
    orders = [inputs.shuffled(num_experts) for _ in range(1 + NUM_TOKENS)]
    evenly_spread = 4 * inputs.integers(orders) / num_experts - 2
    rows = evenly_spread**3 / 4
    logits = rows[1:].clone()  # so that it is aligned as a model's are, and compiles the same kernel
    bias = rows[0] / 7 if router.is_sigmoid else None
    if router.has_shared:  # its logit, and then padding
        logits = torch.cat([logits, inputs.normal(NUM_TOKENS, 8).float()], dim=1)
    expert_scales = rows[0] + 3 if router.scales_experts else None
    ids, scores = ops.route(logits, bias, router, expert_scales)

    # The experts may come in any order, so each score is compared at its expert's place.
    all_ids = torch.arange(num_experts + router.has_shared, device=ids.device)
    is_chosen = ids[..., None] == all_ids
    scores_by_expert = (is_chosen * scores[..., None]).sum(dim=1)
    return [scores_by_expert * num_experts]


def _draw_experts(ops: Ops, inputs: SeededInputs, gate: Gate, out_size: int, in_size: int) -> ExpertWeights:
    height = _NUM_HELD_EXPERTS * out_size
    weight = inputs.normal(height, in_size) / in_size**0.5
    weight = weight.bfloat16().to(inputs.shapes.dtype)
    bias = inputs.normal(height) if gate.has_bias else None
    return ops.pack_experts(ExpertWeights(weight, bias, _NUM_HELD_EXPERTS))


def _test_experts(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    gate = inputs.shapes.gate
    if not gate:
        return []
    hidden_size = 80
    mlp_size = 48
    up_size = 2 * mlp_size if gate.gated else mlp_size
    up = _draw_experts(ops, inputs, gate, up_size, hidden_size)
    down = _draw_experts(ops, inputs, gate, hidden_size, mlp_size)
    # The first and the last expert are another rank's.
    num_experts = _NUM_HELD_EXPERTS + 2
    first_expert = 1
    top_k = 3

    results = []
    for num_tokens in (1, 9, 40, 140):  # one for each of the GPU's tilings
        chosen = [inputs.shuffled(num_experts)[:top_k] for _ in range(num_tokens)]
        ids = inputs.integers(chosen)
        logits = inputs.normal(num_tokens, top_k)
        scores = logits.float().softmax(dim=-1)
        x = inputs.normal(num_tokens, hidden_size)
        output = ops.experts(x, ids, scores, up, down, gate, first_expert)
        results.append(output)
    return results


def _test_convolve(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    results = []
    for shape, has_prompts in product(inputs.shapes.states, (False, True)):
        if shape.kind != "conv":
            continue
        num_earlier, num_channels = shape.sizes
        state, batch = inputs.recurrent_step(shape.sizes, has_prompts)
        state.blocks.copy_(state.blocks.to(inputs.shapes.dtype))  # it holds earlier inputs
        num_tokens = len(batch.sources)
        projection = inputs.normal(num_tokens, num_channels + 16)
        x = projection[:, :num_channels]
        weight = inputs.normal(num_channels, num_earlier + 1)
        # The step with prompts also covers the bias and SiLU.
        bias = inputs.normal(num_channels) if has_prompts else None
        silu = has_prompts
        output = ops.convolve(x, weight, bias, silu, state, batch)
        results += [output, state.blocks]
    return results


def _test_scan(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    num_heads = 4
    results = []
    for shape, has_prompts in product(inputs.shapes.states, (False, True)):
        if shape.kind == "conv":
            continue
        _, key_size, value_size = shape.sizes
        state, batch = inputs.recurrent_step((num_heads, key_size, value_size), has_prompts)
        num_tokens = len(batch.sources)
        # Similar keys, as repeated tokens have, are the hard case for a chunk's triangular system.
        similar = inputs.normal(num_tokens, num_heads, key_size) + 1
        queries, keys = (similar / key_size**0.5).chunk(2, dim=1)
        gates = inputs.normal(2, num_tokens, num_heads)
        decays, rates = gates.float().sigmoid()
        log_decays = decays.log() / 4
        values = inputs.normal(num_tokens, num_heads, value_size)
        is_delta = shape.kind == "delta"
        output = ops.scan(queries, keys, values, log_decays, rates, is_delta, state, batch)
        results += [output, state.blocks]
    return results


def _pack(ops: Ops, weight: Tensor, bias: Tensor | None = None) -> Product | None:
    if ops.pack_linear is None:
        return None
    return ops.pack_linear(weight, bias)


def _test_packed_products(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    results = []
    for storage in (torch.float32, torch.bfloat16, torch.float16):
        weight = inputs.normal(70, 64).to(storage)
        weight = weight.to(inputs.shapes.dtype)
        bias = inputs.normal(70)
        packed = _pack(ops, weight, bias)
        for num_rows in (1, 2, 3, 4, 5, 6, 7, 59):
            x = inputs.normal(num_rows, 64)
            if packed:
                results.append(packed(x))
            else:
                results.append(F.linear(x, weight, bias))
    return results


def _test_unpacked_products(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    """Multiply by a plain matrix, and add LoRA's second product. No size is a whole number of vectors."""
    num_rows = 37
    num_slots = 3
    rank = 8
    x = inputs.normal(num_rows, 70)
    weight = inputs.normal(150, 70)
    product = ops.multiply_unpacked(x, weight, inputs.normal(150))

    output = product.clone()
    low_rank = inputs.normal(num_rows, num_slots, rank)
    b = inputs.normal(num_slots, rank, 150)
    own_slots = torch.arange(num_rows) % (num_slots + 1)  # the last stands for the base model
    is_other_slot = (own_slots[:, None] != torch.arange(num_slots))[..., None]
    if ops.add_lora:
        ops.add_lora(output, low_rank, b, is_other_slot)
    else:
        own = low_rank.masked_fill(is_other_slot, 0)
        output += own.flatten(1) @ b.flatten(0, 1)
    return [product, output]


def _test_fused_mlp(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    width = 64 * torch.get_num_threads()  # a narrower MLP is not fused
    up_weight = inputs.normal(2 * width, 64) / 8
    down_weight = inputs.normal(70, width) / width**0.5
    gate_weight, rest_weight = up_weight.chunk(2)
    together = (_pack(ops, up_weight), None)
    down = _pack(ops, down_weight)
    apart = (_pack(ops, gate_weight), _pack(ops, rest_weight))

    results = []
    for num_rows in (1, 59):
        for up, rest in (together, apart):
            x = inputs.normal(num_rows, 64)
            output = None
            if ops.fused_mlp and up and down:
                output = ops.fused_mlp(x, up, down, "silu", gated=True, rest=rest)
            if output is None:
                hidden = ops.activate(F.linear(x, up_weight), "silu", gated=True)
                output = F.linear(hidden, down_weight)
            results.append(output)
    return results


SELF_TESTS: dict[str, _Workload] = {
    "norm": _test_norm,
    "sandwich_norm": run_sandwiches,
    "activate": _test_activate,
    "rotate_and_store": _test_rotate_and_store,
    "attend": _test_attend,
    "store_latents": run_store_latents,
    "attend_latents": run_attend_latents,
    "attend_expanded": run_attend_expanded,
    "store_index_keys": run_store_index_keys,
    "choose_keys": run_choose_keys,
    "attend_chosen": run_attend_chosen,
    "sample": _test_sample,
    "route": _test_route,
    "experts": _test_experts,
    "convolve": _test_convolve,
    "scan": _test_scan,
    "delta_rule": run_delta_rule,
    "gated_norm": run_gated_norm,
    "sigmoid_gate": run_sigmoid_gate,
}
CPU_SELF_TESTS = ("pack_linear", "multiply_unpacked", "attend_in_place")  # of the ops that only a CPU has


def run_self_test(name: str, ops: Ops, shapes: OpShapes) -> list[Tensor]:
    """Return what the op called `name` gives on its workload.

    The name is one in SELF_TESTS or in CPU_SELF_TESTS.
    """
    inputs = SeededInputs(shapes)
    if name == "pack_linear":
        return _test_packed_products(ops, inputs) + _test_fused_mlp(ops, inputs)
    if name == "multiply_unpacked":
        return _test_unpacked_products(ops, inputs)
    if name == "attend_in_place":
        return _test_attend_in_place(ops, inputs)
    return SELF_TESTS[name](ops, inputs)


def _require_close(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Stand in for `torch.testing.assert_close`, which takes half a second to import."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        given = f"{actual.dtype} {list(actual.shape)}"
        wanted = f"{expected.dtype} {list(expected.shape)}"
        raise ValueError(f"it gives {given}, not {wanted}")
    if not torch.allclose(actual, expected, rtol=tolerance, atol=tolerance):
        largest_error = (actual - expected).abs().max()
        raise ValueError(f"it differs from the reference by up to {largest_error:.3g}")


def compare_with_reference(name: str, ops: Ops, shapes: OpShapes) -> None:
    """Raise if the op called `name` fails, or differs from the reference by more than rounding."""
    # Token ids and slots are equal or wrong.
    tolerance = 0 if name in ("sample", "choose_keys") else _TOLERANCE[shapes.precision or shapes.dtype]
    results = run_self_test(name, ops, shapes)
    references = run_self_test(name, REFERENCE_OPS, shapes)
    for actual, expected in zip(results, references, strict=True):
        _require_close(actual, expected, tolerance)
