"""What start-up asks of a back end: to load a family's model, to size it, and to prove it right.

There are two. `native` builds the model from our own layers, and `transformers` runs it in that library's
code. `registry.load_backend` returns the one that serves a family.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import nn

from despina.engine.kv_cache.spec import AttentionLayer
from despina.engine.layers.linear import Linear
from despina.engine.layers.model import Model
from despina.engine.layers.spec import ModelSpec, Shard
from despina.engine.models.family import Family
from despina.engine.models.media_family import MediaFamily
from despina.engine.ops.interface import Ops, StateShape
from despina.engine.ops.quantized_weight import Scheme
from despina.engine.quantization.schemes import Quantization

FamilyType = TypeVar("FamilyType", bound=Family)


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """All that a back end needs to know of the settings and the machine."""

    device: torch.device
    dtype: torch.dtype  # of the tensors between the ops
    precision: torch.dtype | None  # that the weights are rounded to, if it is not `dtype`
    shard: Shard
    seed: int | None  # of random weights; None reads the checkpoint's
    choose_ops: Callable[[ModelSpec], Ops]  # it may compile kernels, which takes no turn on the device
    wait_for_device: Callable[[], None]  # to be called before any weights go there


class ModelSize(NamedTuple):
    """What a model would take of a device's memory."""

    weight_bytes: int  # of the whole model
    rank_weight_bytes: int  # of one rank's share
    layers: Sequence[AttentionLayer]  # as that rank keeps them
    states: tuple[StateShape, ...]


class Backend(ABC, Generic[FamilyType]):
    """One way to run the model of `family`."""

    description: ClassVar[str]  # for users; it follows the word "Runs"

    def __init__(self, family: FamilyType) -> None:
        self.family = family

    @abstractmethod
    def load(self, options: LoadOptions) -> Model:
        """Return the model on its device, with its weights packed for the ops."""

    @abstractmethod
    def size(self, dtype: torch.dtype, shard: Shard) -> ModelSize:
        """Estimate the model's size from its config alone."""

    def check_media(self, media: Sequence[MediaFamily]) -> None:
        """Raise the LoadError of `prove` for `media`, if the config and the processor alone show it."""

    @abstractmethod
    def prove(self, model: Model, block_size: int, media: Sequence[MediaFamily]) -> None:
        """Raise a LoadError unless `model` computes what it should, for text and for each kind of `media`."""


def weight_bytes(
    model: nn.Module, decoder: nn.Module, dtype: torch.dtype, quantization: Quantization | None
) -> int:
    """Estimate the size of `model`, which was built in `dtype`, once its `decoder`'s layers are quantised."""
    total = sum(parameter.nbytes for parameter in model.parameters())
    if not (quantization and quantization.schemes):
        return total
    in_decoder = set(decoder.modules())
    for path, layer in model.named_modules():  # a config lists layers by their paths in the whole model
        if not isinstance(layer, Linear | nn.Linear) or layer not in in_decoder or ".layers." not in path:
            continue
        scheme = quantization.expected_scheme(path)
        if scheme:
            total -= saved_bytes(layer, dtype, scheme)
    return total


def saved_bytes(layer: Linear | nn.Linear, dtype: torch.dtype, scheme: Scheme) -> int:
    """Estimate how much smaller `layer`, which was built in `dtype`, is when `scheme` quantises it."""
    saved_per_weight = dtype.itemsize - _bytes_per_weight(scheme)
    return int(layer.weight.numel() * saved_per_weight)


def _bytes_per_weight(scheme: Scheme) -> float:
    """Count a code, and its share of a group's scale and zero point. Coarser scales are too few to matter."""
    code_bytes = scheme.bits / 8
    if not scheme.group_size or scheme.block_rows != 1:
        return code_bytes
    group_bytes = 3 if scheme.has_zeros else 2
    return code_bytes + group_bytes / scheme.group_size
