"""The parts of a decoder layer. Parameters start empty, and are named as transformers names Llama's."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from despina.engine.kv_cache.inputs import GroupInputs, LayerCache
from despina.engine.kv_cache.kinds.base import GroupArrays
from despina.engine.layers.experts import FusedExperts
from despina.engine.layers.linear import (
    ColumnParallelLinear,
    Linear,
    RowParallelLinear,
    UnpackedLinearMethod,
    empty_parameter,
    packed_product,
    product_with_gate,
)
from despina.engine.layers.spec import DecoderSpec, ExpertsSpec
from despina.engine.ops.interface import MANY_ROWS, Gate, HeadNorms, Ops, PagedState, RelativeBias, StateBatch


@dataclass
class AttentionInputs:
    """A batch's metadata for attention, in the decoder or in a tower."""

    groups: dict[int, GroupInputs]  # by KV group; cross-attention's is absent if no request has cross keys
    relative_bias: RelativeBias | None = field(default=None, kw_only=True)  # a model with one sets it


@dataclass
class StepInputs(AttentionInputs):
    """The concatenated tokens of all the sequences in a step. Tensors are int32 [tokens]."""

    token_ids: Tensor
    positions: Tensor
    position_shifts: Tensor  # [3, tokens]; see Prompt
    adapters: Tensor  # each token's LoRA adapter
    group_arrays: Sequence[GroupArrays] = ()  # for each KV group: its kind's own arrays, as tensors
    states: Sequence[PagedState] = ()  # for each recurrent op
    state_batch: StateBatch | None = None
    output_rows: Tensor | None = None  # for a decoder that `can_drop_rows`: the only ones to return


class LayerKV(NamedTuple):
    """A layer's parts of the KV pool, for the kinds of attention that it has."""

    text: LayerCache | None
    cross: LayerCache | None


def scaled(x: Tensor, factor: float) -> Tensor:
    """Return `x` times `factor`. A factor of 1 costs no op."""
    return x if factor == 1 else x * factor


class Norm(nn.Module):
    """RMSNorm or LayerNorm, fused with the residual sum before it. It returns the result and that sum."""

    def __init__(self, size: int, spec: DecoderSpec, ops: Ops) -> None:
        super().__init__()
        self.ops = ops
        self.style = spec.norm_style
        self.weight = empty_parameter(size)
        self.bias = empty_parameter(size) if self.style.centred else None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.ops.norm(x, residual, self.weight, self.bias, self.style)


class MlpForm(NamedTuple):
    """How an MLP calls `Ops.fused_mlp`. Its last layer is named `down_proj`."""

    up: str  # the name of the layer for that argument, as is the next
    rest: str | None
    is_gated: bool


class Mlp(nn.Module):
    """A plain or gated MLP. It is one kernel where the ops have one, and its layers are packed."""

    def __init__(self, spec: DecoderSpec, ops: Ops) -> None:
        super().__init__()
        self.spec = spec
        self.ops = ops
        heights = {"up_proj": spec.mlp_size}
        if spec.gated_mlp:
            heights = {"gate_proj": spec.mlp_size, "up_proj": spec.mlp_size}
        self.in_proj = ColumnParallelLinear(
            in_size=spec.hidden_size,
            out_size=heights,
            bias=spec.mlp_bias,
            shard=spec.shard,
        )
        self.in_proj.gate = Gate(spec.activation, gated=spec.gated_mlp)
        self.down_proj = RowParallelLinear(
            in_size=spec.mlp_size,
            out_size=spec.hidden_size,
            bias=spec.mlp_bias,
            shard=spec.shard,
        )
        self.mlp_form = MlpForm(up="in_proj", rest=None, is_gated=spec.gated_mlp)

    def forward(self, x: Tensor) -> Tensor:
        spec = self.spec
        if self.ops.fused_mlp:
            up = packed_product(self.in_proj)
            down = packed_product(self.down_proj)
            if up and down:
                output = self.ops.fused_mlp(x, up, down, spec.activation, spec.gated_mlp)
                if output is not None:
                    return self.down_proj.join_ranks(output)
        return self.down_proj(self._activated(x))

    def _activated(self, x: Tensor) -> Tensor:
        with_gate = product_with_gate(self.in_proj)
        if with_gate and 0 < len(x) <= MANY_ROWS:
            return with_gate(x.contiguous())
        return self.ops.activate(self.in_proj(x), self.spec.activation, self.spec.gated_mlp)


