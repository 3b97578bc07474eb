"""Builds the layers that apply adapters: the decoder's, which take any mix, and each adapter's own towers."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from despina.engine.layers.linear import Linear
from despina.engine.layers.model import Model
from despina.engine.lora.layers import (
    HostLoRALinear,
    LayerWithCopies,
    LinearChange,
    LoRAEmbedding,
    LoRALinear,
    LoRAMapping,
    LoRAWeights,
    Selection,
    Slots,
    on_host,
)
from despina.engine.lora.peft_files import Adapter
from despina.engine.lora.targets import Targets, own_tensors


def rows_of(matrix: Tensor, rows: slice) -> Tensor:
    """Return these `rows` of `matrix`, with zeros for those past its end."""
    part = matrix[rows]
    missing = rows.stop - rows.start - len(part)
    return F.pad(part, (0, 0, 0, missing)) if missing else part


def _is_changed(linear: Linear, path: str, adapter: Adapter) -> bool:
    for name in linear.matrices(path):
        if name in adapter.pairs:
            return True
        if f"{name}.weight" in adapter.tensors or f"{name}.bias" in adapter.tensors:
            return True
    return False


def _linear_change(linear: Linear, path: str, adapter: Adapter) -> LinearChange:
    """Cut this rank's share of `adapter` for one layer.

    A fused layer has several of the checkpoint's matrices. Their As are stacked, and their Bs become the
    blocks on the diagonal of one B.
    """
    a_parts = []
    b_parts = []
    matrices = []
    added_bias = torch.zeros(linear.out_size)
    first_output = 0
    for name, share in linear.matrices(path).items():
        num_rows = share.rows.stop - share.rows.start
        outputs = slice(first_output, first_output + num_rows)
        first_output += num_rows

        out_size, in_size = share.shape
        pair = adapter.pairs.get(name, LoRAWeights.empty(in_size, out_size))
        a_parts.append(pair.a[:, share.columns])
        b_parts.append(rows_of(pair.b, share.rows))

        matrix = adapter.tensors.get(f"{name}.weight")
        if matrix is not None:
            own_part = rows_of(matrix, share.rows)[:, share.columns]
            matrices.append((outputs, own_part.contiguous()))

        if share.columns.start:  # where the ranks' outputs are summed, only rank 0 adds a bias
            continue
        new_bias = adapter.tensors.get(f"{name}.bias")
        if new_bias is not None and linear.bias is not None:
            old_bias = linear.bias[outputs].float().cpu()
            added_bias[outputs] += new_bias[share.rows].float() - old_bias
        lora_bias = adapter.added_biases.get(name)
        if lora_bias is not None:
            added_bias[outputs] += rows_of(lora_bias[:, None], share.rows)[:, 0]
    fused_pair = LoRAWeights(torch.cat(a_parts), torch.block_diag(*b_parts))
    return LinearChange(fused_pair, matrices, added_bias)


def _new_tensors(module: nn.Module, path: str, adapter: Adapter) -> dict[str, Tensor]:
    """Return `adapter`'s tensors for `module` itself, by attribute, each of the kind that it replaces."""
    tensors = {}
    for name, old in own_tensors(module).items():
        stored = adapter.tensors.get(f"{path}.{name}")
        if stored is None:
            continue
        new = stored.to(old)
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, requires_grad=False)
        tensors[name] = new
    return tensors


def _copy_with(module: nn.Module, tensors: dict[str, Tensor]) -> nn.Module:
    """Return a copy of `module` that has `tensors`, and shares all else with it."""
    own = copy.copy(module)
    own._parameters = dict(module._parameters)
    own._buffers = dict(module._buffers)
    vars(own).pop("forward", None)  # a fused one, which holds the base model's weights
    for name, tensor in tensors.items():
        setattr(own, name, tensor)
    return own


def _copies(module: nn.Module, path: str, adapters: list[Adapter], like: Tensor) -> dict[int, nn.Module]:
    """Copy `module` for each of `adapters` that replaces any of its tensors, and return them by number."""
    copies: dict[int, nn.Module] = {}
    for number, adapter in enumerate(adapters, start=1):
        if isinstance(module, Linear):  # our embeddings, which may be packed or sharded
            table = adapter.tensors.get(f"{path}.weight")
            if table is not None:
                copies[number] = nn.Embedding.from_pretrained(table.to(like))
        else:
            tensors = _new_tensors(module, path, adapter)
            if tensors:
                copies[number] = _copy_with(module, tensors)
    return copies


def _embedding_pair(table: Any, path: str, adapter: Adapter, shape: tuple[int, ...]) -> LoRAWeights:
    vocab_size, hidden_size = shape
    pair = adapter.embedding_pairs.get(path, LoRAWeights.empty(vocab_size, hidden_size))
    scale = float(getattr(table, "embed_scale", 1))  # transformers' table may scale its output
    return LoRAWeights(pair.a, pair.b * scale)


class Replacement(NamedTuple):
    """A value for one attribute of a module."""

    owner: nn.Module
    name: str
    value: Any

    @classmethod
    def of_layer(cls, model: Model, path: str, layer: nn.Module) -> Self:
        parent, _, name = path.rpartition(".")
        return cls(model.get_submodule(parent), name, layer)

    def apply(self) -> "Replacement":
        """Set the attribute, and return the replacement that undoes that."""
        old_value = getattr(self.owner, self.name, None)
        setattr(self.owner, self.name, self.value)
        return self._replace(value=old_value)


