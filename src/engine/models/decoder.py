"""The one decoder, shaped by a DecoderSpec."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from despina.engine.models.layers import DecoderLayer, Linear, Norm, StepInputs
from despina.engine.models.rotary import cos_sin
from despina.engine.models.spec import DecoderSpec
from despina.engine.ops.interface import Ops, PagedKV


class Decoder(nn.Module):
    frequencies: Tensor

    def __init__(self, spec: DecoderSpec, ops: Ops) -> None:
        super().__init__()
        self.spec = spec
        self.embed_tokens = Linear(spec.hidden_size, spec.vocab_size, bias=False)
        self.layers = nn.ModuleList(DecoderLayer(spec, ops, index) for index in range(spec.num_layers))
        self.norm = Norm(spec.hidden_size, spec, ops)
        self.lm_head = None if spec.tied_head else Linear(spec.hidden_size, spec.vocab_size, bias=False)
        frequencies = torch.tensor(spec.rotary.frequencies, dtype=torch.float32)
        self.register_buffer("frequencies", frequencies, persistent=False)

    def embed(self, token_ids: Tensor) -> Tensor:
        return F.embedding(token_ids, self.embed_tokens.weight)

    def forward(self, x: Tensor, inputs: StepInputs, caches: list[PagedKV]) -> Tensor:
        """From embeddings to final hidden states, both [tokens, hidden]."""
        rotation = cos_sin(inputs.positions, self.frequencies, self.spec.rotary.amplitude)
        residual = None
        for layer, cache in zip(self.layers, caches, strict=True):
            x, residual = layer(x, residual, rotation, inputs, cache)
        return self.norm(x, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return (self.lm_head or self.embed_tokens)(hidden).float()
