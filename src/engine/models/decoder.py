"""The one decoder, shaped by a DecoderSpec."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from despina.engine.models.cross_attention import CrossAttention, EncoderDecoderLayer, GatedCrossLayer
from despina.engine.models.layers import DecoderLayer, LayerKV, Linear, Norm, StepInputs
from despina.engine.models.rotary import cos_sin
from despina.engine.models.spec import DecoderSpec
from despina.engine.ops.interface import Ops


def _layer(spec: DecoderSpec, ops: Ops, index: int) -> nn.Module:
    if index in spec.gated_cross_layers:
        return GatedCrossLayer(spec, ops)
    return (EncoderDecoderLayer if spec.cross_attention_in_each_layer else DecoderLayer)(spec, ops, index)


class Decoder(nn.Module):
    frequencies: Tensor
    embedding_scale: Tensor

    def __init__(self, spec: DecoderSpec, ops: Ops) -> None:
        super().__init__()
        self.spec = spec
        self.embed_tokens = Linear(spec.hidden_size, spec.vocab_size + spec.extra_embeddings, bias=False)
        self.embed_positions = (
            Linear(spec.hidden_size, spec.max_positions, bias=False) if spec.learned_positions else None
        )
        self.layers = nn.ModuleList(_layer(spec, ops, index) for index in range(spec.num_layers))
        self.norm = Norm(spec.hidden_size, spec, ops)
        self.lm_head = None if spec.tied_head else Linear(spec.hidden_size, spec.vocab_size, bias=False)
        frequencies = torch.tensor(spec.rotary.frequencies, dtype=torch.float32)
        self.register_buffer("frequencies", frequencies, persistent=False)
        # Rounded to the model's number type, as it was in training.
        self.register_buffer(
            "embedding_scale", torch.tensor([spec.embedding_scale] * spec.hidden_size), persistent=False
        )

    def embed(self, token_ids: Tensor) -> Tensor:
        x = F.embedding(token_ids, self.embed_tokens.weight)
        return x if self.spec.embedding_scale == 1 else x * self.embedding_scale

    def store_cross_keys(self, features: Tensor, slots: Tensor, pool: list[LayerKV]) -> None:
        """Project an encoder's [keys, hidden] into each cross-attention layer's KV."""
        attentions = (module for module in self.modules() if isinstance(module, CrossAttention))
        for attention, cache in zip(attentions, (kv.cross for kv in pool if kv.cross), strict=True):
            attention.store(features, slots, cache)

    def forward(self, x: Tensor, inputs: StepInputs, pool: list[LayerKV]) -> Tensor:
        """From embeddings to final hidden states, both [tokens, hidden]."""
        if self.embed_positions:
            x = x + F.embedding(inputs.positions, self.embed_positions.weight)
        rotation = cos_sin(inputs.positions, self.frequencies, self.spec.rotary.amplitude)
        residual = None
        for layer, kv in zip(self.layers, pool, strict=True):
            x, residual = layer(x, residual, rotation, inputs, kv)
        return self.norm(x, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        logits = (self.lm_head or self.embed_tokens)(hidden).float()
        cap = self.spec.logit_soft_cap
        return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)
