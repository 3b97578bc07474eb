"""Reads the published formats of quantised weights into QuantizedWeight.

A matrix is quantised if its tensors are, whatever the config's lists say. Their shapes must fit the config.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from despina.engine.ops.quantized_weight import (
    FP8,
    MIN_GROUP,
    NIBBLE_SHIFTS,
    QuantizedWeight,
    Scheme,
    refuse_nan_codes,
    unpack_words,
)
from despina.engine.ops.slow_paths import report_unquantized
from despina.engine.quantization.schemes import Quantization
from despina.errors import LoadError

_PART = re.compile(
    r"(.*)\.(weight(?:_packed|_shape|_zero_point|_g_idx|_global_scale|_scale|_scale_2|_scale_inv)?"
    r"|qweight|qzeros|scales|g_idx)"
)
_STACKED = re.compile(
    r"(.*\.experts\.(?:gate_up|down)_proj)(|_blocks|_scales|_scale_inv|_weight_scale(?:_2)?)"
)
# We scale each token's activations as they come, and attend in 16 bits.
_UNUSED = re.compile(
    r".*(\.|_proj_)((input|output|activation|q|prob)(_global)?_scale|(input|output|[qkv])_zero_point)"
)


def _fields(words: Tensor, bits: int) -> Tensor:
    return unpack_words(words, range(0, 32, bits))


def _as_scales(stored: Tensor) -> Tensor:
    if stored.dtype in (torch.uint8, torch.float8_e8m0fnu):  # a power of two, which is bfloat16's exponent
        return (stored.view(torch.uint8).to(torch.int16) << 7).view(torch.bfloat16)
    return stored.bfloat16() if stored.dtype == FP8 else stored


def _modelopt_grid(scales: Tensor) -> Tensor:
    """Make a grid of ModelOpt's FP8 scales, which are [rows], or [rows, 1, columns, 1] for blocks."""
    if scales.dim() == 1:
        return scales[:, None]
    return scales.squeeze(3).squeeze(1) if scales.dim() == 4 else scales


