"""The decoder of Qwen3-Next and Qwen3.5. Most layers are recurrent, and the others' attention is gated."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from despina.engine.kv_cache.inputs import LayerCache
from despina.engine.layers.decoder import Decoder
from despina.engine.layers.delta_net import DeltaNetSpec, GatedDeltaNet
from despina.engine.layers.linear import ColumnParallelLinear, Linear
from despina.engine.layers.shared_expert import RouterLinear, SharedExpertMlp
from despina.engine.layers.spec import DecoderSpec, LayerAttention, Shard
from despina.engine.layers.transformer import AttentionInputs, LayerKV, Mlp, Norm, SelfAttention, StepInputs
from despina.engine.ops.interface import Ops, OpShapes


@dataclass(frozen=True, kw_only=True)
class HybridSpec(DecoderSpec):
    """A decoder in which some layers have the gated delta rule in place of attention."""

    delta_net: DeltaNetSpec
    recurrent_layers: tuple[int, ...]  # in order

    def attention_of(self, index: int) -> LayerAttention:
        if index in self.recurrent_layers:
            return LayerAttention()
        return super().attention_of(index)

    def rank_counts(self) -> list[int]:
        return list(filter(self.delta_net.can_divide, super().rank_counts()))

    def sharded(self, shard: Shard) -> Self:
        states = self.delta_net.states(shard) * len(self.recurrent_layers)
        return replace(super().sharded(shard), states=states)

    def op_shapes(self, device: torch.device, dtype: torch.dtype, block_size: int) -> OpShapes:
        shapes = super().op_shapes(device, dtype, block_size)
        return replace(shapes, states=self.delta_net.states(self.shard))


class GatedAttention(SelfAttention):
    """Attention whose result is multiplied by the sigmoid of a fourth projection."""

    def __init__(self, spec: DecoderSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        query_size = spec.num_heads * spec.head_size
        kv_size = spec.num_kv_heads * spec.head_size
        self.qkv_proj = ColumnParallelLinear(
            in_size=spec.hidden_size,
            out_size={"gate_proj": query_size, "q_proj": query_size, "k_proj": kv_size, "v_proj": kv_size},
            bias=spec.qkv_bias,
            shard=spec.shard,
            unit=spec.head_size,
        )

    def forward(self, x: Tensor, cos_sin: Tensor, inputs: AttentionInputs, cache: LayerCache) -> Tensor:
        num_heads, num_kv_heads = self.spec.local_heads
        heads = self.qkv_proj(x).unflatten(1, (-1, self.spec.head_size))
        gates, queries, keys, values = heads.split([num_heads, num_heads, num_kv_heads, num_kv_heads], dim=1)
        output = self.attend(queries, keys, values, cos_sin, inputs, cache)
        output = self.ops.sigmoid_gate(output.flatten(1), gates.flatten(1), None)
        return self.o_proj(output)


class HybridLayer(nn.Module):
    """The gated delta rule or attention, and then an MLP. It is called as a DecoderLayer is."""

    def __init__(self, spec: HybridSpec, ops: Ops, index: int) -> None:
        super().__init__()
        self._is_recurrent = index in spec.recurrent_layers
        self.input_layernorm = Norm(spec.hidden_size, spec, ops)
        if self._is_recurrent:
            first_state = 2 * spec.recurrent_layers.index(index)
            self.linear_attn = GatedDeltaNet(spec, spec.delta_net, ops, first_state)
        else:
            self.self_attn = GatedAttention(spec, ops)
        self.post_attention_layernorm = Norm(spec.hidden_size, spec, ops)
        self.mlp: nn.Module
        if spec.experts and index in spec.experts.layers:
            self.mlp = SharedExpertMlp(spec, spec.experts, ops)
        else:
            self.mlp = Mlp(spec, ops)

    def forward(
        self, x: Tensor, residual: Tensor | None, cos_sin: Tensor, inputs: StepInputs, kv: LayerKV
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.attend(x, residual, cos_sin, inputs, kv)
        return self.feed_forward(x, residual)

    def attend(
        self, x: Tensor, residual: Tensor | None, cos_sin: Tensor, inputs: StepInputs, kv: LayerKV
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.input_layernorm(x, residual)
        if self._is_recurrent:
            return self.linear_attn(x, inputs), residual
        return self.self_attn(x, cos_sin, inputs, kv.text), residual

    def feed_forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        x, residual = self.post_attention_layernorm(x, residual)
        return self.mlp(x), residual


class HybridDecoder(Decoder):
    """A Decoder of HybridLayers."""

    spec: HybridSpec

    def __init__(self, spec: HybridSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        self.can_drop_rows = True

    def build_layer(self, ops: Ops, index: int) -> nn.Module:
        return HybridLayer(self.spec, ops, index)

    def lora_targets(self) -> dict[str, Linear]:
        """Add the routers, since PEFT's `all-linear` includes the gate of a shared expert."""
        targets = super().lora_targets()
        for path, module in self.layers.named_modules(prefix="layers"):
            if isinstance(module, RouterLinear):
                targets[path] = module
        return targets
