"""Wraps the decoder's layers, so that each row of a batch can have another adapter."""

import copy

from torch import Tensor, nn

from despina.engine.layers.linear import Linear
from despina.engine.layers.model import Model
from despina.engine.lora.layers import (
    LayerWithCopies,
    LoRAEmbedding,
    LoRALinear,
    LoRAMapping,
    LoRAWeights,
    Slots,
    on_host,
)
from despina.engine.lora.peft_files import Adapter
from despina.engine.lora.shares import embedding_pair, is_changed, linear_change, new_tensors
from despina.engine.lora.targets import Shapes, Targets


def _copy_with(module: nn.Module, tensors: dict[str, Tensor]) -> nn.Module:
    """Return a copy of `module` that has `tensors`, and shares all else with it."""
    own = copy.copy(module)
    own._parameters = dict(module._parameters)
    own._buffers = dict(module._buffers)
    vars(own).pop("forward", None)  # a fused one, which holds the base model's weights
    for name, tensor in tensors.items():
        setattr(own, name, tensor)
    return own


def _copies(
    module: nn.Module,
    path: str,
    adapters: list[Adapter],
    like: Tensor,
) -> dict[int, nn.Module]:
    """Copy `module` for each of `adapters` that replaces any of its tensors, and return them by number."""
    copies: dict[int, nn.Module] = {}
    for number, adapter in enumerate(adapters, start=1):
        if isinstance(module, Linear):  # our embeddings, which may be packed or sharded
            table = adapter.tensors.get(f"{path}.weight")
            if table is not None:
                copies[number] = nn.Embedding.from_pretrained(table.to(like))
        else:
            tensors = new_tensors(module, path, adapter)
            if tensors:
                copies[number] = _copy_with(module, tensors)
    return copies


def _set_layer(model: Model, path: str, layer: nn.Module) -> None:
    """Put `layer` at `path`. Unlike `set_submodule`, this also fills a place that holds None."""
    parent_path, _, name = path.rpartition(".")
    parent = model.get_submodule(parent_path)
    setattr(parent, name, layer)


def wrap_decoder(
    model: Model,
    targets: Targets,
    shapes: Shapes,
    adapters: list[Adapter],
    *,
    num_slots: int,
    mapping: LoRAMapping,
    later_rank: int,
) -> dict[str, nn.Module]:
    """Wrap the decoder's layers that any of `adapters` changes, and return the wrappers by path.

    With a `later_rank`, every layer that can take LoRA is wrapped, with room for matrices of that rank.
    """
    by_number = [Adapter(), *adapters]  # the base model is number 0
    wrappers: dict[str, nn.Module] = {}
    like = model.like

    # Linear layers, with the head.
    for path, linear in targets.linears.items():
        is_adapted = any(is_changed(linear, path, adapter) for adapter in adapters)
        if not (is_adapted or later_rank):
            continue
        changes = [linear_change(linear, path, adapter) for adapter in by_number]
        pairs = [change.pair for change in changes]
        num_matrices = len(linear.matrices(path))
        slots = Slots(pairs, num_slots, like, min_rank=later_rank * num_matrices, ops=model.ops)
        wrappers[path] = LoRALinear(linear, slots, changes, mapping, like)

    # Embeddings of tokens.
    for path, table in targets.tables.items():
        copies = _copies(table, path, adapters, like)
        has_pairs = any(path in adapter.embedding_pairs for adapter in adapters)
        if not (copies or has_pairs or later_rank):
            continue
        shape = shapes[f"{path}.weight"]
        pairs = [embedding_pair(table, path, adapter, shape) for adapter in by_number]
        slots = Slots(pairs, num_slots, like, min_rank=later_rank, ops=model.ops)
        wrappers[path] = LoRAEmbedding(table, slots, copies, mapping)
        is_also_the_head = targets.linears.get(targets.head) is table
        if is_also_the_head:  # which must not get the embeddings' wrapper
            _set_layer(model, targets.head, table)

    # Norms and other embeddings.
    for path, num_blocks in targets.vectors.items():
        module = model.get_submodule(path)
        copies = _copies(module, path, adapters, like)
        if copies:
            wrappers[path] = LayerWithCopies(module, copies, num_blocks, mapping)

    for path, wrapper in wrappers.items():
        _set_layer(model, path, wrapper)
    return wrappers


def decoder_pairs(
    targets: Targets,
    shapes: Shapes,
    adapter: Adapter,
    like: Tensor,
) -> dict[str, LoRAWeights]:
    """Cut this rank's share of `adapter`'s matrices, by the path of the wrapper that takes each pair."""
    pairs = {}
    for path, linear in targets.linears.items():
        if is_changed(linear, path, adapter):
            change = linear_change(linear, path, adapter)
            pairs[path] = on_host(change.pair, like)
    for path, table in targets.tables.items():
        if path in adapter.embedding_pairs:
            shape = shapes[f"{path}.weight"]
            pair = embedding_pair(table, path, adapter, shape)
            pairs[path] = on_host(pair, like)
    return pairs
