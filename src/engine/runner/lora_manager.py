"""LoRA: several adapters and the base model in one batch.

The adapters in use sit in slots. Each adapted matrix multiplies by the factors of all slots at once, and
zeroes what is not a row's own. So a step has one shape whoever takes part, and can be a CUDA graph.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from despina.engine.config.settings import Settings
from despina.engine.layers.sharding import Shard
from despina.engine.layers.transformer import Linear
from despina.engine.models.family import Family
from despina.engine.weights.loader import Model
from despina.engine.weights.peft_files import LoRAWeights, read_adapter
from despina.errors import LoadError

_DEFAULT_SLOTS = 8


class _Adapted:
    """One matrix's factors: every adapter's on the host, and the slots' on the device."""

    def __init__(self, linear: Linear, by_adapter: list[LoRAWeights], num_slots: int, like: Tensor) -> None:
        self._stored = [LoRAWeights(*(factor.to(like.dtype) for factor in pair)) for pair in by_adapter]
        if like.is_cuda:  # so that filling a slot does not wait for the step under way
            self._stored = [LoRAWeights(down.pin_memory(), up.pin_memory()) for down, up in self._stored]
        rank = -(-max(len(pair.down) for pair in by_adapter) // 8) * 8  # tensor cores want multiples of 8
        self._down = like.new_zeros(num_slots, rank, linear.in_size)
        self._up = like.new_zeros(linear.out_size, num_slots, rank)

    def fill(self, slot: int, adapter: int) -> None:
        down, up = self._stored[adapter - 1]
        self._down[slot].zero_()[: len(down)].copy_(down, non_blocking=True)
        self._up[:, slot].zero_()[:, : len(down)].copy_(up, non_blocking=True)

    def add_to(self, output: Tensor, x: Tensor, is_foreign: Tensor) -> Tensor:
        narrow = (x @ self._down.flatten(0, 1).T).view(len(x), *self._down.shape[:2])
        return output.addmm_(narrow.masked_fill_(is_foreign, 0).flatten(1), self._up.flatten(1).T)


def _stacked(linear: Linear, sizes: dict[str, int], own: dict[str, LoRAWeights]) -> LoRAWeights:
    """For a matrix that stacks several of the checkpoint's: each part's factors reach only its own rows."""
    pairs = [
        own.get(name, LoRAWeights(torch.zeros(0, linear.in_size), torch.zeros(size, 0)))
        for name, size in sizes.items()
    ]
    return LoRAWeights(
        torch.cat([pair.down for pair in pairs]), torch.block_diag(*(pair.up for pair in pairs))
    )


def _own_share(
    factors: dict[str, LoRAWeights], shapes: dict[str, tuple[int, int]], shard: Shard, max_rank: int | None
) -> dict[str, LoRAWeights]:
    shares = {}
    for name, (down, up) in factors.items():
        if len(down) > (max_rank or len(down)):
            raise LoadError(f"its rank is {len(down)}, over `max_lora_rank` of {max_rank}")
        up, down = shard.of_factors(name, up, down)
        if (len(up), down.shape[1]) != shapes[name]:
            raise LoadError(f"its factors for {name} do not have this model's shape")
        shares[name] = LoRAWeights(down, up)
    return shares


class LoRAManager:
    def __init__(self, model: Model, family: Family, settings: Settings, folders: Mapping[str, Path]) -> None:
        self.num_slots = min(len(folders), settings.max_loras or _DEFAULT_SLOTS)
        self._holders = np.full(self.num_slots, -1, np.int32)  # adapter numbers; none is -1
        self._device_holders = torch.full((self.num_slots,), -1, dtype=torch.int32, device=model.device)
        self._is_foreign: Tensor | None = None  # [tokens, slots, 1]
        linears = {
            linear: {f"{name}.weight": size for name, size in linear.stored_rows(path).items()}
            for path, linear in model.decoder.layers.named_modules(prefix="decoder.layers")
            if isinstance(linear, Linear)
        }
        shapes = {name: (size, one.in_size) for one, sizes in linears.items() for name, size in sizes.items()}
        adapters = []
        for name, folder in folders.items():
            try:
                factors = read_adapter(folder, family, shapes)
                adapters.append(_own_share(factors, shapes, model.shard, settings.max_lora_rank))
            except LoadError as error:
                raise LoadError(f"the LoRA adapter {name!r} cannot be used: {error}") from error
        self._adapted = [
            self._attach(
                linear, [_stacked(linear, sizes, own) for own in adapters], model.decoder.norm.weight
            )
            for linear, sizes in linears.items()
            if any(sizes.keys() & own.keys() for own in adapters)
        ]

    def _attach(self, linear: Linear, by_adapter: list[LoRAWeights], like: Tensor) -> _Adapted:
        adapted, base = _Adapted(linear, by_adapter, self.num_slots, like), linear.product()
        linear.packed = lambda x: (
            base(x) if self._is_foreign is None else adapted.add_to(base(x), x, self._is_foreign)
        )
        return adapted

    def hold(self, in_use: set[int]) -> None:
        """Give each a slot. The scheduler never runs more than there are."""
        for adapter in in_use.difference(self._holders.tolist(), [0]):
            slot = min(
                range(self.num_slots), key=lambda at: (self._holders[at] in in_use, self._holders[at] > 0)
            )
            self._holders[slot] = adapter
            self._device_holders[slot : slot + 1].fill_(adapter)
            for adapted in self._adapted:
                adapted.fill(slot, adapter)

    def select(self, row_adapters: Tensor | None) -> None:
        """For the products that follow. None leaves them to the base model, at no cost."""
        self._is_foreign = (
            None if row_adapters is None else (row_adapters[:, None] != self._device_holders)[:, :, None]
        )
