"""The protocol by which the runner drives a decoder, and the one that our families share."""

from abc import ABC, abstractmethod
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from despina.engine.kv_cache.inputs import LayerCache
from despina.engine.layers.cross_attention import CrossAttention, EncoderDecoderLayer, GatedCrossLayer
from despina.engine.layers.linear import (
    ColumnParallelLinear,
    Linear,
    RowParallelLinear,
    UnpackedLinearMethod,
    VocabParallelEmbedding,
)
from despina.engine.layers.rotary import RotaryEmbedding
from despina.engine.layers.spec import DecoderSpec, ModelSpec
from despina.engine.layers.transformer import DecoderLayer, LayerKV, Norm, SelfAttention, StepInputs
from despina.engine.ops.interface import Ops


class Obstacle(NamedTuple):
    """Why a decoder's steps cannot be recorded as graphs."""

    cause: str
    is_fault: bool = False  # it lies in our code, and not in the model's structure


class PagedDecoder(nn.Module, ABC):
    """A language model that keeps its KV in the pool. A step's tokens come end to end, as rows."""

    spec: ModelSpec
    capture_obstacle: Obstacle | None = None  # to any graph
    replay_obstacle: Obstacle | None = None  # only to a CPU's replay
    can_drop_rows = False  # `forward` heeds `inputs.output_rows`, and so spares the others the last MLP

    @abstractmethod
    def embed(self, token_ids: Tensor) -> Tensor: ...

    @abstractmethod
    def forward(self, x: Tensor, inputs: StepInputs, caches: list[LayerCache]) -> Tensor:
        """Turn the embeddings `x` into the final hidden states. `caches` follow `spec.attention_layers`.

        `x` may be `spec.media_size` wide, with zeros for the text's deep-stack features.
        """

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...

    @abstractmethod
    def lora_targets(self) -> dict[str, Linear]:
        """Return the linear layers that an adapter may change, by their paths in this module."""

    @abstractmethod
    def set_kv_scales(self, scales: dict[int, tuple[float, float]]) -> None:
        """Divide keys and values by these `scales`, by layer, before an FP8 cache rounds them."""

    def is_looked_up(self, layer: Linear) -> bool:
        """Return whether `layer` holds the embeddings, so that its weight must stay as it is."""
        return False

    def store_cross_keys(self, features: Tensor, slots: Tensor, caches: list[LayerCache]) -> None:
        """Project the encoder's `features` [keys, hidden] into `slots` of each cross-attention layer's KV."""
        raise NotImplementedError


