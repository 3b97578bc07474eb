"""A linear layer with LoRA, for several adapters and the base model in one batch.

The adapters in use sit in slots. A layer multiplies by the weights of all slots at once, and zeroes what is
not a token's own. So a step's shapes do not depend on its adapters, and a CUDA graph can capture it.
"""

from typing import NamedTuple

from torch import Tensor, nn

from despina.engine.layers.linear import Linear


class LoRAWeights(NamedTuple):
    a: Tensor  # [rank, in_size]
    b: Tensor  # [out_size, rank], scaled


class LoRAMapping:
    """Which slot each token of the current step uses. All layers share one."""

    is_other_slot: Tensor | None = None  # [tokens, slots, 1]; None if all tokens use the base model


class LoRALinear(nn.Module):
    """Adds LoRA to `base`. All adapters' weights stay on the host; the slots are on the device of `like`."""

    def __init__(
        self, base: Linear, adapters: list[LoRAWeights], num_slots: int, mapping: LoRAMapping, like: Tensor
    ) -> None:
        super().__init__()
        self.base, self._mapping = base, mapping
        self._stored = [(a.to(like.dtype), b.to(like.dtype)) for a, b in adapters]
        if like.is_cuda:  # so that filling a slot does not wait for the step under way
            self._stored = [(a.pin_memory(), b.pin_memory()) for a, b in self._stored]
        rank = -(-max(len(a) for a, _ in adapters) // 8) * 8  # tensor cores want multiples of 8
        self._a = like.new_zeros(num_slots, rank, base.in_size)
        self._b = like.new_zeros(base.out_size, num_slots, rank)

    @property
    def weight(self) -> Tensor:
        return self.base.weight  # transformers' code reads its dtype

    def fill(self, slot: int, adapter: int) -> None:
        a, b = self._stored[adapter - 1]
        self._a[slot].zero_()[: len(a)].copy_(a, non_blocking=True)
        self._b[:, slot].zero_()[:, : len(a)].copy_(b, non_blocking=True)

    def forward(self, x: Tensor) -> Tensor:
        output = self.base.method.apply(self.base, x := self.base.own_inputs(x))
        if (is_other_slot := self._mapping.is_other_slot) is not None:
            rows, summed = x.reshape(len(is_other_slot), -1), output.view(len(is_other_slot), -1)
            low_rank = (rows @ self._a.flatten(0, 1).T).view(len(rows), *self._a.shape[:2])
            summed.addmm_(low_rank.masked_fill_(is_other_slot, 0).flatten(1), self._b.flatten(1).T)
        return self.base.join_ranks(output)
