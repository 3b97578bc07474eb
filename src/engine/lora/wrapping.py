"""Builds the layers that apply adapters: the decoder's, which take any mix, and each adapter's own towers."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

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
    return any(
        name in adapter.pairs or f"{name}.weight" in adapter.tensors or f"{name}.bias" in adapter.tensors
        for name in linear.matrices(path)
    )


def _linear_change(linear: Linear, path: str, adapter: Adapter) -> LinearChange:
    """Cut this rank's share of `adapter` for one layer. B is block-diagonal, with a block per matrix."""
    pairs = []
    matrices = []
    added_bias = torch.zeros(linear.out_size)
    outputs = slice(0, 0)
    for name, ((height, width), rows, columns) in linear.matrices(path).items():
        outputs = slice(outputs.stop, outputs.stop + rows.stop - rows.start)
        a, b = adapter.pairs.get(name, (torch.zeros(0, width), torch.zeros(height, 0)))
        pairs.append((a[:, columns], rows_of(b, rows)))
        if (matrix := adapter.tensors.get(f"{name}.weight")) is not None:
            matrices.append((outputs, rows_of(matrix, rows)[:, columns].contiguous()))
        if columns.start:  # where the ranks' outputs are summed, only rank 0 adds a bias
            continue
        if (bias := adapter.tensors.get(f"{name}.bias")) is not None and linear.bias is not None:
            added_bias[outputs] += bias[rows].float() - linear.bias[outputs].float().cpu()
        if (bias := adapter.added_biases.get(name)) is not None:
            added_bias[outputs] += rows_of(bias[:, None], rows)[:, 0]
    pair = LoRAWeights(torch.cat([a for a, _ in pairs]), torch.block_diag(*(b for _, b in pairs)))
    return LinearChange(pair, matrices, added_bias)


def _new_tensors(module: nn.Module, path: str, adapter: Adapter) -> dict[str, Tensor]:
    """Return `adapter`'s tensors for `module` itself, by attribute, each of the kind that it replaces."""
    tensors = {}
    for name, old in own_tensors(module).items():
        if (new := adapter.tensors.get(f"{path}.{name}")) is not None:
            is_parameter = isinstance(old, nn.Parameter)
            tensors[name] = nn.Parameter(new.to(old), requires_grad=False) if is_parameter else new.to(old)
    return tensors


def _copies(module: nn.Module, path: str, adapters: list[Adapter], like: Tensor) -> dict[int, nn.Module]:
    """Copy `module` for each of `adapters` that replaces any of its tensors, and return them by number."""
    copies: dict[int, nn.Module] = {}
    for number, adapter in enumerate(adapters, 1):
        if isinstance(module, Linear):  # our embeddings, which may be packed or sharded
            if (table := adapter.tensors.get(f"{path}.weight")) is not None:
                copies[number] = nn.Embedding.from_pretrained(table.to(like))
        elif tensors := _new_tensors(module, path, adapter):
            own = copies[number] = copy.copy(module)
            own._parameters = dict(module._parameters)
            own._buffers = dict(module._buffers)
            vars(own).pop("forward", None)  # a fused one, which holds the base model's weights
            for name, tensor in tensors.items():
                setattr(own, name, tensor)
    return copies


def _embedding_pair(table: Any, path: str, adapter: Adapter, shape: tuple[int, ...]) -> LoRAWeights:
    a, b = adapter.embedding_pairs.get(path, (torch.zeros(0, shape[0]), torch.zeros(shape[1], 0)))
    return LoRAWeights(a, b * float(getattr(table, "embed_scale", 1)))  # transformers' table may scale


def _attribute(model: Model, path: str) -> tuple[nn.Module, str]:
    parent, _, name = path.rpartition(".")
    return model.get_submodule(parent), name


def wrap_decoder(
    model: Model,
    targets: Targets,
    shapes: dict[str, tuple[int, ...]],
    adapters: list[Adapter],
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
            pairs = [_embedding_pair(table, path, adapter, shapes[f"{path}.weight"]) for adapter in by_number]
            wrappers[path] = LoRAEmbedding(table, Slots(pairs, num_slots, like, later_rank), copies, mapping)
            if targets.linears.get(targets.head) is table:  # the head goes on without the wrapper
                setattr(*_attribute(model, targets.head), table)
    for path, num_blocks in targets.vectors.items():
        module = model.get_submodule(path)
        if copies := _copies(module, path, adapters, like):
            wrappers[path] = LayerWithCopies(module, copies, num_blocks, mapping)
    for path, wrapper in wrappers.items():
        setattr(*_attribute(model, path), wrapper)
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
            from despina.engine.models.transformers.sharding import (
                swap_linear,  # it imports transformers' model code
            )

            swap_linear(model, path)
            targets.media[path] = model.get_submodule(path)


class EncoderVariant:
    """The layers and tensors that one adapter puts in the towers and projectors, while it encodes a batch."""

    def __init__(self) -> None:
        self.changes: list[tuple[nn.Module, str, Any]] = []  # each is an owner, an attribute and its value

    @classmethod
    def on_device(cls, model: Model, targets: Targets, adapter: Adapter) -> Self:
        variant = cls()
        all_rows = LoRAMapping()
        first = torch.ones(1, dtype=torch.int32, device=model.device)
        all_rows.selection = Selection(first, (first != 1)[:, None, None], {1})
        for path, module in targets.media.items():
            if not isinstance(module, Linear):
                variant.changes += [(module, *item) for item in _new_tensors(module, path, adapter).items()]
            elif _is_changed(module, path, adapter):
                changes = [_linear_change(module, path, Adapter()), _linear_change(module, path, adapter)]
                slots = Slots([change.pair for change in changes], 1, model.like)
                slots.fill(0, 1)
                layer = LoRALinear(module, slots, changes, all_rows, model.like)
                variant.changes.append((*_attribute(model, path), layer))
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
                variant.changes.append((*_attribute(model, path), layer))
        return variant

    @contextmanager
    def applied(self) -> Iterator[None]:
        originals = [(owner, name, getattr(owner, name)) for owner, name, _ in self.changes]
        try:
            for change in self.changes:
                setattr(*change)
            yield
        finally:
            for original in originals:
                setattr(*original)
