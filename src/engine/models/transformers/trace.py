"""Runs three tokens through a transformers model, to learn how it attends or why it cannot be paged.

The first and the last token are the same, at the same position, and the one between them is NaN. Attention
is replaced by zeros, and a recurrent op by its input. So the outer two must come out finite and equal,
whatever the dtype and the weights.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from despina.engine.kv_cache.kinds.attention import (
    ChunkedAttention,
    FullAttention,
    SlidingWindow,
    sliding_or_full,
)
from despina.engine.kv_cache.kinds.base import CacheKind
from despina.engine.kv_cache.spec import AttentionLayer, AttentionSpec
from despina.engine.models.transformers.compat import using_ops
from despina.engine.models.transformers.fusers.rotary import TracedRotation, fusable_rotary_size
from despina.engine.models.transformers.waits import Wait, ignoring_waits, noting_waits
from despina.engine.ops.interface import StateShape
from despina.errors import LoadError

_TRACE = "despina_trace"
_UNMASKED = "despina_trace_unmasked"
_NUM_TOKENS = 3
# Options of an attention function that we apply, or that change nothing.
_KNOWN_OPTIONS = {"scaling", "softcap", "s_aux", "sliding_window", "dropout", "position_ids", "is_causal"}


class _Call(NamedTuple):
    query: Tensor  # [1, heads, tokens, head_size], as are the next two
    key: Tensor
    value: Tensor
    mask: Any
    options: dict[str, Any]


@dataclass
class Trace:
    layers: list[AttentionLayer] = field(default_factory=list)
    states: list[StateShape] = field(default_factory=list)
    body: Any = None  # the module that makes the hidden states
    output: Any = None  # the body's
    rows_of: dict[nn.Module, int] = field(default_factory=dict)  # for each module without children that ran
    shape_of: dict[nn.Module, tuple[int, ...]] = field(default_factory=dict)  # of the same modules' outputs
    num_tokens: int = _NUM_TOKENS
    soft_cap: float | None = None
    has_sinks: bool = False
    wait: Wait | None = None  # a step's first wait for the device
    calls: list[_Call] = field(default_factory=list)  # of attention
    rotations: list[TracedRotation] = field(default_factory=list)
    rotary_size: int = 0  # if attention can do the rotations

    @property
    def has_rows_by_token(self) -> bool:
        """Say whether all the body's layers work on the tokens, so that a replay may skip the last rows."""
        return not any(self.rows_of.get(module, 0) % _NUM_TOKENS for module in self.body.modules())

    def rotate(self, theirs: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        # Where attention does the rotations, a step does not call the model's function.
        with ignoring_waits() if self.rotary_size else nullcontext():
            result = theirs(*arguments, **options)
        self.rotations.append(TracedRotation(theirs, arguments, bool(options), result, len(self.calls)))
        return result

    def convolve(self, x: Tensor, weight: Tensor, *_: object) -> Tensor:
        self.states.append(StateShape("conv", (weight.shape[1] - 1, len(weight))))
        return x

    def scan(self, queries: Tensor, keys: Tensor, values: Tensor, *rest: Any) -> Tensor:
        sizes = (values.shape[1], keys.shape[2], values.shape[2])
        self.states.append(StateShape("delta" if rest[-1] else "mamba", sizes))
        return values


@contextmanager
def replacing_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    module.__dict__["forward"] = forward
    try:
        yield
    finally:
        module.__dict__.pop("forward", None)


def embedding_as(model: Any, embeddings: Tensor) -> Any:
    """Return a context in which `model`'s first lookup of tokens gives `embeddings` [tokens, size]."""
    table = model.get_input_embeddings()

    def look_up(*_: object, **__: object) -> Tensor:
        del table.__dict__["forward"]
        return embeddings[None]

    return replacing_forward(table, look_up)


def set_attention(model: Any, name: str) -> None:
    """Choose the language model's attention function. A tower keeps its own."""
    model.config.get_text_config(decoder=True)._attn_implementation = name


def _mask(q_length: int, kv_length: int, dtype: torch.dtype, device: torch.device, **rule: Any) -> Tensor:
    mask: Any = torch.zeros(1, 1, q_length, kv_length, dtype=dtype, device=device)
    mask.rule = rule["mask_function"], rule.get("local_size")  # lost if the model changes the mask
    return mask


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> Any:
    options = {"is_causal": getattr(module, "is_causal", True)} | options
    module.traced_calls.append(_Call(query, key, value, attention_mask, options))
    return query.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[3]), None


AttentionInterface.register(_TRACE, _attention)
AttentionInterface.register(_UNMASKED, _attention)
AttentionMaskInterface.register(_TRACE, _mask)


def _cache_kind(call: _Call) -> CacheKind:
    """Read which keys a query sees from the rule of its mask, far past where a short run could show it."""
    if call.mask is None:
        if not call.options["is_causal"]:
            raise LoadError("its attention is not causal, as in an encoder")
        return sliding_or_full(call.options.get("sliding_window"))
    made = (
        call.mask if getattr(call.mask, "_base", None) is None else call.mask._base
    )  # a view changes nothing
    if not hasattr(made, "rule") or made.shape != call.mask.shape or made.any():
        raise LoadError("it makes an attention mask of its own")
    sees, size = made.rule
    span = size or 1 << 14
    keys = torch.arange(4 * span, device=call.mask.device)
    queries = keys[[0, span - 1, span, 2 * span + 1, 3 * span - 1], None]
    seen = sees(keys[:1], keys[:1], queries, keys).expand(len(queries), -1)
    firsts: dict[CacheKind, Any] = {
        FullAttention(): 0,
        SlidingWindow(span): queries + 1 - span,
        ChunkedAttention(span): queries // span * span,
    }
    for kind, first in firsts.items():
        if torch.equal(seen, (first <= keys) & (keys <= queries)):
            return kind
    raise LoadError("its attention is not causal, as in an encoder, or has an unknown pattern")