class _Float32Method(UnpackedLinearMethod):
    """Keeps a router's matrix in float32, and has the ops multiply by it as it is."""

    def __init__(self, ops: Ops) -> None:
        self._multiply = ops.multiply_unpacked

    def apply(self, layer: Linear, x: Tensor) -> Tensor:
        return self._multiply(x, layer.weight, layer.bias)


class SparseMlp(nn.Module):
    """A mixture of experts: a router, the routed experts, and any shared ones."""

    def __init__(self, spec: DecoderSpec, experts: ExpertsSpec, ops: Ops) -> None:
        super().__init__()
        self.router = experts.router
        self.ops = ops
        count = self.router.num_experts
        gate = spec.experts_gate
        assert gate is not None
        self.experts = FusedExperts(
            count=count,
            size=spec.hidden_size,
            mlp_size=experts.mlp_size,
            gate=gate,
            shard=spec.shard,
        )
        self.experts.prepare(ops, self.router.top_k)
        self.shared_experts: Mlp | None = None
        if experts.shared_size:
            shared_spec = replace(spec, mlp_size=experts.shared_size)
            self.shared_experts = Mlp(shared_spec, ops)
        self.gate = Linear(spec.hidden_size, count, bias=experts.router_bias)
        self.score_bias: Tensor | None = None
        if self.router.is_sigmoid:  # such routers are trained in float32
            self.score_bias = empty_parameter(count, dtype=torch.float32)
            self.gate.weight = empty_parameter(count, spec.hidden_size, dtype=torch.float32)
            self.gate.method = _Float32Method(ops)

    def forward(self, x: Tensor) -> Tensor:
        router = self.router
        logits = self.gate(x.float() if router.is_sigmoid else x)
        ids, scores = self.ops.route(logits, self.score_bias, router)
        output = self.experts(x, ids, scores)
        if self.shared_experts:
            output.add_(self.shared_experts(x))
        return output


def plain_weight(norm: nn.Module) -> Tensor | None:
    """Return the weight of `norm`, if another op may apply it: it is an RMSNorm that no adapter replaces."""
    if isinstance(norm, Norm) and not norm.style.centred:
        return norm.weight
    return None


class SelfAttention(nn.Module):
    """Attention over the sequence's own keys, which it first stores in the KV pool."""

    kv_scales = (1.0, 1.0)  # of an FP8 cache
    sinks: Tensor | None
    value_weight: Tensor | None  # of the values' norm, which has only ones

    def __init__(self, spec: DecoderSpec, ops: Ops, projections: Sequence[str] = "qkv") -> None:
        """Without a `v` among its `projections`, the keys are the values. With only `q`, it stores no KV."""
        super().__init__()
        self.spec = spec
        self.ops = ops
        query_size = spec.num_heads * spec.head_size
        kv_size = spec.num_kv_heads * spec.head_size
        sizes = {"q": query_size, "k": kv_size, "v": kv_size}
        self.qkv_proj = ColumnParallelLinear(
            in_size=spec.hidden_size,
            out_size={f"{name}_proj": sizes[name] for name in projections},
            bias=spec.qkv_bias,
            shard=spec.shard,
            unit=spec.head_size,
        )
        self.o_proj = RowParallelLinear(
            in_size=query_size,
            out_size=spec.hidden_size,
            bias=spec.output_bias,
            shard=spec.shard,
        )
        num_heads, num_kv_heads = spec.local_heads
        num_keys = num_kv_heads if "k" in projections else 0
        num_values = num_kv_heads if "v" in projections else 0
        self._num_heads = [num_heads, num_keys, num_values]
        self.q_norm = Norm(spec.head_size, spec, ops) if spec.qk_norm else None
        self.k_norm = Norm(spec.head_size, spec, ops) if spec.qk_norm and num_keys else None
        value_weight = torch.ones(spec.head_size) if spec.value_norm and num_keys else None
        self.register_buffer("value_weight", value_weight, persistent=False)
        # Every rank loads all the sinks, and reads those of its own heads.
        self.sinks = empty_parameter(spec.num_heads, dtype=torch.float32) if spec.has_sinks else None
        first_head = spec.shard.rank * num_heads
        self._own_heads = slice(first_head, first_head + num_heads)
        self._scale = spec.attention_scale or spec.head_size**-0.5
        changes_heads = bool(spec.rotary.frequencies) or spec.qk_norm or spec.value_norm
        changes_scores = spec.has_sinks or spec.attention_soft_cap is not None
        self._needs_no_copy = not (spec.keeps_keys or changes_heads or changes_scores)

    def forward(self, x: Tensor, cos_sin: Tensor, inputs: AttentionInputs, cache: LayerCache) -> Tensor:
        num_tokens = x.shape[0]
        fused = self.qkv_proj(x)
        heads = fused.view(num_tokens, -1, self.spec.head_size)
        queries, keys, values = heads.split(self._num_heads, dim=1)
        if not values.shape[1]:
            values = keys
        if self.ops.attend_in_place and self._needs_no_copy:
            block_size = cache.pages.keys.shape[1]
            batch = inputs.groups[cache.group].batch
            output = self.ops.attend_in_place(
                queries, keys, values, block_size, batch, self._scale, bias=inputs.relative_bias
            )
        else:
            output = self.attend(queries, keys, values, cos_sin, inputs, cache)
        return self.o_proj(output.flatten(1))

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        cos_sin: Tensor,
        inputs: AttentionInputs,
        cache: LayerCache,
    ) -> Tensor:
        """Normalise, rotate and store the projected heads, and attend. Return [tokens, heads, head_size]."""
        spec = self.spec
        pages = cache.pages
        slots, batch = inputs.groups[cache.group]
        queries, query_weight = _apply_or_defer(self.q_norm, queries)
        keys, key_weight = _apply_or_defer(self.k_norm, keys)
        norms = HeadNorms(query_weight, key_weight, self.value_weight, spec.norm_style)
        queries = self.ops.rotate_and_store(
            queries, keys, values, cos_sin, slots, pages, norms, self.kv_scales
        )
        # An FP8 cache holds scaled keys and values. Attention's scale and its output make up for that.
        key_scale, value_scale = self.kv_scales
        scale = self._scale * key_scale
        sinks = None if self.sinks is None else self.sinks[self._own_heads]
        soft_cap = spec.attention_soft_cap
        output = self.ops.attend(queries, pages, batch, scale, soft_cap, sinks, bias=inputs.relative_bias)
        return scaled(output, value_scale)


