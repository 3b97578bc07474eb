"""Runs a transformers model, in its own code, on our paged attention (vLLM's "Transformers backend")."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from despina.engine.kv_cache.inputs import LayerCache
from despina.engine.kv_cache.spec import AttentionLayer
from despina.engine.layers.decoder import Obstacle, PagedDecoder
from despina.engine.layers.linear import Linear
from despina.engine.layers.spec import ModelSpec
from despina.engine.layers.transformer import StepInputs, scaled
from despina.engine.models.transformers.compat import using_ops
from despina.engine.models.transformers.fusers.rotary import as_cos_sin
from despina.engine.models.transformers.trace import Trace, embedding_as, replacing_forward, set_attention
from despina.engine.ops.interface import Gate, NormStyle, Ops, OpShapes, PagedState

_PAGED = "despina"  # it has no mask function, so transformers builds no mask


@dataclass(frozen=True, kw_only=True)
class HfSpec(ModelSpec):
    layers: tuple[AttentionLayer, ...]  # estimated from the config, until the model has been traced
    soft_cap: float | None = None
    has_sinks: bool = False
    gate: Gate | None = None  # of its experts, if they run as our op
    rotary_size: int = 0  # if our kernel applies its RoPE
    has_mrope: bool = False  # it takes positions in time, height and width
    embedded_as: tuple[tuple[int, int], ...] = ()  # (token, the token whose embedding it gets)

    @property
    def attention_layers(self) -> list[AttentionLayer]:
        return list(self.layers)

    def op_shapes(self, device: torch.device, dtype: torch.dtype, block_size: int) -> OpShapes:
        """Describe the first layer's attention. The model has norms and MLPs of its own."""
        unused: Any = {"hidden_size": 16, "mlp_size": 16, "norm_style": NormStyle(1e-5)}
        unused |= {"qk_norm": False, "activation": "silu", "gated": False}
        heads: Any = dict(zip(("num_heads", "num_kv_heads", "head_size"), self.layers[0].spec, strict=False))
        own: Any = {"soft_cap": self.soft_cap, "has_sinks": self.has_sinks, "gate": self.gate}
        own["rotary_size"] = self.rotary_size
        return OpShapes(
            device, dtype, block_size, states=tuple(dict.fromkeys(self.states)), **own, **heads, **unused
        )


def _as_rows(heads: Tensor, size: int) -> Tensor:
    """Turn [1, heads, tokens, any] into the ops' [tokens, heads, size], padded with zeros."""
    rows = heads[0].transpose(0, 1)
    if rows.shape[2] < size:
        return F.pad(rows, (0, size - rows.shape[2])).contiguous()
    return rows if rows.stride()[1:] == (size, 1) else rows.contiguous()


