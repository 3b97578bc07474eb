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
    VocabParallelEmbedding,
)
from despina.engine.layers.rotary import RotaryEmbedding
from despina.engine.layers.spec import DecoderSpec, ModelSpec
from despina.engine.layers.transformer import DecoderLayer, LayerKV, Norm, SelfAttention, StepInputs
from despina.engine.ops.interface import Ops


def _layer(spec: DecoderSpec, ops: Ops, index: int) -> nn.Module:
    if index in spec.gated_cross_layers:
        return GatedCrossLayer(spec, ops)
    return (EncoderDecoderLayer if spec.cross_attention_in_each_layer else DecoderLayer)(spec, ops, index)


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
    spec: DecoderSpec
    embedding_scale: Tensor

    def __init__(self, spec: DecoderSpec, ops: Ops) -> None:
        super().__init__()
        self.spec = spec
        width = spec.hidden_size
        num_embeddings = spec.vocab_size + spec.extra_embeddings
        self.embed_tokens = VocabParallelEmbedding(width, num_embeddings, False, spec.shard)
        self.embed_positions = (
            nn.Embedding(spec.max_positions, spec.hidden_size) if spec.learned_positions else None
        )
        self.layers = nn.ModuleList(_layer(spec, ops, index) for index in range(spec.num_layers))
        self.can_drop_rows = type(self.layers[-1]) is DecoderLayer and spec.num_deepstack < spec.num_layers
        self.norm = Norm(spec.hidden_size, spec, ops)
        self.lm_head = (
            None if spec.tied_head else VocabParallelEmbedding(width, spec.vocab_size, False, spec.shard)
        )
        self.rotation = RotaryEmbedding(spec.rotary, ops.rotary_table)
        self.sliding_rotation = (
            RotaryEmbedding(spec.sliding_rotary, ops.rotary_table) if spec.sliding_rotary else None
        )
        # Rounded to the model's dtype, as it was in training.
        scale = torch.tensor([spec.embedding_scale] * spec.hidden_size)
        self.register_buffer("embedding_scale", scale, persistent=False)

    @property
    def head(self) -> VocabParallelEmbedding:
        """The layer that computes the logits. With a tied head, that is the embeddings."""
        return self.lm_head or self.embed_tokens

    def embed(self, token_ids: Tensor) -> Tensor:
        x = self.embed_tokens.embed(token_ids)
        return x if self.spec.embedding_scale == 1 else x * self.embedding_scale

    def lora_targets(self) -> dict[str, Linear]:
        modules = self.layers.named_modules(prefix="layers")  # routers and experts are neither of these
        return {
            path: one for path, one in modules if isinstance(one, ColumnParallelLinear | RowParallelLinear)
        }

    def set_kv_scales(self, scales: dict[int, tuple[float, float]]) -> None:
        for index, layer in enumerate(self.layers):
            if isinstance(attention := getattr(layer, "self_attn", None), SelfAttention):
                attention.kv_scales = scales.get(index, (1.0, 1.0))

    def is_looked_up(self, layer: Linear) -> bool:
        return layer is self.embed_tokens

    def store_cross_keys(self, features: Tensor, slots: Tensor, caches: list[LayerCache]) -> None:
        attentions = (module for module in self.modules() if isinstance(module, CrossAttention))
        crosses = (kv.cross for kv in self._by_layer(caches) if kv.cross)
        for attention, cache in zip(attentions, crosses, strict=True):
            attention.store(features, slots, cache.pages)

    def _by_layer(self, caches: list[LayerCache]) -> list[LayerKV]:
        gated = self.spec.gated_cross_layers
        in_each = self.spec.cross_attention_in_each_layer
        rest = iter(caches)
        return [
            LayerKV(None, next(rest))
            if index in gated
            else LayerKV(next(rest), next(rest) if in_each else None)
            for index in range(self.spec.num_layers)
        ]

    def forward(self, x: Tensor, inputs: StepInputs, caches: list[LayerCache]) -> Tensor:
        deepstack: list[Tensor] = []
        if self.spec.num_deepstack:
            x, *deepstack = x.split(self.spec.hidden_size, dim=1)
            x = x.contiguous()
        if self.embed_positions:
            x = x + self.embed_positions(inputs.positions)
        cos_sin = sliding_cos_sin = self.rotation(inputs.positions, inputs.position_shifts)
        if self.sliding_rotation:
            sliding_cos_sin = self.sliding_rotation(inputs.positions, inputs.position_shifts)
        residual = None
        sliding = self.spec.sliding_layers
        for index, (layer, kv) in enumerate(zip(self.layers, self._by_layer(caches), strict=True)):
            arguments = (x, residual, sliding_cos_sin if index in sliding else cos_sin, inputs, kv)
            if (rows := inputs.output_rows) is not None and index == self.spec.num_layers - 1:
                last = cast(DecoderLayer, layer)
                x, residual = last.feed_forward(*(one[rows] for one in last.attend(*arguments)))
            else:
                x, residual = layer(*arguments)
            if index < len(deepstack):
                x = x + deepstack[index]
        return self.norm(x, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits of `hidden`, in the model's dtype, or in float32 if they are soft-capped."""
        logits = self.head(hidden)
        cap = self.spec.logit_soft_cap
        return logits if cap is None else logits.float().div_(cap).tanh_().mul_(cap)
