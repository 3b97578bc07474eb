"""The decoder of Gemma 4. Its two types of layer differ in their heads, and every block has sandwich norms.

The small models have an embedding for each layer, and their last layers read the KV of earlier ones. One
large model runs experts beside each MLP.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from despina.engine.kv_cache.inputs import LayerCache
from despina.engine.kv_cache.spec import AttentionLayer
from despina.engine.layers.decoder import Decoder
from despina.engine.layers.experts import FusedExperts
from despina.engine.layers.linear import Linear, VocabParallelEmbedding, empty_parameter
from despina.engine.layers.shared_expert import UnjoinedLinear
from despina.engine.layers.spec import DecoderSpec, ExpertsSpec, LayerAttention
from despina.engine.layers.transformer import Mlp, Norm, SelfAttention, StepInputs, plain_weight
from despina.engine.ops.interface import Gate, Ops, OpShapes, Sandwich


class Gemma4LayerSpec(NamedTuple):
    """What may differ from one layer to the next."""

    num_kv_heads: int
    head_size: int
    mlp_size: int
    projections: str  # as SelfAttention takes them
    shares: int | None  # the earlier layer whose KV it reads


class PerLayerSpec(NamedTuple):
    """The table that has an embedding of each token for each layer."""

    vocab_size: int
    size: int  # of one layer's embedding


@dataclass(frozen=True, kw_only=True)
class Gemma4Spec(DecoderSpec):
    """The heads that DecoderSpec names are those of the layers without a window."""

    layers: tuple[Gemma4LayerSpec, ...]
    per_layer: PerLayerSpec | None
    embedded_as: tuple[tuple[int, int], ...] = ()  # (token, the token whose embedding it gets)

    def of_layer(self, index: int) -> DecoderSpec:
        """Return this spec with the sizes of the layer at `index`."""
        own = self.layers[index]
        return replace(self, num_kv_heads=own.num_kv_heads, head_size=own.head_size, mlp_size=own.mlp_size)

    def attention_of(self, index: int) -> LayerAttention:
        text = DecoderSpec.attention_of(self.of_layer(index), index).text
        assert text is not None
        return LayerAttention(text._replace(shares=self.layers[index].shares))

    def op_shapes(self, device: torch.device, dtype: torch.dtype, block_size: int) -> OpShapes:
        shares_kv = any(layer.shares is not None for layer in self.layers)
        shapes = super().op_shapes(device, dtype, block_size)
        return replace(shapes, has_sandwich=True, shares_kv=shares_kv)

    def fit_shapes(self, shapes: OpShapes, layer: AttentionLayer) -> OpShapes:
        return replace(super().fit_shapes(shapes, layer), rotary_size=layer.spec.head_size)


class _Norms(NamedTuple):
    """The modules whose weights make a Sandwich."""

    after: nn.Module
    before: Sequence[nn.Module] = ()
    scale: Tensor | None = None
    branches: Sequence[nn.Module] = ()

    def fused(self, eps: float) -> Sandwich | None:
        """Return their weights for the op, or None if an adapter has its own copy of any."""
        weights = [plain_weight(norm) for norm in (self.after, *self.branches, *self.before)]
        if any(weight is None for weight in weights):
            return None
        after, *others = cast(list[Tensor], weights)
        branches = tuple(others[: len(self.branches)])
        before = tuple(others[len(self.branches) :])
        return Sandwich(after, before, eps, self.scale, branches)

    def one_by_one(self, outputs: Sequence[Tensor], residual: Tensor) -> tuple[list[Tensor], Tensor]:
        """Do what `Ops.sandwich_norm` does, by calling each module."""
        x = outputs[0]
        if self.branches:
            first, second = (norm(output)[0] for norm, output in zip(self.branches, outputs, strict=True))
            x = first + second
        residual = residual + self.after(x)[0]
        if self.scale is not None:
            residual = residual * self.scale
        return [norm(residual)[0] for norm in self.before], residual


class _RouterLinear(Linear):
    is_quantizable = False


class _Router(nn.Module):
    """Chooses each token's experts. The layer applies its `norm`, with the other norms of the residual."""

    def __init__(self, spec: DecoderSpec, experts: ExpertsSpec, ops: Ops) -> None:
        super().__init__()
        self.ops = ops
        self.rule = experts.router
        count = self.rule.num_experts
        self.norm = Norm(spec.hidden_size, spec, ops)
        self.proj = _RouterLinear(spec.hidden_size, count, bias=False)
        self.per_expert_scale = empty_parameter(count, dtype=torch.float32)

    def forward(self, normed: Tensor) -> tuple[Tensor, Tensor]:
        return self.ops.route(self.proj(normed), None, self.rule, self.per_expert_scale)


