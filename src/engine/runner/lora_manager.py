"""Loads LoRA adapters, assigns them to slots, and says which of them each row of a call uses."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from despina.engine.config.settings import Settings
from despina.engine.layers.linear import Linear, packed_product
from despina.engine.layers.lora import LoRAEmbedding, LoRALinear, LoRAMapping, Selection
from despina.engine.models.family import Family
from despina.engine.runner.lora_layers import EncoderVariant, own_media_linears, wrap_decoder
from despina.engine.runner.lora_targets import Targets, check_adapter, find_targets, tensor_shapes
from despina.engine.weights.loader import Model, format_names
from despina.engine.weights.peft_files import Adapter, read_adapter
from despina.engine.weights.peft_names import AdapterNames
from despina.errors import LoadError

_DEFAULT_SLOTS = 8


def _holds(model: Model, layer: Any, matrix: Tensor) -> bool:
    """Return whether this rank's share of the embeddings or the head, `layer`, is already `matrix`."""
    product: Any = packed_product(layer)
    if isinstance(layer, Linear):
        matrix = matrix[layer.matrices("")[""].rows]
    if product and not model.is_quantized:
        own = product.look_up(torch.arange(len(matrix)))
    elif hasattr(layer, "weight"):
        own = layer.weight[: len(matrix)]
    else:
        return False
    return torch.equal(own.to("cpu", model.precision), matrix.to(model.precision))


def _settle_vocabulary(
    model: Model, targets: Targets, adapter: Adapter, min_of_ranks: Callable[[int], int]
) -> None:
    """Give a tied layer the other's matrix, and drop the matrices that PEFT has saved unchanged."""
    layers = targets.linears | targets.tables
    names = {f"{path}.weight": layers[path] for path in (targets.embeddings, targets.head) if path in layers}

    def is_new(tensors: dict[str, Tensor], name: str) -> bool:
        return name in tensors and not min_of_ranks(int(_holds(model, names[name], tensors[name])))

    shared = [adapter.base_tensors[name] for name in names if is_new(adapter.base_tensors, name)]
    for name in names:
        if targets.is_tied and shared:
            adapter.tensors.setdefault(name, shared[0])
        if not is_new(adapter.tensors, name):
            adapter.tensors.pop(name, None)
    adapter.base_tensors.clear()


class LoRAManager:
    def __init__(
        self,
        model: Model,
        family: Family,
        settings: Settings,
        folders: Mapping[str, Path],
        min_of_ranks: Callable[[int], int],
    ) -> None:
        if family.checkpoint.is_mistral_format:
            raise LoadError("PEFT's adapters need the checkpoint in transformers' format, not in Mistral's")
        self.num_slots = min(len(folders), settings.max_loras or _DEFAULT_SLOTS)
        self._in_slot = np.full(self.num_slots, -1, np.int32)  # adapter numbers; none is -1
        self._device_in_slot = torch.full((self.num_slots,), -1, dtype=torch.int32, device=model.device)
        self._mapping, self._numbers = LoRAMapping(), range(1, len(folders) + 1)
        targets = find_targets(model, family)
        shapes = tensor_shapes(model, targets)
        names, adapters = AdapterNames(family, model, shapes), []
        for name, folder in folders.items():
            try:
                adapter = read_adapter(folder, names)
                if adapter.left_over and model.shard.rank == 0:  # the other ranks have no towers
                    left_over = format_names(sorted(adapter.left_over))
                    raise LoadError(f"it holds {left_over}, which this model lacks or cannot adapt")
                for matrix in adapter.tensors.keys() & {f"{path}.weight" for path in targets.transposed}:
                    adapter.tensors[matrix] = adapter.tensors[matrix].t()
                check_adapter(adapter, targets, shapes, settings.max_lora_rank)
            except LoadError as error:
                raise LoadError(f"the LoRA adapter {name!r} cannot be used: {error}") from error
            _settle_vocabulary(model, targets, adapter, min_of_ranks)
            adapters.append(adapter)
        wrappers = wrap_decoder(model, targets, shapes, adapters, self.num_slots, self._mapping)
        self._slots = [one.slots for one in wrappers.values() if isinstance(one, LoRALinear | LoRAEmbedding)]
        self.changes_embeddings = not wrappers.keys().isdisjoint([targets.embeddings, "decoder.project_in"])
        self.changes_head = not wrappers.keys().isdisjoint([targets.head, "decoder.project_out"])
        own_media_linears(model, targets, adapters)
        variants = enumerate((EncoderVariant(model, targets, adapter) for adapter in adapters), 1)
        self.variants = {number: variant for number, variant in variants if variant.changes}

    def activate(self, in_use: set[int]) -> None:
        """Give each adapter of `in_use` a slot. The scheduler never runs more than there are."""
        for adapter in in_use.difference(held := self._in_slot, [0]):
            slot = min(range(self.num_slots), key=lambda at: (held[at] in in_use, held[at] > 0))
            held[slot] = adapter
            self._device_in_slot[slot : slot + 1].fill_(adapter)
            for slots in self._slots:
                slots.fill(slot, adapter)

    @contextmanager
    def selected(self, adapters: Tensor, present: Container[int] | None = None) -> Iterator[None]:
        """Give each row its adapter. Outside this context, the decoder is the base model's, at no cost.

        `present` has the numbers among `adapters`, if the host knows them.
        """
        is_other_slot = (adapters[:, None] != self._device_in_slot)[..., None]
        self._mapping.selection = Selection(adapters, is_other_slot, present or self._numbers)
        try:
            yield
        finally:
            self._mapping.selection = None
