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

_KV_SCALE = re.compile(r".*\.(k|v|kv)_scale")
_DECODER_LAYER = re.compile(r"(?!.*(vis|audio|encoder|mtp|cross)).*\.(?:layers|h)\.(\d+)\.")


def _unpickled(file: Path) -> dict[str, Tensor]:
    """Read a pytorch_model.bin. With `weights_only`, it cannot run code."""
    return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))


class WeightFiles:
    def __init__(self, family: Family, view: tuple[tuple[str, str], ...] = ()) -> None:
        """`view` stands in for the family's `weight_view`."""
        self._family = family
        self._unpickled = lru_cache(1)(_unpickled)
        self._view = view or family.weight_view or (("", ""),)
        self.names: dict[str, Path] = {}
        for file in family.checkpoint.weight_files():
            try:
                if file.suffix == ".bin":
                    self.names.update(dict.fromkeys(self._unpickled(file), file))
                    continue
                with safe_open(file, "pt") as opened:
                    self.names.update(dict.fromkeys(opened.offset_keys(), file))
            except UnpicklingError as error:  # whose own words advise an unsafe load
                raise LoadError(f"cannot read {file}: it is broken, or holds more than tensors") from error
            except (OSError, EOFError, RuntimeError, SafetensorError) as error:
                raise LoadError(f"cannot read {file}: {error}") from error

    def _in_view(self, name: str) -> str | None:
        return next(
            (new + name[found.end() :] for old, new in self._view if (found := re.match(old, name))), None
        )

    def _read(self, name: str) -> Tensor:
        if (file := self.names[name]).suffix == ".bin":
            return self._unpickled(file)[name]
        # Mapped anew for each tensor, so that the pages already copied leave this process.
        with safe_open(file, "pt") as opened:
            return opened.get_tensor(name)

    def weights(self, device: torch.device) -> Iterator[tuple[str, Tensor | QuantizedWeight]]:
        """Yield each weight. A quantised one is on `device`, under the name that it has in 16 bits."""
        family = self._family
        names = [name for name in self.names if self._in_view(name) and not _KV_SCALE.fullmatch(name)]
        progress = tqdm(desc="Loading weights", total=len(names), unit="tensor", mininterval=1)

        def read(name: str) -> Tensor:
            progress.update()
            return self._read(name)

        weights: Iterator[tuple[str, Tensor | QuantizedWeight]] = ((name, read(name)) for name in names)
        if family.quantization and family.quantization.method:
            text_config = family.config.get_text_config(decoder=True)
            weights = read_quantized(names, read, family.quantization, text_config, device)
        with progress:
            for name, weight in weights:
                if isinstance(weight, Tensor):
                    refuse_codes(name, weight.dtype)
                yield self._in_view(name) or name, weight

    def refuse_any_codes(self) -> None:
        """Raise if a checkpoint that is not said to be quantised has quantised tensors."""
        for file in {file for file in self.names.values() if file.suffix != ".bin"}:
            with safe_open(file, "pt") as opened:
                for name in opened.offset_keys():
                    refuse_codes(name, opened.get_tensor(name).dtype)

    def kv_scales(self) -> dict[int, tuple[float, float]]:
        """Return the scales of an FP8 cache's keys and values, by layer. Of several heads', the largest."""
        scales: dict[int, tuple[float, float]] = {}
        for name in self.names:
            if (kind := _KV_SCALE.fullmatch(name)) and (layer := _DECODER_LAYER.match(name)):
                if not 0 < (scale := float(self._read(name).float().max())) < torch.inf:
                    raise LoadError(f"the KV cache's scale {name} is {scale}, not a positive number")
                keys, values = scales.get(index := int(layer[2]), (1.0, 1.0))
                scales[index] = (scale if "k" in kind[1] else keys, scale if "v" in kind[1] else values)
        return scales


def refuse_codes(name: str, dtype: torch.dtype) -> None:
    """Raise if the tensor `name` holds a weight's codes, which must never be read as its values."""
    if name.endswith(("weight", "_proj", "_packed", "_blocks")) and (
        dtype.itemsize == 1 or not dtype.is_floating_point
    ):
        raise LoadError(
            f"the weight {name} is in {dtype}, but no `quantization_config` that we read covers it"
        )