def _check_rows(rows: Tensor) -> None:
    """Check `rows` [3, ...] of any activation."""
    first, _, last = rows.float()
    if not (first.isfinite().all() and last.isfinite().all()):
        raise LoadError("it mixes tokens outside attention, in a kind of recurrent layer that we lack")
    if (first - last).norm() > 0.02 * first.norm():
        raise LoadError("it takes positions from the order of its tokens, and ignores `position_ids`")


def _layer(call: _Call, calls: list[_Call], layers: list[AttentionLayer]) -> AttentionLayer:
    """Describe `call`, which follows those of `calls` that `layers` describe."""
    options = call.options.items()
    if unknown := [key for key, value in options if key not in _KNOWN_OPTIONS and torch.is_tensor(value)]:
        raise LoadError(f"its attention takes `{unknown[0]}`, which ours lacks")
    if {(len(part), part.shape[2]) for part in call[:3]} != {(1, _NUM_TOKENS)}:
        raise LoadError("its attention has queries or keys other than its tokens")
    for part in call[:3]:
        _check_rows(part[0].transpose(0, 1))
    size = max(call.key.shape[3], call.value.shape[3])  # the narrower is padded
    earlier = [(one, its.spec) for one, its in zip(calls, layers, strict=False)]
    # Most layers share a mask, which takes milliseconds to read.
    known = next((its for one, its in earlier if call.mask is not None and one.mask is call.mask), None)
    kind = known.kind if known else _cache_kind(call)
    spec = AttentionSpec(call.query.shape[1], call.key.shape[1], size, kind)
    places = [(one.key.data_ptr(), one.value.data_ptr(), its) for one, its in earlier]
    own = (call.key.data_ptr(), call.value.data_ptr(), spec)
    return AttentionLayer(spec, places.index(own) if own in places else None)


def _note_call(trace: Trace, module: nn.Module, arguments: Any, output: Any) -> None:
    if (
        isinstance(module, PreTrainedModel) and trace.calls and hasattr(output, "last_hidden_state")
    ):  # the outermost returns last
        trace.body = module
        trace.output = output
    elif torch.is_tensor(output) and output.dim() and not next(module.children(), None):
        trace.rows_of[module] = output.numel() // max(output.shape[-1], 1)
        trace.shape_of[module] = tuple(output.shape)


@torch.inference_mode(False)  # in which views forget their base
@torch.no_grad()
def _run(model: Any, part: nn.Module, trace: Trace, token_id: int, makes_masks: bool) -> Any:
    """Run `part`, which is `model` or its body, and note in `trace` what it does. Return its output."""
    device = model.device
    token_ids = torch.full((1, _NUM_TOKENS), token_id, device=device)
    embeddings = model.get_input_embeddings()(token_ids)[0].clone()
    embeddings[1] = torch.nan
    inputs = {
        "position_ids": torch.tensor([[5, 6, 5]], device=device),
        "attention_mask": torch.ones_like(token_ids) if makes_masks else None,
    }
    set_attention(model, _TRACE if makes_masks else _UNMASKED)
    with ExitStack() as stack:
        for module in list(model.modules())[1:]:
            module.__dict__["traced_calls"] = trace.calls
            stack.callback(module.__dict__.pop, "traced_calls")
            stack.enter_context(module.register_forward_hook(partial(_note_call, trace)))
        stack.enter_context(using_ops(trace))
        with embedding_as(model, embeddings), noting_waits(device) as waits:
            output = part(input_ids=token_ids, use_cache=False, **inputs)
    trace.wait = waits[0] if waits else None
    return output


def _wait_of_a_step(model: Any, token_id: int, first: Trace) -> Wait | None:
    """Find a wait that a step has too. It makes no masks, runs only the body, and is not the first call."""
    trace = Trace(rotary_size=first.rotary_size)
    _run(model, first.body, trace, token_id, makes_masks=False)
    return trace.wait


def state_shapes(model: Any) -> tuple[StateShape, ...]:
    """Return the states of `model`'s recurrent ops. It may be on the meta device."""
    trace = Trace()
    _run(model, model, trace, 0, makes_masks=False)
    return tuple(trace.states)


def trace_model(model: Any, token_id: int) -> Trace:
    trace = Trace()
    logits = _run(model, model, trace, token_id, makes_masks=True).logits
    if not (calls := trace.calls):
        raise LoadError("it does not call transformers' attention interface")
    if trace.body is None or logits.shape[:-1] != (1, _NUM_TOKENS):
        raise LoadError("it does not give one hidden state and one row of logits for each token")
    for call in calls:
        trace.layers.append(_layer(call, calls, trace.layers))
    _check_rows(hidden := trace.output.last_hidden_state[0])
    if hidden[1].isfinite().all():
        raise LoadError("it does not look its tokens up in its input embeddings")
    trace.soft_cap = calls[0].options.get("softcap")
    trace.has_sinks = any(call.options.get("s_aux") is not None for call in calls)
    trace.rotary_size = fusable_rotary_size(trace.rotations, calls)
    if trace.wait:
        trace.wait = _wait_of_a_step(model, token_id, trace)
    return trace
