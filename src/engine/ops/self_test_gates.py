"""The self-tests of the ops that only a model with the gated delta rule has."""

from itertools import product

from torch import Tensor

from despina.engine.ops.interface import DeltaGates, Ops
from despina.engine.ops.self_test_inputs import NUM_TOKENS, SeededInputs

_NUM_HEADS = 4
_NEIGHBOURS = 16  # columns of other projections, which lie between the rows of the gates


def _delta_sizes(inputs: SeededInputs) -> list[tuple[int, ...]]:
    return [shape.sizes for shape in inputs.shapes.states if shape.kind == "delta"]


def _gates(inputs: SeededInputs, size: int) -> Tensor:
    """Draw `size` gates for each token, as a view of a fused projection."""
    projection = 2 * inputs.normal(NUM_TOKENS, size + _NEIGHBOURS)
    return projection[:, _NEIGHBOURS:]


def run_delta_rule(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    """Run decodes alone and then beside prompts, and return the results and the states."""
    results = []
    for sizes, has_prompts in product(_delta_sizes(inputs), (False, True)):
        _, key_size, value_size = sizes
        state, batch = inputs.recurrent_step((_NUM_HEADS, key_size, value_size), has_prompts)
        num_tokens = len(batch.sources)
        queries, keys = inputs.normal(num_tokens, _NUM_HEADS, key_size).chunk(2, dim=1)
        values = inputs.normal(num_tokens, _NUM_HEADS, value_size)
        projection = inputs.normal(num_tokens, 2 * _NUM_HEADS)
        projection[-1] = 96  # whose exponential is past float32's range
        rate_logits, steps = projection.chunk(2, dim=1)
        log_speeds = inputs.normal(_NUM_HEADS).float() - 2
        step_biases = inputs.normal(_NUM_HEADS).float()
        gates = DeltaGates(steps, rate_logits, log_speeds, step_biases)
        output = ops.delta_rule(queries, keys, values, gates, state, batch)
        results += [output, state.blocks]
    return results


def run_gated_norm(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    """Normalise and gate the values' heads."""
    results = []
    for num_heads, _, size in _delta_sizes(inputs):
        x = 3 * inputs.normal(NUM_TOKENS, num_heads, size)
        gates = _gates(inputs, num_heads * size).unflatten(1, (num_heads, size))
        weight = inputs.normal(size)
        results.append(ops.gated_norm(x, gates, weight, inputs.shapes.norm_style.eps))
    return results


def run_sigmoid_gate(ops: Ops, inputs: SeededInputs) -> list[Tensor]:
    """Gate attention's output, and in a model with experts also a shared expert's."""
    shapes = inputs.shapes
    if not _delta_sizes(inputs):
        return []
    size = shapes.num_heads * shapes.head_size
    attended = inputs.normal(NUM_TOKENS, size)
    results = [ops.sigmoid_gate(attended, _gates(inputs, size), None)]
    if shapes.router:
        shared, routed = inputs.normal(2, NUM_TOKENS, shapes.hidden_size)
        results.append(ops.sigmoid_gate(shared, _gates(inputs, 1), routed))
    return results
