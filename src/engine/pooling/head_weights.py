"""Loads the weights of a recipe's heads, and makes a function of each of their steps."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pickle import UnpicklingError

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from despina.engine.config.recipe import (
    Calibrate,
    Dense,
    HeadStep,
    InnerActivation,
    LayerNorm,
    Normalize,
    Recipe,
    TokenLogits,
)
from despina.engine.layers.pooler import HeadFunction, Pooler
from despina.engine.models.family import Family
from despina.engine.models.weight_files import WeightFiles, check_shape, read_pickled_tensors
from despina.engine.pooling.token_rows import read_token_rows
from despina.engine.quantization.stored_matrix import StoredMatrix
from despina.errors import LoadError

_ACTIVATIONS: dict[InnerActivation, Callable[[Tensor], Tensor]] = {
    "identity": lambda rows: rows,
    "tanh": torch.tanh,
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "gelu": F.gelu,
    "silu": F.silu,
    "mish": F.mish,
    "sigmoid": torch.sigmoid,
}
_HOST = torch.device("cpu")
# The first checkpoints of BERT have these names for a norm's tensors.
_FORMER_ENDINGS = {"gamma": "weight", "beta": "bias"}

_Tensors = dict[str, Tensor | StoredMatrix]


class _StoredTensors:
    """Gives the heads' tensors from the checkpoint, in float32."""

    def __init__(self, family: Family, recipe: Recipe, device: torch.device) -> None:
        self._family = family
        self._prefixes = recipe.weight_prefixes()
        self._device = device
        self._by_folder: dict[str, _Tensors] = {}

    def tensor(self, folder: str, name: str, shape: Sequence[int]) -> Tensor:
        if folder not in self._by_folder:
            self._by_folder[folder] = self._read_module(folder) if folder else self._read_own()
        stored = self._by_folder[folder].get(name)
        full_name = f"{name} in {folder}" if folder else name
        if stored is None:
            raise LoadError(f"the weights of {self._family.checkpoint.name} lack {full_name}, of its head")
        check_shape(full_name, stored.shape, shape)
        if isinstance(stored, StoredMatrix):
            stored = stored.values(torch.float32)
        return stored.to(self._device, torch.float32, copy=True)  # so that the file does not stay mapped

    def has(self, folder: str, name: str) -> bool:
        """Return whether the files that were read for `folder` hold a tensor `name` that is not all zeros."""
        stored = self._by_folder[folder].get(name)
        return isinstance(stored, Tensor) and bool(stored.any())

    def token_rows(self, tokens: Sequence[int | str]) -> tuple[Tensor, Tensor]:
        weight, bias = read_token_rows(self._family, tokens)
        return weight.to(self._device), bias.to(self._device)

    def _read_own(self) -> _Tensors:
        view = tuple((re.escape(prefix), prefix) for prefix in self._prefixes)
        tensors: _Tensors = {}
        for name, weight in WeightFiles(self._family, view).stored(_HOST):
            owner, _, ending = name.rpartition(".")
            tensors[f"{owner}.{_FORMER_ENDINGS.get(ending, ending)}"] = weight
        return tensors

    def _read_module(self, folder: str) -> _Tensors:
        file = self._family.checkpoint.module_weight_file(folder)
        read = read_pickled_tensors if file.suffix == ".bin" else load_file
        try:
            return dict(read(file))
        except UnpicklingError as error:  # whose own words advise an unsafe load
            raise LoadError(f"cannot read {file}: it is broken, or holds more than tensors") from error
        except (OSError, EOFError, RuntimeError, SafetensorError) as error:
            raise LoadError(f"cannot read {file}: {error}") from error


class _RandomTensors:
    """Stands in for `_StoredTensors`. Each rank draws the same numbers."""

    def __init__(self, family: Family, seed: int, device: torch.device) -> None:
        self._family = family
        self._generator = torch.Generator().manual_seed(seed)
        self._device = device

    def tensor(self, folder: str, name: str, shape: Sequence[int]) -> Tensor:
        values = torch.randn(tuple(shape), generator=self._generator, dtype=torch.float32, device=_HOST)
        return (values * shape[-1] ** -0.5).to(self._device)

    def has(self, folder: str, name: str) -> bool:
        return False

    def token_rows(self, tokens: Sequence[int | str]) -> tuple[Tensor, Tensor]:
        weight = self.tensor("", "lm_head.weight", (len(tokens), self._family.state_size))
        return weight, weight.new_zeros(len(tokens))


_Source = _StoredTensors | _RandomTensors


def _bias(step: Dense | LayerNorm, size: int, source: _Source) -> Tensor | None:
    name = f"{step.name}.bias"
    if step.has_bias:
        return source.tensor(step.folder, name, [size])
    if source.has(step.folder, name):
        raise LoadError(f"the weights hold {name}, but the config describes that layer without a bias")
    return None


def _dense(step: Dense, source: _Source) -> HeadFunction:
    shape = (step.out_size, step.in_size)
    weight = source.tensor(step.folder, f"{step.name}.weight", shape)
    bias = _bias(step, step.out_size, source)
    activate = _ACTIVATIONS[step.activation]

    def dense(rows: Tensor) -> Tensor:
        return activate(F.linear(rows, weight, bias))

    if not step.has_residual:
        return dense
    if step.in_size == step.out_size:
        return lambda rows: dense(rows) + rows
    residual = source.tensor(step.folder, "residual.weight", shape)
    return lambda rows: dense(rows) + F.linear(rows, residual)


def _layer_norm(step: LayerNorm, source: _Source) -> HeadFunction:
    weight = source.tensor(step.folder, f"{step.name}.weight", [step.size])
    bias = _bias(step, step.size, source)
    return partial(F.layer_norm, normalized_shape=[step.size], weight=weight, bias=bias, eps=step.eps)


def _token_logits(step: TokenLogits, source: _Source) -> HeadFunction:
    weight, bias = source.token_rows(step.tokens)

    def token_logits(rows: Tensor) -> Tensor:
        logits = F.linear(rows, weight, bias)
        if step.softcap:
            logits = torch.tanh(logits / step.softcap) * step.softcap
        if step.is_difference:
            return logits[:, :1] - logits[:, 1:]
        return logits

    return token_logits


def _function(step: HeadStep, source: _Source) -> HeadFunction:
    match step:
        case Dense():
            return _dense(step, source)
        case LayerNorm():
            return _layer_norm(step, source)
        case TokenLogits():
            return _token_logits(step, source)
        case Normalize():
            return partial(F.normalize, dim=1)
        case Calibrate(mean=mean, sigma=sigma):
            return lambda rows: (rows - mean) / sigma


def load_pooler(family: Family, recipe: Recipe, device: torch.device, seed: int | None) -> Pooler:
    """Return the pooler for `recipe`. With a `seed`, its weights are random."""
    source = _StoredTensors(family, recipe, device) if seed is None else _RandomTensors(family, seed, device)
    functions: dict[HeadStep, HeadFunction] = {}  # heads that share a step share its weights
    for head in recipe.heads.values():
        for step in head.steps:
            if step not in functions:
                functions[step] = _function(step, source)
    steps = {task: [functions[step] for step in head.steps] for task, head in recipe.heads.items()}
    return Pooler(recipe.heads, steps)
