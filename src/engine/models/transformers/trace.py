"""Runs three tokens through a transformers model, to learn how it attends or why it cannot be paged.

The first and the last token are the same, at the same position, and the one between them is NaN. Attention
is replaced by zeros, and a recurrent op by its input. So the outer two must come out finite and equal,
whatever the dtype and the weights.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from despina.engine.kv_cache.spec import AttentionLayer
from despina.engine.models.transformers.attention_calls import (
    NUM_TOKENS,
    AttentionCall,
    KindReader,
    causal_kind,
    check_rows,
    describe_layers,
    mask_with_rule,
)
from despina.engine.models.transformers.compat import current_run, embedding_as, running, set_attention
from despina.engine.models.transformers.fusers.rotary import TracedRotation, fusable_rotary_size
from despina.engine.models.transformers.spec import HfSpec
from despina.engine.models.transformers.waits import Wait, ignoring_waits, noting_waits
from despina.engine.ops.interface import StateShape
from despina.errors import LoadError

# Two names for one attention function. transformers makes masks only for a name that has a mask function.
_MASKED = "despina_trace"
_UNMASKED = "despina_trace_unmasked"
_POSITIONS = [5, 6, 5]


@dataclass
class Trace:
    """What a model did in the run. While it runs, this stands in for a step."""

    # In their order: the calls of the attention function, and the layers that fused modules declare.
    calls: list[AttentionCall | AttentionLayer] = field(default_factory=list)
    rotations: list[TracedRotation] = field(default_factory=list)
    states: list[StateShape] = field(default_factory=list)
    body: Any = None  # the module that makes the hidden states
    output: Any = None  # the body's
    rows_of: dict[nn.Module, int] = field(default_factory=dict)  # for each module without children that ran
    shape_of: dict[nn.Module, tuple[int, ...]] = field(default_factory=dict)  # of the same modules' outputs
    num_tokens: int = NUM_TOKENS
    wait: Wait | None = None  # a step's first wait for the device
    # These follow from the calls and the rotations.
    layers: list[AttentionLayer] = field(default_factory=list)
    rotary_size: int = 0  # if attention can do the rotations

    @property
    def has_rows_by_token(self) -> bool:
        """Say whether all the body's layers work on the tokens, so that a replay may skip the last rows."""
        for module in self.body.modules():
            num_rows = self.rows_of.get(module, 0)
            if num_rows % NUM_TOKENS:
                return False
        return True

    def complete(self, estimate: HfSpec) -> HfSpec:
        """Return the spec of the model as it ran, in place of the `estimate` from its config."""
        options = [call.options for call in self.calls if isinstance(call, AttentionCall)]
        sinks = [own.get("s_aux") for own in options]
        return replace(
            estimate,
            layers=tuple(self.layers),
            states=tuple(self.states),
            soft_cap=options[0].get("softcap") if options else None,
            has_sinks=any(sink is not None for sink in sinks),
            rotary_size=self.rotary_size,
            hidden_size=self.output.last_hidden_state.shape[-1],
        )

    def next_cache(self, layer: AttentionLayer, layer_number: int | None) -> None:
        """Note a `layer` that a fused module keeps. A step would return its cache, and a trace has none."""
        self.calls.append(layer)

    def once(self, key: object, make: Callable[[], Any]) -> Any:
        """Stand in for a step's memo."""
        return make()

    def rotate(self, theirs: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        # Where attention does the rotations, a step does not call the model's function.
        with ignoring_waits() if self.rotary_size else nullcontext():
            result = theirs(*arguments, **options)
        rotation = TracedRotation(
            function=theirs,
            arguments=arguments,
            has_options=bool(options),
            result=result,
            next_call=len(self.calls),
        )
        self.rotations.append(rotation)
        return result

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        num_channels, num_taps = weight.shape
        sizes = (num_taps - 1, num_channels)
        self.states.append(StateShape("conv", sizes))
        return x

    def scan(
        self, queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, rates: Tensor, is_delta: bool
    ) -> Tensor:
        _, num_heads, value_size = values.shape
        key_size = keys.shape[2]
        sizes = (num_heads, key_size, value_size)
        self.states.append(StateShape("delta" if is_delta else "mamba", sizes))
        return values

    def note_output(self, module: nn.Module, arguments: Any, output: Any) -> None:
        """Note what `module` has returned. Of several bodies inside each other, the outermost comes last."""
        is_model = isinstance(module, PreTrainedModel)
        if is_model and self.calls and hasattr(output, "last_hidden_state"):
            self.body = module
            self.output = output
            return
        has_children = bool(next(module.children(), None))
        if torch.is_tensor(output) and output.dim() and not has_children:
            width = max(output.shape[-1], 1)
            self.rows_of[module] = output.numel() // width
            self.shape_of[module] = tuple(output.shape)


def trace_model(model: Any, token_id: int) -> Trace:
    """Trace `model` on the ordinary token `token_id`. Raise if it cannot run on a paged KV cache."""
    trace = Trace()
    logits = _run(model, model, trace, token_id, makes_masks=True).logits
    _require_calls(trace)
    has_a_row_per_token = logits.shape[:-1] == (1, NUM_TOKENS)
    if trace.body is None or not has_a_row_per_token:
        raise LoadError("it does not give one hidden state and one row of logits for each token")
    _read_trace(model, trace, token_id, causal_kind)
    return trace


def trace_base_model(model: Any, token_id: int, read_kind: KindReader) -> Trace:
    """Trace a `model` that has no head, as `trace_model` does. Each of its layers stores its own keys."""
    trace = Trace()
    output = _run(model, model, trace, token_id, makes_masks=True)
    _require_calls(trace)
    trace.body = model
    trace.output = output
    _read_trace(model, trace, token_id, read_kind)
    trace.layers = [layer._replace(shares=None) for layer in trace.layers]
    return trace


def _require_calls(trace: Trace) -> None:
    if not trace.calls:
        raise LoadError("it does not call transformers' attention interface")


def _read_trace(model: Any, trace: Trace, token_id: int, read_kind: KindReader) -> None:
    """Check what `model` has done, and fill in what follows from that."""
    trace.layers = describe_layers(trace.calls, read_kind)
    hidden = trace.output.last_hidden_state[0]
    check_rows(hidden)
    if not hidden.is_meta and hidden[1].isfinite().all():
        raise LoadError("it does not look its tokens up in its input embeddings")
    trace.rotary_size = fusable_rotary_size(trace.rotations, trace.calls)
    if trace.wait:
        # A step may not have that wait. It makes no masks, runs only the body, and is not the first call.
        as_a_step = Trace(rotary_size=trace.rotary_size)
        _run(model, trace.body, as_a_step, token_id, makes_masks=False)
        trace.wait = as_a_step.wait


def state_shapes(model: Any) -> tuple[StateShape, ...]:
    """Return the states of `model`'s recurrent ops. It may be on the meta device."""
    trace = Trace()
    _run(model, model, trace, token_id=0, makes_masks=False)
    return tuple(trace.states)


@torch.inference_mode(mode=False)  # in which views forget their base
@torch.no_grad()
def _run(model: Any, part: nn.Module, trace: Trace, token_id: int, makes_masks: bool) -> Any:
    """Run `part`, which is `model` or its body, and note in `trace` what it does. Return its output."""
    device = model.device
    token_ids = torch.full((1, NUM_TOKENS), token_id, device=device)
    table = model.get_input_embeddings()
    embeddings = table(token_ids)[0].clone()
    embeddings[1] = torch.nan
    positions = torch.tensor([_POSITIONS], device=device)
    mask = torch.ones_like(token_ids) if makes_masks else None
    set_attention(model, _MASKED if makes_masks else _UNMASKED)
    with ExitStack() as stack:
        for module in model.modules():
            if module is not model:
                stack.enter_context(module.register_forward_hook(trace.note_output))
        stack.enter_context(running(trace))
        with embedding_as(model, embeddings), noting_waits(device) as waits:
            output = part(input_ids=token_ids, use_cache=False, position_ids=positions, attention_mask=mask)
    trace.wait = waits[0] if waits else None
    return output


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if "is_causal" not in options:
        options["is_causal"] = getattr(module, "is_causal", True)
    trace: Trace = current_run.get()
    call = AttentionCall(query, key, value, attention_mask, options)
    trace.calls.append(call)
    batch_size, num_heads, num_tokens, _ = query.shape
    value_size = value.shape[3]
    output = query.new_zeros(batch_size, num_tokens, num_heads, value_size)
    return output, None


AttentionInterface.register(_MASKED, _attention)
AttentionInterface.register(_UNMASKED, _attention)
AttentionMaskInterface.register(_MASKED, mask_with_rule)
