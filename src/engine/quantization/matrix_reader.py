"""Converts the tensors of one quantised matrix, in any published format, into a QuantizedWeight."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from despina.engine.ops.quantized_weight import (
    FP8,
    MIN_GROUP,
    NIBBLE_SHIFTS,
    BrokenWeight,
    QuantizedWeight,
    Scheme,
    refuse_nan_codes,
    unpack_words,
)
from despina.engine.ops.slow_paths import report_unquantized
from despina.engine.quantization.schemes import Quantization
from despina.engine.quantization.stored_matrix import ALL, Matrix, cut
from despina.errors import LoadError

_WORD_BITS = 32
_AWQ_ROWS = 8  # whose codes share a word
_INT8_SIGN_BIT = 128  # flipping it turns an unsigned code into a signed one, and back
_BFLOAT16_MANTISSA_BITS = 7
_NVFP4_GROUP = 16
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}  # of a word, by the bits of a field
_ReadFormat = Callable[["MatrixReader"], Matrix]


def _fields(words: Tensor, bits: int) -> Tensor:
    """Split each of `words` into its fields of `bits`, the lowest first."""
    return unpack_words(words, range(0, _WORD_BITS, bits))


def _middle_code(bits: int) -> int:
    return 2**bits // 2


def _as_scales(stored: Tensor) -> Tensor:
    """Widen scales that are stored in 8 bits to bfloat16."""
    if stored.dtype in (torch.uint8, torch.float8_e8m0fnu):  # a power of two, which is bfloat16's exponent
        exponents = stored.view(torch.uint8).to(torch.int16)
        return (exponents << _BFLOAT16_MANTISSA_BITS).view(torch.bfloat16)
    if stored.dtype == FP8:
        return stored.bfloat16()
    return stored


def _modelopt_grid(scales: Tensor) -> Tensor:
    """Make a grid of ModelOpt's FP8 scales, which are [rows], or [rows, 1, columns, 1] for blocks."""
    if scales.dim() == 1:
        return scales[:, None]
    if scales.dim() == 4:
        return scales.squeeze(3).squeeze(1)
    return scales


def _grid_shape(scheme: Scheme, shape: torch.Size, is_transposed: bool) -> tuple[int, int]:
    """Return the shape of the scales that `scheme` gives to a matrix of `shape`."""
    height, width = shape
    num_blocks = math.ceil(height / (scheme.block_rows or height))
    num_groups = math.ceil(width / (scheme.group_size or width))
    if is_transposed:
        return num_groups, num_blocks
    return num_blocks, num_groups


