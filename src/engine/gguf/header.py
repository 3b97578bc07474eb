"""Reads one GGUF file's header with the `gguf` library: its metadata, and where its tensors lie."""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from despina.errors import LoadError, describe

_ARRAY_START = struct.Struct("<IQ")  # the items' type, and their number
_MAX_AXES = 4
_LENGTH = struct.Struct("<Q")  # of a string


class BrokenHeader(LoadError):
    """A file does not start with a whole header."""


class GgufTensor(NamedTuple):
    """Where one of a file's tensors lies, and in what type."""

    name: str
    type: str  # such as Q4_K
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    file: Path
    offset: int

    @property
    def num_bytes(self) -> int:
        block_size, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[self.type]]
        return math.prod(self.shape) // block_size * block_bytes

    @property
    def row_bytes(self) -> int:
        return self.num_bytes // self.shape[0]

    def part(self, start: int, stop: int) -> Self:
        """Return these rows of a matrix, or these items of a vector."""
        shape = (stop - start, *self.shape[1:])
        return self._replace(shape=shape, offset=self.offset + start * self.row_bytes)

    def item(self, index: int) -> Self:
        """Return one expert's tensor from a stack."""
        return self.part(index, index + 1)._replace(shape=self.shape[1:])

    def float32_values(self) -> np.ndarray:
        """Read a tensor of the type F32."""
        if self.type != "F32":
            raise LoadError(f"the tensor {self.name} of {self.file} is in {self.type}, and must be in F32")
        return np.fromfile(self.file, np.float32, math.prod(self.shape), offset=self.offset)


class Header(NamedTuple):
    """A file's metadata by key, as Python's values, and its tensors by name."""

    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]

    @property
    def file_size(self) -> int:
        """The number of bytes up to the last tensor's end."""
        return max((tensor.offset + tensor.num_bytes for tensor in self.tensors.values()), default=0)


def _read_strings(data: memoryview, start: int, count: int) -> tuple[list[str], int]:
    """Return the strings and their end. Bytes that are not UTF-8 become surrogates."""
    strings = []
    end = start
    for _ in range(count):
        (length,) = _LENGTH.unpack_from(data, end)
        start = end + _LENGTH.size
        end = start + length
        if end > len(data):
            raise EOFError("a string passes the file's end")
        strings.append(str(data[start:end], "utf-8", "surrogateescape"))
    return strings, end


class _Reader(GGUFReader):
    """The library's reader makes arrays for each token, which takes seconds, and reads past a file's end."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if self.byte_order != "I":
            raise LoadError("it is big-endian, which is not supported")
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        item_type, count = _ARRAY_START.unpack_from(data, orig_offs)
        start = orig_offs + _ARRAY_START.size
        if count > len(data) - start:
            raise EOFError("an array passes the file's end")
        if item_type == GGUFValueType.STRING:
            strings, end = _read_strings(data, start, count)
            items = np.array(strings, dtype=object)
        else:
            items = np.frombuffer(data, self.gguf_scalar_to_np[item_type], count, start)
            end = start + items.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY]

    def _get_str(self, offset: int) -> Any:
        length, data = super()._get_str(offset)
        if len(data) < length[0]:
            raise EOFError("a string passes the file's end")
        return length, data

    def _get_tensor_info_field(self, orig_offs: int) -> ReaderField:
        field = super()._get_tensor_info_field(orig_offs)
        _, _, _, sizes, *_ = field.parts
        if not 0 < len(sizes) <= _MAX_AXES:
            raise ValueError(f"a tensor cannot have {len(sizes)} axes")
        return field

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        """Only note the tensors, so that a header can be read before the rest of its file is there."""
        self.tensor_fields = fields


def _tensor_of(field: ReaderField, path: Path, data_offset: int) -> GgufTensor:
    *_, sizes, (type_number,), (offset,) = (part.tolist() for part in field.parts)
    try:
        tensor_type = GGMLQuantizationType(type_number)
    except ValueError:
        cause = f"its tensor {field.name} has the type number {type_number}, which is not supported"
        raise LoadError(cause) from None
    block_size, _ = GGML_QUANT_SIZES[tensor_type]
    if not all(sizes) or sizes[0] % block_size:
        raise ValueError(f"the tensor {field.name} cannot have the sizes {sizes} in {tensor_type.name}")
    return GgufTensor(field.name, tensor_type.name, tuple(reversed(sizes)), path, data_offset + offset)


def _value_of(field: ReaderField) -> Any:
    """A text need not be UTF-8: llama.cpp writes paths as they come, and cuts long ones."""
    if field.types == [GGUFValueType.STRING]:
        return field.parts[-1].tobytes().decode(errors="replace")
    return field.contents()


def _read(path: Path) -> Header:
    reader = _Reader(path)
    metadata = {key: _value_of(field) for key, field in reader.fields.items()}
    tensors = {}
    for field in reader.tensor_fields:
        if field.name in tensors:
            raise ValueError(f"the tensor {field.name} is there twice")
        tensors[field.name] = _tensor_of(field, path, int(reader.data_offset))
    return Header(metadata, tensors)


def read_header(path: Path) -> Header:
    """Read the header of the file at `path`, which need not hold its tensors."""
    try:
        return _read(path)
    except LoadError as error:
        raise LoadError(f"cannot read {path}: {error}") from error
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    except (EOFError, LookupError, OverflowError, ValueError, struct.error) as error:
        raise BrokenHeader(f"{path} is damaged, cut short or not a GGUF file. {describe(error)}") from error