def wrap_decoder(
    model: Model,
    targets: Targets,
    shapes: dict[str, tuple[int, ...]],
    adapters: list[Adapter],
    *,
    num_slots: int,
    mapping: LoRAMapping,
    later_rank: int,
) -> dict[str, nn.Module]:
    """Wrap the decoder's layers that any of `adapters` changes, and return the wrappers by path.

    With a `later_rank`, every layer that can take LoRA is wrapped, with room for matrices of that rank.
    """
    by_number = [Adapter(), *adapters]
    wrappers: dict[str, nn.Module] = {}
    like = model.like
    for path, linear in targets.linears.items():
        if later_rank or any(_is_changed(linear, path, adapter) for adapter in adapters):
            changes = [_linear_change(linear, path, adapter) for adapter in by_number]
            fused_rank = later_rank * len(linear.matrices(path))
            slots = Slots([change.pair for change in changes], num_slots, like, fused_rank)
            wrappers[path] = LoRALinear(linear, slots, changes, mapping, like)
    for path, table in targets.tables.items():
        copies = _copies(table, path, adapters, like)
        if later_rank or copies or any(path in adapter.embedding_pairs for adapter in adapters):
            shape = shapes[f"{path}.weight"]
            pairs = [_embedding_pair(table, path, adapter, shape) for adapter in by_number]
            slots = Slots(pairs, num_slots, like, later_rank)
            wrappers[path] = LoRAEmbedding(table, slots, copies, mapping)
            if targets.linears.get(targets.head) is table:  # the head goes on without the wrapper
                Replacement.of_layer(model, targets.head, table).apply()
    for path, num_blocks in targets.vectors.items():
        module = model.get_submodule(path)
        copies = _copies(module, path, adapters, like)
        if copies:
            wrappers[path] = LayerWithCopies(module, copies, num_blocks, mapping)
    for path, wrapper in wrappers.items():
        Replacement.of_layer(model, path, wrapper).apply()
    return wrappers


def decoder_pairs(
    targets: Targets, shapes: dict[str, tuple[int, ...]], adapter: Adapter, like: Tensor
) -> dict[str, LoRAWeights]:
    """Cut this rank's share of `adapter`'s matrices, by the path of the wrapper that takes each pair."""
    pairs = {}
    for path, linear in targets.linears.items():
        if _is_changed(linear, path, adapter):
            pairs[path] = on_host(_linear_change(linear, path, adapter).pair, like)
    for path, table in targets.tables.items():
        if path in adapter.embedding_pairs:
            pairs[path] = on_host(_embedding_pair(table, path, adapter, shapes[f"{path}.weight"]), like)
    return pairs


def own_media_linears(model: Model, targets: Targets, adapters: list[Adapter]) -> None:
    """Put our layers in place of those in transformers' towers that have LoRA."""
    for path, module in targets.media.items():
        if type(module) is nn.Linear and any(path in adapter.pairs for adapter in adapters):
            # Only here, since it imports transformers' model code.
            from despina.engine.models.transformers.sharding import swap_linear

            swap_linear(model, path)
            targets.media[path] = model.get_submodule(path)


class EncoderVariant:
    """The layers and tensors that one adapter puts in the towers and projectors, while it encodes a batch."""

    def __init__(self) -> None:
        self.changes: list[Replacement] = []

    @classmethod
    def on_device(cls, model: Model, targets: Targets, adapter: Adapter) -> Self:
        """Make a variant whose layers have one slot, in which `adapter` is number 1 and serves all rows."""
        variant = cls()
        all_rows = LoRAMapping()
        all_rows.selection = Selection(
            adapters=torch.ones(1, dtype=torch.int32, device=model.device),
            is_other_slot=torch.zeros(1, 1, 1, dtype=torch.bool, device=model.device),
            present={1},
        )
        for path, module in targets.media.items():
            if not isinstance(module, Linear):
                for name, tensor in _new_tensors(module, path, adapter).items():
                    variant.changes.append(Replacement(module, name, tensor))
            elif _is_changed(module, path, adapter):
                changes = [_linear_change(module, path, Adapter()), _linear_change(module, path, adapter)]
                slots = Slots([change.pair for change in changes], 1, model.like)
                slots.fill(slot=0, adapter=1)
                layer = LoRALinear(module, slots, changes, all_rows, model.like)
                variant.changes.append(Replacement.of_layer(model, path, layer))
        return variant

    @classmethod
    def on_host(cls, model: Model, targets: Targets, adapter: Adapter) -> Self:
        """Make a variant of LoRA matrices alone, which keeps none of the device's memory."""
        variant = cls()
        for path, module in targets.media.items():
            pair = adapter.pairs.get(path)
            if isinstance(module, Linear) and _is_changed(module, path, adapter):
                pair = _linear_change(module, path, adapter).pair
            if pair:
                layer = HostLoRALinear(module, on_host(pair, model.like))
                variant.changes.append(Replacement.of_layer(model, path, layer))
        return variant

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