def _apply_or_defer(norm: nn.Module | None, heads: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return `heads` and the weight for `rotate_and_store`. A `norm` that the op lacks is applied here."""
    if norm is None:
        return heads, None
    weight = plain_weight(norm)
    if weight is None:
        lie_apart = heads.stride(1) != heads.shape[2]
        heads, _ = norm(heads.contiguous() if lie_apart else heads)
    return heads, weight


class DecoderLayer(nn.Module):
    """Attention and then an MLP, each after a norm. With sandwich norms, each is followed by one too."""

    def __init__(self, spec: DecoderSpec, ops: Ops, index: int) -> None:
        super().__init__()
        self.has_sandwich_norms = spec.sandwich_norms
        self.input_layernorm = Norm(spec.hidden_size, spec, ops)
        self.self_attn = SelfAttention(spec, ops)
        self.post_attention_layernorm = Norm(spec.hidden_size, spec, ops)
        self.mlp: nn.Module
        if spec.experts and index in spec.experts.layers:
            self.mlp = SparseMlp(spec, spec.experts, ops)
        else:
            self.mlp = Mlp(spec, ops)
        if spec.sandwich_norms:
            self.pre_feedforward_layernorm = Norm(spec.hidden_size, spec, ops)
            self.post_feedforward_layernorm = Norm(spec.hidden_size, spec, ops)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        cos_sin: Tensor,
        inputs: AttentionInputs,
        kv: LayerKV,
    ) -> tuple[Tensor, Tensor | None]:
        """Return (x, residual), whose sum is the layer's output. The next norm fuses that addition."""
        x, residual = self.attend(x, residual, cos_sin, inputs, kv)
        return self.feed_forward(x, residual)

    def attend(
        self,
        x: Tensor,
        residual: Tensor | None,
        cos_sin: Tensor,
        inputs: AttentionInputs,
        kv: LayerKV,
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.input_layernorm(x, residual)
        return self.self_attn(x, cos_sin, inputs, kv.text), residual

    def feed_forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        if self.has_sandwich_norms:
            x = self.post_attention_layernorm(x)[0]
            x, residual = self.pre_feedforward_layernorm(x, residual)
            x = self.mlp(x)
            return self.post_feedforward_layernorm(x)[0], residual
        x, residual = self.post_attention_layernorm(x, residual)
        return self.mlp(x), residual
