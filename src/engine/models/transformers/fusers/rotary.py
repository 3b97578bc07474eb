"""Moves a transformers model's RoPE into our kernel that stores the keys, in place of a dozen ops a layer.

That needs the usual rotation of halves, with results that go straight to one attention call each.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from despina.engine.models.transformers.compat import hook_functions
from despina.engine.ops import reference
from despina.engine.ops.slow_paths import note_fast_path, report_slow_path
from despina.errors import LoadError


class TracedRotation(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # usually queries and keys [1, heads, tokens, head_size], cos and sin
    has_options: bool
    result: Any
    next_call: int  # of attention


def hook_rotary(model: nn.Module) -> None:
    hook_functions(model, {"apply_rotary_pos_emb": lambda ops, *rest, **named: ops.rotate(*rest, **named)})


def as_cos_sin(cos: Tensor, sin: Tensor, size: int) -> Tensor:
    """Turn transformers' tables into the ops' [tokens, size]. Theirs hold each angle once or twice."""
    half = size // 2
    return torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1).float()


def _rotates_halves(function: Callable[..., Any], head_size: int, size: int, repeats: int) -> bool:
    generator = torch.Generator().manual_seed(0)
    heads = torch.randn(2, 1, 3, 2, head_size, generator=generator)
    cos, sin = torch.randn(2, 1, 2, size // 2, generator=generator).repeat(1, 1, 1, repeats)
    try:
        expected = [reference.rotate(one[0].transpose(0, 1), as_cos_sin(cos, sin, size)) for one in heads]
        pairs = zip(function(*heads, cos, sin), expected, strict=True)
        return all(torch.allclose(one[0].transpose(0, 1), other, atol=1e-5) for one, other in pairs)
    except Exception:  # it takes other shapes
        return False


def _feeds_one_call(rotation: TracedRotation, calls: Sequence[Any]) -> bool:
    if rotation.has_options or len(rotation.arguments) != 4 or not isinstance(rotation.result, tuple):
        return False
    if not all(map(torch.is_tensor, (*rotation.arguments, *rotation.result))) or len(rotation.result) != 2:
        return False
    (queries, keys), (*_, cos, sin) = rotation.result, rotation.arguments
    places = {one.untyped_storage().data_ptr() for one in (queries, keys)}
    users = [
        index
        for index, call in enumerate(calls)
        if any(one.untyped_storage().data_ptr() in places for one in (call.query, call.key, call.value))
    ]
    return (
        users == [rotation.next_call]
        and calls[users[0]].query is queries
        and calls[users[0]].key is keys
        and queries._version == keys._version == 0  # not changed in place
        and cos.shape[:-1] == sin.shape[:-1] == (1, queries.shape[2])
    )


def _rotary_size(rotations: Sequence[TracedRotation], calls: Sequence[Any]) -> int:
    """Return the width of a trace's `rotations`. Raise if its attention `calls` cannot do them all."""
    if not rotations:
        raise LoadError("the model does not call `apply_rotary_pos_emb`")
    if not all(_feeds_one_call(rotation, calls) for rotation in rotations):
        raise LoadError("it takes unusual arguments, or its results do not go straight to one attention call")
    kinds = {(one.function, one.arguments[0].shape[3], one.arguments[2].shape[2]) for one in rotations}
    if len(kinds) != 1 or len({rotation.next_call for rotation in rotations}) < len(rotations):
        raise LoadError("the layers do not all rotate alike")
    ((function, head_size, width),) = kinds
    tables = [table for rotation in rotations for table in rotation.arguments[2:]]
    has_equal_halves = all(
        torch.equal(table[..., : width // 2], table[..., width // 2 :]) for table in tables
    )
    if has_equal_halves and _rotates_halves(function, head_size, width, repeats=2):
        return width
    if _rotates_halves(function, head_size, 2 * width, repeats=1):  # as gpt-oss does
        return 2 * width
    raise LoadError("it does not rotate a head's two halves")


def fusable_rotary_size(rotations: Sequence[TracedRotation], calls: Sequence[Any]) -> int:
    """Return the width of a trace's `rotations` if its attention `calls` can do them all. Else return 0."""
    try:
        return _rotary_size(rotations, calls)
    except LoadError:
        return 0


def report_rotary(decoder: nn.Module, rotations: Sequence[TracedRotation], calls: Sequence[Any]) -> None:
    """Report whether the RoPE of the language model `decoder` is fused, if it has any."""
    has_tables = any("Rotary" in type(module).__name__ for module in decoder.modules())
    if not (rotations or has_tables):
        return
    try:
        _rotary_size(rotations, calls)
    except LoadError as error:
        report_slow_path("RoPE is not fused, so it runs as a dozen ops in each layer", str(error))
    else:
        note_fast_path("fused RoPE")
