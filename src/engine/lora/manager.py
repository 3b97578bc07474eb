"""Loads LoRA adapters, assigns them to slots, and says which of them each row of a call uses."""

import tempfile
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.engine.config.settings import Settings
from despina.engine.layers.linear import Linear, packed_product
from despina.engine.layers.model import Model
from despina.engine.lora.encoder_variant import EncoderVariant, own_media_linears
from despina.engine.lora.layers import LoRAEmbedding, LoRALinear, LoRAMapping, LoRAWeights, Selection
from despina.engine.lora.peft_files import Adapter, read_adapter, read_identity
from despina.engine.lora.peft_names import AdapterNames
from despina.engine.lora.targets import Targets, check_adapter, find_targets, tensor_shapes
from despina.engine.lora.wrapping import decoder_pairs, wrap_decoder
from despina.engine.models.family import Family
from despina.engine.models.weight_files import format_names
from despina.engine.request import AdapterIdentity
from despina.errors import LoadError

_DEFAULT_SLOTS = 8
_BASE_MODEL = 0  # as an adapter's number
_EMPTY = -1  # in a slot, in place of an adapter's number
_DEFAULT_LATER_RANK = 16  # vLLM's


def _holds(model: Model, layer: Any, matrix: Tensor) -> bool:
    """Return whether this rank's share of the embeddings or the head, `layer`, is already `matrix`."""
    product: Any = packed_product(layer)
    if isinstance(layer, Linear):
        (share,) = layer.matrices("").values()
        matrix = matrix[share.rows]
    if product and not model.is_quantized:
        own = product.look_up(torch.arange(len(matrix)))
    elif hasattr(layer, "weight"):
        own = layer.weight[: len(matrix)]
    else:
        return False
    own = own.to("cpu", model.precision)
    return torch.equal(own, matrix.to(model.precision))


def _settle_vocabulary(
    model: Model,
    targets: Targets,
    adapter: Adapter,
    min_of_ranks: Callable[[int], int],
) -> None:
    """Keep only those of `adapter`'s whole embeddings and head that differ from the model's.

    PEFT saves them whenever they have LoRA, even unchanged. If it would write a new matrix over one of two
    tied layers, the other layer gets that matrix too.
    """
    layers = targets.linears | targets.tables
    vocabulary_layers = {}
    for path in (targets.embeddings, targets.head):
        if path in layers:
            vocabulary_layers[f"{path}.weight"] = layers[path]

    def is_new(tensors: dict[str, Tensor], name: str) -> bool:
        """Return whether `tensors` has a matrix of that `name` that differs from the model's on any rank."""
        if name not in tensors:
            return False
        is_same_here = _holds(model, vocabulary_layers[name], tensors[name])
        return not min_of_ranks(int(is_same_here))

    overwritten = []
    for name in vocabulary_layers:
        if is_new(adapter.base_tensors, name):
            overwritten.append(adapter.base_tensors[name])
    for name in vocabulary_layers:
        if targets.is_tied and overwritten:
            adapter.tensors.setdefault(name, overwritten[0])
        if not is_new(adapter.tensors, name):
            adapter.tensors.pop(name, None)
    adapter.base_tensors.clear()


class PreparedAdapter(NamedTuple):
    """This rank's share of an adapter that is added while the model serves. All of it is on the host."""

    pairs: dict[str, LoRAWeights]  # by the path of the layer
    variant: EncoderVariant
    identity: AdapterIdentity