class Decoder(PagedDecoder):
    """The decoder of our families. Its DecoderSpec says how a family's differs from Llama's."""

    spec: DecoderSpec
    embedding_scale: Tensor

    def __init__(self, spec: DecoderSpec, ops: Ops) -> None:
        super().__init__()
        self.spec = spec
        width = spec.hidden_size
        num_embeddings = spec.vocab_size + spec.extra_embeddings
        shard = spec.shard
        self.embed_tokens = VocabParallelEmbedding(width, num_embeddings, bias=False, shard=shard)
        if not spec.keeps_keys:  # so they are not the head too, and a plain table is the quickest to look up
            self.embed_tokens.method = UnpackedLinearMethod()
        self.embed_positions: nn.Embedding | None = None
        if spec.learned_positions:
            self.embed_positions = nn.Embedding(spec.max_positions, width)
        layers = [self.build_layer(ops, index) for index in range(spec.num_layers)]
        self.layers = nn.ModuleList(layers)
        last_gets_deepstack = spec.num_deepstack >= spec.num_layers
        self.can_drop_rows = type(layers[-1]) is DecoderLayer and not last_gets_deepstack
        self.norm = Norm(width, spec, ops)
        self.lm_head: VocabParallelEmbedding | None = None
        if not spec.tied_head:
            self.lm_head = VocabParallelEmbedding(width, spec.vocab_size, bias=False, shard=shard)
        self.rotation = RotaryEmbedding(spec.rotary, ops.rotary_table)
        self.sliding_rotation: RotaryEmbedding | None = None
        if spec.sliding_rotary:
            self.sliding_rotation = RotaryEmbedding(spec.sliding_rotary, ops.rotary_table)
        # Rounded to the model's dtype, as it was in training.
        scale = torch.tensor([spec.embedding_scale] * spec.hidden_size)
        self.register_buffer("embedding_scale", scale, persistent=False)

    def build_layer(self, ops: Ops, index: int) -> nn.Module:
        """Build the layer at `index`. A family with layers of its own overrides this."""
        spec = self.spec
        if index in spec.gated_cross_layers:
            return GatedCrossLayer(spec, ops)
        if spec.cross_attention_in_each_layer:
            return EncoderDecoderLayer(spec, ops, index)
        return DecoderLayer(spec, ops, index)

    @property
    def head(self) -> VocabParallelEmbedding:
        """The layer that computes the logits. With a tied head, that is the embeddings."""
        return self.lm_head or self.embed_tokens

    def embed(self, token_ids: Tensor) -> Tensor:
        x = self.embed_tokens.embed(token_ids)
        return x if self.spec.embedding_scale == 1 else x * self.embedding_scale

    def lora_targets(self) -> dict[str, Linear]:
        targets: dict[str, Linear] = {}
        for path, module in self.layers.named_modules(prefix="layers"):
            if isinstance(module, ColumnParallelLinear | RowParallelLinear):  # so no router or experts
                targets[path] = module
        return targets

    def set_kv_scales(self, scales: dict[int, tuple[float, float]]) -> None:
        for index, layer in enumerate(self.layers):
            attention = getattr(layer, "self_attn", None)
            if isinstance(attention, SelfAttention):
                attention.kv_scales = scales.get(index, (1.0, 1.0))

    def is_looked_up(self, layer: Linear) -> bool:
        return layer is self.embed_tokens

    def store_cross_keys(self, features: Tensor, slots: Tensor, caches: list[LayerCache]) -> None:
        attentions = (module for module in self.modules() if isinstance(module, CrossAttention))
        layer_caches = self._by_layer(caches)
        crosses = (kv.cross for kv in layer_caches if kv.cross)
        for attention, cache in zip(attentions, crosses, strict=True):
            attention.store(features, slots, cache.pages)

    def _by_layer(self, caches: list[LayerCache]) -> list[LayerKV]:
        """Deal `caches`, of which there is one for each attention, out to the layers."""
        remaining = iter(caches)
        by_layer = []
        for index in range(self.spec.num_layers):
            attention = self.spec.attention_of(index)
            text = next(remaining) if attention.text else None
            cross = next(remaining) if attention.cross else None
            by_layer.append(LayerKV(text, cross))
        return by_layer

    def rotations(self, inputs: StepInputs) -> tuple[Tensor, Tensor]:
        """Return the step's `cos_sin` for the layers without a window, and for those with one."""
        full = self.rotation(inputs.positions, inputs.position_shifts)
        if self.sliding_rotation is None:
            return full, full
        return full, self.sliding_rotation(inputs.positions, inputs.position_shifts)

    def forward(self, x: Tensor, inputs: StepInputs, caches: list[LayerCache]) -> Tensor:
        spec = self.spec
        deepstack: list[Tensor] = []
        if spec.num_deepstack:
            x, *deepstack = x.split(spec.hidden_size, dim=1)
            x = x.contiguous()
        if self.embed_positions:
            x = x + self.embed_positions(inputs.positions)
        full_cos_sin, sliding_cos_sin = self.rotations(inputs)

        residual = None
        rows = inputs.output_rows
        layer_caches = self._by_layer(caches)
        for index, layer in enumerate(self.layers):
            kv = layer_caches[index]
            cos_sin = sliding_cos_sin if index in spec.sliding_layers else full_cos_sin
            if rows is not None and index == spec.num_layers - 1:
                # All rows store their KV, but only those that are returned need the last MLP.
                last = cast(DecoderLayer, layer)
                x, residual = last.attend(x, residual, cos_sin, inputs, kv)
                x, residual = last.feed_forward(x[rows], residual[rows])
            else:
                x, residual = layer(x, residual, cos_sin, inputs, kv)
            if index < len(deepstack):
                x = x + deepstack[index]
        return self.norm(x, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits of `hidden`, in the model's dtype, or in float32 if they are soft-capped."""
        logits = self.head(hidden)
        cap = self.spec.logit_soft_cap
        if cap is None:
            return logits
        scaled = logits.float().div_(cap)
        return scaled.tanh_().mul_(cap)