class _Step:
    """What attention and the recurrent ops need. Every module of a model refers to the same one."""

    inputs: StepInputs
    caches: list[LayerCache]
    states: Iterator[PagedState]  # those that the step has not used yet
    no_rotation: Tensor
    dtype: torch.dtype

    def __init__(self, ops: Ops, trace: Trace) -> None:
        self.ops = ops
        self.layers = trace.layers
        self.num_calls = 0
        self._rotary_size = trace.rotary_size  # 0 if the model's own code rotates
        self._unrotated: tuple[Tensor, Tensor, Tensor] | None = None  # queries, keys and their cos_sin
        self.tables: dict[tuple[Tensor, Tensor], Tensor] = {}  # cos_sin, by this step's cos and sin
        self.kv_scales: dict[int | None, tuple[float, float]] = {}  # by the number of the model's layer
        self.layer_of: dict[int, int | None] = {}  # each call's number of that

    def rotate(self, theirs: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Stand in for `apply_rotary_pos_emb`. Where it can, it leaves the work to the next attention."""
        if not self._rotary_size:
            return theirs(*arguments, **options)
        queries, keys, cos, sin = arguments
        if (cos_sin := self.tables.get((cos, sin))) is None:
            cos_sin = self.tables[cos, sin] = as_cos_sin(cos, sin, self._rotary_size)
        self._unrotated = queries, keys, cos_sin
        return queries, keys

    def rotation_of(self, query: Tensor, key: Tensor) -> Tensor:
        """Return the cos_sin that `rotate` has left for these."""
        unrotated = self._unrotated
        self._unrotated = None
        if unrotated and not (unrotated[0] is query and unrotated[1] is key):
            raise RuntimeError("the model changed its queries or keys after RoPE, unlike in its trace")
        return unrotated[2] if unrotated else self.no_rotation

    def convolve(self, *arguments: Any) -> Tensor:
        return self.ops.convolve(*arguments, next(self.states), self.inputs.state_batch)  # type: ignore[call-arg]

    def scan(self, *arguments: Any) -> Tensor:
        return self.ops.scan(*arguments, next(self.states), self.inputs.state_batch)  # type: ignore[call-arg]


def _paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: object, **options: Any
) -> Any:
    step: _Step = module.paged_step
    (spec, shares), (pages, group) = step.layers[step.num_calls], step.caches[step.num_calls]
    step.layer_of[step.num_calls] = getattr(module, "layer_idx", None)
    key_scale, value_scale = step.kv_scales.get(
        step.layer_of[step.num_calls if shares is None else shares], (1, 1)
    )
    step.num_calls += 1
    (slots, batch), dtype = step.inputs.groups[group], step.dtype
    cos_sin = step.rotation_of(query, key)
    if floor := getattr(module, "paged_temperature_floor", None):
        steps = torch.floor((step.inputs.positions.float() + 1) / floor)
        query = (query * (steps.log1p() * module.attn_scale + 1)[:, None]).to(query.dtype)
    queries = _as_rows(query.to(dtype), spec.head_size)
    if shares is None:
        keys, values = (
            _as_rows(part.to(dtype), spec.head_size)
            for part in (scaled(key, 1 / key_scale), scaled(value, 1 / value_scale))
        )
        queries = step.ops.rotate_and_store(queries, keys, values, cos_sin, slots, pages)
    scale = options.get("scaling") or query.shape[3] ** -0.5
    sinks = options.get("s_aux")
    sinks = None if sinks is None else sinks.float()
    output = step.ops.attend(
        queries.contiguous(), pages, batch, scale * key_scale, options.get("softcap"), sinks
    )
    return scaled(output, value_scale)[None, :, :, : value.shape[3]].to(query.dtype).contiguous(), None


AttentionInterface.register(_PAGED, _paged_attention)


def _capture_obstacle(model: Any, spec: HfSpec, trace: Trace) -> Obstacle | None:
    if trace.wait:
        cause = f"a step waits for a tensor's values, by {trace.wait.action} at {trace.wait.place}"
        return Obstacle(cause, is_fault=trace.wait.is_ours)
    # A graph's buffer for the embeddings is as wide as the hidden states.
    if model.get_input_embeddings().weight.shape[1] != spec.hidden_size:
        return Obstacle("its embeddings and its hidden states differ in width")
    return None


class HfDecoder(PagedDecoder):
    spec: HfSpec

    def __init__(self, model: Any, spec: HfSpec, trace: Trace, ops: Ops) -> None:
        super().__init__()
        self.model = model
        self.spec = spec
        self._step = _Step(ops, trace)
        self._body, self._output_type = [trace.body], type(trace.output)  # in a list, it is no submodule
        self.capture_obstacle = _capture_obstacle(model, spec, trace)
        if not trace.has_rows_by_token:
            self.replay_obstacle = Obstacle("it has a layer whose rows are not the step's tokens")
        self.per_token_paths: list[str] = []  # of the linear layers with a row for each token
        # For LoRA, by path: the outputs of the layers that a text goes through, and GPT-2's kind of layer.
        modules = dict(model.named_modules())
        self.num_traced_tokens = trace.num_tokens
        self.traced_shapes = {
            path: trace.shape_of[one] for path, one in modules.items() if one in trace.shape_of
        }
        self.transposed_paths = [path for path, one in modules.items() if isinstance(one, Conv1D)]
        set_attention(model, _PAGED)
        for module in model.modules():
            module.__dict__["paged_step"] = self._step
            # Llama 4 scales some layers' queries by their place in the batch. We scale by their position.
            if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
                module.attn_temperature_tuning, module.paged_temperature_floor = False, module.floor_scale

    def embed(self, token_ids: Tensor) -> Tensor:
        for token_id, other in self.spec.embedded_as:
            token_ids = token_ids.masked_fill(token_ids == token_id, other)
        return self.model.get_input_embeddings()(token_ids[None].long())[0]

    def forward(self, x: Tensor, inputs: StepInputs, caches: list[LayerCache]) -> Tensor:
        step = self._step
        step.inputs = inputs
        step.caches = caches
        step.num_calls = 0
        step.states = iter(inputs.states)
        step.no_rotation = x.new_empty((len(x), 0), dtype=torch.float32)
        step.dtype = x.dtype
        token_ids = inputs.token_ids[None].long()
        positions = inputs.positions[None].long()
        if self.spec.has_mrope:
            positions = positions + inputs.position_shifts[:, None]
        try:
            with embedding_as(self.model, x), using_ops(step):  # `x` may hold media
                output = self._body[0](input_ids=token_ids, position_ids=positions, use_cache=False)
        finally:
            del step.inputs, step.caches, step.states  # a profile run's pool
            step.tables.clear()
        if step.num_calls != len(caches):
            raise RuntimeError(f"the model ran {step.num_calls} of its {len(caches)} attention layers")
        return output.last_hidden_state[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Run the model around a body that returns `hidden`, so that its own head, scale and cap apply."""
        if not len(hidden):
            return hidden.new_empty((0, self.spec.vocab_size))
        output = self._output_type(last_hidden_state=hidden[None])
        with replacing_forward(self._body[0], lambda *_, **__: output):
            token_ids = hidden.new_zeros((1, len(hidden)), dtype=torch.int64)
            logits = self.model(input_ids=token_ids, use_cache=False).logits[0]
        missing = self.spec.vocab_size - logits.shape[1]  # tokens that it reads but never writes
        return F.pad(logits, (0, missing), value=-torch.inf) if missing > 0 else logits.contiguous()

    def set_kv_scales(self, scales: dict[int, tuple[float, float]]) -> None:
        self._step.kv_scales = dict(scales.items())

    def lora_targets(self) -> dict[str, Linear]:
        return {f"model.{path}": self.model.get_submodule(path) for path in self.per_token_paths}


def traced_spec(spec: HfSpec, trace: Trace) -> HfSpec:
    hidden_size = trace.output.last_hidden_state.shape[-1]
    return replace(
        spec,
        layers=tuple(trace.layers),
        states=tuple(trace.states),
        soft_cap=trace.soft_cap,
        has_sinks=trace.has_sinks,
        rotary_size=trace.rotary_size,
        hidden_size=hidden_size,
    )
