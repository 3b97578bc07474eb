"""Gives each of a checkpoint's tensors our name for it, and loads it into the layer that it belongs to."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn

from despina.engine.layers.linear import Linear, WeightSlot
from despina.engine.layers.model import Model
from despina.engine.models.family import Family
from despina.engine.models.weight_files import check_shape, format_names
from despina.engine.ops.slow_paths import report_unquantized
from despina.engine.quantization.stored_matrix import StoredMatrix
from despina.errors import LoadError

HEAD_PREFIX = "decoder.lm_head."
EMBEDDINGS_PREFIX = "decoder.embed_tokens."
# Old checkpoints store these, though they follow from the config.
_DERIVED = re.compile(r"\.(inv_freq|cos_cached|sin_cached|position_ids)$")
_PACKED_ALONE = re.compile(r"(?P<path>decoder\.(layers\.\d+|embed_tokens\w*|lm_head))\.")

Weight = Tensor | StoredMatrix


def rename_weight(family: Family, name: str) -> str:
    """Return our name for the tensor that the checkpoint calls `name`."""
    for pattern, replacement in family.weight_renames:
        name = re.sub(pattern, replacement, name)
    return name


def weight_slots(model: nn.Module) -> dict[str, WeightSlot]:
    """Say where each of the checkpoint's tensors goes. Outside the linear layers, all are replicated."""
    linears = {}
    for path, module in model.named_modules():
        if isinstance(module, Linear):
            linears[path] = module
    slots = {}
    for name, tensor in model.state_dict().items():
        owner = name.rpartition(".")[0]
        if owner not in linears:
            slots[name] = WeightSlot(tensor, tensor.shape)
    for path, linear in linears.items():
        slots |= linear.weight_slots(path)
    return slots


def _convert_codes(family: Family, name: str, weight: StoredMatrix) -> Iterable[tuple[str, Weight]]:
    """Do to a quantised matrix what `family.convert_weight` does to a dense one.

    The family is given a matrix in which each row holds its own number, from 1. Its results show which rows
    go where, and a row of zeros shows padding.
    """
    height, width = weight.shape
    numbers = torch.arange(1, height + 1, dtype=torch.int32)
    probe = numbers[:, None].expand(weight.shape)
    converted: list[tuple[str, Weight]] = []
    for part_name, part in family.convert_weight(name, probe):
        has_whole_rows = part.shape[1:] == (width,)
        if not has_whole_rows or not part[:, 0].all():
            report_unquantized("the family pads or reshapes them as they load", name)
            values = weight.values(torch.float32)
            return family.convert_weight(name, values)
        if part is probe:
            converted.append((part_name, weight))
        else:
            rows = part[:, 0] - 1
            converted.append((part_name, weight.select_rows(rows)))
    return converted


def _convert(family: Family, name: str, weight: Weight) -> Iterable[tuple[str, Weight]]:
    if isinstance(weight, Tensor):
        return family.convert_weight(name, weight)
    if not weight.is_quantized:
        return family.convert_weight(name, cast(Tensor, weight.read()))
    return _convert_codes(family, name, weight)


def _is_idle_bias(family: Family, name: str, tensor: Weight) -> bool:
    """Return whether `tensor` is a bias of zeros, such as GPTQ gives to every layer."""
    if not family.quantization or not name.endswith(".bias"):
        return False
    return not cast(Tensor, tensor).any()


def _load(slot: Any, weight: Weight) -> None:
    """Fill `slot`. A parameter takes a stored matrix whole, and any other slot reads its share by itself."""
    if isinstance(slot, WeightSlot) and isinstance(weight, StoredMatrix):
        slot.load(weight.read())
    else:
        slot.load(weight)


def _refuse_mismatch(family: Family, missing: list[str], left_over: list[str]) -> None:
    faults = []
    if missing:
        faults.append(f"missing: {format_names(missing)}")
    if left_over:
        faults.append(f"left over: {format_names(left_over)}")
    if faults:
        raise LoadError(
            f"the weights of {family.checkpoint.name} do not match its config; {'; '.join(faults)}"
        )


class _EarlyPacking:
    """Packs each of a decoder's layers and tables as soon as it is full.

    GGUF's codes of 2, 3, 5 and 6 bits take a whole byte each until then.
    """

    def __init__(self, model: Model, names: Iterable[str]) -> None:
        self._model = model
        parts = filter(None, map(_PACKED_ALONE.match, names))
        self._num_lacking = Counter(part["path"] for part in parts)

    def note_loaded(self, name: str) -> None:
        part = _PACKED_ALONE.match(name)
        if not part:
            return
        path = part["path"]
        self._num_lacking[path] -= 1
        if not self._num_lacking[path]:
            self._model.pack(self._model.get_submodule(path))


def fill_weights(
    model: Model | nn.ModuleDict,
    family: Family,
    weights: Iterable[tuple[str, Weight]],
    head_as_embeddings: bool = False,
) -> None:
    """Load `weights` into `model`. Raise unless they fill each parameter exactly once, with none extra."""
    unfilled = weight_slots(model)
    packing = None
    if isinstance(model, Model) and family.quantization and family.quantization.method == "gguf":
        packing = _EarlyPacking(model, unfilled)
    left_over = []
    lacks_encoder = isinstance(model, Model) and model.shard.rank > 0
    for stored_name, weight in weights:
        renamed = rename_weight(family, stored_name)
        if head_as_embeddings:
            renamed = renamed.replace(HEAD_PREFIX, EMBEDDINGS_PREFIX)
        if _DERIVED.search(stored_name):
            continue
        if lacks_encoder and renamed.startswith("encoder."):
            continue
        for name, tensor in _convert(family, renamed, weight):
            slot = unfilled.pop(name, None)
            if slot is None:
                if not _is_idle_bias(family, name, tensor):
                    left_over.append(stored_name)
            else:
                check_shape(stored_name, tensor.shape, slot.stored_shape)
                _load(slot, tensor)
                if packing:
                    packing.note_loaded(name)
    _refuse_mismatch(family, missing=list(unfilled), left_over=left_over)
