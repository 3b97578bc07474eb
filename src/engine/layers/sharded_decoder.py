"""One rank's decoder, and the collectives that join it to the others. All can be part of a CUDA graph."""

import torch.distributed as dist
from torch import Tensor

from despina.engine.layers.decoder import Decoder
from despina.engine.layers.sharding import SUMMED, Shard
from despina.engine.layers.transformer import Linear
from despina.engine.ops.interface import Ops


def _summed(_: Linear, __: tuple[Tensor], output: Tensor) -> None:
    dist.all_reduce(output)


class ShardedDecoder(Decoder):
    def __init__(self, shard: Shard, ops: Ops) -> None:
        super().__init__(shard.spec, ops)
        self._shard = shard
        for path, module in self.layers.named_modules():
            if path.endswith(SUMMED):
                module.register_forward_hook(_summed)

    def embed(self, token_ids: Tensor) -> Tensor:
        """Only the rank that holds a token's row adds to the sum."""
        num_rows = self.embed_tokens.out_size
        rows = token_ids - self._shard.rank * num_rows
        x = super().embed(rows.clamp(0, num_rows - 1))
        x.masked_fill_(((rows < 0) | (rows >= num_rows))[:, None], 0)
        dist.all_reduce(x)
        return x

    def head(self, hidden: Tensor) -> Tensor:
        own, num_ranks = super().head(hidden), self._shard.num_ranks
        gathered = own.new_empty((num_ranks * len(own), own.shape[1]))
        if len(own):
            dist.all_gather_into_tensor(gathered, own)
        joined = gathered.view(num_ranks, *own.shape).transpose(0, 1).flatten(1)
        return joined[:, : self._shard.whole.vocab_size].contiguous()
