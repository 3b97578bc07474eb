"""Tensor parallelism: the share of a decoder that one rank holds."""

from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor

from despina.engine.layers.spec import DecoderSpec
from despina.errors import LoadError

# Each rank multiplies its own columns of these, and the results are summed.
SUMMED = ("o_proj", "down_proj")


def _ceil_div(total: int, parts: int) -> int:
    return -(-total // parts)


def check_divisible(spec: DecoderSpec, num_ranks: int) -> None:
    def fits(count: int) -> bool:
        return spec.num_heads % count == 0 and (
            spec.num_kv_heads % count == 0 or count % spec.num_kv_heads == 0
        )

    if not fits(num_ranks):
        sizes = ", ".join(str(count) for count in range(1, spec.num_heads + 1) if fits(count))
        raise LoadError(
            f"`tensor_parallel_size` is {num_ranks}, which does not divide the model's {spec.num_heads} "
            f"heads and {spec.num_kv_heads} KV heads; these sizes do: {sizes}"
        )


@dataclass(frozen=True)
class Shard:
    whole: DecoderSpec
    rank: int = 0
    num_ranks: int = 1

    @property
    def spec(self) -> DecoderSpec:
        """That of a decoder with this rank's share alone."""
        whole, count = self.whole, self.num_ranks
        vocab_size = _ceil_div(whole.vocab_size, count)
        return replace(
            whole,
            num_heads=whole.num_heads // count,
            num_kv_heads=max(1, whole.num_kv_heads // count),
            mlp_size=len(range(whole.mlp_size)[self._even_share(whole.mlp_size)]),
            vocab_size=vocab_size,
            extra_embeddings=_ceil_div(whole.vocab_size + whole.extra_embeddings, count) - vocab_size,
        )

    def of_weight(self, name: str, weight: Tensor) -> Tensor:
        """A view where it can be, so that the rest of a mapped file is never read."""
        *_, module, kind = name.split(".")
        if self.num_ranks == 1 or not name.startswith("decoder."):
            return weight
        if module in ("embed_tokens", "lm_head"):  # padded, so that the ranks' logits have one width
            size = _ceil_div(len(weight), self.num_ranks)
            rows = weight[self.rank * size : (self.rank + 1) * size]
            return rows if len(rows) == size else F.pad(rows, (0, 0, 0, size - len(rows)))
        if module in SUMMED:
            if kind == "bias":
                return weight if self.rank == 0 else weight.new_zeros(weight.shape)
            return weight[:, self._even_share(weight.shape[1])]
        if module in ("k_proj", "v_proj") and self.whole.num_kv_heads < self.num_ranks:
            return weight.chunk(self.whole.num_kv_heads)[
                self.rank * self.whole.num_kv_heads // self.num_ranks
            ]
        if module in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
            return weight[self._even_share(len(weight))]
        return weight

    def of_factors(self, name: str, up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        """Those whose product is this rank's share of `up @ down`."""
        if name.split(".")[-2] in SUMMED:
            return up, self.of_weight(name, down)
        return self.of_weight(name, up), down

    def _even_share(self, total: int) -> slice:
        return slice(self.rank * total // self.num_ranks, (self.rank + 1) * total // self.num_ranks)
