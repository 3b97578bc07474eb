"""Moves a transformers model's RoPE into our kernel that stores the keys, in place of a dozen ops a layer.

That needs the usual rotation of halves, with results that go straight to one attention call each.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from despina.engine.kv_cache.spec import AttentionLayer
from despina.engine.models.transformers.attention_calls import AttentionCall
from despina.engine.models.transformers.compat import ROPE, hook_function
from despina.engine.models.transformers.fusers.report import Fusions
from despina.engine.ops import reference
from despina.engine.ops.slow_paths import note_fast_path, report_slow_path
from despina.errors import LoadError

_Calls = Sequence[AttentionCall | AttentionLayer]  # as in a Trace


class TracedRotation(NamedTuple):
    """One call of `apply_rotary_pos_emb` in a trace."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # usually queries and keys [1, heads, tokens, head_size], cos and sin
    has_options: bool
    result: Any
    next_call: int  # of attention


def hook_rotary(model: nn.Module) -> None:
    """Send `model`'s rotations to the step or the trace that is running."""
    hook_function(model, ROPE, _rotate)


def _rotate(run: Any, *arguments: Any, **options: Any) -> Any:
    return run.rotate(*arguments, **options)


def as_cos_sin(cos: Tensor, sin: Tensor, size: int) -> Tensor:
    """Turn transformers' tables into the ops' [tokens, size]. Theirs hold each angle once or twice."""
    half = size // 2
    cosines = cos[0, :, :half]
    sines = sin[0, :, :half]
    return torch.cat([cosines, sines], dim=1).float()


def fusable_rotary_size(rotations: Sequence[TracedRotation], calls: _Calls) -> int:
    """Return the width of a trace's `rotations` if its attention `calls` can do them all. Else return 0."""
    try:
        return _rotary_size(rotations, calls)
    except LoadError:
        return 0


def report_rotary(decoder: nn.Module, rotations: Sequence[TracedRotation], calls: _Calls) -> Fusions:
    """Report whether the RoPE of the language model `decoder` is fused, if it has any."""
    num_fused = 0
    has_tables = any("Rotary" in type(module).__name__ for module in decoder.modules())
    calls_attention = any(isinstance(call, AttentionCall) for call in calls)  # a fused module rotates itself
    if rotations or (has_tables and calls_attention):
        try:
            _rotary_size(rotations, calls)
        except LoadError as error:
            report_slow_path("RoPE is not fused, so it runs as a dozen ops in each layer", str(error))
        else:
            num_fused = len(rotations)
            note_fast_path("fused RoPE")
    return Fusions("rotations", num_fused, len(rotations))


def _rotary_size(rotations: Sequence[TracedRotation], calls: _Calls) -> int:
    """Return the width of a trace's `rotations`. Raise if its attention `calls` cannot do them all."""
    if not rotations:
        raise LoadError("the model does not call `apply_rotary_pos_emb`")
    if not all(_feeds_one_call(rotation, calls) for rotation in rotations):
        raise LoadError("it takes unusual arguments, or its results do not go straight to one attention call")
    kinds = set()
    tables = []
    for rotation in rotations:
        queries, _, cos, sin = rotation.arguments
        head_size = queries.shape[3]
        width = cos.shape[2]
        kinds.add((rotation.function, head_size, width))
        tables += [cos, sin]
    fed_calls = {rotation.next_call for rotation in rotations}
    if len(kinds) != 1 or len(fed_calls) < len(rotations):
        raise LoadError("the layers do not all rotate alike")

    function, head_size, width = kinds.pop()
    has_each_angle_twice = all(_has_equal_halves(table, width) for table in tables)
    if has_each_angle_twice and _rotates_halves(function, head_size, width, repeats=2):
        return width
    if _rotates_halves(function, head_size, 2 * width, repeats=1):  # as gpt-oss does
        return 2 * width
    raise LoadError("it does not rotate a head's two halves")


def _has_equal_halves(table: Tensor, width: int) -> bool:
    half = width // 2
    return torch.equal(table[..., :half], table[..., half:])


def _are_tensors(values: object, count: int) -> bool:
    if not isinstance(values, tuple) or len(values) != count:
        return False
    return all(torch.is_tensor(value) for value in values)


def _storages(*tensors: Tensor) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


def _feeds_one_call(rotation: TracedRotation, calls: _Calls) -> bool:
    """Say whether `rotation` is called as usual, and only the next attention call gets its results."""
    is_usual = _are_tensors(rotation.arguments, 4) and _are_tensors(rotation.result, 2)
    if rotation.has_options or not is_usual:
        return False
    queries, keys = rotation.result
    results = _storages(queries, keys)
    readers = []
    for index, call in enumerate(calls):
        if isinstance(call, AttentionCall) and results & _storages(call.query, call.key, call.value):
            readers.append(index)
    if readers != [rotation.next_call]:
        return False
    call = calls[rotation.next_call]
    assert isinstance(call, AttentionCall)
    is_passed_on = call.query is queries and call.key is keys
    if not is_passed_on or queries._version or keys._version:  # a change in place raises the version
        return False
    cos, sin = rotation.arguments[2:]
    one_row_per_token = (1, queries.shape[2])
    return cos.shape[:-1] == sin.shape[:-1] == one_row_per_token


def _rotates_halves(function: Callable[..., Any], head_size: int, size: int, repeats: int) -> bool:
    """Compare `function` with our op on random numbers, with tables that have each angle `repeats` times."""
    generator = torch.Generator().manual_seed(0)
    num_heads = 3
    num_tokens = 2
    heads = torch.randn(2, 1, num_heads, num_tokens, head_size, generator=generator)
    queries, keys = heads
    tables = torch.randn(2, 1, num_tokens, size // 2, generator=generator)
    cos, sin = tables.repeat(1, 1, 1, repeats)
    try:
        cos_sin = as_cos_sin(cos, sin, size)
        our_queries = reference.rotate(_by_token(queries), cos_sin)
        our_keys = reference.rotate(_by_token(keys), cos_sin)
        their_queries, their_keys = function(queries, keys, cos, sin)
        for theirs, ours in [(their_queries, our_queries), (their_keys, our_keys)]:
            if not torch.allclose(_by_token(theirs), ours, atol=1e-5):
                return False
    except Exception:  # it takes other shapes
        return False
    return True


def _by_token(heads: Tensor) -> Tensor:
    return heads[0].transpose(0, 1)
