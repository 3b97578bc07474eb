"""Streams a checkpoint's weights from its files, one matrix at a time."""

import re
import zipfile
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from pickle import UnpicklingError

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from despina.engine.models.family import Family
from despina.engine.ops.quantized_weight import QuantizedWeight
from despina.engine.quantization.formats import read_quantized
from despina.errors import LoadError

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


class WeightFiles:
    """A checkpoint's safetensors or .bin files. A tensor is read only when it is asked for."""

    def __init__(self, family: Family, view: tuple[tuple[str, str], ...] = ()) -> None:
        """List the tensors in the family's files. A `view` stands in for the family's `weight_view`."""
        self._family = family
        self._read_pickled = lru_cache(1)(read_pickled_tensors)
        self._view = view or family.weight_view
        self.names: dict[str, Path] = {}  # each tensor's file
        for file in family.checkpoint.weight_files():
            try:
                self.names |= dict.fromkeys(self._names_in(file), file)
            except UnpicklingError as error:  # whose own words advise an unsafe load
                raise LoadError(f"cannot read {file}: it is broken, or holds more than tensors") from error
            except (OSError, EOFError, RuntimeError, SafetensorError) as error:
                raise LoadError(f"cannot read {file}: {error}") from error

    def _names_in(self, file: Path) -> list[str]:
        if file.suffix == ".bin":
            return list(self._read_pickled(file))
        with safe_open(file, "pt") as opened:
            return opened.offset_keys()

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
        file = self.names[name]
        if file.suffix == ".bin":
            return self._read_pickled(file)[name]
        # Mapped anew for each tensor, so that the pages already copied leave this process.
        with safe_open(file, "pt") as opened:
            return opened.get_tensor(name)

    def weights(self, device: torch.device) -> Iterator[tuple[str, Tensor | QuantizedWeight]]:
        """Yield each weight. A quantised one is on `device`, under the name that it has in 16 bits."""
        in_view = filter(self._name_in_view, self.names)
        names = [name for name in in_view if not _KV_SCALE.fullmatch(name)]
        progress = tqdm(desc="Loading weights", total=len(names), unit="tensor", mininterval=1)

        def read(name: str) -> Tensor:
            progress.update()
            return self._read(name)

        weights: Iterator[tuple[str, Tensor | QuantizedWeight]]
        quantization = self._family.quantization
        if quantization and quantization.method:
            text_config = self._family.config.get_text_config(decoder=True)
            weights = read_quantized(names, read, quantization, text_config, device)
        else:
            weights = ((name, read(name)) for name in names)
        with progress:
            for name, weight in weights:
                if isinstance(weight, Tensor):
                    refuse_codes(name, weight.dtype)
                yield self._name_in_view(name) or name, weight

    def refuse_any_codes(self) -> None:
        """Raise if a checkpoint that is not said to be quantised has quantised tensors."""
        for file in set(self.names.values()):
            if file.suffix == ".bin":
                continue
            with safe_open(file, "pt") as opened:
                for name in opened.offset_keys():
                    refuse_codes(name, opened.get_tensor(name).dtype)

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