class _Reader:
    """Reads one module's `tensors`, by the last part of their names."""

    def __init__(self, path: str, tensors: dict[str, Tensor], config: Quantization) -> None:
        self._path = path
        self._tensors = tensors
        self._config = config

    def _fault(self, name: str, fault: str) -> LoadError:
        return LoadError(f"the quantised weight's tensor {self._path}.{name} {fault}")

    def _take(self, name: str, *shape: int) -> Tensor:
        if (tensor := self._tensors.pop(name, None)) is None:
            raise self._fault(name, "is missing")
        if shape and tensor.shape != shape and not tensor.numel() == 1 == max(shape):
            raise self._fault(
                name, f"has the shape {list(tensor.shape)}, but the config implies {list(shape)}"
            )
        return tensor.reshape(shape) if shape else tensor

    def _scales(self, name: str, kind: str, shape: torch.Size, turned: bool = False) -> tuple[Scheme, Tensor]:
        """Find the scheme that the scales `name` fit, and return it with a row of them for each row."""
        grids = {
            one: (-(-shape[0] // (one.block_rows or shape[0])), -(-shape[1] // (one.group_size or shape[1])))
            for one in self._config.schemes
            if one.kind == kind and one.group_size % MIN_GROUP == 0
        }
        if not grids:
            raise self._fault(
                name, f"is for {kind}, which the config does not have in groups that we support"
            )
        found = tuple(getattr(self._tensors.get(name), "shape", ()))
        step = -1 if turned else 1
        scheme = next((one for one, grid in grids.items() if grid[::step] == found), next(iter(grids)))
        scales = _as_scales(self._take(name, *grids[scheme][::step]))
        if not (scales.is_floating_point() and scales.isfinite().all()):
            raise self._fault(name, "does not hold finite scales")
        return scheme, self._by_row(scales.T if turned else scales, scheme, shape[0])

    @staticmethod
    def _by_row(grid: Tensor, scheme: Scheme, height: int) -> Tensor:
        return grid.repeat_interleave(scheme.block_rows or height, dim=0)[:height]

    def _build(
        self, scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor | None, order_name: str = ""
    ) -> Any:
        """`codes` and `zeros` of integers are unsigned."""
        order = None
        width = codes.shape[1]
        if order_name in self._tensors and (groups := self._take(order_name, width)).min() >= 0:
            in_order, order = groups.long().sort(stable=True)
            if not torch.equal(
                in_order,
                (natural := torch.arange(width, device=order.device)) // (scheme.group_size or width),
            ):
                raise self._fault(order_name, "does not put the columns in groups of the config's size")
            order, codes = (None, codes) if torch.equal(order, natural) else (order, codes[:, order])
        if zeros is not None and not scheme.has_zeros and (zeros == 1 << scheme.bits - 1).all():
            zeros = None
        if scheme.kind == "int8":
            codes = (codes ^ 128).view(torch.int8)
            zeros = None if zeros is None else zeros ^ 128
        if padding := -width % MIN_GROUP:
            codes = torch.cat([codes, codes.new_zeros(len(codes), padding)], dim=1)
        weight = QuantizedWeight.of(scheme, codes, scales, None if zeros is None else zeros.view(torch.int8))
        if padding and ".experts." in self._path:
            raise LoadError(f"{self._path} is {width} wide; quantised experts need a multiple of {MIN_GROUP}")
        if padding:  # no kernel takes such a width
            report_unquantized(f"their width is not a multiple of {MIN_GROUP}", self._path)
            values = weight.dequantize(torch.float32)[:, :width]
            return values if order is None else values[:, order.argsort()]
        return replace(weight, order=order)

    def _awq(self) -> Any:
        codes = unpack_words(self._take("qweight"), NIBBLE_SHIFTS).T
        scheme, scales = self._scales("scales", "int4", codes.shape, turned=True)
        zeros = unpack_words(self._take("qzeros", scales.shape[1], len(scales) // 8), NIBBLE_SHIFTS).T
        return self._build(scheme, codes, scales, zeros)

    def _gptq(self) -> Any:
        words = self._take("qweight")
        choices = {one.bits for one in self._config.schemes}
        if len(choices) > 1:  # each module may have its own
            choices &= {32 * getattr(self._tensors.get("qzeros"), "shape", [0])[-1] // words.shape[1]}
        codes = _fields(words.T, bits := min(choices, default=4))
        scheme, scales = self._scales("scales", f"int{bits}", codes.shape, turned=True)
        words = self._take("qzeros", scales.shape[1], len(scales) * bits // 32)
        return self._build(scheme, codes, scales, self._gptq_zeros(words, scheme), "g_idx")

    def _gptq_zeros(self, words: Tensor, scheme: Scheme) -> Tensor | None:
        """Unpack the zero points in `words`, or return None if the matrix is symmetric."""
        bits = scheme.bits
        offset = self._config.zero_offset
        stored = _fields(words, bits)
        first = int(stored[0, 0])
        middle = 2**bits // 2
        if self._may_be_symmetric(scheme) and (stored == first).all():
            # Writers store the middle code, or one less, whichever format their config names.
            if first in (middle, middle - 1):
                return None
            raise self._fault("qzeros", f"is {first} throughout, but `sym` implies {middle}")
        if self._config.offsets_words:
            ones = 0x11111111 if bits == 4 else 0x01010101
            return _fields(words + offset * ones, bits).T
        highest_code = 2**bits - 1
        return (stored.T + offset) & highest_code

    def _may_be_symmetric(self, scheme: Scheme) -> bool:
        """Return whether the config has a symmetric scheme whose scales are laid out as those of `scheme`."""
        return any(
            (one.kind, one.group_size, one.block_rows) == (scheme.kind, scheme.group_size, scheme.block_rows)
            for one in self._config.schemes
            if not one.has_zeros
        )

    def _integers(self, name: str) -> Any:
        """Read compressed-tensors' integers, which are signed, and offset where they are packed in words."""
        if (stored := self._take(name)).dtype == torch.int8:
            bits = 8
            codes = stored.view(torch.uint8) ^ 128
        else:
            width = int(self._take("weight_shape", 2)[1])
            codes = _fields(stored, bits := 4 if stored.shape[1] == -(-width // 8) else 8)[:, :width]
        scheme, scales = self._scales("weight_scale", f"int{bits}", codes.shape)
        zeros = None
        rows = len(codes) if scheme.block_rows else 1
        if getattr(self._tensors.get("weight_zero_point"), "dtype", None) == torch.int32:
            words = self._take("weight_zero_point", -(-rows * bits // 32), scales.shape[1])
            zeros = _fields(words.T, bits).T[:rows]
        elif "weight_zero_point" in self._tensors or not self._may_be_symmetric(scheme):
            unsigned = self._take("weight_zero_point", rows, scales.shape[1]).int() + (1 << bits - 1)
            if (unsigned >> bits).any():
                raise self._fault("weight_zero_point", f"does not fit in {bits} bits")
            zeros = unsigned.byte()
        zeros = None if zeros is None else self._by_row(zeros, scheme, len(codes))
        return self._build(scheme, codes, scales, zeros, "weight_g_idx")

    def _fp4(self, name: str) -> Any:
        stored = self._take(name)
        codes = torch.stack([stored & 15, stored >> 4], dim=-1).flatten(1)
        scheme, scales = self._scales("weight_scale", "fp4", codes.shape)
        weight = self._build(scheme, codes, scales, None)
        if scheme.group_size != 16:
            return weight
        # NVFP4 has a further scale for the whole matrix. compressed-tensors stores its inverse.
        if self._config.method == "modelopt":
            whole = self._take("weight_scale_2", 1).float()
        else:
            whole = 1 / self._take("weight_global_scale", 1).float()
        return replace(
            weight,
            row_scales=whole.repeat(len(codes)) * (1 if weight.row_scales is None else weight.row_scales),
        )

    def _fp8(self, name: str) -> Any:
        has_blocks = self._config.method == "fp8" and self._config.schemes[0].group_size
        scale_name = (
            "weight_scale_inv" if has_blocks or "weight_scale_inv" in self._tensors else "weight_scale"
        )
        if not self._tensors.pop("weight_zero_point", torch.zeros(1)).float().eq(0).all():
            raise self._fault("weight_zero_point", "is not zero, as FP8's must be")
        if self._config.method == "modelopt" and scale_name in self._tensors:
            self._tensors[scale_name] = _modelopt_grid(self._tensors[scale_name])
        scheme, scales = self._scales(scale_name, "fp8", (codes := self._take(name)).shape)
        refuse_nan_codes(codes, f"{self._path}.{name}")
        return self._build(scheme, codes, scales, None)

    def read(self) -> Tensor | QuantizedWeight:
        method = self._config.method
        name = "weight_packed" if "weight_packed" in self._tensors else "weight"
        readers = {
            torch.int32: self._integers,
            torch.int8: self._integers,
            torch.uint8: self._fp4,
            FP8: self._fp8,
        }
        if method in ("awq", "gptq") and name not in self._tensors:
            weight = self._awq() if method == "awq" else self._gptq()
        elif (
            (stored := self._tensors.get(name)) is not None and stored.dtype in readers and stored.dim() == 2
        ):
            weight = readers[stored.dtype](name)
        else:
            weight = self._take(name)
        if self._tensors:
            raise self._fault(next(iter(self._tensors)), f"is not part of a matrix in the format {method}")
        return weight


def _split_experts(
    path: str, tensors: dict[str, Tensor], method: str | None, hidden_size: int
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Cut the quantised stack of all experts at `path` into each expert's tensors."""
    suffixes = {"mxfp4": ("_blocks", "_scales"), "modelopt": ("", "_weight_scale")}.get(
        str(method), ("", "_scale_inv")
    )
    for suffix in suffixes:
        if suffix not in tensors:
            raise LoadError(f"the quantised weight's tensor {path}{suffix} is missing")
    codes = tensors.pop(suffixes[0])
    parts = {}
    # Stacks for `bmm` are [experts, inputs, outputs].
    is_turned = method == "modelopt" or (
        method != "mxfp4" and codes.shape[1 if path.endswith("down_proj") else -1] != hidden_size
    )
    for suffix, tensor in [(suffixes[0], codes), *tensors.items()]:
        tensor = tensor.flatten().expand(len(codes)) if tensor.numel() == 1 else tensor
        if len(tensor) != len(codes) or codes.dim() < 3 or (is_turned and tensor.dim() > 3):
            shape = list(tensor.shape)
            raise LoadError(
                f"the quantised weight's tensor {path}{suffix} has the shape {shape}, not one by expert"
            )
        name = "weight" if suffix == suffixes[0] else "weight_scale" + suffix.partition("scale")[2].strip("s")
        parts[name] = tensor.mT if is_turned and tensor.dim() == 3 else tensor
    parts["weight"], (parent, _, name) = parts["weight"].flatten(2), path.rpartition(".")
    for expert in range(len(codes)):
        yield f"{parent}.{expert}.{name}", {part: tensor[expert] for part, tensor in parts.items()}


def _refuse_additions(modules: dict[str, dict[str, str]]) -> None:
    """Raise if a quantised layer has more than a matrix and a bias, such as scales for its inputs."""
    for path, parts in modules.items():
        parent, _, name = path.rpartition(".")
        if len(modules.get(parent, ())) > 1 and name != "bias":
            tensor = next(iter(parts.values()))
            raise LoadError(f"the quantised layer {parent} also has {tensor}, which is not supported")


def read_quantized(
    names: list[str],
    read: Callable[[str], Tensor],
    config: Quantization,
    text_config: Any,
    device: torch.device,
) -> Iterator[tuple[str, Tensor | QuantizedWeight]]:
    """Yield the weights under the names that they have in 16 bits. Codes are unpacked on `device`."""
    modules: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name in (name for name in names if not _UNUSED.fullmatch(name)):
        match = _STACKED.fullmatch(name) or _PART.fullmatch(name)
        modules[match[1] if match else name][match[2] if match else ""] = name
    _refuse_additions(modules)
    for path, parts in modules.items():
        tensors = {part: read(name) for part, name in parts.items()}
        plain = tensors.get("weight", tensors.get(""))
        if len(parts) == 1 and plain is not None and (plain.element_size() > 1 or path in parts.values()):
            yield next(iter(parts.values())), plain
            continue
        tensors = {part: tensor.to(device) for part, tensor in tensors.items()}
        if not _STACKED.fullmatch(path):
            yield f"{path}.weight", _Reader(path, tensors, config).read()
            continue
        for own_path, own in _split_experts(path, tensors, config.method, text_config.hidden_size):
            weight: Any = _Reader(own_path, own, config).read()
            if own_path.endswith("down_proj"):
                yield f"{own_path}.weight", weight
                continue
            half = weight.shape[0] // 2  # gpt-oss alternates the gate's rows with the others
            halves = (
                (slice(0, None, 2), slice(1, None, 2))
                if text_config.model_type == "gpt_oss"
                else (slice(half), slice(half, None))
            )
            for name, rows in zip(("gate", "up"), halves, strict=True):
                yield (
                    f"{own_path.removesuffix('gate_up_proj')}{name}_proj.weight",
                    weight.map_rows(itemgetter(rows)),
                )
