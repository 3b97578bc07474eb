"""Loads LoRA adapters, wraps the layers that they change, and assigns them to slots."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from despina.engine.config.settings import Settings
from despina.engine.layers.linear import MatrixShard
from despina.engine.layers.lora import LoRALinear, LoRAMapping, LoRAWeights
from despina.engine.models.family import Family
from despina.engine.weights.loader import Model
from despina.engine.weights.peft_files import read_adapter
from despina.errors import LoadError

_DEFAULT_SLOTS = 8


def _stacked(matrices: dict[str, MatrixShard], adapter: dict[str, LoRAWeights]) -> LoRAWeights:
    """Stack this rank's shard of `adapter` for one layer. B is block-diagonal, with a block per matrix."""
    parts = []
    for name, ((height, width), rows, columns) in matrices.items():
        a, b = adapter.get(name, (torch.zeros(0, width), torch.zeros(height, 0)))
        parts.append((a[:, columns], b[rows]))
    return LoRAWeights(torch.cat([a for a, _ in parts]), torch.block_diag(*(b for _, b in parts)))


class LoRAManager:
    def __init__(self, model: Model, family: Family, settings: Settings, folders: Mapping[str, Path]) -> None:
        self.num_slots = min(len(folders), settings.max_loras or _DEFAULT_SLOTS)
        self._in_slot = np.full(self.num_slots, -1, np.int32)  # adapter numbers; none is -1
        self._device_in_slot = torch.full((self.num_slots,), -1, dtype=torch.int32, device=model.device)
        self._mapping, self._layers = LoRAMapping(), []
        linears = {f"decoder.{path}": linear for path, linear in model.decoder.lora_targets().items()}
        shapes = {name: one.shape for path in linears for name, one in linears[path].matrices(path).items()}
        adapters = []
        for name, folder in folders.items():
            try:
                adapters.append(read_adapter(folder, family, shapes, settings.max_lora_rank))
            except LoadError as error:
                raise LoadError(f"the LoRA adapter {name!r} cannot be used: {error}") from error
        for path, linear in linears.items():
            if any(linear.matrices(path).keys() & adapter.keys() for adapter in adapters):
                weights = [_stacked(linear.matrices(path), adapter) for adapter in adapters]
                layer = LoRALinear(linear, weights, self.num_slots, self._mapping, model.like)
                model.set_submodule(path, layer)
                self._layers.append(layer)

    def activate(self, in_use: set[int]) -> None:
        """Give each adapter of `in_use` a slot. The scheduler never runs more than there are."""
        for adapter in in_use.difference(held := self._in_slot, [0]):
            slot = min(range(self.num_slots), key=lambda at: (held[at] in in_use, held[at] > 0))
            held[slot] = adapter
            self._device_in_slot[slot : slot + 1].fill_(adapter)
            for layer in self._layers:
                layer.fill(slot, adapter)

    def select(self, adapters: Tensor | None) -> None:
        """Set each token's adapter for the next forward pass. None is the base model, at no cost."""
        self._mapping.is_other_slot = (
            None if adapters is None else (adapters[:, None] != self._device_in_slot)[..., None]
        )
