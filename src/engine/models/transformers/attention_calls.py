"""Reads from the attention calls of a trace what each layer keeps, or why it cannot be paged."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from despina.engine.kv_cache.kinds.attention import (
    ChunkedAttention,
    FullAttention,
    SlidingWindow,
    sliding_or_full,
)
from despina.engine.kv_cache.kinds.base import CacheKind
from despina.engine.kv_cache.spec import AttentionLayer, AttentionSpec
from despina.engine.models.transformers.waits import ignoring_waits
from despina.errors import LoadError

NUM_TOKENS = 3  # of a trace
# Options of an attention function that we apply, or that change nothing.
_KNOWN_OPTIONS = {"scaling", "softcap", "s_aux", "sliding_window", "dropout", "position_ids", "is_causal"}
_FAR = 1 << 14  # a mask that names no size of its own is read at multiples of this
_ROW_TOLERANCE = 0.02


class AttentionCall(NamedTuple):
    """The arguments that a layer gave its attention function."""

    query: Tensor  # [1, heads, tokens, head_size], as are the next two
    key: Tensor
    value: Tensor
    mask: Any
    options: dict[str, Any]


KindReader = Callable[[AttentionCall], CacheKind]  # it raises for a call that no kind of cache serves


class SeenKeys(NamedTuple):
    """What the rule of a mask says of a few queries, around the edges of its window or its chunks."""

    span: int  # the size of those
    queries: Tensor  # [queries, 1]
    keys: Tensor  # [keys]
    seen: Tensor  # [queries, keys]


class _MaskRule(NamedTuple):
    sees: Callable[..., Tensor]  # takes indices of the batch, the head, the query and the key
    size: int | None  # of its window or its chunks


def mask_with_rule(
    q_length: int, kv_length: int, dtype: torch.dtype, device: torch.device, **options: Any
) -> Tensor:
    """Make a mask of zeros that carries the rule for a real one. A model that changes it loses the rule."""
    shape = (1, 1, q_length, kv_length)
    mask: Any = torch.zeros(shape, dtype=dtype, device=device)
    mask.rule = _MaskRule(options["mask_function"], options.get("local_size"))
    return mask


def describe_layers(
    calls: Sequence[AttentionCall | AttentionLayer], read_kind: KindReader
) -> list[AttentionLayer]:
    """Describe the layer of each call. Raise if our attention cannot do what one of them asks."""
    layers = []
    kinds: dict[int, CacheKind] = {}  # by the mask's id; most layers share one, which is slow to read
    writers: dict[tuple[int, int, AttentionSpec], int] = {}  # the first call with each keys and values
    for index, call in enumerate(calls):
        if isinstance(call, AttentionLayer):  # a fused module has declared it
            layers.append(call)
            continue
        _check_call(call)
        if call.mask is None or id(call.mask) not in kinds:
            kinds[id(call.mask)] = read_kind(call)
        _, num_kv_heads, _, key_size = call.key.shape
        value_size = call.value.shape[3]
        spec = AttentionSpec(
            num_heads=call.query.shape[1],
            num_kv_heads=num_kv_heads,
            head_size=max(key_size, value_size),  # the narrower is padded
            kind=kinds[id(call.mask)],
        )
        place = (call.key.data_ptr(), call.value.data_ptr(), spec)
        layers.append(AttentionLayer(spec, shares=writers.get(place)))
        writers.setdefault(place, index)
    return layers


@ignoring_waits()  # a fused module calls this while the trace runs
def check_rows(rows: Tensor) -> None:
    """Check that the outer two of an activation's `rows` [3, ...] are finite and equal."""
    if rows.is_meta:  # in a plan, which has no values
        return
    first, _, last = rows.float()
    is_finite = first.isfinite() & last.isfinite()
    if not is_finite.all():
        raise LoadError("it mixes tokens outside attention, in a kind of recurrent layer that we lack")
    if (first - last).norm() > _ROW_TOLERANCE * first.norm():
        raise LoadError("it takes positions from the order of its tokens, and ignores `position_ids`")


def _check_call(call: AttentionCall) -> None:
    for name, value in call.options.items():
        if name not in _KNOWN_OPTIONS and torch.is_tensor(value):
            raise LoadError(f"its attention takes `{name}`, which ours lacks")
    inputs = (call.query, call.key, call.value)
    for heads in inputs:
        if len(heads) != 1 or heads.shape[2] != NUM_TOKENS:
            raise LoadError("its attention has queries or keys other than its tokens")
    for heads in inputs:
        check_rows(heads[0].transpose(0, 1))


def _rule_of(mask: Any) -> _MaskRule:
    original = getattr(mask, "_base", None)  # a view of it changes nothing
    if original is None:
        original = mask
    is_ours = hasattr(original, "rule")
    is_changed = not original.is_meta and original.any()
    if not is_ours or original.shape != mask.shape or is_changed:
        raise LoadError("it makes an attention mask of its own")
    return original.rule


def seen_keys(mask: Tensor) -> SeenKeys:
    """Read which keys a query sees from the rule of `mask`, far past where a short run could show it."""
    rule = _rule_of(mask)
    span = rule.size or _FAR
    device = "cpu" if mask.is_meta else mask.device
    keys = torch.arange(4 * span, device=device)
    positions = [0, span - 1, span, 2 * span + 1, 3 * span - 1]
    queries = keys[positions, None]
    zero = keys[:1]
    seen = rule.sees(zero, zero, queries, keys)
    return SeenKeys(span, queries, keys, seen.expand(len(queries), len(keys)))


def causal_kind(call: AttentionCall) -> CacheKind:
    """Return the kind of cache for a decoder's `call`."""
    if call.mask is None:
        if not call.options["is_causal"]:
            raise LoadError("its attention is not causal, as in an encoder")
        return sliding_or_full(call.options.get("sliding_window"))
    span, queries, keys, seen = seen_keys(call.mask)
    first_keys: dict[CacheKind, Any] = {
        FullAttention(): 0,
        SlidingWindow(span): queries + 1 - span,
        ChunkedAttention(span): queries // span * span,
    }
    for kind, first_key in first_keys.items():
        expected = (first_key <= keys) & (keys <= queries)
        if torch.equal(seen, expected):
            return kind
    raise LoadError("its attention is not causal, as in an encoder, or has an unknown pattern")