class LoRAManager:
    """Holds a model's adapters, which the runner knows by their numbers. The base model is number 0."""

    def __init__(
        self,
        model: Model,
        family: Family,
        settings: Settings,
        folders: Mapping[str, str],
        min_of_ranks: Callable[[int], int],
    ) -> None:
        """Number the adapters in `folders` from 1. An empty path stands for one that has been unloaded."""
        if family.checkpoint.is_mistral_format:
            raise LoadError("PEFT's adapters need the checkpoint in transformers' format, not in Mistral's")
        self._model = model
        targets = find_targets(model, family)
        self._targets = targets
        self._shapes = tensor_shapes(model, targets)
        self._names = AdapterNames(family, model, self._shapes)
        adapters = []
        self.identities: dict[int, AdapterIdentity] = {}
        for number, (name, folder) in enumerate(folders.items(), start=1):
            if not folder:
                adapters.append(Adapter())
                continue
            try:
                adapter = self._read(Path(folder), settings.max_lora_rank)
            except LoadError as error:
                raise LoadError(f"the LoRA adapter {name!r} cannot be used: {error}") from error
            _settle_vocabulary(model, targets, adapter, min_of_ranks)
            adapters.append(adapter)
            self.identities[number] = read_identity(name, Path(folder))

        self.num_slots = settings.max_loras or _DEFAULT_SLOTS
        self._later_rank = 0  # the highest that an adapter may have if it is added later
        if settings.runtime_lora_dir:
            self._later_rank = settings.max_lora_rank or _DEFAULT_LATER_RANK
        else:
            self.num_slots = min(len(folders), self.num_slots)
        self._in_slot = np.full(self.num_slots, _EMPTY, np.int32)
        self._device_in_slot = torch.full((self.num_slots,), _EMPTY, dtype=torch.int32, device=model.device)
        self._mapping = LoRAMapping()
        self._numbers = range(1, len(folders) + 1)  # only these may have layers of their own

        wrappers = wrap_decoder(
            model,
            targets,
            self._shapes,
            adapters,
            num_slots=self.num_slots,
            mapping=self._mapping,
            later_rank=self._later_rank,
        )
        self._slots = {
            path: wrapper.slots
            for path, wrapper in wrappers.items()
            if isinstance(wrapper, LoRALinear | LoRAEmbedding)
        }
        self.changes_embeddings = targets.embeddings in wrappers
        self.changes_head = targets.head in wrappers
        own_media_linears(model, targets, adapters)
        self.variants: dict[int, EncoderVariant] = {}  # of the adapters that change the encoder
        for number, adapter in enumerate(adapters, start=1):
            variant = EncoderVariant.on_device(model, targets, adapter)
            if variant.changes:
                self.variants[number] = variant

    def _read(self, folder: Path, max_rank: int | None) -> Adapter:
        adapter = read_adapter(folder, self._names)
        if adapter.left_over and self._model.shard.rank == 0:  # the other ranks have no towers
            left_over = format_names(sorted(adapter.left_over))
            raise LoadError(f"it holds {left_over}, which this model lacks or cannot adapt")
        for path in self._targets.transposed:
            name = f"{path}.weight"
            if name in adapter.tensors:
                adapter.tensors[name] = adapter.tensors[name].t()
        check_adapter(adapter, self._targets, self._shapes, max_rank)
        return adapter

    def prepare(self, name: str, shown_folder: str, files: Mapping[str, np.ndarray]) -> PreparedAdapter:
        """Read an adapter from the bytes of its `files`. This changes nothing, so steps may run meanwhile."""
        # From files, since safetensors would hold the GIL while it copied bytes from memory.
        with tempfile.TemporaryDirectory(prefix="despina-adapter-") as folder:
            for file_name, content in files.items():
                file = Path(folder, Path(file_name).name)
                file.write_bytes(content.data)
            try:
                adapter = self._read(Path(folder), self._later_rank)
            except LoadError as error:
                message = str(error).replace(folder, shown_folder)
                raise LoadError(message) from error
            identity = read_identity(name, Path(folder))
        # The ranks need not agree here: one that finds its share changed refuses for all.
        _settle_vocabulary(self._model, self._targets, adapter, min_of_ranks=int)
        whole_tensors = list(adapter.tensors)
        whole_tensors += [f"{layer}.lora_B.bias" for layer in adapter.added_biases]
        if whole_tensors:
            raise LoadError(
                f"it holds {format_names(sorted(whole_tensors))}, and only LoRA matrices can be added while "
                "the model serves; list it in multi_lora.json or --lora-modules"
            )
        model = self._model
        pairs = decoder_pairs(self._targets, self._shapes, adapter, model.like)
        variant = EncoderVariant.on_host(model, self._targets, adapter)
        return PreparedAdapter(pairs, variant, identity)

    def add(self, number: int, adapter: PreparedAdapter) -> None:
        """Keep `adapter` under `number`. It gets a slot when a request first uses it."""
        for path, pair in adapter.pairs.items():
            self._slots[path].stored[number] = pair
        self.identities[number] = adapter.identity
        if adapter.variant.changes:
            self.variants[number] = adapter.variant

    def remove(self, number: int) -> None:
        """Free the adapter `number`, if it is here. Its whole tensors stay, since graphs read them."""
        for slots in self._slots.values():
            slots.stored.pop(number, None)
        self.variants.pop(number, None)
        self.identities.pop(number, None)
        self._in_slot[self._in_slot == number] = _EMPTY

    def activate(self, in_use: set[int]) -> None:
        """Give each adapter of `in_use` a slot. The scheduler never runs more than there are."""
        without_a_slot = in_use.difference(self._in_slot, [_BASE_MODEL])
        for adapter in without_a_slot:
            slot = self._spare_slot(in_use)
            self._in_slot[slot] = adapter
            self._device_in_slot[slot : slot + 1].fill_(adapter)
            for slots in self._slots.values():
                slots.fill(slot, adapter)

    def _spare_slot(self, in_use: set[int]) -> int:
        """Return the first empty slot, or else the first whose adapter is not `in_use`."""
        held = self._in_slot.tolist()
        if _EMPTY in held:
            return held.index(_EMPTY)
        return next(slot for slot, adapter in enumerate(held) if adapter not in in_use)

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
