"""The parts of a decoder layer. Parameters start empty, and are named as transformers names Llama's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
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
)
from despina.engine.layers.spec import DecoderSpec, ExpertsSpec
from despina.engine.ops.interface import Gate, Ops, PagedState, StateBatch


@dataclass
class AttentionInputs:
    """A batch's metadata for attention, in the decoder or in a tower."""

    groups: dict[int, GroupInputs]  # by KV group; cross-attention's is absent if no request has cross keys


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
        x = self.in_proj(x)
        x = self.ops.activate(x, spec.activation, spec.gated_mlp)
        return self.down_proj(x)


class SparseMlp(nn.Module):
    """A mixture of experts: a router, the routed experts, and any shared ones."""

    def __init__(self, spec: DecoderSpec, experts: ExpertsSpec, ops: Ops) -> None:
        super().__init__()
        self.router = experts.router
        self.ops = ops
        count = self.router.num_experts
        gate = Gate(spec.activation)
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
        self.gate = Linear(spec.hidden_size, count, bias=False)
        self.score_bias: Tensor | None = None
        if self.router.is_sigmoid:  # such routers are trained in float32
            self.score_bias = empty_parameter(count, dtype=torch.float32)
            self.gate.weight = empty_parameter(count, spec.hidden_size, dtype=torch.float32)
            self.gate.method = UnpackedLinearMethod()

    def forward(self, x: Tensor) -> Tensor:
        router = self.router
        logits = self.gate(x.float() if router.is_sigmoid else x)
        ids, scores = self.ops.route(logits, self.score_bias, router)
        output = self.experts(x, ids, scores)
        if self.shared_experts:
            output.add_(self.shared_experts(x))
        return output


class SelfAttention(nn.Module):
    """Attention over the sequence's own keys, which it first stores in the KV pool."""

    kv_scales = (1.0, 1.0)  # of an FP8 cache

    def __init__(self, spec: DecoderSpec, ops: Ops) -> None:
        super().__init__()
        self.spec = spec
        self.ops = ops
        query_size = spec.num_heads * spec.head_size
        kv_size = spec.num_kv_heads * spec.head_size
        parts = {"q_proj": query_size, "k_proj": kv_size, "v_proj": kv_size}
        self.qkv_proj = ColumnParallelLinear(
            in_size=spec.hidden_size,
            out_size=parts,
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
        self._num_heads = [num_heads, num_kv_heads, num_kv_heads]  # of queries, keys and values
        if spec.qk_norm:
            self.q_norm = Norm(spec.head_size, spec, ops)
            self.k_norm = Norm(spec.head_size, spec, ops)

    def forward(self, x: Tensor, cos_sin: Tensor, inputs: AttentionInputs, cache: LayerCache) -> Tensor:
        spec = self.spec
        pages = cache.pages
        slots, batch = inputs.groups[cache.group]
        num_tokens = x.shape[0]
        fused = self.qkv_proj(x)
        heads = fused.view(num_tokens, -1, spec.head_size)
        queries, keys, values = heads.split(self._num_heads, dim=1)
        if spec.qk_norm:
            queries, _ = self.q_norm(queries)
            keys, _ = self.k_norm(keys)
        # An FP8 cache holds scaled keys and values. Attention's scale and its output make up for that.
        key_scale, value_scale = self.kv_scales
        keys = scaled(keys, 1 / key_scale)
        values = scaled(values, 1 / value_scale)
        queries = self.ops.rotate_and_store(queries, keys, values, cos_sin, slots, pages)
        scale = spec.attention_scale or spec.head_size**-0.5
        scale *= key_scale
        output = self.ops.attend(queries, pages, batch, scale, spec.attention_soft_cap)
        output = scaled(output, value_scale)
        return self.o_proj(output.flatten(1))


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
