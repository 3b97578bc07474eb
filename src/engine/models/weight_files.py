"""Streams a checkpoint's weights from its files, one matrix at a time."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from pickle import UnpicklingError
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from tqdm import tqdm

from despina.engine.gguf.paths import GgufPaths
from despina.engine.models.family import Family
from despina.engine.models.mapped_tensors import TensorInFile, locate_tensors
from despina.engine.quantization.formats import Weights, read_quantized
from despina.engine.quantization.stored_matrix import Matrix
from despina.errors import LoadError

if TYPE_CHECKING:
    from despina.engine.models.gguf_weights import GgufWeights

_KV_SCALE = re.compile(r".*\.(?P<of>k|v|kv)_scale")
_DECODER_LAYER = re.compile(r"(?!.*(vis|audio|encoder|mtp|cross)).*\.(?:layers|h)\.(?P<index>\d+)\.")
_MATRIX_ENDINGS = ("weight", "_proj", "_packed", "_blocks")
_MAX_NAMES_SHOWN = 5


def format_names(names: list[str]) -> str:
    """List the first few of these weights' `names`, for an error message."""
    shown = ", ".join(names[:_MAX_NAMES_SHOWN])
    if len(names) > _MAX_NAMES_SHOWN:
        return f"{shown} and {len(names) - _MAX_NAMES_SHOWN} more"
    return shown


def read_pickled_tensors(file: Path) -> dict[str, Tensor]:
    """Read a .bin file that `torch.save` wrote. With `weights_only`, the file cannot run code."""
    can_be_mapped = zipfile.is_zipfile(file)
    return torch.load(file, "cpu", weights_only=True, mmap=can_be_mapped)


def refuse_codes(name: str, dtype: torch.dtype) -> None:
    """Raise if the tensor `name` holds a weight's codes, which must never be read as its values."""
    holds_codes = dtype.itemsize == 1 or not dtype.is_floating_point
    if holds_codes and name.endswith(_MATRIX_ENDINGS):
        raise LoadError(
            f"the weight {name} is in {dtype}, but no `quantization_config` that we read covers it"
        )


def check_shape(name: str, shape: Sequence[int], implied: Sequence[int]) -> None:
    """Raise unless the checkpoint's tensor `name` has the shape that the config has `implied`."""
    if list(shape) != list(implied):
        raise LoadError(
            f"the weight {name} has the shape {list(shape)}, but the config implies {list(implied)}"
        )


class WeightFiles:
    """A checkpoint's safetensors, .bin or GGUF files. Their tensors are mapped, and read as they are used."""

    def __init__(self, family: Family, view: tuple[tuple[str, str], ...] = ()) -> None:
        """List the tensors in the family's files. A `view` stands in for the family's `weight_view`."""
        self._family = family
        self._read_pickled = lru_cache(1)(read_pickled_tensors)
        self._view = view or family.weight_view
        self._located: dict[str, TensorInFile] = {}
        self.names: dict[str, Path] = {}  # each tensor's file
        self._gguf: GgufWeights | None = None
        if family.checkpoint.gguf:
            self._list_gguf(family.checkpoint.gguf)
        else:
            self._list(family.checkpoint.weight_files())
        self._in_view: dict[str, str] = {}  # each tensor's own name, by the one that the view gives it
        for name in self.names:
            if name_in_view := self._name_in_view(name):
                self._in_view[name_in_view] = name

    def _list(self, files: list[Path]) -> None:
        for file in files:
            try:
                self.names |= dict.fromkeys(self._names_in(file), file)
            except UnpicklingError as error:  # whose own words advise an unsafe load
                raise LoadError(f"cannot read {file}: it is broken, or holds more than tensors") from error
            except (OSError, EOFError, RuntimeError, SafetensorError) as error:
                raise LoadError(f"cannot read {file}: {error}") from error

    def _list_gguf(self, paths: GgufPaths) -> None:
        from despina.engine.models.gguf_weights import GgufWeights  # only GGUF needs its library

        self._gguf = GgufWeights(paths)
        self.names = {name: weight.tensors[0].file for name, weight in self._gguf.by_name.items()}

    def _names_in(self, file: Path) -> list[str]:
        if file.suffix == ".bin":
            return list(self._read_pickled(file))
        located = locate_tensors(file)
        self._located |= located
        return list(located)

    def _name_in_view(self, name: str) -> str | None:
        """Return the name that the view gives to a tensor, or None if the view leaves it out."""
        if not self._view:
            return name
        for pattern, replacement in self._view:
            match = re.match(pattern, name)
            if match:
                return replacement + name[match.end() :]
        return None

    def _read(self, name: str) -> Tensor:
        if self._gguf:
            return self._gguf.values(name)
        file = self.names[name]
        if file.suffix == ".bin":
            return self._read_pickled(file)[name]
        return self._located[name].map()

    def map(self, name: str) -> Tensor:
        """Map anew a plain tensor that `stored` has yielded under `name`."""
        return self._read(self._in_view[name])

    def stored(self, device: torch.device) -> Weights:
        """Yield each weight unread. A quantised one has its name in 16 bits, and is unpacked on `device`."""
        in_view = filter(self._name_in_view, self.names)
        names = [name for name in in_view if not _KV_SCALE.fullmatch(name)]
        progress = tqdm(desc="Loading weights", total=len(names), unit="tensor", mininterval=1)
        unseen = set(names)

        def read(name: str) -> Any:
            if name in unseen:
                unseen.remove(name)
                progress.update()
            return self._gguf.read(name) if self._gguf else self._read(name)

        weights: Weights
        quantization = self._family.quantization
        if quantization and quantization.method and not self._gguf:
            text_config = self._family.config.get_text_config(decoder=True)
            weights = read_quantized(names, read, quantization, text_config, device)
        else:
            weights = ((name, read(name)) for name in names)
        with progress:
            for name, weight in weights:
                if isinstance(weight, Tensor):
                    refuse_codes(name, weight.dtype)
                yield self._name_in_view(name) or name, weight

    def weights(self, device: torch.device) -> Iterator[tuple[str, Matrix]]:
        """Yield each weight whole."""
        for name, weight in self.stored(device):
            yield name, weight if isinstance(weight, Tensor) else weight.read()

    def named_like_kv_scales(self) -> dict[str, Tensor]:
        """Return the tensors that `stored` takes for a KV cache's scales. Some are a model's own weights."""
        return {name: self.map(name) for name in self._in_view if _KV_SCALE.fullmatch(name)}

    def _read_kv_scale(self, name: str) -> float:
        """Read one scale. Where each head has its own, return the largest."""
        scales = self._read(name).float()
        scale = float(scales.max())
        if not 0 < scale < torch.inf:
            raise LoadError(f"the KV cache's scale {name} is {scale}, not a positive number")
        return scale

    def kv_scales(self) -> dict[int, tuple[float, float]]:
        """Return the scales of an FP8 cache's keys and values, by layer."""
        scales: dict[int, tuple[float, float]] = {}
        for name in self.names:
            kind = _KV_SCALE.fullmatch(name)
            layer = _DECODER_LAYER.match(name)
            if not kind or not layer:
                continue
            scale = self._read_kv_scale(name)
            index = int(layer["index"])
            key_scale, value_scale = scales.get(index, (1.0, 1.0))
            if "k" in kind["of"]:
                key_scale = scale
            if "v" in kind["of"]:
                value_scale = scale
            scales[index] = (key_scale, value_scale)
        return scales
