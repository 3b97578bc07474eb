"""Applies an adapter to the towers and projectors.

An encoder's batch has only one adapter. So that adapter's layers are swapped in while the batch runs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from despina.engine.layers.linear import Linear
from despina.engine.layers.model import Model
from despina.engine.lora.layers import HostLoRALinear, LoRALinear, LoRAMapping, Selection, Slots, on_host
from despina.engine.lora.peft_files import Adapter
from despina.engine.lora.shares import is_changed, linear_change, new_tensors
from despina.engine.lora.targets import Targets


class _Replacement(NamedTuple):
    """A value for one attribute of a module."""

    owner: nn.Module
    name: str
    value: Any

    @classmethod
    def of_layer(cls, model: Model, path: str, layer: nn.Module) -> Self:
        parent, _, name = path.rpartition(".")
        return cls(model.get_submodule(parent), name, layer)

    def apply(self) -> Self:
        """Set the attribute, and return the replacement that undoes that."""
        old_value = getattr(self.owner, self.name)
        setattr(self.owner, self.name, self.value)
        return self._replace(value=old_value)


def own_media_linears(model: Model, targets: Targets, adapters: list[Adapter]) -> None:
    """Put our layers in place of those in transformers' towers that have LoRA."""
    for path, module in targets.media.items():
        has_pairs = any(path in adapter.pairs for adapter in adapters)
        if has_pairs and type(module) is nn.Linear:
            # Only here, since it imports transformers' model code.
            from despina.engine.models.transformers.sharding import swap_linear

            swap_linear(model, path)
            targets.media[path] = model.get_submodule(path)


def _all_rows_adapted(device: torch.device) -> LoRAMapping:
    """Return a mapping that gives adapter 1, in the only slot, to any number of rows."""
    mapping = LoRAMapping()
    mapping.selection = Selection(
        adapters=torch.ones(1, dtype=torch.int32, device=device),
        is_other_slot=torch.zeros(1, 1, 1, dtype=torch.bool, device=device),
        present={1},
    )
    return mapping


class EncoderVariant:
    """The layers and tensors that one adapter puts in the towers and projectors, while it encodes a batch."""

    def __init__(self, changes: list[_Replacement]) -> None:
        self.changes = changes

    @classmethod
    def on_device(cls, model: Model, targets: Targets, adapter: Adapter) -> Self:
        """Make a variant whose layers have one slot, in which `adapter` is number 1 and serves all rows."""
        replacements = []
        mapping = _all_rows_adapted(model.device)
        like = model.like
        for path, module in targets.media.items():
            if not isinstance(module, Linear):
                tensors = new_tensors(module, path, adapter)
                for name, tensor in tensors.items():
                    replacements.append(_Replacement(module, name, tensor))
            elif is_changed(module, path, adapter):
                base = linear_change(module, path, Adapter())
                own = linear_change(module, path, adapter)
                slots = Slots([base.pair, own.pair], num_slots=1, like=like)
                slots.fill(slot=0, adapter=1)
                layer = LoRALinear(module, slots, [base, own], mapping, like)
                replacements.append(_Replacement.of_layer(model, path, layer))
        return cls(replacements)

    @classmethod
    def on_host(cls, model: Model, targets: Targets, adapter: Adapter) -> Self:
        """Make a variant of LoRA matrices alone, which keeps none of the device's memory."""
        replacements = []
        for path, module in targets.media.items():
            pair = adapter.pairs.get(path)
            if isinstance(module, Linear) and is_changed(module, path, adapter):
                pair = linear_change(module, path, adapter).pair
            if pair is None:
                continue
            layer = HostLoRALinear(module, on_host(pair, model.like))
            replacements.append(_Replacement.of_layer(model, path, layer))
        return cls(replacements)

    @contextmanager
    def applied(self) -> Iterator[None]:
        undoings = []
        try:
            for change in self.changes:
                undoings.append(change.apply())
            yield
        finally:
            for undoing in reversed(undoings):
                undoing.apply()
