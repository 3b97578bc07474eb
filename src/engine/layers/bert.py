"""The layers of BERT and its relatives: learned positions, token types, and a norm after each block."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from despina.engine.kv_cache.inputs import LayerCache
from despina.engine.layers.decoder import Decoder
from despina.engine.layers.spec import DecoderSpec
from despina.engine.layers.transformer import Mlp, Norm, SelfAttention, StepInputs
from despina.engine.ops.interface import Ops


@dataclass(frozen=True, kw_only=True)
class BertSpec(DecoderSpec):
    """The structure of a BERT. Its `max_positions` is the most tokens of an input."""

    num_segments: int = 0  # the rows of its table of token types, if it has one
    # As in RoBERTa, positions count from the one after this id, and skip the tokens that have it.
    padding_id: int | None = None

    @property
    def first_position(self) -> int:
        return 0 if self.padding_id is None else self.padding_id + 1


def positions_skipping_padding(token_ids: Tensor, positions: Tensor, padding_id: int) -> Tensor:
    """Return RoBERTa's positions for a step of whole sequences, whose plain `positions` count from 0.

    A pad token gets `padding_id`, and the others count on from there.
    """
    is_counted = (token_ids != padding_id).int()
    counts = is_counted.cumsum(0)  # over the whole step
    rows = torch.arange(len(counts), device=counts.device)
    first_rows = rows - positions
    in_earlier_sequences = (counts - is_counted).index_select(0, first_rows)
    return (counts - in_earlier_sequences) * is_counted + padding_id


class BertLayer(nn.Module):
    """Attention and then an MLP. A norm follows each, on the sum of its input and its output."""

    def __init__(self, spec: DecoderSpec, ops: Ops, attention: SelfAttention) -> None:
        super().__init__()
        self.self_attn = attention
        self.attention_norm = Norm(spec.hidden_size, spec, ops)
        self.mlp = Mlp(spec, ops)
        self.mlp_norm = Norm(spec.hidden_size, spec, ops)

    def forward(self, x: Tensor, cos_sin: Tensor, inputs: StepInputs, cache: LayerCache) -> Tensor:
        attended = self.self_attn(x, cos_sin, inputs, cache)
        x, _ = self.attention_norm(attended, x)
        x, _ = self.mlp_norm(self.mlp(x), x)
        return x


class BertDecoder(Decoder):
    """BERT, as the runner drives it. Its `norm` is that of the embeddings."""

    spec: BertSpec
    embed_positions: nn.Embedding

    def __init__(self, spec: BertSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        num_positions = spec.first_position + spec.max_positions
        self.embed_positions = nn.Embedding(num_positions, spec.hidden_size)
        self.embed_segments: nn.Embedding | None = None
        if spec.num_segments:
            self.embed_segments = nn.Embedding(spec.num_segments, spec.hidden_size)

    def build_layer(self, ops: Ops, index: int) -> nn.Module:
        return BertLayer(self.spec, ops, SelfAttention(self.spec, ops))

    def embed(self, token_ids: Tensor) -> Tensor:
        """Embed the tokens and their types. A token of type `t` has `t * vocab_size` added to its id."""
        if self.embed_segments is None:
            return self.embed_tokens.embed(token_ids)
        vocab_size = self.spec.vocab_size
        words = self.embed_tokens.embed(token_ids % vocab_size)
        return words.add_(self.embed_segments(token_ids // vocab_size))

    def forward(self, x: Tensor, inputs: StepInputs, caches: list[LayerCache]) -> Tensor:
        x, _ = self.norm(x, self.embed_positions(self._positions(inputs)))
        no_rotation = x.new_empty((len(x), 0), dtype=torch.float32)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, no_rotation, inputs, cache)
        return x

    def _positions(self, inputs: StepInputs) -> Tensor:
        """Return each token's row in the table of positions."""
        padding_id = self.spec.padding_id
        if padding_id is None:
            return inputs.positions
        token_ids = inputs.token_ids % self.spec.vocab_size
        return positions_skipping_padding(token_ids, inputs.positions, padding_id)
