"""The self-tests' workloads for the norms that are fused with other work."""

import torch
from torch import Tensor

from despina.engine.ops.interface import HeadNorms, Ops, Sandwich
from despina.engine.ops.self_test_inputs import NUM_TOKENS, SeededInputs

_KV_SCALES = (2.0, 0.25)


def run_head_norms(ops: Ops, inputs: SeededInputs, cos_sin: Tensor, slots: Tensor) -> list[Tensor]:
    """Run `rotate_and_store` with the norms of a model that has them on its heads."""
    shapes = inputs.shapes
    if not shapes.qk_norm or shapes.norm_style.centred:
        return []
    queries, keys, values = inputs.projections()
    # A head's numbers have one size, and the weights are halves. So no result is near a tie of FP8's.
    for heads in (keys, values):
        sizes = 1 + heads[..., :1].abs()
        heads.copy_(torch.where(heads < 0, -sizes, sizes))
    doubled = (2 * inputs.normal(3, shapes.head_size)).round().clamp(-6, 6)
    query_weight, key_weight, value_weight = (row / 2 for row in doubled)
    norms = HeadNorms(
        query_weight, key_weight, value_weight if shapes.value_norm else None, shapes.norm_style
    )
    cache = inputs.cache(num_blocks=NUM_TOKENS)

    results = [ops.rotate_and_store(queries, keys, values, cos_sin, slots, cache, norms, _KV_SCALES)]
    if shapes.shares_kv:
        none = keys[:, :0]
        norms = HeadNorms(query_weight, style=shapes.norm_style)
        results.append(ops.rotate_and_store(queries, none, none, cos_sin, slots, cache, norms))
    return results + [pool.to(queries.dtype) for pool in cache]


def run_sandwiches(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    """Run `sandwich_norm` with one branch and with two, with no reader and with three, and with a scale."""
    shapes = inputs.shapes
    if not shapes.has_sandwich:
        return []
    after, *weights = [inputs.normal(shapes.hidden_size) for _ in range(6)]
    before = tuple(weights[:3])
    branches = tuple(weights[3:])
    scale = 0.25 + inputs.normal(1).abs()
    eps = shapes.norm_style.eps
    sandwiches = [
        Sandwich(after, (), eps),
        Sandwich(after, before, eps),
        Sandwich(after, before[:1], eps, scale, branches),
    ]
    results = []
    for sandwich in sandwiches:
        first, second, residual = (
            gain * inputs.normal(NUM_TOKENS, shapes.hidden_size) for gain in (4, 0.25, 2)
        )
        outputs = [first, second] if sandwich.branches else [first]
        normed, total = ops.sandwich_norm(outputs, residual, sandwich)
        results += [*normed, total]
    return results