class Gemma4Layer(nn.Module):
    """Attention, an MLP with any experts beside it, and a gate on the layer's own embedding if it has one."""

    def __init__(self, spec: Gemma4Spec, ops: Ops, index: int) -> None:
        super().__init__()
        self.spec = spec
        self.ops = ops
        own = spec.of_layer(index)
        width = spec.hidden_size
        self.input_layernorm = Norm(width, spec, ops)
        self.self_attn = SelfAttention(own, ops, spec.layers[index].projections)
        self.post_attention_layernorm = Norm(width, spec, ops)
        self.pre_feedforward_layernorm = Norm(width, spec, ops)
        self.mlp = Mlp(own, ops)
        self.post_feedforward_layernorm = Norm(width, spec, ops)
        self.layer_scalar = empty_parameter(1)
        if spec.experts:
            self.mlp.down_proj = UnjoinedLinear(own.mlp_size, width, bias=False, shard=spec.shard)
            self._build_experts(spec.experts)
        if spec.per_layer:
            # Every rank has these two small layers whole, which saves an all-reduce.
            self.per_layer_input_gate = Linear(width, spec.per_layer.size, bias=False)
            self.per_layer_projection = Linear(spec.per_layer.size, width, bias=False)
            self.post_per_layer_input_norm = Norm(width, spec, ops)

    def _build_experts(self, experts: ExpertsSpec) -> None:
        spec = self.spec
        width = spec.hidden_size
        count = experts.router.num_experts
        self.router = _Router(spec, experts, self.ops)
        self.experts = FusedExperts(count, width, experts.mlp_size, Gate(spec.activation), spec.shard)
        self.experts.prepare(self.ops, experts.router.top_k)
        self.pre_feedforward_layernorm_2 = Norm(width, spec, self.ops)
        self.post_feedforward_layernorm_1 = Norm(width, spec, self.ops)
        self.post_feedforward_layernorm_2 = Norm(width, spec, self.ops)

    def forward(
        self,
        x: Tensor,
        residual: Tensor,
        cos_sin: Tensor,
        inputs: StepInputs,
        cache: LayerCache,
        *,
        embedding: Tensor | None,
        next_norm: nn.Module,
    ) -> tuple[Tensor, Tensor]:
        """`x` has been through `input_layernorm`. Return the output through `next_norm`, and the output."""
        attended = self.self_attn(x, cos_sin, inputs, cache)
        if self.spec.experts:
            outputs, residual = self._mlp_and_experts(attended, residual)
            branches = (self.post_feedforward_layernorm_1, self.post_feedforward_layernorm_2)
            norms = _Norms(self.post_feedforward_layernorm, branches=branches)
        else:
            norms = _Norms(self.post_attention_layernorm, [self.pre_feedforward_layernorm])
            (x,), residual = self._add([attended], residual, norms)
            outputs = [self.mlp(x)]
            norms = _Norms(self.post_feedforward_layernorm)

        if embedding is not None:
            _, residual = self._add(outputs, residual, norms)
            gate = self.per_layer_input_gate(residual)
            gated = self.ops.activate(gate, self.spec.activation, gated=True, rest=embedding)
            outputs = [self.per_layer_projection(gated)]
            norms = _Norms(self.post_per_layer_input_norm)

        norms = norms._replace(before=[next_norm], scale=self.layer_scalar)
        (x,), residual = self._add(outputs, residual, norms)
        return x, residual

    def _mlp_and_experts(self, attended: Tensor, residual: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        """Return the two branches' outputs, and the residual that they have read."""
        readers = (self.pre_feedforward_layernorm, self.router.norm, self.pre_feedforward_layernorm_2)
        normed, residual = self._add([attended], residual, _Norms(self.post_attention_layernorm, readers))
        for_mlp, for_router, for_experts = normed
        ids, scores = self.router(for_router)
        outputs = [self.mlp(for_mlp), self.experts.own_part(for_experts, ids, scores)]
        if self.spec.shard.num_ranks == 1:
            return outputs, residual
        # Each branch has a norm of its own, so they cannot be added first. One all-reduce carries both.
        both = torch.stack(outputs)
        dist.all_reduce(both)
        return both.unbind(), residual

    def _add(self, outputs: Sequence[Tensor], residual: Tensor, norms: _Norms) -> tuple[list[Tensor], Tensor]:
        sandwich = norms.fused(self.spec.norm_style.eps)
        if sandwich is None:
            return norms.one_by_one(outputs, residual)
        return self.ops.sandwich_norm(outputs, residual, sandwich)


class _PerLayerTable(VocabParallelEmbedding):
    active_share = 0.0  # nothing is multiplied by it


class Gemma4Decoder(Decoder):
    """A Decoder of Gemma4Layers."""

    spec: Gemma4Spec
    stand_ins: Tensor | None  # for each token, the one whose embedding it gets

    def __init__(self, spec: Gemma4Spec, ops: Ops) -> None:
        super().__init__(spec, ops)
        self.register_buffer("stand_ins", _stand_ins(spec), persistent=False)
        if spec.per_layer:
            num_tokens, size = spec.per_layer
            width = spec.num_layers * size
            self.embed_tokens_per_layer = _PerLayerTable(width, num_tokens, bias=False, shard=spec.shard)
            self.per_layer_model_projection = Linear(spec.hidden_size, width, bias=False)
            self.per_layer_projection_norm = Norm(size, spec, ops)

    def build_layer(self, ops: Ops, index: int) -> nn.Module:
        return Gemma4Layer(self.spec, ops, index)

    def lora_targets(self) -> dict[str, Linear]:
        """Add the linear layers that are not sharded, since PEFT's `all-linear` includes them."""
        targets = super().lora_targets()
        for path, module in self.named_modules():
            if type(module) in (Linear, _RouterLinear):
                targets[path] = module
        return targets

    def set_kv_scales(self, scales: dict[int, tuple[float, float]]) -> None:
        """A layer that reads another's KV takes that layer's scales."""
        by_layer = dict(scales)
        for index, layer in enumerate(self.spec.layers):
            if layer.shares is not None:
                by_layer[index] = scales.get(layer.shares, (1.0, 1.0))
        super().set_kv_scales(by_layer)

    def is_looked_up(self, layer: Linear) -> bool:
        return super().is_looked_up(layer) or isinstance(layer, _PerLayerTable)

    def embed(self, token_ids: Tensor) -> Tensor:
        return super().embed(self._as_embedded(token_ids))

    def _as_embedded(self, token_ids: Tensor) -> Tensor:
        if self.stand_ins is None:
            return token_ids
        return self.stand_ins.index_select(0, token_ids)

    def forward(self, x: Tensor, inputs: StepInputs, caches: list[LayerCache]) -> Tensor:
        full_cos_sin, sliding_cos_sin = self.rotations(inputs)
        embeddings = self._per_layer_embeddings(x, inputs.token_ids)
        layers = cast(Sequence[Gemma4Layer], self.layers)
        first_norm, *next_norms = [*(layer.input_layernorm for layer in layers), self.norm]
        x, residual = first_norm(x)
        for index, layer in enumerate(layers):
            cos_sin = sliding_cos_sin if index in self.spec.sliding_layers else full_cos_sin
            x, residual = layer(
                x,
                residual,
                cos_sin,
                inputs,
                caches[index],
                embedding=embeddings[index],
                next_norm=next_norms[index],
            )
        return x

    def _per_layer_embeddings(self, x: Tensor, token_ids: Tensor) -> Sequence[Tensor | None]:
        """Return each layer's [tokens, size]: a mix of the table's rows and a projection of `x`."""
        spec = self.spec
        if spec.per_layer is None:
            return [None] * spec.num_layers
        size = spec.per_layer.size
        by_layer = (len(x), spec.num_layers, size)
        projected = self.per_layer_model_projection(x) * spec.hidden_size**-0.5
        normed, _ = self.per_layer_projection_norm(projected.view(by_layer))
        looked_up = self.embed_tokens_per_layer.embed(self._as_embedded(token_ids))
        total = normed.add(looked_up.view(by_layer), alpha=size**0.5)
        return (total * 0.5**0.5).unbind(1)


def _stand_ins(spec: Gemma4Spec) -> Tensor | None:
    """Make the table for `spec.embedded_as`. A placeholder may lie past the vocabulary's end."""
    if not spec.embedded_as:
        return None
    last_placeholder = max(token_id for token_id, _ in spec.embedded_as)
    table = torch.arange(max(spec.vocab_size, last_placeholder + 1), dtype=torch.int32)
    for token_id, stand_in in spec.embedded_as:
        table[token_id] = stand_in
    return table