def _spanning(part: slice, size: int) -> slice:
    """Return the items, of `size` rows or columns each, that hold `part`."""
    return slice(part.start // size, math.ceil(part.stop / size))


class MatrixReader:
    """Reads the matrix of the module at `path`, once. Its `tensors` are by the last part of their names.

    They lie in mapped files, and only the codes that are asked for go to `device` and are unpacked. Each
    tensor is taken out as it is read, so that any that is left over can be refused. A matrix comes back
    dense if it is not quantised, or if no kernel takes its width.
    """

    def __init__(
        self, path: str, tensors: dict[str, Tensor], config: Quantization, device: torch.device
    ) -> None:
        self._path = path
        self._tensors = tensors
        self._config = config
        self._device = device
        self._name = "weight_packed" if "weight_packed" in tensors else "weight"  # of the codes
        self._bits = 4  # of a code
        self._rows = self._columns = ALL
        self._read_format: _ReadFormat | None = None  # unbound, since a cycle would keep the files mapped
        self.shape = torch.Size()  # of the whole matrix; it stays empty if the tensors hold no codes
        self._recognise_format()

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Matrix:
        """Read these `rows` and `columns`. Codes are cut only at multiples of MIN_GROUP columns."""
        if self.shape:
            height, width = self.shape
            self._rows = slice(*rows.indices(height)[:2])
            self._columns = slice(*columns.indices(width)[:2])
        weight = self._read_format(self) if self._read_format else self._take("weight")
        if self._tensors:
            left_over = next(iter(self._tensors))
            raise self._fault(left_over, f"is not part of a matrix in the format {self._config.method}")
        return weight

    def _recognise_format(self) -> None:
        stored = self._tensors.get(self._name)
        if stored is None and self._config.method in ("awq", "gptq"):
            self._recognise_transposed()
        if stored is None or stored.dim() != 2:
            return
        height, num_items = stored.shape
        if stored.dtype == torch.int32:
            width = int(self._take("weight_shape", 2)[1])
            self._bits = 4 if num_items == math.ceil(width * 4 / _WORD_BITS) else 8
            self._found(MatrixReader._read_integers, height, min(width, num_items * _WORD_BITS // self._bits))
        elif stored.dtype == torch.int8:
            self._bits = 8
            self._found(MatrixReader._read_integers, height, num_items)
        elif stored.dtype == torch.uint8:
            self._found(MatrixReader._read_fp4, height, 2 * num_items)
        elif stored.dtype == FP8:
            self._found(MatrixReader._read_fp8, height, num_items)

    def _recognise_transposed(self) -> None:
        self._name = "qweight"
        if self._name not in self._tensors:
            raise self._fault(self._name, "is missing")
        num_inputs, num_outputs = self._tensors[self._name].shape  # one of which counts words
        if self._config.method == "awq":
            self._found(MatrixReader._read_awq, num_outputs * _AWQ_ROWS, num_inputs)
        else:
            self._bits = self._gptq_bits(height=num_outputs)
            self._found(MatrixReader._read_gptq, num_outputs, num_inputs * _WORD_BITS // self._bits)

    def _found(self, read_format: _ReadFormat, height: int, width: int) -> None:
        self._read_format = read_format
        self.shape = torch.Size([height, width])

    # What all formats share.

    def _fault(self, name: str, fault: str) -> LoadError:
        return BrokenWeight(f"the quantised weight's tensor {self._path}.{name} {fault}")

    def _take(self, name: str, *shape: int) -> Tensor:
        """Take the tensor `name` out. If a `shape` is given, it must have it, but a scalar may have any."""
        tensor = self._tensors.pop(name, None)
        if tensor is None:
            raise self._fault(name, "is missing")
        if not shape:
            return tensor
        is_scalar = tensor.numel() == 1 and max(shape) == 1
        if tensor.shape != shape and not is_scalar:
            fault = f"has the shape {list(tensor.shape)}, but the config implies {list(shape)}"
            raise self._fault(name, fault)
        return tensor.reshape(shape)

    def _choose_scheme(self, name: str, kind: str, shape: torch.Size, is_transposed: bool) -> Scheme:
        """Return the config's scheme that the scales `name` fit, or else its first of this `kind`."""
        candidates = [
            scheme
            for scheme in self._config.schemes
            if scheme.kind == kind and scheme.group_size % MIN_GROUP == 0
        ]
        if not candidates:
            fault = f"is for {kind}, which the config does not have in groups that we support"
            raise self._fault(name, fault)
        scales = self._tensors.get(name)
        for scheme in candidates:
            grid_shape = _grid_shape(scheme, shape, is_transposed)
            if scales is not None and scales.shape == grid_shape:
                return scheme
        return candidates[0]

    def _take_scales(self, name: str, kind: str, is_transposed: bool = False) -> tuple[Scheme, Tensor]:
        """Return the matrix's scheme, and a row of the scales `name` for each row that is read."""
        scheme = self._choose_scheme(name, kind, self.shape, is_transposed)
        grid = self._take(name, *_grid_shape(scheme, self.shape, is_transposed))
        if is_transposed:
            grid = grid.T
        block_rows = scheme.block_rows or self.shape[0]
        blocks = _spanning(self._rows, block_rows)
        scales = _as_scales(grid[blocks].to(self._device))
        if not (scales.is_floating_point() and scales.isfinite().all()):
            raise self._fault(name, "does not hold finite scales")
        return scheme, self._own_rows(scales.repeat_interleave(block_rows, dim=0), block_rows)

    def _own_rows(self, spanning: Tensor, size: int) -> Tensor:
        """Keep the rows that are read, of those in the items of `size` rows that span them."""
        start = self._rows.start % size
        return spanning[start : start + self._rows.stop - self._rows.start]

    def _fetch(self, stored: Tensor, columns: slice, per_item: int = 1) -> Tensor:
        """Bring a part of `stored` to the device. Each of its items has `per_item` of a row's codes."""
        return stored[self._rows, _spanning(columns, per_item)].to(self._device)

    def _take_order(self, name: str, scheme: Scheme, width: int) -> Tensor | None:
        """Return the order that sorts the columns by group, or None if they are already sorted.

        With activation order, the tensor `name` has the group of each column.
        """
        if name not in self._tensors:
            return None
        groups = self._take(name, width)
        if groups.min() < 0:  # it was never set
            return None
        sorted_groups, order = groups.long().sort(stable=True)
        columns = torch.arange(width, device=order.device)
        group_size = scheme.group_size or width
        if not torch.equal(sorted_groups, columns // group_size):
            raise self._fault(name, "does not put the columns in groups of the config's size")
        if torch.equal(order, columns):
            return None
        return order

    def _may_be_symmetric(self, scheme: Scheme) -> bool:
        """Return whether the config has a symmetric scheme whose scales are laid out as those of `scheme`."""
        for other in self._config.schemes:
            has_same_grid = other.group_size == scheme.group_size and other.block_rows == scheme.block_rows
            if other.kind == scheme.kind and has_same_grid and not other.has_zeros:
                return True
        return False

    def _own_zeros(self, scheme: Scheme, zeros: Tensor) -> Tensor | None:
        """Return the zero points of the rows to read. Whether it has any depends on all its rows."""
        if not scheme.has_zeros and (zeros == _middle_code(scheme.bits)).all():
            return None
        own = zeros[self._rows].to(self._device)
        if scheme.kind == "int8":
            own = own ^ _INT8_SIGN_BIT
        return own.view(torch.int8)

    def _build(
        self,
        scheme: Scheme,
        unpack: Callable[[slice], Tensor],
        scales: Tensor,
        zeros: Tensor | None = None,
        order: Tensor | None = None,
    ) -> Any:
        """Make the weight. `unpack` returns the codes of some columns, and `zeros` has all of the rows.

        Integers' codes and zero points come unsigned.
        """
        _, width = self.shape
        scheme = scheme._replace(group_size=scheme.group_size or width)
        padding = -width % MIN_GROUP
        needs_whole_rows = padding or order is not None
        columns = slice(0, width) if needs_whole_rows else self._columns
        codes = unpack(columns)
        if order is not None:
            order = order.to(self._device)
            codes = codes[:, order]
        if scheme.kind == "int8":
            codes = (codes ^ _INT8_SIGN_BIT).view(torch.int8)
        if zeros is not None:
            zeros = self._own_zeros(scheme, zeros)
        if not padding:
            weight = QuantizedWeight.of(scheme, codes, scales, zeros, columns.start)
            if order is None:
                return weight
            return cut(replace(weight, order=order), ALL, self._columns)

        # No kernel takes such a width, so the codes are padded only to find their values.
        if ".experts." in self._path:
            raise LoadError(f"{self._path} is {width} wide; quantised experts need a multiple of {MIN_GROUP}")
        report_unquantized(f"their width is not a multiple of {MIN_GROUP}", self._path)
        filler = codes.new_zeros(len(codes), padding)
        padded = torch.cat([codes, filler], dim=1)
        if scheme.group_size == width:
            scheme = scheme._replace(group_size=width + padding)
        weight = QuantizedWeight.of(scheme, padded, scales, zeros)
        values = weight.dequantize(torch.float32)[:, :width]
        if order is not None:
            values = values[:, order.argsort()]
        return values[:, self._columns]

    # AWQ and GPTQ. Both store their tensors transposed.

    def _read_awq(self) -> Any:
        words = self._take(self._name)

        def unpack(columns: slice) -> Tensor:
            own_words = words[columns, _spanning(self._rows, _AWQ_ROWS)].to(self._device)
            return self._own_rows(unpack_words(own_words, NIBBLE_SHIFTS).T, _AWQ_ROWS)

        scheme, scales = self._take_scales("scales", "int4", is_transposed=True)
        zero_words = self._take("qzeros", scales.shape[1], self.shape[0] // _AWQ_ROWS)
        zeros = unpack_words(zero_words.to(self._device), NIBBLE_SHIFTS).T
        return self._build(scheme, unpack, scales, zeros)

    def _read_gptq(self) -> Any:
        height, width = self.shape
        unpack = partial(self._unpack_integers, self._take(self._name).T)
        scheme, scales = self._take_scales("scales", f"int{self._bits}", is_transposed=True)
        zero_words = self._take("qzeros", scales.shape[1], height * self._bits // _WORD_BITS)
        zeros = self._gptq_zeros(zero_words.to(self._device), scheme)
        order = self._take_order("g_idx", scheme, width)
        return self._build(scheme, unpack, scales, zeros, order)

    def _gptq_bits(self, height: int) -> int:
        """Return the bits of a code. Where modules differ in that, the width of `qzeros` shows it."""
        choices = {scheme.bits for scheme in self._config.schemes}
        if len(choices) > 1:
            zero_words = self._tensors.get("qzeros")
            num_words = 0 if zero_words is None else zero_words.shape[-1]
            choices &= {_WORD_BITS * num_words // height}
        return min(choices, default=4)

    def _gptq_zeros(self, words: Tensor, scheme: Scheme) -> Tensor | None:
        """Unpack the zero points in `words`, or return None if the matrix is symmetric."""
        bits = scheme.bits
        offset = self._config.zero_offset
        stored = _fields(words, bits)
        first = int(stored[0, 0])
        middle = _middle_code(bits)
        if self._may_be_symmetric(scheme) and (stored == first).all():
            # Writers store the middle code, or one less, whichever format their config names.
            if first in (middle, middle - 1):
                return None
            raise self._fault("qzeros", f"is {first} throughout, but `sym` implies {middle}")
        if self._config.offsets_words:
            restored = words + offset * _ONE_IN_EACH_FIELD[bits]
            return _fields(restored, bits).T
        highest_code = 2**bits - 1
        return (stored.T + offset) & highest_code

    # compressed-tensors' integers. They are signed, and offset to unsigned where they are packed in words.

    def _read_integers(self) -> Any:
        height, width = self.shape
        unpack = partial(self._unpack_integers, self._take(self._name))
        scheme, scales = self._take_scales("weight_scale", f"int{self._bits}")
        zeros = self._take_integer_zeros(scheme, height, num_groups=scales.shape[1])
        if zeros is not None:
            zeros = zeros.repeat_interleave(scheme.block_rows or height, dim=0)
        order = self._take_order("weight_g_idx", scheme, width)
        return self._build(scheme, unpack, scales, zeros, order)

    def _unpack_integers(self, stored: Tensor, columns: slice) -> Tensor:
        if stored.dtype == torch.int8:
            return self._fetch(stored, columns).view(torch.uint8) ^ _INT8_SIGN_BIT
        words = self._fetch(stored, columns, per_item=_WORD_BITS // self._bits)
        return _fields(words, self._bits)[:, : columns.stop - columns.start]

    def _take_integer_zeros(self, scheme: Scheme, height: int, num_groups: int) -> Tensor | None:
        name = "weight_zero_point"
        stored = self._tensors.get(name)
        if stored is None and self._may_be_symmetric(scheme):
            return None
        bits = scheme.bits
        num_rows = height if scheme.block_rows else 1
        if stored is not None and stored.dtype == torch.int32:  # packed down the columns
            num_words = math.ceil(num_rows * bits / _WORD_BITS)
            words = self._take(name, num_words, num_groups).to(self._device)
            padded = _fields(words.T, bits).T
            return padded[:num_rows]
        signed = self._take(name, num_rows, num_groups)
        unsigned = signed.int() + _middle_code(bits)
        if (unsigned >> bits).any():
            raise self._fault(name, f"does not fit in {bits} bits")
        return unsigned.byte()

    # Floating-point codes.

    def _read_fp4(self) -> Any:
        stored = self._take(self._name)

        def unpack(columns: slice) -> Tensor:
            pairs = self._fetch(stored, columns, per_item=2)
            return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)

        scheme, scales = self._take_scales("weight_scale", "fp4")
        weight = self._build(scheme, unpack, scales)
        if scheme.group_size != _NVFP4_GROUP:
            return weight
        # NVFP4 has a further scale for the whole matrix. compressed-tensors stores its inverse.
        if self._config.method == "modelopt":
            global_scale = self._take("weight_scale_2", 1).float()
        else:
            global_scale = 1 / self._take("weight_global_scale", 1).float()
        row_scales = global_scale.to(self._device).repeat(len(scales))
        if weight.row_scales is not None:
            row_scales = row_scales * weight.row_scales
        return replace(weight, row_scales=row_scales)

    def _read_fp8(self) -> Any:
        config = self._config
        has_blocks = config.method == "fp8" and config.schemes[0].group_size
        scale_name = "weight_scale"
        if has_blocks or "weight_scale_inv" in self._tensors:
            scale_name = "weight_scale_inv"
        zeros = self._tensors.pop("weight_zero_point", None)
        if zeros is not None and zeros.float().any():
            raise self._fault("weight_zero_point", "is not zero, as FP8's must be")
        if config.method == "modelopt" and scale_name in self._tensors:
            self._tensors[scale_name] = _modelopt_grid(self._tensors[scale_name])
        stored = self._take(self._name)

        def unpack(columns: slice) -> Tensor:
            codes = self._fetch(stored, columns).contiguous()
            refuse_nan_codes(codes, f"{self._path}.{self._name}")
            return codes

        scheme, scales = self._take_scales(scale_name, "fp8")
        return self._build(scheme, unpack, scales)
